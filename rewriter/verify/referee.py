"""Decides whether two results for one output differ by more than rounding explains."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rewriter.graph.tensors import Array
from rewriter.verify import accuracy
from rewriter.verify.precision import APPROXIMATION, Precision

UNSTABLE = 0.05  # an output that rounding noise moves by more proves nothing
_JITTERED_RUNS = 3  # one alone may happen to move the output little
_SHAKEN_PAIRS = 4  # of runs with opposite noise, so that a value on an edge crosses it
_HEADROOM = 2  # over the movement that noise caused
_HISTORY_HEADROOM = 4  # over an element's size in a few trials, which may all have been small
_BY_CHANCE = 1e-4  # share of the elements that may have been small in every trial without being a part of their own
_MANY_MORE = 20  # times
_MOST_TIPPED = 0.02  # share of the elements

# The reference's result with noise of a size and a seed; None if it has another shape then, or fails.
Noisy = Callable[[float, int], Array | None]


@dataclass(frozen=True)
class Verdict:
    error: float
    allowed: float
    is_stable: bool = True  # otherwise it shows neither agreement nor a difference

    @property
    def agrees(self) -> bool:
        return self.is_stable and self.error <= self.allowed


def _relative(distances: Array, sizes: Array, scales: Array | float) -> Array:
    return np.asarray(distances / (sizes / 2 + scales / 2) / 2)  # the whole sum can overflow, as at a mask


class History:
    """How large each element of an output has been at one shape. It tells parts apart that share all their slices."""

    def __init__(self) -> None:
        self._largest: Array = np.zeros(())
        self._count: Array = np.zeros((), np.uint8)

    def add(self, result: Array) -> None:
        sizes = np.abs(accuracy.finite_part(result))
        if sizes.shape != self._largest.shape:
            self._largest, self._count = np.zeros_like(sizes), np.zeros(sizes.shape, np.uint8)
        self._largest = np.maximum(self._largest, sizes)
        self._count = np.minimum(self._count + (sizes > 0), 2)

    def scales(self) -> Array:
        return np.where(self._count > 1, _HISTORY_HEADROOM * self._largest, np.inf)


class Referee:
    """An element's error is its difference over its size plus its scale.

    The scale starts as that of the smallest part that the element belongs to. Runs with noise raise it, up to the RMS
    of the whole output, for those elements that turn out to be computed from larger terms.
    """

    def __init__(self, expected: Array, actual: Array, precision: Precision, history: History | None) -> None:
        self.expected, self.actual, self.precision, self.history = expected, actual, precision, history
        self.distances = accuracy.distances(expected, actual)
        self.allowed = precision.tolerance
        self.pairs = 0
        is_float = accuracy.is_float(expected)
        self.sizes = np.abs(accuracy.finite_part(expected)) if is_float else np.zeros(expected.shape, np.float32)
        self.least = float(np.finfo(expected.dtype if is_float else np.float32).tiny)
        self.whole = max(accuracy.rms(self.sizes), self.least)

    @functools.cached_property
    def scales(self) -> Array:
        least = APPROXIMATION / self.precision.tolerance if self.precision.is_approximated else self.least
        scales = np.asarray(np.minimum(np.maximum(accuracy.part_scales(self.sizes), least), self.whole))
        if self.history is None:
            return scales
        own = np.asarray(np.minimum(scales, np.maximum(self.history.scales(), least)))
        beyond = _relative(self.distances, self.sizes, own) > self.precision.tolerance
        return np.where(beyond, scales, own) if np.count_nonzero(beyond) < _BY_CHANCE * beyond.size else own

    def error(self) -> float:
        return float(np.max(_relative(self.distances, self.sizes, self.scales)))

    def coarse_errors(self, distances: Array) -> Array:
        return _relative(distances, self.sizes, self.whole)

    def decide(self, shaken: Noisy, jittered: Noisy) -> Verdict:
        self._shake(shaken)
        unstable = max(UNSTABLE, _HEADROOM * self.precision.tolerance)
        for seed in range(_JITTERED_RUNS):
            if self.error() <= self.allowed or self.allowed > unstable:
                break
            noisy = jittered(self.precision.noise, seed)
            moved = math.inf if noisy is None else self._movement(noisy, unstable / _HEADROOM)
            self.allowed = max(self.allowed, _HEADROOM * moved)
            self._shake(shaken)
        if self.allowed > unstable and self._dwarfs_noise(jittered, unstable):
            return Verdict(self.error(), unstable)
        return Verdict(self.error(), self.allowed, self.allowed <= unstable)

    def _dwarfs_noise(self, jittered: Noisy, far: float) -> bool:
        """Whether many elements are far off, and by much more on average than noise moves them in any run."""
        errors = np.minimum(self.coarse_errors(self.distances), 1)
        if np.count_nonzero(errors > far) <= max(2, _MOST_TIPPED * errors.size):
            return False
        for seed in range(_JITTERED_RUNS):
            noisy = jittered(self.precision.noise, seed)
            if noisy is None:
                return False
            moved = np.minimum(self.coarse_errors(accuracy.distances(self.expected, noisy)), 1)
            if errors.mean() <= _MANY_MORE * moved.mean():
                return False
        return True

    def _movement(self, noisy: Array, far: float) -> float:
        """How far noise moved the output. A few elements that jump do not excuse a difference in many more."""
        moved = self.coarse_errors(accuracy.distances(self.expected, noisy))
        jumps = moved > far
        differing = np.count_nonzero(self.coarse_errors(self.distances) > far)
        if differing > _MANY_MORE * np.count_nonzero(jumps):
            moved = np.where(jumps, 0, moved)
        return float(moved.max())

    def _shake(self, shaken: Noisy) -> None:
        """Raise the scales, and pardon the elements that noise tips the same way, as at a tie in an ArgMax."""
        size, few = self.precision.tolerance, max(2, _MOST_TIPPED * self.expected.size)
        nearness = min(100 * size, 0.25)  # share of the jump; the noise also moves the value that it jumps to
        while self.pairs < _SHAKEN_PAIRS and self.error() > self.allowed:
            beyond = self.coarse_errors(self.distances) > self.allowed
            if np.count_nonzero(beyond) > few:
                return
            for noisy in (shaken(size, self.pairs), shaken(-size, self.pairs)):
                if noisy is not None:
                    moved = accuracy.distances(self.expected, noisy)
                    self.scales = np.maximum(self.scales, np.minimum(_HEADROOM * moved / size, self.whole))
                    tipped = beyond & (accuracy.distances(self.actual, noisy) < nearness * self.distances)
                    self.distances = np.where(tipped, 0, self.distances)
            self.pairs += 1
            if beyond.any() and self.distances[beyond].all():  # none tipped, so see first what jitter explains
                return
