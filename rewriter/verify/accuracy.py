"""Measures how far one array is from another, with a scale for each part of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rewriter.graph.tensors import Array

Outputs = Mapping[str, Array]
_LEAST_SLICE = 16  # elements; fewer say too little about their scale
_SMALL_PART = 0.05  # in a lossy comparison no part's scale is below this share of 1, or of the whole's if that is less


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def finite_part(array: Array) -> Array:
    """In FP32 or FP64, with zeros in place of what is not finite."""
    wide = array if array.dtype == np.float64 else array.astype(np.float32, copy=False)
    finite = np.isfinite(wide)
    return wide if finite.all() else np.where(finite, wide, 0)


def rms(array: Array) -> float:
    return math.sqrt(float(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def part_scales(values: Array) -> Array:
    """For each element, the least RMS of the slices that it lies in: one slice for each axis, and the whole."""
    squares = np.square(values, dtype=np.float64)
    least = np.full((1,) * values.ndim, np.sqrt(squares.mean()), values.dtype)
    for axis, size in enumerate(values.shape):
        if size > 1 and values.size // size >= _LEAST_SLICE:
            others = tuple(other for other in range(values.ndim) if other != axis)
            least = np.minimum(least, np.sqrt(squares.mean(others, keepdims=True)).astype(values.dtype))
    return least


def distances(reference: Array, other: Array) -> Array:
    """The absolute differences. Equal infinities and two NaNs have none; what is no number differs infinitely."""
    if not is_float(reference):
        return np.where(reference == other, 0, np.inf).astype(np.float32)
    wide = np.float64 if reference.dtype == np.float64 else np.float32
    found = np.asarray(np.abs(np.subtract(other, reference, dtype=wide)))
    if np.isfinite(found).all():
        return found
    same = (reference == other) | (np.isnan(reference) & np.isnan(other))
    return np.where(same, 0, np.where(np.isnan(found), np.inf, found))


def error_within(reference: Array, other: Array, rtol: float, atol: float) -> tuple[float, float]:
    """The error and its limit by Polygraphy's rule: an element fails only if it is beyond both tolerances."""
    if reference.dtype.kind in "iuf":
        reference, other = reference.astype(np.float64), other.astype(np.float64)
    found = distances(reference, other)
    if not rtol or not is_float(reference):
        return float(found.max()), atol
    sizes = np.maximum(np.abs(finite_part(reference)), max(atol / rtol, np.finfo(np.float64).tiny))
    return float(np.max(found / sizes)), rtol


def overall_error(reference: Array, other: Array) -> float:
    """The relative L2 error of the whole."""
    return rms(distances(reference, other)) / max(rms(finite_part(reference)), 1e-30)


def lossy_error(reference: Array, other: Array) -> float:
    """The relative L2 error of the whole or, if that is more, with each element measured against its own part."""
    values = finite_part(reference)
    least = max(_SMALL_PART * min(rms(values), 1.0), 1e-30)
    scales = np.maximum(np.maximum(part_scales(values), np.abs(values)), least)
    return max(overall_error(reference, other), rms(distances(reference, other) / scales))


def compare(reference: Outputs, other: Outputs, agrees: Callable[[str, Array, Array], bool]) -> None:
    """Put each output of two runs to `agrees`, in Polygraphy's comparator."""
    from polygraphy.comparator import Comparator, IterationResult, RunResults

    results, numeric = RunResults(), [name for name, value in reference.items() if value.dtype.kind in "biuf"]
    for side, outputs in (("reference", reference), ("rewritten", other)):
        results.append((side, [IterationResult({name: outputs[name] for name in numeric}, runner_name=side)]))

    def each_output(first: Any, second: Any) -> dict[str, bool]:
        """One verdict for all. For each output that it names, the comparator would work out statistics to log."""
        verdicts = [agrees(name, first[name], second[name]) for name in numeric]
        return {"": all(verdicts)}

    if numeric:
        Comparator.compare_accuracy(results, compare_func=each_output)
    for name in reference:
        if name not in numeric:  # the comparator takes no strings
            agrees(name, reference[name], other[name])
