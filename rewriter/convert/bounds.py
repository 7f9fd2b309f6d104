"""What a graph proves of its tensors' values, and which clamps a quantizer's range must therefore stand for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rewriter.convert.quantizers import Grid
from rewriter.graph.node import Node
from rewriter.graph.ranges import MAXIMA, MEANS, MOVES
from rewriter.graph.tensors import Array


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


FIXED = {
    "HardSigmoid": Bounds(0, 1),
    "Sigmoid": Bounds(0, 1),
    "Softmax": Bounds(0, 1),
    "Tanh": Bounds(-1, 1),
}
_NEVER_NEGATIVE = frozenset({"Abs", "Exp", "Softplus", "Sqrt"})
_SUMS_OF_PRODUCTS = frozenset({"Add", "Conv", "ConvTranspose", "Div", "MatMul", "Mul", "ReduceSum", "Sum"})
_FP32_ERROR = 1e-6


def is_mixing(node: Node) -> bool:
    """Whether each element of the output is a mean of some of the first input's, and perhaps of zeros."""
    if node.op in ("Resize", "Upsample"):
        return node.attribute("mode") != "cubic" and not node.attribute("extrapolation_value")
    return node.op in MEANS


def of_constant(value: Array) -> Bounds:
    return Bounds(float(value.min()), float(value.max())) if value.size and value.dtype.kind in "iuf" else Bounds()


def _hull(parts: Sequence[Bounds]) -> Bounds:
    return Bounds(min(part.low for part in parts), max(part.high for part in parts))


def of_output(node: Node, bounds: Callable[[str], Bounds]) -> Bounds:
    """The bounds of a node's first output, given those of any tensor ahead of it."""
    if node.op in FIXED:
        return FIXED[node.op]
    if node.op in _NEVER_NEGATIVE:
        return Bounds(0)
    if node.op in MOVES or node.op in MAXIMA:
        return bounds(node.input(0))
    if is_mixing(node):
        return _hull([bounds(node.input(0)), Bounds(0, 0)])
    if node.op == "Pad":
        filler = node.attribute("value", 0.0)
        return _hull([bounds(node.input(0)), bounds(node.input(2)) if node.input(2) else Bounds(filler, filler)])
    if node.op in ("Concat", "Max", "Min"):
        return _hull([bounds(name) for name in node.inputs])
    if node.op == "Relu":
        return Bounds(0, bounds(node.input(0)).high)
    if node.op == "Clip":
        low = bounds(node.input(1)).low if node.input(1) else node.attribute("min", -math.inf)
        high = bounds(node.input(2)).high if node.input(2) else node.attribute("max", math.inf)
        return Bounds(max(low, min(bounds(node.input(0)).low, high)), high)
    if node.op in _SUMS_OF_PRODUCTS and all(bounds(name).low >= 0 for name in node.inputs if name):
        return Bounds(0)
    return Bounds()


def _rounded(value: float) -> float | None:
    """The number of two digits that a value is, if it is one."""
    near = float(f"{value:.2g}")
    return near if math.isclose(value, near, rel_tol=_FP32_ERROR) else None


def absorbed(grid: Grid, proven: Bounds) -> Bounds | None:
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
