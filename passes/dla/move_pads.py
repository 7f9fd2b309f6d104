"""Takes padding that the DLA does not accept out of a convolution."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from types import MappingProxyType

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

from ..common.builds import copy_on, replacing
from ..common.marks import PARTIAL_SUM, PLACED
from ..common.tensors import overpadded, require_fixed_pads
from .dilation import spread
from .padding import Padder, is_plain_map, padded_by_copies
from .taps import TAPS, count_pieces, tap_splits

_MOST_PIECES = 9  # with more taps, padding the input once takes fewer layers


class MovePads(ConvolutionPass):
    """The DLA takes padding of at most 31, and smaller than the kernel, which rules out most dilated convolutions.
    Zeros in or around the kernel make it large enough, unless that makes over 9 times the work and over 65,536 weights.
    Otherwise the padding goes ahead of the layer, into a Pad node or the convolutions of `lower-pads`. A dilated kernel
    of up to 9 taps can also be split as by `split-dilation`, which needs little of the DLA's buffer.
    """

    summary = "Move padding beyond the DLA's limit into a Pad node, or fill a dilated kernel until it covers it"
    targets = DLAS
    traits = Traits(repairs=("dla-pad",), marks=(PLACED,))
    traits_by_kind = MappingProxyType({TAPS: replace(traits, partial_sums=True, marks=(PLACED, PARTIAL_SUM))})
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
        build = partial(_pad, node, conv, limit, partial(Edit.pad, rank=len(conv.axes) + 2))
        yield Candidate([node], build, f"pad ahead of {conv}", {"form": "pad"})
        yield from self._with_zeros(node, conv, context)
        if not is_plain_map(graph, node):
            return
        build = partial(_pad, node, conv, limit, partial(padded_by_copies, context.target))
        yield Candidate([node], build, f"pad ahead of {conv}, with no Pad", {"form": "copies"})
        split = [overpadded(axis, limit) for axis in conv.axes]
        is_dilated = all(axis.span > axis.kernel for axis in conv.axes if overpadded(axis, limit))
        if is_dilated and 0 < count_pieces(graph, node, conv, split) <= _MOST_PIECES:
            yield from tap_splits(graph, node, conv, split, context.target)

    def _with_zeros(self, node: Node, conv: Convolution, context: Context) -> Offers:
        limit = context.target.dla_limits["pad"]
        axes = tuple(replace(a, kernel=a.span, dilation=1) if overpadded(a, limit) else a for a in conv.axes)
        filled, grown = replace(conv, axes=axes), replace(conv, axes=tuple(map(_grown, axes)))
        if self.wants(grown, context) or max(grown.kernel) > context.target.dla_limits["kernel"]:
            return
        if self.wants(filled, context):
            summary, form = f"surround the kernel of {conv} with zeros", "grow"
        else:
            summary, form = f"fill the dilated kernel of {conv} with zeros", "fill"
        build = replacing(node, emit_convolution, grown, node.inputs[0], partial(spread, old=conv.axes, new=grown.axes))
        yield Candidate([node], build, summary, {"form": form})


def _grown(axis: Axis) -> Axis:
    """A tap of zero at one end of the kernel takes one more of padding there, and allows one more at both ends."""
    first, last = max(axis.end - axis.kernel + 1, 0), max(axis.begin - axis.kernel + 1, 0)
    return replace(axis, kernel=axis.kernel + first + last, begin=axis.begin + first, end=axis.end + last)


def _pad(node: Node, conv: Convolution, limit: int, pad: Padder, edit: Edit) -> None:
    amounts = {i + 2: (axis.begin, axis.end) for i, axis in enumerate(conv.axes) if overpadded(axis, limit)}
    axes = tuple(replace(axis, begin=0, end=0) if i + 2 in amounts else axis for i, axis in enumerate(conv.axes))
    data = edit.beneath_quantizers(node.inputs[0], lambda name: pad(edit, name, amounts))
    edit.replace(node.outputs[0], copy_on(edit, node, data, **replace(conv, axes=axes).attributes()))
