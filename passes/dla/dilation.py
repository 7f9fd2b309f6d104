"""A dilated kernel as a plain one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rewriter.pass_api import Axis, Refused
from rewriter.pass_api.internal import Array

_MOST_GROWTH = 9  # of the weights and the arithmetic: a 3x3 kernel with a dilation of 4
_SMALL = 2**16  # weights


def spread(array: Array, old: Sequence[Axis], new: Sequence[Axis]) -> Array:
    """Weights for the `new` axes: the old taps at their old distances, with zeros between and around them.

    Zeros go ahead of them only as far as the new axis pads more.
    """
    shape = (*array.shape[:2], *(axis.kernel for axis in new))
    if math.prod(shape) > max(_MOST_GROWTH * array.size, _SMALL):
        raise Refused("too-large", f"zeros between its taps would make {math.prod(shape) // array.size} times the work")
    result = np.zeros(shape, array.dtype)
    taps = []
    for before, after in zip(old, new, strict=True):
        first, step = max(after.begin - before.begin, 0), before.dilation // after.dilation
        taps.append(slice(first, first + (before.kernel - 1) * step + 1, step))
    result[(slice(None), slice(None), *taps)] = array
    return result
