"""Compares two runs' outputs in Polygraphy's comparator, with tolerances that follow the type and the scale."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from rewriter.graph.model import Model
from rewriter.graph.tensors import Array

# For each type: the error allowed, and the size of the noise that stands for another order of summation.
_PRECISIONS = {TensorProto.BFLOAT16: (3e-2, 4e-3), TensorProto.FLOAT16: (1e-2, 5e-4), TensorProto.FLOAT: (1e-4, 2e-6)}
Outputs = Mapping[str, Array]


def precision_of(model: Model) -> tuple[float, float]:
    """The tolerance and the noise of the narrowest floating-point type that the model computes in."""
    used = {graph.info(name).dtype for graph in model.scopes() for node in graph.nodes for name in node.outputs}
    return next(pair for dtype, pair in _PRECISIONS.items() if dtype in used or dtype == TensorProto.FLOAT)


def is_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(value).all() for value in outputs.values() if value.dtype.kind == "f")


def _rms(array: Array) -> float:
    return math.sqrt(float(np.mean(np.square(array, dtype=np.float64))))


def error(reference: Array, other: Array) -> float:
    """The largest difference, relative to the element's size plus the output's RMS. Other types must be equal."""
    if reference.shape != other.shape or reference.dtype != other.dtype:
        return math.inf
    if np.array_equal(reference, other):
        return 0.0
    if reference.dtype.kind != "f" or not np.isfinite(other).all():
        return math.inf
    wide = np.float64 if reference.dtype == np.float64 else np.float32
    floor = max(_rms(reference), float(np.finfo(reference.dtype).tiny))
    with np.errstate(all="ignore"):
        return float(
            np.max(np.abs(np.subtract(other, reference, dtype=wide)) / (np.abs(reference, dtype=wide) + floor))
        )


def overall_error(reference: Outputs, other: Outputs) -> float:
    """The largest relative L2 error of a floating-point output."""
    pairs = [(value, other[name]) for name, value in reference.items() if value.dtype.kind == "f" and value.size]
    if any(a.shape != b.shape or not np.isfinite(b).all() for a, b in pairs):
        return math.inf
    return max((_rms(b.astype(np.float64) - a) / max(_rms(a), 1e-30) for a, b in pairs), default=0.0)


def compare(reference: Outputs, other: Outputs, tolerances: Mapping[str, float]) -> tuple[bool, dict[str, float]]:
    """Whether every output is within its tolerance, and each one's error."""
    from polygraphy.comparator import Comparator, IterationResult, RunResults

    results, errors = RunResults(), {}
    for name, outputs in (("reference", reference), ("rewritten", other)):
        results.append((name, [IterationResult(dict(outputs), runner_name=name)]))

    def within(first: Any, second: Any) -> dict[str, bool]:
        errors.update({name: error(first[name], second[name]) if name in second else math.inf for name in first.keys()})  # noqa: SIM118
        return {name: value <= tolerances[name] for name, value in errors.items()}

    verdict = Comparator.compare_accuracy(results, compare_func=within)
    return all(map(bool, verdict)) if isinstance(verdict, list) else bool(verdict), errors
