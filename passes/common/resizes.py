"""What the sizes, the grid and the rounding of a Resize amount to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from rewriter.pass_api import Edit, Graph, Node, arguments
from rewriter.pass_api.internal import quotient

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


def whole_scales(graph: Graph, node: Node) -> list[int] | None:
    """For a Resize by sizes, the whole number by which each axis grows, if there is one for every input."""
    before, after = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
    if not before or not after or not arguments.resizing(graph, node).is_plain:
        return None
    ratios = [quotient(new, old) for old, new in zip(before, after, strict=True)]
    scales = [ratio for ratio in ratios if isinstance(ratio, int) and ratio > 0]
    return scales if len(scales) == len(ratios) else None


def by_scales(edit: Edit, node: Node, data: str, scales: Sequence[int]) -> str:
    """A copy of a Resize by sizes that reads `data`, with a scale for each axis."""
    # The two grids differ only on an output axis of length 1, whose input has that length too.
    is_pytorch = arguments.resizing(edit, node).grid == "pytorch_half_pixel"
    changes = {"coordinate_transformation_mode": "half_pixel"} if is_pytorch else {}
    inputs = [data, node.inputs[1], edit.store(np.array(scales, np.float32))]
    return edit.clone(node, inputs, "Resize", axes=None, **changes)[0]
