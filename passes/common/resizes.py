"""What the grid and the rounding of a Resize amount to."""

from __future__ import annotations

import math
from fractions import Fraction

from rewriter.pass_api import arguments

_HALF = Fraction(1, 2)
# For each grid: what is added to an output's index before it is divided by the scale, and what is taken off after.
_GRIDS: dict[str, tuple[Fraction | int, Fraction | int]] = {
    "asymmetric": (0, 0),
    "half_pixel": (_HALF, _HALF),
    "half_pixel_symmetric": (_HALF, _HALF),
    "pytorch_half_pixel": (_HALF, _HALF),
    "tf_half_pixel_for_nn": (_HALF, 0),
}


def repeats(resizing: arguments.Resizing, scale: int) -> bool:
    """Whether output `i` of a nearest Resize is input `i // scale`."""
    grid = _GRIDS.get(resizing.grid)
    if grid is None:
        return False
    added, taken = grid
    for index in range(scale):
        source = Fraction(index + added, scale) - taken
        rounded = {
            "floor": math.floor(source),
            "ceil": math.ceil(source),
            "round_prefer_floor": math.ceil(source - _HALF),
            "round_prefer_ceil": math.floor(source + _HALF),
        }
        if rounded.get(resizing.rounding) != 0:
            return False
    return True
