"""Runs the convolution that follows a nearest Resize at the low resolution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rewriter.pass_api import Context, Example, Graph, Node, Refused, Traits, arguments, operators
from rewriter.pass_api.internal import NodePass, Offers

from ..common.marks import FOLDED, UNSHUFFLED
from ..common.refold import Layout
from ..common.resizes import repeats, whole_scales
from .stages import Block
from .upsampling import into_next_layer, next_layer

_LARGEST_SCALE = 8


class FoldResize(NodePass):
    """A nearest Resize by whole scales only repeats pixels, so the Conv after it can read the small tensor with its
    weights summed. It becomes a ConvTranspose or, ahead of a layer with few outputs, a Conv that computes a block of
    pixels in its channels. Activations may lie between, but nothing else may read the Resize. Quantized weights cannot
    be summed, and are refused.

    Refusals:
        not-whole-scales: The scales are not constant whole numbers up to 8, or they resize the batch or the channels.
        uneven-resize: The Resize does not repeat every pixel alike, as with `align_corners`.
        grouped: The channels that hold a block of pixels would cross the layer's groups.
        uneven-stride: The layer's stride and the block of pixels lead to no whole stride.
    """

    summary = "Merge a nearest Resize into the convolution that follows, which then reads the low resolution"
    traits = Traits(least_gain_us=3, marks=(FOLDED, UNSHUFFLED))
    ops = operators.RESIZES
    example = Example(
        "float[1,64,16,16] x",
        before='a = Resize(x, "", [1.0,1.0,2.0,2.0]); y = Conv<pads=[1,1,1,1]>(a, float[64,64,3,3])',
        after="y = ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(x, float[64,64,4,4])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if node.attribute("mode", "nearest") != "nearest" or not (found := next_layer(graph, node.outputs[0])):
            return ()
        resizing = arguments.resizing(graph, node, len(found.conv.axes) + 2)
        scales = _scales(graph, node, resizing)
        if scales is None:
            why = f"it does not enlarge the spatial axes by constant whole scales of at most {_LARGEST_SCALE}"
            raise Refused("not-whole-scales", why)
        if not all(repeats(resizing, scale) for scale in scales):
            raise Refused("uneven-resize", "its grid and rounding do not repeat every pixel alike")
        layout = Layout(np.broadcast_to(np.arange(found.conv.inputs), (*scales, found.conv.inputs)))
        return into_next_layer(graph, [node], node.inputs[0], layout, found, f"the Resize '{node.name}'")


def _scales(graph: Graph, node: Node, resizing: arguments.Resizing) -> Block | None:
    """The scales of the spatial axes, if they are whole and the other axes keep their sizes."""
    scales: Sequence[float] = (whole_scales(graph, node) if resizing.by == "sizes" else resizing.scales) or ()
    whole = [int(scale) for scale in scales if scale in range(1, _LARGEST_SCALE + 1)]
    return tuple(whole[2:]) if len(whole) == len(scales) and whole[:2] == [1, 1] and max(whole) > 1 else None
