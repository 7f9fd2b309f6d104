"""Lays a 1D convolution's length out in rows, so that taps that were far apart are neighbours in a column."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from rewriter.pass_api import (
    Axis,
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
)
from rewriter.pass_api.internal import ConvolutionPass, Dim, Offers

from ..common.marks import FOLDED
from ..common.polyphase import output_length, resized
from ..common.tensors import is_dequantized
from ..common.traits import only_on_rtx

_FAR = 32  # the span of a kernel, up to which no engine minds its dilation


class FoldDilation(ConvolutionPass):
    """A 1D kernel that spans more than 32 positions misses TensorRT's fastest kernels. With the signal laid out in
    rows, its weights are close together in a column. The reshapes move no data, unless the length must be padded to
    whole rows.

    Refusals:
        uneven-padding: The pads and the dilation have no common factor.
    """

    summary = "Reshape a 1D convolution with a wide dilation into a 2D one with a narrow dilation"
    traits = only_on_rtx(Traits(least_gain_us=3))  # on small layers it loses as often as it wins
    traits_by_kind = MappingProxyType({"1d": replace(traits, marks=(FOLDED,))})
    example = Example(
        "float[1,64,1024] x",
        before="y = Conv<dilations=[12], pads=[36,36]>(x, float[64,64,7])",
        after="""a = Reshape(x, [1,64,256,4]); b = Conv<dilations=[3,1], pads=[9,0,9,0]>(a, float[64,64,7,1])
                 y = Reshape(b, [1,64,1024])""",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        first, *others = conv.axes
        dilated = first.dilation > 1 and first.span > _FAR and first.stride == 1
        return dilated and not conv.transposed and others in ([], [Axis()])

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        axis, shape = conv.axes[0], graph.info(node.inputs[0]).shape
        if len(conv.axes) > 1 and (shape is None or shape[3] != 1):
            return
        if is_dequantized(graph, *node.inputs[:2]):
            raise Refused("quantization-would-change", f"{conv}: a reshape would part it from its quantizer")
        if (most := math.gcd(axis.dilation, axis.begin, axis.end)) == 1:
            raise Refused("uneven-padding", f"{conv}: its pads have no factor in common with its dilation")
        for factor in _factors(most, shape[2] if shape else None):
            build, summary = partial(_build, node, conv, factor), f"fold the dilation of {conv} by {factor}"
            yield Candidate([node], build, summary, {"factor": factor}, f"{len(conv.axes)}d")


def _factors(most: int, length: Dim | None) -> list[int]:
    """The longest short row that divides the length, and so needs no padding, and the longest row of all."""
    if length is None:
        return [most]
    dividing = [n for n in range(2, min(most, _FAR) + 1) if most % n == 0 and length % n == 0]
    return list(dict.fromkeys([*dividing[-1:], most]))


def _build(node: Node, conv: Convolution, factor: int, edit: Edit) -> None:
    axis = conv.axes[0]
    batch, _, length, *unit = edit.sizes(node.inputs[0], len(conv.axes) + 2)
    rows = (length + factor - 1) // factor
    data = resized(edit, node.inputs[0], [rows * factor, *unit], [factor - 1] * len(conv.axes))
    data = edit.reshape(data, [batch, conv.inputs, rows, factor])
    column = Axis(axis.kernel, 1, axis.dilation // factor, axis.begin // factor, axis.end // factor)
    folded = replace(conv, axes=(column, Axis()))
    result = emit_convolution(edit, node, folded, data, lambda array: array.reshape(*array.shape[:3], 1))
    result = edit.reshape(result, [batch, conv.outputs, output_length(column, rows) * factor, *unit])
    edit.replace(node.outputs[0], edit.slice(result, {2: (0, output_length(axis, length))}))
