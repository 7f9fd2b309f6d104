"""The command line. It imports next to nothing before `main` can catch Ctrl-C, and heavy packages only once needed."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse
    from collections.abc import Sequence


def build_parser() -> argparse.ArgumentParser:
    from rewriter.commands.dispatch import parser

    return parser()


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from rewriter.commands.dispatch import dispatch

        return dispatch(argv)
    except KeyboardInterrupt:
        if "--traceback" in (sys.argv if argv is None else argv):
            raise
        print("trt-rewriter: error: interrupted", file=sys.stderr)
        return 130
