"""Holds what a built engine gives against ONNX Runtime on the user's model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from rewriter.config.tolerances import Tolerances
from rewriter.graph import operators
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import show
from rewriter.graph.load import as_read
from rewriter.graph.outputs import outputs_behind, ranks_its_input
from rewriter.graph.tensors import Array
from rewriter.runtime.runner import RunError, quiet
from rewriter.text import counted
from rewriter.verify import accuracy
from rewriter.verify.models import DIFFERENT, EQUIVALENT, UNCHECKED, Comparison
from rewriter.verify.original import Original

_SMALLEST_SCALE = 1e-3  # far below 1, FP16 loses digits and only noise would be compared


def _error(expected: Array, actual: Array) -> float:
    """The relative L2 error, where the reference is finite. Of integers, the share that differs."""
    if not accuracy.is_float(expected):
        return float(np.mean(expected != actual))
    counts = np.isfinite(expected)
    distances = accuracy.distances(expected[counts], actual[counts].astype(np.float32))
    return accuracy.rms(distances) / max(accuracy.rms(expected[counts]), _SMALLEST_SCALE)


def _expected(original: Original, feeds: Sequence[Feed]) -> list[dict[str, Array]]:
    with quiet(), ExitStack() as cleanup:
        with suppress(RunError):
            return list(map(original.runner(cleanup, wide=False), feeds))
        return list(map(original.runner(cleanup, wide=True), feeds))


def compare_engine(
    original: Original, feeds: Sequence[Feed], outputs: Sequence[Mapping[str, Array]], limit: float, given: Tolerances
) -> Comparison:
    """`limit` is for the outputs that have no `given` tolerance. Rounding may swap what a TopK orders."""
    try:
        references = _expected(original, feeds)
    except RunError as error:
        return Comparison(UNCHECKED, f"ONNX Runtime cannot run the original: {error}; give real data with --inputs")
    model = as_read(original.model)
    random, ordered = outputs_behind(model, lambda op: op in operators.RANDOM), outputs_behind(model, ranks_its_input)
    errors: dict[str, tuple[float, float]] = {}

    def agrees(name: str, expected: Array, actual: Array) -> bool:
        if tolerance := given.of(name):
            found = accuracy.error_within(expected, actual, *tolerance)
        elif name in ordered:
            found = min(_error(expected, actual), _error(np.sort(expected, None), np.sort(actual, None))), limit
        else:
            found = _error(expected, actual), limit
        errors[name] = max(errors.get(name, found), found)
        return found[0] <= found[1]

    for reference, actual in zip(references, outputs, strict=True):
        compared = {name: value for name, value in reference.items() if name not in random and value.size}
        for name, value in compared.items():
            if name not in actual or actual[name].shape != value.shape:
                shape = show(actual[name].shape) if name in actual else "none"
                return Comparison(DIFFERENT, f"output '{name}' has the shape {shape}, and not {show(value.shape)}")
        plain = {name: v.astype(np.float32) if v.dtype.kind == "V" else v for name, v in actual.items()}  # BF16
        with quiet():
            accuracy.compare(compared, plain, agrees)
    if not errors:
        return Comparison(UNCHECKED, "its outputs are random or empty")
    name = max(errors, key=lambda each: errors[each][0] - errors[each][1])
    size, allowed = errors[name]
    if not size <= allowed:
        return Comparison(DIFFERENT, f"output '{name}' is off by {size:.3g}, above {allowed:g}", errors)
    worst = max(size for size, _ in errors.values())
    return Comparison(EQUIVALENT, f"the largest error on {counted(len(feeds), 'input')} is {worst:.2g}", errors)
