"""Takes padding that the DLA does not accept out of a convolution."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rewriter.pass_api import (
    DLAS,
    Axis,
    Candidate,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Traits,
    emit_convolution,
)
from rewriter.pass_api.internal import ConvolutionPass, Offers

from ..common.tensors import overpadded, require_fixed_pads
from .dilation import spread


class MovePads(ConvolutionPass):
    """The DLA takes padding of at most 31, and smaller than the kernel, which rules out most dilated convolutions.
    Zeros in or around the kernel make it large enough, unless that makes over 9 times the work and over 65,536 weights.
    Otherwise a Pad node takes the padding.
    """

    summary = "Move padding beyond the DLA's limit into a Pad node, or fill a dilated kernel until it covers it"
    targets = DLAS
    traits = Traits(repairs=("dla-pad",))
    example = Example(
        "float[1,16,32,32] x",
        before="y = Conv<dilations=[4,4], pads=[4,4,4,4]>(x, float[16,16,3,3])",
        after="a = Pad(x, [0,0,4,4,0,0,4,4]); y = Conv<dilations=[4,4]>(a, float[16,16,3,3])",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return not conv.transposed and any(overpadded(axis, context.target.dla_limits["pad"]) for axis in conv.axes)

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        require_fixed_pads(conv)
        limit = context.target.dla_limits["pad"]
        yield Candidate([node], partial(_pad, node, conv, limit), f"pad ahead of {conv}", {"form": "pad"})
        axes = tuple(replace(a, kernel=a.span, dilation=1) if overpadded(a, limit) else a for a in conv.axes)
        filled, grown = replace(conv, axes=axes), replace(conv, axes=tuple(map(_grown, axes)))
        if self.wants(grown, context) or max(grown.kernel) > context.target.dla_limits["kernel"]:
            return
        if self.wants(filled, context):
            summary, form = f"surround the kernel of {conv} with zeros", "grow"
        else:
            summary, form = f"fill the dilated kernel of {conv} with zeros", "fill"
        yield Candidate([node], partial(_fill, node, conv, grown), summary, {"form": form})


def _grown(axis: Axis) -> Axis:
    """A tap of zero at one end of the kernel takes one more of padding there, and allows one more at both ends."""
    first, last = max(axis.end - axis.kernel + 1, 0), max(axis.begin - axis.kernel + 1, 0)
    return replace(axis, kernel=axis.kernel + first + last, begin=axis.begin + first, end=axis.end + last)


def _pad(node: Node, conv: Convolution, limit: int, edit: Edit) -> None:
    amounts = {i + 2: (axis.begin, axis.end) for i, axis in enumerate(conv.axes) if overpadded(axis, limit)}
    axes = tuple(replace(axis, begin=0, end=0) if i + 2 in amounts else axis for i, axis in enumerate(conv.axes))
    data = edit.beneath_quantizers(node.inputs[0], lambda name: edit.pad(name, amounts, len(axes) + 2))
    edit.replace(
        node.outputs[0], edit.clone(node, [data, *node.inputs[1:]], **replace(conv, axes=axes).attributes())[0]
    )


def _fill(node: Node, conv: Convolution, filled: Convolution, edit: Edit) -> None:
    weights = partial(spread, old=conv.axes, new=filled.axes)
    edit.replace(node.outputs[0], emit_convolution(edit, node, filled, node.inputs[0], weights))
