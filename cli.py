"""Launcher: `python cli.py ...` in a checkout is the installed `trt-rewriter` command."""

import sys

from rewriter.commands import main

if __name__ == "__main__":
    sys.exit(main())
