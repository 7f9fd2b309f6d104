"""A dilated kernel as a plain one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rewriter.pass_api import Array, Axis


def spread(array: Array, old: Sequence[Axis], new: Sequence[Axis]) -> Array:
    """Weights for the `new` axes: the old taps at their old distances, with zeros between and after them."""
    result = np.zeros((*array.shape[:2], *(axis.kernel for axis in new)), array.dtype)
    steps = (a.dilation // b.dilation for a, b in zip(old, new, strict=True))
    taps = (slice(0, (axis.kernel - 1) * step + 1, step) for axis, step in zip(old, steps, strict=True))
    result[(slice(None), slice(None), *taps)] = array
    return result
