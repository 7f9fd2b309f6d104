"""The command line. Heavy packages are imported only once a command runs."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence

from rewriter.commands import bench, check, optimize, passes, verify
from rewriter.errors import RewriterError, brief
from rewriter.report.terminal import plain
from rewriter.version import __version__

_COMMANDS = {
    "optimize": (optimize, "rewrite a model, verify the result and write it"),
    "check": (check, "list what could be improved, changing nothing"),
    "verify": (verify, "test whether two models are equivalent"),
    "bench": (bench, "time a model with TensorRT, or the speedup of a second one over it"),
    "passes": (passes, "list the installed passes"),
}
_STATUSES = (
    "exit status: 0 success; 1 findings, or the models differ; 2 bad usage or input; 3 could not verify or measure"
)


def build_parser() -> argparse.ArgumentParser:
    description = "Exact, verified rewrites that make ONNX models faster under TensorRT."
    parser = argparse.ArgumentParser(prog="trt-rewriter", description=description, epilog=_STATUSES, allow_abbrev=False)
    parser.add_argument(
        "--version", action="version", version=f"trt-rewriter {__version__}", help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, epilog=_STATUSES, allow_abbrev=False)
        module.configure(command)
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def _run(args: argparse.Namespace) -> int:
    try:
        status: int = _COMMANDS[args.command][0].run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Exception, KeyboardInterrupt) as error:
        if args.traceback:
            raise
        if isinstance(error, RewriterError):
            status, message = error.status, str(error)
        elif isinstance(error, KeyboardInterrupt):
            status, message = 130, "interrupted"
        elif isinstance(error, MemoryError | OSError):
            status, message = 2, brief(error) if isinstance(error, OSError) else "out of memory"
        else:
            status, message = 2, f"internal error, {type(error).__name__}: {brief(error)}; --traceback shows where"
        print(f"trt-rewriter: error: {plain(message)}", file=sys.stderr)
        return status


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    return _run(args)
