"""Writes a bilinear Resize between any sizes as a 1x1 convolution for each axis."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rewriter.pass_api import DLAS, Candidate, Context, Edit, Example, Graph, Node, Refused, Traits, operators
from rewriter.pass_api.internal import Array, NodePass, Offers

from ..common.builds import replacing
from ..common.marks import FOLDED, PLACED
from ..common.tensors import has_quantizer
from .stretches import Stretch, described, is_map, is_native, plain_resizing, stretches

_GRIDS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_MOST_TERMS = 256  # for each pixel of the larger map; a 3x3 kernel on 28 channels has as many


class ResizeToConv(NodePass):
    """This takes the bilinear Resizes that `split-resize` cannot, such as 33 to 513, or 64 to 512 with `align_corners`.
    A Transpose makes the width the channels, and a convolution holds the weights of the interpolation. The height
    follows in the same way. The convolutions count towards the DLA's FLOPs. Xavier's DLA has no Transpose.

    Refusals:
        not-spatial: It resizes the batch or the channels.
        unsupported-resize: It crops, antialiases, keeps the aspect ratio, or has a rare grid.
        too-large: An axis is longer than 256 both before and after, so that it would take too much work.
    """

    summary = "Rewrite a bilinear Resize between any sizes as Transposes and 1x1 convolutions, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-resize",), marks=(PLACED, FOLDED))
    ops = operators.RESIZES
    example = Example(
        "float[1,16,6,6] x",
        before='y = Resize<mode="linear">(x, "", "", [1,16,20,20])',
        after="""a = Transpose<perm=[0,3,1,2]>(x); b = Conv(a, float[20,6,1,1]); c = Transpose<perm=[0,3,2,1]>(b)
                 d = Conv(c, float[20,6,1,1]); y = Transpose<perm=[0,2,1,3]>(d)""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        data = node.inputs[0]
        if node.attribute("mode") != "linear" or not is_map(graph, data):
            return
        if is_native(graph, node, context.target.dla_limits):
            return
        resizing = plain_resizing(graph, node)
        if resizing.grid not in _GRIDS:
            raise Refused("unsupported-resize", f"it has {resizing.grid} coordinates")
        height, width = stretches(graph, node, resizing.scales)
        changed = {axis: each for axis, each in ((3, width), (2, height)) if each.scale != 1}
        for each in changed.values():
            if min(each.before, each.after) > _MOST_TERMS:
                why = f"{each.before} to {each.after} would take over {_MOST_TERMS} multiplications for each pixel"
                raise Refused("too-large", why)
        if has_quantizer([graph.producer(data), *graph.consumers(node.outputs[0])]):
            raise Refused("quantization-would-change", "it would put a layer with no scales among Q/DQ nodes")
        if changed:
            summary = f"{described(node, height, width)} as convolutions"
            yield Candidate([node], replacing(node, _interpolated, changed, resizing.grid), summary)


def _weights(stretch: Stretch, grid: str) -> Array:
    """A row for each output, with the shares of the two inputs around it."""
    ramp, last = np.arange(stretch.after), stretch.before - 1
    if grid == "align_corners":
        places = ramp * last / max(stretch.after - 1, 1)
    elif grid == "asymmetric" or (grid == "pytorch_half_pixel" and stretch.after == 1):
        places = ramp / stretch.scale
    else:
        places = (ramp + 0.5) / stretch.scale - 0.5
    distances = np.abs(places.clip(0, last)[:, None] - np.arange(stretch.before))
    return np.asarray(np.maximum(1 - distances, 0))


def _interpolated(edit: Edit, node: Node, changed: Mapping[int, Stretch], grid: str) -> str:
    data, order = node.inputs[0], [0, 1, 2, 3]  # which axis of the input lies where
    for axis, stretch in changed.items():
        wanted = [0, axis, 1, 5 - axis]
        data, order = edit.transpose(data, [order.index(each) for each in wanted]), wanted
        weights = edit.literal(_weights(stretch, grid)[:, :, None, None], data)
        data = edit.op("Conv", data, weights, kernel_shape=[1, 1])
    return edit.transpose(data, [order.index(axis) for axis in range(4)])
