"""`trt-rewriter check`: list what could be improved."""

from __future__ import annotations

import argparse

from rewriter.commands.options import add_options, settings
from rewriter.report.text import plain


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+")
    add_options(parser, "target", "precision", "passes", "skip", "shape")


def run(args: argparse.Namespace) -> int:
    from rewriter.findings import check

    status = 0
    for path in args.models:
        for remark in check(path, **settings(args, path)):
            print(plain(f"{path}: {remark.node}: {remark.message} [{remark.pass_name}]"))
            status = 1
    return status
