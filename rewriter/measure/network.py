"""What TensorRT's parser makes of a model. Needs TensorRT but, with TensorRT for RTX, no GPU."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rewriter.errors import without_folders
from rewriter.files import PathLike
from rewriter.measure.process import START_SECONDS, Worker, WorkerLostError, engines_for, for_a_worker

_PARSE_SECONDS = 300.0


@dataclass(frozen=True)
class Objection:
    """One of the parser's errors. `index` is the node's place in its graph, or -1; `node` and `op` may be empty."""

    index: int
    node: str
    op: str
    reason: str

    def __str__(self) -> str:
        if self.index < 0:
            return self.reason
        name = f"'{self.node}'" if self.node else f"number {self.index}"
        return f"{self.op or 'node'} {name}: {self.reason}"


@dataclass(frozen=True)
class ParseSummary:
    """`reshapes` counts the shuffle, squeeze and unsqueeze layers that act on activations.

    `error` is the first of the `objections`, in full. `release` is that of the `engine`.
    """

    parses: bool
    error: str | None
    reshapes: int | None
    engine: str
    objections: tuple[Objection, ...] = field(default=(), compare=False)
    release: tuple[int, int] = field(default=(0, 0), compare=False)


class _Parser:
    """Keeps a worker for as long as this process lives, since starting TensorRT takes longer than most parses."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._worker: Worker | None = None
        self._is_ready = False
        self._cannot_start = False
        self._release = (0, 0)
        self._lock = threading.RLock()
        atexit.register(self._close)

    def _close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker, self._is_ready = None, False

    def start(self) -> Worker | None:
        """The worker, which may still be loading TensorRT; None if that has failed before."""
        with self._lock:
            if self._worker is not None and self._is_ready and not self._worker.alive:
                self._close()
            if self._worker is None and not self._cannot_start:
                self._worker = Worker("rewriter.measure.parser", self._engine)
            return self._worker

    def summary(self, path: Path, plugins: Sequence[str]) -> ParseSummary | None:
        """None if TensorRT does not start."""
        with self._lock:
            worker = self.start()
            if worker is None:
                return None
            try:
                if not self._is_ready:
                    self._release = worker.receive(START_SECONDS)[1]
                    self._is_ready = True
                worker.send("parse", (os.fspath(path), tuple(plugins)))
                found, reshapes = worker.receive(_PARSE_SECONDS)[1]
            except WorkerLostError as crash:
                self._cannot_start = not self._is_ready
                self._close()
                if self._cannot_start:
                    return None
                found, reshapes = [(-1, "", "", str(crash))], None
            except BaseException:  # an answer may be left in the pipe
                self._close()
                raise
        objections = tuple(Objection(index, node, op, without_folders(why)) for index, node, op, why in found)
        error = str(objections[0]) if objections else None
        return ParseSummary(not objections, error, reshapes, self._engine, objections, self._release)


@functools.cache
def _parser(engine: str, process: int) -> _Parser:
    """A forked process gets a parser of its own."""
    return _Parser(engine)


def start_parser(target: str) -> None:
    """Let TensorRT load in the background, if it is installed."""
    for engine in engines_for(target):
        if _parser(engine, os.getpid()).start():
            return


def parse_summary(
    paths: Iterable[PathLike], plugins: Sequence[str] = (), target: str = "tensorrt"
) -> list[ParseSummary] | None:
    """One summary for each file; None if no TensorRT is installed that starts on this machine."""
    files = [Path(path).absolute() for path in paths]
    for engine in engines_for(target):
        parser = _parser(engine, os.getpid())
        found = [summary for path in files if (summary := parser.summary(path, for_a_worker(plugins)))]
        if len(found) == len(files):
            return found
    return None
