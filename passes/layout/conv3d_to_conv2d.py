"""Rewrites a 3D convolution as a 2D one, with the depth in the batch and the depth taps in the channels."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rewriter.pass_api import (
    Candidate,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    emit_convolution,
    operators,
)
from rewriter.pass_api.internal import ConvolutionPass, Offers, Size

from ..common.pointwise import follower
from ..common.polyphase import output_length, with_explicit_pads

_MOST_TAPS = 64


class Conv3dToConv2d(ConvolutionPass):
    """The DLA has no 3D convolution, and old TensorRT releases run it without the Tensor Cores. The depth moves into
    the batch, and the slices that the kernel spans are stacked in the channels, so the input is copied once for each.
    """

    summary = "Rewrite Conv3d as Conv2d, for the DLA and for old TensorRT releases"
    traits = Traits(repairs=("dla-conv3d",), proven_on=(), doubt="it loses on current GPUs")
    example = Example(
        "float[1,8,4,16,16] x",
        before="y = Conv(x, float[16,8,2,3,3])",
        after="... g = Concat<axis=3>(c, f); h = Reshape(g, [3,16,16,16]); i = Conv(h, float[16,16,3,3]) ...",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return len(conv.axes) == 3 and not conv.transposed

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        if conv.kernel[0] > _MOST_TAPS:
            raise Refused("too-large", f"{conv}: the input would be copied once for each depth tap")
        yield Candidate([node], partial(_build, node, conv), f"{conv} as a 2D convolution")


def _build(node: Node, conv: Convolution, edit: Edit) -> None:
    depth, leading = conv.axes[0], list[Size]()

    def stack(data: str) -> str:
        data = edit.pad(with_explicit_pads(edit, data, conv)[0], {2: (depth.begin, depth.end)}, 5)
        batch, _, length, height, width = edit.sizes(data, 5)
        planes = output_length(replace(depth, begin=0, end=0), length)
        leading.extend((batch, planes))
        taps = []
        for start in range(0, depth.span, depth.dilation):
            tap = edit.slice(data, {2: (start, length - (depth.span - 1 - start))}, depth.stride)
            taps.append(edit.with_axes("Unsqueeze", edit.transpose(tap, [0, 2, 1, 3, 4]), [3]))
        stacked = taps[0] if len(taps) == 1 else edit.op("Concat", *taps, axis=3)
        return edit.reshape(stacked, [batch * planes, conv.inputs * depth.kernel, height, width])

    data = edit.beneath_quantizers(node.inputs[0], stack)
    flat = replace(conv, inputs=conv.inputs * depth.kernel, axes=tuple(replace(a, same="") for a in conv.axes[1:]))
    result = emit_convolution(edit, node, flat, data, lambda array: array.reshape(conv.outputs, -1, *flat.kernel))
    name = node.outputs[0]
    while (reader := follower(edit.graph, name)) and reader.op in operators.UNARY | operators.QUANTIZERS:
        result, name = edit.clone(reader, [result, *reader.inputs[1:]])[0], reader.outputs[0]
    result = edit.reshape(result, [*leading, *edit.sizes(result)[1:]])
    edit.replace(name, edit.requantized(name, edit.transpose(result, [0, 2, 1, 3, 4])))
