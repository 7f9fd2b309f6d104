"""`trt-rewriter passes`: what is installed."""

from __future__ import annotations

import argparse

from rewriter.report.text import table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Passes are listed in the order in which they run."


def run(args: argparse.Namespace) -> int:
    from rewriter import discovery

    packages = {name: entry.dist.name if entry.dist else "" for name, entry in discovery.installed().items()}
    rows = [(name, packages[name], found.summary) for name, found in discovery.select().items()]
    print(table(("pass", "package", "what it does"), rows))
    return 0
