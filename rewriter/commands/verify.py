"""`trt-rewriter verify`: are two models equivalent?"""

from __future__ import annotations

import argparse
import sys

from rewriter.commands.options import add_options, settings
from rewriter.report.terminal import plain


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the reference model")
    parser.add_argument("b", metavar="B", help="the model to compare with it")
    add_options(parser, "shape", "inputs", "rtol", "atol")


def run(args: argparse.Namespace) -> int:
    from rewriter.verify.models import verify

    options = settings(args, args.a)
    chosen = {name: options.get(name) for name in ("shapes", "inputs", "rtol", "atol")}
    result = verify(args.a, args.b, **chosen, progress=sys.stderr.isatty())
    print(plain(f"{result.outcome}: {result.message}"))
    return {"equivalent": 0, "different": 1}.get(result.outcome, 3)
