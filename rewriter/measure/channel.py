"""A worker's end of the pipes to its parent."""

from __future__ import annotations

import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rewriter.errors import MeasureError, brief
from rewriter.measure.process import LOG

_ERROR = re.compile(r"\[E\] (.*)")
# TensorRT goes on after these: 8.6's about a timing cache from disk, and those of TensorRT for RTX without a GPU.
_BESIDE_THE_POINT = re.compile("cache|catchCudaError", re.IGNORECASE)


class Channel:
    """Takes over standard input and output; whatever a library prints from then on goes to the log."""

    def __init__(self) -> None:
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def send(self, kind: str, value: object = None) -> None:
        self._replies.write(pickle.dumps((kind, value)))
        self._replies.flush()

    def receive(self) -> tuple[str, Any]:
        kind, value = pickle.load(self._requests)
        return kind, value

    @contextmanager
    def gpu(self, exclusive: bool) -> Iterator[None]:
        """Wait for the right to launch kernels, alone or beside other workers. Leave none running at the end."""
        self.send("acquire", exclusive)
        self.receive()
        yield
        self.send("release")


def serve(main: Callable[[Channel], None]) -> None:
    """Run a worker until its parent leaves or it cannot go on."""
    if sys.platform != "win32":
        # Ctrl-C is for the parent. If that is killed, the system ends this orphaned group even while it is paused.
        os.setpgid(0, 0)
    channel = Channel()
    try:
        main(channel)
    except Exception as error:
        with suppress(OSError):
            channel.send("fatal", brief(error))
    os._exit(0)  # destructors can hang on a broken CUDA context


def logged_errors(start: int) -> list[str]:
    """TensorRT's errors from a place in the log on."""
    with open(LOG, "rb") as log:
        log.seek(start)
        logged = _ERROR.findall(log.read().decode(errors="replace"))
    return [line for line in logged if not _BESIDE_THE_POINT.search(line)] or logged


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure into a MeasureError with the cause, which TensorRT logs and does not raise."""
    start = os.path.getsize(LOG)
    try:
        yield
    except Exception as error:
        logged = logged_errors(start)
        cause = Exception(f"{brief(error).split('. ')[0]}: {logged[0]}") if logged else error
        raise MeasureError(brief(cause)) from error
