"""Reads the command line, runs the command that it names, and gives the exit status."""

from __future__ import annotations

import argparse
import importlib
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType

from rewriter.commands import process
from rewriter.version import __version__

_COMMANDS = {
    "optimize": "rewrite a model, verify the result and write it",
    "check": "list what could be improved, changing nothing",
    "verify": "test whether two models are equivalent",
    "bench": "time a model with TensorRT, or the speedup of a second one over it",
    "passes": "list the installed passes, or show one with an example",
}
_STATUSES = (
    "exit status: 0 success; 1 findings, or the models differ; 2 bad usage or input; 3 could not verify or measure"
)
_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"rewriter.commands.{command}")


def parser() -> argparse.ArgumentParser:
    description = "Exact, verified rewrites that make ONNX models faster under TensorRT."
    top = argparse.ArgumentParser(prog="trt-rewriter", description=description, epilog=_STATUSES, allow_abbrev=False)
    top.add_argument(
        "--version", action="version", version=f"trt-rewriter {__version__}", help="show the version and exit"
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, epilog=_STATUSES, allow_abbrev=False)
        _module(name).configure(command)
        command.add_argument("--traceback", action="store_true", help="show Python's traceback for an error")
    return top


def _run(args: argparse.Namespace) -> int:
    try:
        status: int = _module(args.command).run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return _BROKEN_PIPE
    except (Exception, KeyboardInterrupt) as error:
        if args.traceback:
            raise
        status, message = process.explained(error)
        process.complain(message)
        return status


def dispatch(argv: Sequence[str] | None) -> int:
    process.open_streams()
    owns_process = argv is None and threading.current_thread() is threading.main_thread()
    try:
        with process.interruptible() if owns_process else nullcontext():
            return _run(parser().parse_args(argv))
    except BrokenPipeError:  # from --help; argparse ignores it itself from Python 3.11 on
        return 0
    finally:
        process.drain_streams()
