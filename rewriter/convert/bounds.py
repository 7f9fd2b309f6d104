"""What a graph proves of its tensors' values, and which clamps a quantizer's range must therefore stand for."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from rewriter.convert.quantizers import Grid
from rewriter.graph import ranges
from rewriter.graph.node import Node
from rewriter.graph.ranges import Lookup, Range


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


# These give no negative value if they get none, though a range may not tell so where they can also give NaN.
_KEEPING_SIGNS = frozenset({"Add", "Div", "Mul", "ReduceSum", "Sum"})
_FP32_ERROR = 1e-6


def of_output(node: Node, get: Lookup) -> Range:
    """The range of the numbers in a node's first output, given those of any tensor ahead of it."""
    found = ranges.of_output(node, get)
    if node.op == "Sqrt" or (node.op in _KEEPING_SIGNS and all(get(name).low >= 0 for name in node.inputs if name)):
        return replace(found, low=max(found.low, 0))
    return found


def _rounded(value: float) -> float | None:
    """The number of two digits that a value is, if it is one."""
    near = float(f"{value:.2g}")
    return near if math.isclose(value, near, rel_tol=_FP32_ERROR) else None


def absorbed(grid: Grid, proven: Range) -> Bounds | None:
    """The Relu or Clip that a quantizer applies to a tensor, and that a symmetric scale would not.

    A range that starts at zero is a Relu. One whose width is a round number, as 6 is, was set by a Clip and not by
    calibration data, unless its step was itself chosen to be round.
    """
    width = None if _rounded(grid.step) else _rounded(grid.high - grid.low)
    if width and (proven.low < grid.low - grid.step or proven.high > grid.high + grid.step):
        return Bounds(grid.low, grid.low + width)
    if grid.low == 0 and proven.low < 0:
        return Bounds(0)
    return None
