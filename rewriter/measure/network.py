"""What TensorRT's parser makes of a model. Needs TensorRT but, with TensorRT for RTX, no GPU."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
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


def _summaries(engine: str, paths: list[Path]) -> list[ParseSummary] | None:
    summaries: list[ParseSummary] = []
    while len(summaries) < len(paths):
        with closing(Worker("rewriter.measure.parser", engine)) as worker:
            try:
                worker.receive(START_SECONDS)
            except WorkerLostError:
                return None
            try:
                for path in paths[len(summaries) :]:
                    worker.send("parse", path)
                    error, reshapes = worker.receive(_PARSE_SECONDS)[1]
                    summaries.append(ParseSummary(error is None, error, reshapes, engine))
            except WorkerLostError as crash:
                summaries.append(ParseSummary(False, str(crash), None, engine))
    return summaries


def parse_summary(paths: Iterable[PathLike]) -> list[ParseSummary] | None:
    """One summary for each file; None if no TensorRT is installed that starts on this machine."""
    files = [Path(path).absolute() for path in paths]
    return next((found for engine in installed_engines() if (found := _summaries(engine, files)) is not None), None)
