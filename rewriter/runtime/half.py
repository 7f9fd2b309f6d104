"""Runs a model and its rewrite in true half precision, and holds both against the model in FP32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
from onnx import TensorProto

from rewriter.graph.feeds import Feed
from rewriter.graph.model import Model
from rewriter.graph.tensors import Array
from rewriter.runtime.rounding import all_in_half
from rewriter.runtime.runner import BareRunner, RunError

_MUCH, _MUCH_OF_FEW = 4, 32  # times the original's error, which in a few elements may be small by chance
_COARSER_IN_BF16 = 8
# Borders, where padding makes large values of an offset, would rule a mean. So would a few values that tip over a step.
_QUANTILES = (0.5, 0.95)
# A filter that removes an offset of 1,000 leaves about a thousandth of the typical size. Random taps seldom do.
_CANCELLED, _MANY = 0.003, 0.1  # a share of the typical size, and the share of the elements that must be below it
_MOST_SAMPLED = 2**18  # elements that a quantile is taken of
_FEW = 16  # elements
_LEAST = float(np.finfo(np.float16).smallest_subnormal)


def _sampled(*magnitudes: Array) -> Array:
    """A row for each array, without the elements that are zero in all, as padded channels are."""
    size = magnitudes[0].size
    places = np.random.default_rng(0).integers(size, size=_MOST_SAMPLED) if size > _MOST_SAMPLED else slice(None)
    rows = np.array([each.reshape(-1)[places] for each in magnitudes])
    counts = rows.any(0)
    return rows if counts.all() else np.compress(counts, rows, axis=1)


def _quantiles(rows: Array, shares: Sequence[float]) -> Array:
    """A column for each share. `np.quantile` would import `numpy.ma`, which takes as long as a small trial."""
    places = np.multiply(shares, rows.shape[1] - 1)
    floors, ceilings = np.floor(places).astype(int), np.ceil(places).astype(int)
    bits = rows.view(f"u{rows.itemsize}")  # magnitudes are in the order of their bits, which compare faster
    ordered = np.partition(bits, [*floors, *ceilings]).view(rows.dtype)
    below, above = ordered[:, floors], ordered[:, ceilings]
    between: Array = below + (above - below) * (places % 1)
    return between


def _overall(*magnitudes: Array) -> Iterator[Array]:
    """A row for each array, of its quantiles. Then its median where the first is far below its typical size.

    There an offset has cancelled. No size counts as less than a thousandth of the typical one.
    """
    rows = _sampled(*magnitudes)
    if not rows.size:
        return
    quantiles = _quantiles(rows, _QUANTILES)
    typical = quantiles[0, -1]
    cancelled = np.compress(rows[0] < _CANCELLED * typical, rows, axis=1)
    if cancelled.shape[1] >= max(_FEW, _MANY * rows.shape[1]):
        quantiles = np.hstack([quantiles, _quantiles(cancelled, (0.5,))])
    quantiles[0] = np.maximum(quantiles[0], 1e-3 * typical)
    yield quantiles


def _by_channel(*magnitudes: Array) -> Iterator[Array]:
    """The same with the mean of each channel, where channels come first and where they come last."""
    shape = magnitudes[0].shape
    for axis in {1, len(shape) - 1} if len(shape) > 1 else ():
        if magnitudes[0].size >= _FEW * shape[axis] or len(shape) == 2:
            others = tuple(other for other in range(len(shape)) if other != axis)
            yield np.array([each.mean(others, np.float64) for each in magnitudes])


class Rehearsal:
    """`harmless` is a relative error in FP16 that never counts.

    Raises RunError if either model cannot be run, or if their outputs differ in shape.
    """

    def __init__(self, before: Model, after: Model, cleanup: ExitStack, harmless: float) -> None:
        self._after, self._cleanup = after, cleanup
        self._exact = BareRunner(before, cleanup, wide=True)
        self._halves = [BareRunner(model, cleanup, rounding=all_in_half) for model in (before, after)]
        types = {info.dtype for info in before.graph.infos.values()}
        self._harmless = harmless * (_COARSER_IN_BF16 if TensorProto.BFLOAT16 in types else 1)
        self._is_half = not types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16))
        self.peak = 0.0  # the largest output of the original on the last feed; infinite if FP16 could not hold it

    def harm(self, feed: Feed, by_channel: bool = False) -> str | None:
        """How the rewrite is much worse than the original on this feed, if it is."""
        feed = {name: v.astype(np.float16).astype(v.dtype) if v.dtype.kind == "f" else v for name, v in feed.items()}
        exact, before, after = (run(feed) for run in (self._exact, *self._halves))
        self.peak = 0.0
        for name, value in exact.items():
            if not value.size or not value.shape == before[name].shape == after[name].shape:
                raise RunError(f"'{name}' is empty, or has another shape")
            if value.dtype.kind == "f" and (found := self._harm(value, before[name], after[name], by_channel)):
                return found
        return None

    def _harm(self, exact: Array, before: Array, after: Array, by_channel: bool) -> str | None:
        counts = np.isfinite(exact)
        if not counts.all():
            exact, before, after = (np.where(counts, each, 0) for each in (exact, before, after))
        if not np.isfinite(before).all():
            self.peak = float("inf")
            return None
        self.peak = max(self.peak, float(np.abs(before).max()))
        if not np.isfinite(after).all():
            return "it overflows where the original does not"
        magnitudes = np.abs(exact), np.abs(before - exact), np.abs(after - exact)
        much = _MUCH if exact.size >= _FEW else _MUCH_OF_FEW
        for sizes, old, new in [*_overall(*magnitudes), *(_by_channel(*magnitudes) if by_channel else ())]:
            is_worse = (new > much * old) & (new > self._harmless * sizes) & (new > _LEAST)
            if is_worse.any():
                at = int(np.argmax(np.where(is_worse, new, 0)))
                scale = max(sizes[at], _LEAST)
                return f"the relative error goes from {old[at] / scale:.2g} to {new[at] / scale:.2g}"
        return None

    def is_same_function(self, feed: Feed) -> bool:
        """Whether the two agree in FP32, but for the rounding of weights that are stored in half precision."""
        expected, actual = self._exact(feed), BareRunner(self._after, self._cleanup, wide=True)(feed)
        tolerance = 5 * self._harmless if self._is_half else 1e-3
        for name, value in expected.items():
            counts = np.isfinite(value)
            gaps = np.subtract(actual[name][counts], value[counts], dtype=np.float64)
            if not np.linalg.norm(gaps) <= tolerance * np.linalg.norm(value[counts].astype(np.float64)):
                return False
        return True
