"""What TensorRT's parser makes of a model. Needs TensorRT but, with TensorRT for RTX, no GPU."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rewriter.files import PathLike
from rewriter.measure.process import START_SECONDS, Worker, WorkerLostError, installed_engines

_PARSE_SECONDS = 300.0


@dataclass(frozen=True)
class ParseSummary:
    """`reshapes` counts the shuffle, squeeze and unsqueeze layers that act on activations."""

    parses: bool
    error: str | None
    reshapes: int | None
    engine: str


class _Parser:
    """Keeps a worker for as long as this process lives, since starting TensorRT takes longer than most parses."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._worker: Worker | None = None
        self._lock = threading.Lock()
        atexit.register(self._close)

    def _close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None

    def summary(self, path: Path) -> ParseSummary | None:
        """None if TensorRT does not start."""
        with self._lock:
            is_ready = self._worker is not None and self._worker.alive
            try:
                if self._worker is None or not is_ready:
                    self._close()
                    self._worker = Worker("rewriter.measure.parser", self._engine)
                    self._worker.receive(START_SECONDS)
                    is_ready = True
                self._worker.send("parse", path)
                error, reshapes = self._worker.receive(_PARSE_SECONDS)[1]
            except WorkerLostError as crash:
                self._close()
                return ParseSummary(False, str(crash), None, self._engine) if is_ready else None
            except BaseException:  # an answer may be left in the pipe
                self._close()
                raise
        return ParseSummary(error is None, error, reshapes, self._engine)


@functools.cache
def _parser(engine: str, process: int) -> _Parser:
    """A forked process gets a parser of its own."""
    return _Parser(engine)


def _summaries(engine: str, paths: list[Path]) -> list[ParseSummary] | None:
    summaries: list[ParseSummary] = []
    for path in paths:
        summary = _parser(engine, os.getpid()).summary(path)
        if summary is None:
            return None
        summaries.append(summary)
    return summaries


def parse_summary(paths: Iterable[PathLike]) -> list[ParseSummary] | None:
    """One summary for each file; None if no TensorRT is installed that starts on this machine."""
    files = [Path(path).absolute() for path in paths]
    return next((found for engine in installed_engines() if (found := _summaries(engine, files)) is not None), None)
