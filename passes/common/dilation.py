"""A dilated kernel as a plain one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rewriter.pass_api import Array, Axis, Refused

_MOST_GROWTH = 9  # of the weights and the arithmetic: a 3x3 kernel with a dilation of 4
_SMALL = 2**16  # weights


def spread(array: Array, old: Sequence[Axis], new: Sequence[Axis]) -> Array:
    """Weights for the `new` axes: the old taps at their old distances, with zeros between and after them."""
    shape = (*array.shape[:2], *(axis.kernel for axis in new))
    if math.prod(shape) > max(_MOST_GROWTH * array.size, _SMALL):
        raise Refused("too-large", f"zeros between its taps would make {math.prod(shape) // array.size} times the work")
    result = np.zeros(shape, array.dtype)
    steps = (a.dilation // b.dilation for a, b in zip(old, new, strict=True))
    taps = (slice(0, (axis.kernel - 1) * step + 1, step) for axis, step in zip(old, steps, strict=True))
    result[(slice(None), slice(None), *taps)] = array
    return result
