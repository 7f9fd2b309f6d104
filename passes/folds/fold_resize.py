"""Runs the convolution that follows a nearest Resize at the low resolution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from rewriter.pass_api import Candidate, Context, Graph, Node, Pass, Refusal, Traits, quotient

from ..common.marks import UNSHUFFLED
from ..common.refold import Layout
from ..common.traits import FOLDED
from .stages import Block
from .upsampling import into_next_layer, next_layer

_HALF = Fraction(1, 2)
# For each grid: what is added to an output's index before it is divided by the scale, and what is taken off after.
_GRIDS: dict[str, tuple[Fraction | int, Fraction | int]] = {
    "asymmetric": (0, 0),
    "half_pixel": (_HALF, _HALF),
    "half_pixel_symmetric": (_HALF, _HALF),
    "pytorch_half_pixel": (_HALF, _HALF),
    "tf_half_pixel_for_nn": (_HALF, 0),
}
_LARGEST_SCALE = 8


class FoldResize(Pass):
    summary = "Merge a nearest Resize into the convolution that follows, which then reads the low resolution"
    traits = Traits(least_gain_us=3, marks=(FOLDED, UNSHUFFLED))

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            if node.op not in ("Resize", "Upsample") or node.attribute("mode", "nearest") != "nearest":
                continue
            found = next_layer(graph, node.outputs[0])
            if found is None:
                continue
            scales = _scales(graph, node, len(found.conv.axes) + 2)
            if scales is None:
                why = f"it does not enlarge the spatial axes by constant whole scales of at most {_LARGEST_SCALE}"
                yield Refusal(node, "not-whole-scales", why)
            elif not all(_repeats(node, scale, graph.opset) for scale in scales):
                yield Refusal(node, "uneven-resize", "its grid and rounding do not repeat every pixel alike")
            else:
                layout = Layout(np.broadcast_to(np.arange(found.conv.inputs), (*scales, found.conv.inputs)))
                yield from into_next_layer(graph, [node], node.inputs[0], layout, found, f"the Resize '{node.name}'")


def _scales(graph: Graph, node: Node, rank: int) -> Block | None:
    """The scales of the spatial axes, if they are whole and the other axes keep their sizes."""
    scales: list[object] = [1] * rank
    if node.input(3):
        before, after = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
        if before is None or after is None or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            return None
        scales = [quotient(new, old) for old, new in zip(before, after, strict=True)]
    else:
        name = node.input(1 if graph.opset < 11 else 2)
        given = graph.constant(name) if name else np.array(node.attribute("scales", ()))
        axes = node.attribute("axes") or range(rank)
        if given is None or given.shape != (len(axes),):
            return None
        for axis, scale in zip(axes, given.tolist(), strict=True):
            scales[axis] = scale
    whole = [int(scale) for scale in scales if isinstance(scale, int | float) and scale in range(1, _LARGEST_SCALE + 1)]
    return tuple(whole[2:]) if len(whole) == rank and whole[:2] == [1, 1] and max(whole) > 1 else None


def _repeats(node: Node, scale: int, opset: int) -> bool:
    """Whether output `i` is input `i // scale`."""
    if opset < 11:
        return True
    grid = _GRIDS.get(node.attribute("coordinate_transformation_mode", "half_pixel"))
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
        if rounded.get(node.attribute("nearest_mode", "round_prefer_floor")) != 0:
            return False
    return True
