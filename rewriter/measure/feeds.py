"""The data that engines are timed on, and the comparison of what they return."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rewriter.graph.feeds import read_inputs
from rewriter.graph.tensors import Array, Shape
from rewriter.measure.jobs import Job

_SMALLEST_SCALE = 1e-3


def matching(feeds: Sequence[Mapping[str, Array]], shapes: Mapping[str, Shape]) -> Mapping[str, Array]:
    """The first of the user's feeds that has these shapes; empty if none has."""
    fits = (feed for feed in feeds if all(tuple(shapes.get(name, a.shape)) == a.shape for name, a in feed.items()))
    return next(fits, {})


def feeds_of(job: Job) -> list[Mapping[str, Array]]:
    """The user's data for each of the job's sets of shapes."""
    given = [] if job.inputs is None else read_inputs(job.inputs)
    return [matching(given, shapes) for shapes in job.shapes]


def generated(name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """The same data for every model with this input. Zeros would flatter a GPU, which clocks higher on them."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if dtype.kind in "biu":
        return np.asarray(random.integers(0, 2, shape, np.uint8)).astype(dtype)
    return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype, copy=False)


def mismatch(reference: Mapping[str, Array], other: Mapping[str, Array]) -> float | None:
    """The largest relative L2 error of any output, where the reference is finite; None if nothing can be compared.

    An output in which the reference has a NaN is left out: the data made it overflow, and a rewrite may spread that.
    """
    if {name: a.shape for name, a in reference.items()} != {name: a.shape for name, a in other.items()}:
        return math.inf
    errors = []
    for name, array in reference.items():
        expected = array.astype(np.float64).ravel()
        if np.isnan(expected).any():
            continue
        actual, finite = other[name].astype(np.float64).ravel(), np.isfinite(expected)
        if not finite.all():
            expected, actual = expected[finite], actual[finite]
        if expected.size:
            distance, scale = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
            # Against zeros, the root mean square. Far below 1, FP16 loses digits and only noise would be compared.
            scale = max(scale, _SMALLEST_SCALE * math.sqrt(expected.size)) if scale else math.sqrt(expected.size)
            errors.append(distance / scale if math.isfinite(distance) else math.inf)
    return max(errors, default=None)
