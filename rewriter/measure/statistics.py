"""Speedups, and how far they can be trusted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rewriter.errors import MeasureError
from rewriter.graph.tensors import Array

_RESAMPLES = 2000
_BATCH = 250  # bounds the memory for long series


@dataclass(frozen=True)
class Ratio:
    """A speedup and its 95% confidence interval."""

    value: float
    low: float
    high: float


def _resampled_medians(samples: Array, random: np.random.Generator) -> Array:
    batches = (random.choice(samples, (_BATCH, samples.size)) for _ in range(_RESAMPLES // _BATCH))
    return np.concatenate([np.median(batch, axis=1) for batch in batches])


def ratio(base_samples: Sequence[float], other_samples: Sequence[float]) -> Ratio:
    """How many times faster `other` is than `base`: the ratio of medians, with a seeded bootstrap interval."""
    sides = [np.asarray(samples, np.float64) for samples in (base_samples, other_samples)]
    if not all(side.size and np.all(np.isfinite(side) & (side > 0)) for side in sides):
        raise MeasureError("a speedup needs positive times for both models")
    random = np.random.default_rng(0)
    base, other = (_resampled_medians(side, random) for side in sides)
    low, high = np.quantile(base / other, (0.025, 0.975))
    value = float(np.median(sides[0]) / np.median(sides[1]))
    return Ratio(value, min(float(low), value), max(float(high), value))
