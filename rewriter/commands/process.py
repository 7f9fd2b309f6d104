"""The command as a process: its standard streams, its signals, and how it reports an error."""

from __future__ import annotations

import _thread
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from rewriter.errors import RewriterError, brief
from rewriter.report.terminal import plain

_RETRY_SECONDS = 0.05


def open_streams() -> None:
    """A stream that the caller closed discards what it is given, so that no file of ours takes its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode, errors="backslashreplace")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def drain_streams() -> None:
    """Drop output that cannot be delivered; Python would try again at exit, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _import_depth(frame: FrameType | None) -> int:
    return sum(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame))


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C and SIGTERM raise KeyboardInterrupt, so that temporary files are removed.

    Inside an import they wait: extension modules turn the exception into an ImportError, or abort.
    """
    usual_depth = _import_depth(sys._getframe())  # noqa: SLF001

    def interrupt(number: int, frame: FrameType | None) -> None:
        if _import_depth(frame) <= usual_depth:
            raise KeyboardInterrupt
        retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, [number])
        retry.daemon = True
        retry.start()

    heeded = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def complain(message: str) -> None:
    with suppress(OSError):
        print(f"trt-rewriter: error: {plain(message)}", file=sys.stderr)


def explained(error: BaseException) -> tuple[int, str]:
    """The exit status and the message for an error."""
    if isinstance(error, RewriterError):
        return error.status, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted"
    if isinstance(error, MemoryError):
        return 2, "out of memory"
    if isinstance(error, OSError):
        return 2, brief(error)
    return 2, f"internal error, {type(error).__name__}: {brief(error)}; --traceback shows where"
