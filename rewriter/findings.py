"""Read-only findings: what `optimize` would change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rewriter import choosers, discovery, driver
from rewriter.graph.inputs import Shapes
from rewriter.graph.load import load
from rewriter.pipeline import make_context
from rewriter.report.records import Remark


def check(
    model: Any,
    *,
    target: str = "tensorrt",
    precision: str = "fp16",
    passes: Sequence[str] | None = None,
    skip: Sequence[str] = (),
    shapes: Shapes | None = None,
) -> list[Remark]:
    """The rewrites that the target's cost model would apply."""
    context, work = make_context({"target": target, "precision": precision}), load(model)
    work.assume(shapes)
    outcome = driver.run(work, discovery.select(passes, skip), context, choosers.by_cost(context.target))
    return [remark for remark in outcome.remarks if remark.kind == "applied"]
