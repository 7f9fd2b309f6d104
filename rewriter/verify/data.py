"""The data that models are compared on: its sizes and its values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rewriter.graph.dims import Dim
from rewriter.graph.feeds import Feed
from rewriter.graph.tensors import FLOATS, Info, Shape, numpy_type

# Sizes for dynamic dimensions. The first are awkward on purpose; the later ones suit models that need more.
_LENGTHS = (37, 50, 64, 96, 224, 256, 512, 576, 4001, 16000)
_TOKENS = (5, 8)  # tried first for sequences of ids, each of which a model may turn into thousands of samples
_MOST_GENERATED = 2**24
_SETTING = 8  # an input with no more elements is likely a speed or a scale, which must stay near 1 in size


def size_ladder(inputs: Mapping[str, Info]) -> Iterator[dict[str, Shape]]:
    """Shapes to try for inputs of known rank, until the model accepts two: first with distinct sizes, then alike."""
    seen: list[dict[str, Shape]] = []
    tokens = all(info.dtype not in FLOATS for info in inputs.values() if info.static is None)
    for style in ("distinct", "alike", "last"):
        for step, length in enumerate(_TOKENS * tokens + _LENGTHS):
            sizes: dict[Dim, int] = {}
            for info in inputs.values():
                for axis, dim in enumerate(info.shape or ()):
                    if not isinstance(dim, int) and dim not in sizes:
                        spacing = (32 if length % 32 == 0 else 3) * sum(size > 3 for size in sizes.values())
                        batch = axis == 0 if style != "last" else axis + 1 != info.rank
                        sizes[dim] = (1 if style == "last" else 2 + step % 2) if batch else length
                        sizes[dim] += spacing * (style == "distinct" and not batch)
            shapes = {n: tuple(d if isinstance(d, int) else sizes[d] for d in i.shape or ()) for n, i in inputs.items()}
            if shapes not in seen and (not seen or all(math.prod(s) <= _MOST_GENERATED for s in shapes.values())):
                seen.append(shapes)
                yield shapes


def generate(inputs: Mapping[str, Info], shapes: Mapping[str, Sequence[int]], kind: str, seed: int) -> Feed:
    """A feed of one kind: "signed", "wide" (large values), "positive" or "zero"."""
    random, feed = np.random.default_rng(seed), {}
    for name, info in inputs.items():
        shape, dtype = tuple(shapes[name]), numpy_type(info.dtype)
        values: Any
        if info.dtype in FLOATS and math.prod(shape) <= _SETTING and len(inputs) > 1:
            values = random.uniform(0.5, 1.5, shape) * (-1 if kind == "wide" else 1)
        elif kind == "zero":
            values = np.zeros(shape)
        elif info.dtype in FLOATS:
            values = random.standard_normal(shape, np.float32)
            values = abs(values) + 0.1 if kind == "positive" else values * (4 if kind == "wide" else 1)
            values = np.copysign(abs(values) + 0.5, values) if math.prod(shape) <= _SETTING else values
        elif dtype in (np.int8, np.uint8):
            values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        elif kind == "wide" and dtype != np.bool_:
            values = random.integers(0, 16, shape)
        else:
            values = random.integers(0, 2, shape) if len(shape) > 1 or math.prod(shape) > _SETTING else np.ones(shape)
        feed[name] = np.asarray(values).astype(dtype)
    return feed
