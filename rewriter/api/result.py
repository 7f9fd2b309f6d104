"""What `optimize` returns."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from onnx import ModelProto

from rewriter.api.calibration import Cache
from rewriter.engine.plan import Plan
from rewriter.files import PathLike, require_apart
from rewriter.graph.model import Model
from rewriter.graph.save import save, to_proto
from rewriter.report.report import Report


class Result:
    """A rewritten model, with the `report` of its run and the `plan` that repeats it."""

    def __init__(
        self, rewritten: Model, report: Report, plan: Plan, kept: Mapping[Path, str], cache: Cache | None = None
    ) -> None:
        self._rewritten, self.report, self.plan = rewritten, report, plan
        self._kept, self._cache = kept, cache

    @functools.cached_property
    def model(self) -> ModelProto:
        """The rewritten model, with all its weights in memory."""
        return to_proto(self._rewritten)

    @property
    def changed(self) -> bool:
        return self._rewritten.changed

    def save(self, path: PathLike) -> list[Path]:
        """Write the rewritten model, and give the data files that must stay beside it.

        A failure leaves an existing file whole. The input's external data is never overwritten, nor is the input if
        that would cost it its INT8. A calibration cache that was asked for is written with the model.
        """
        require_apart(path, self._kept)
        with self._cache.written_with(path) if self._cache else nullcontext():
            return save(self._rewritten, path, keep=self._kept)
