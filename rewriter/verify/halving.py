"""Checks what the conversion to FP16 costs."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.convert.fp16 import to_fp16
from rewriter.errors import NotEquivalentError, UnverifiedError
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import Shapes, shape_sets
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.save import to_proto
from rewriter.verify.models import DIFFERENT, compare_models

TOLERANCE = 0.02  # relative L2 error of each output


def halved(model: Model, shapes: Shapes | None, feeds: Sequence[Feed] | None, verify: bool) -> tuple[Model, str]:
    """The model in FP16, and a sentence on what that cost."""
    source = to_proto(model)
    converted = to_fp16(source)
    if converted is source:
        return model, "--to-fp16 changed nothing: the weights are in half precision already"
    result = load(converted)
    result.references = model.references
    result.external, result.graph.changed = model.external, True
    if not verify:
        return result, "converted to FP16, which is lossy; the error was not checked"
    found = compare_models(model, result, shape_sets(model, shapes) if shapes else [], feeds or (), tolerance=TOLERANCE)
    if not found:
        kind = NotEquivalentError if found.outcome == DIFFERENT else UnverifiedError
        raise kind(f"--to-fp16 failed its check: {found.message}; drop the flag, or check on real data with --inputs")
    error = found.errors["all"][0]
    return (
        result,
        f"converted to FP16, which is lossy: the relative L2 error is {error:.2g} (at most {TOLERANCE} allowed)",
    )
