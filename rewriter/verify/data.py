"""The values that models are compared on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from rewriter.graph.feeds import Feed
from rewriter.graph.tensors import FLOATS, Array, Info, Shape, numpy_type

_SETTING = 8  # an input with no more elements is likely a speed or a scale, which must stay near 1 in size
_SPARSE, _MOST_ZEROS = 1000, 16  # one in so many elements becomes a single zero, up to so many


class Indices:
    """Deals out the indices of a table in a random order, each once before any twice. Those of `first` lead."""

    def __init__(self, length: int, first: Sequence[int]) -> None:
        leading = [row for row in dict.fromkeys([*first, length - 1, 0]) if row < length]
        order = np.random.default_rng(0).permutation(length)
        self._order = np.concatenate([np.array(leading, np.int64), order[~np.isin(order, leading)]])
        self.length, self.dealt = length, 0

    def take(self, shape: Shape) -> Array:
        places = np.arange(self.dealt, self.dealt + math.prod(shape))
        self.dealt += places.size
        return self._order[places % self.length].reshape(shape)


def _floats(random: np.random.Generator, shape: Shape, kind: str, is_alone: bool) -> Any:
    is_small = math.prod(shape) <= _SETTING
    if is_small and not is_alone:
        setting = random.uniform(0.5, 1.5, shape)
        return -setting if kind == "wide" else setting
    if kind == "zero":
        return np.zeros(shape)
    values = random.standard_normal(shape, np.float32)
    if kind == "positive":
        values = abs(values) + 0.1
    elif kind == "wide":
        means = random.standard_normal((*shape[:2], *[1] * len(shape[2:])), np.float32)
        values = values * 4 + means * 2  # so that a global pool does not average the data away
    return np.copysign(abs(values) + 0.5, values) if is_small else values


def _length_axis(shape: Shape) -> int:
    """The longest axis after the channels, unless only one before it can be a length."""
    axes = [axis for axis in range(2, len(shape)) if shape[axis] >= _SETTING] or range(len(shape))
    return max(axes, key=shape.__getitem__)


def with_gaps(feed: Feed, seed: int) -> Feed:
    """The feed with silence along a quarter of each float input's length, and with a few exact zeros elsewhere."""
    random, result = np.random.default_rng(seed), dict(feed)
    for name, value in feed.items():
        if value.size > _SETTING and helper.np_dtype_to_tensor_dtype(value.dtype) in FLOATS:
            gapped = result[name] = value.copy()
            along = np.moveaxis(gapped, _length_axis(value.shape), 0)
            along[len(along) // 2 : len(along) * 3 // 4] = 0
            ahead = along[: max(len(along) * 3 // 8, 1)]  # clear of the silence
            ahead.flat[random.integers(ahead.size, size=min(2 + value.size // _SPARSE, _MOST_ZEROS))] = 0
    return result


def _integers(random: np.random.Generator, shape: Shape, kind: str, dtype: np.dtype[Any]) -> Any:
    if kind == "zero":
        return np.zeros(shape)
    if dtype in (np.int8, np.uint8):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    if kind == "wide" and dtype != np.bool_:
        return random.integers(0, 16, shape)
    if len(shape) > 1 or math.prod(shape) > _SETTING:
        return random.integers(0, 2, shape)
    return np.ones(shape)


def generate(
    inputs: Mapping[str, Info], shapes: Mapping[str, Shape], kind: str, seed: int, indices: Mapping[str, Indices]
) -> Feed:
    """A feed of one kind: "signed", "wide" (large values), "positive", "zero" or "backward" (negative indices)."""
    random, feed = np.random.default_rng(seed), {}
    for name, info in inputs.items():
        shape, dtype = tuple(shapes[name]), numpy_type(info.dtype)
        if info.dtype in FLOATS:
            values = _floats(random, shape, kind, len(inputs) == 1)
        elif name in indices and kind != "zero":
            values = indices[name].take(shape)
            if kind == "backward" and dtype.kind == "i":
                values = values - indices[name].length
        else:
            values = _integers(random, shape, kind, dtype)
        feed[name] = np.asarray(values).astype(dtype)
    return feed
