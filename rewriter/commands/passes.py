"""`trt-rewriter passes`: what is installed."""

from __future__ import annotations

import argparse

from rewriter.errors import PassError
from rewriter.report.terminal import table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Passes are listed in the order in which they run."


def run(args: argparse.Namespace) -> int:
    from rewriter.engine import discovery, phases

    rows, broken = [], []
    for name, entry in discovery.installed().items():
        package = entry.dist.name if entry.dist else ""
        try:
            found = discovery.load_pass(entry)
            rows.append((phases.place_of(name, found), name, phases.phase_of(name, found), package, found.summary))
        except PassError as error:
            broken.append((name, "", package, str(error)))
    print(table(("pass", "phase", "package", "what it does"), [*(row[1:] for row in sorted(rows)), *broken]))
    return PassError.status if broken else 0
