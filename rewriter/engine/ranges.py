"""Refuses computed weights that the engine's precision cannot hold."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rewriter.graph.change import Change
from rewriter.graph.draft import Refused
from rewriter.graph.node import reads_of
from rewriter.graph.ranges import FP16_LIMIT
from rewriter.graph.tensors import Array

CODE = "out-of-range"
# A filter whose largest weight is smaller than this keeps fewer than 9 of FP16's 11 bits in all its weights.
_LEAST_PEAK = float(np.finfo(np.float16).smallest_normal) / 4


def _peaks(array: Array) -> Array:
    """The largest finite magnitude of each filter. A vector or a scalar counts as one."""
    rows = np.abs(array.reshape(len(array) if array.ndim > 1 else 1, -1))
    peaks: Array = np.max(rows, axis=1, initial=0, where=np.isfinite(rows))
    return peaks.astype(np.float64)


def _extremes(arrays: Iterable[Array | None]) -> tuple[float, float]:
    """The largest magnitude in any of the arrays, and the least peak of a filter that is not all zeros."""
    highest, least = 0.0, float("inf")
    for array in arrays:
        if array is not None and array.size and array.dtype.kind == "f":
            peaks = _peaks(array)
            highest = max(highest, float(peaks.max()))
            if array.ndim > 1:
                least = min(least, float(peaks.min(initial=np.inf, where=peaks > 0)))
    return highest, least


def _before(change: Change) -> tuple[float, float]:
    names = dict.fromkeys(name for node in change.removed for name in reads_of(node))
    return _extremes(change.scope.constant(name) for name in names)


def require_range(change: Change, precision: str) -> None:
    """An INT8 engine runs some layers in FP16 too. Weights that were out of range before are the model's own matter."""
    if precision == "tf32" or not change.computed:
        return
    highest, _ = _extremes(change.constants[name] for name in change.computed)
    if highest > FP16_LIMIT and highest > _before(change)[0]:
        raise Refused(CODE, f"its new weights would reach {highest:.3g}, and overflow in FP16")


def has_faint_filters(change: Change) -> bool:
    """Whether it computes filters that lose digits in FP16. That does no harm if they were as good as zero before."""
    return _extremes(change.constants[name] for name in change.computed)[1] < _LEAST_PEAK
