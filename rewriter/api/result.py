"""What `optimize` returns."""

from __future__ import annotations

import functools

from onnx import ModelProto

from rewriter.engine.plan import Plan
from rewriter.files import PathLike
from rewriter.graph.model import Model
from rewriter.graph.save import save, to_proto
from rewriter.report.report import Report


class Result:
    """A rewritten model, with the `report` of its run and the `plan` that repeats it."""

    def __init__(self, rewritten: Model, report: Report, plan: Plan) -> None:
        self._rewritten, self.report, self.plan = rewritten, report, plan

    @functools.cached_property
    def model(self) -> ModelProto:
        """The rewritten model, with all its weights in memory."""
        return to_proto(self._rewritten)

    @property
    def changed(self) -> bool:
        return self._rewritten.changed

    def save(self, path: PathLike) -> None:
        """Write the rewritten model. A failure leaves an existing file whole."""
        save(self._rewritten, path)
