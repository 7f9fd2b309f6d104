"""Moves a convolution's stride into its channels: filter banks, stems and patch embeddings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from rewriter.pass_api import Candidate, Context, Convolution, Edit, Example, Graph, Node, Refused, Traits
from rewriter.pass_api.internal import BORDER, ConvolutionPass, Offers, Size, round_up

from ..common.marks import FOLDED, UNSHUFFLED, require_unmarked
from ..common.pointwise import unfold_after_activation
from ..common.polyphase import Folded, resized, with_explicit_pads
from ..common.traits import only_on_rtx

_THIN = 32  # input channels of a group, above which a strided convolution already has a fast kernel
_WIDEST_INPUT, _WIDEST = 128, 256  # input and output channels that folding neighbouring outputs may lead to


class FoldStride(ConvolutionPass):
    """A strided layer with few input channels cannot fill the Tensor Cores, and the DLA takes no stride above 8. After
    a space-to-depth shuffle, the layer has more channels, a smaller kernel and a stride of 1. A filter with few outputs
    can also compute several neighbouring outputs at once. `gather-taps` serves the same layers with no shuffle.
    """

    summary = "Move a stride into the channels: STFTs and filter banks, waveform front ends, stems, patch embeddings"
    traits = Traits(repairs=("dla-stride",), marks=(FOLDED,))
    traits_by_kind = MappingProxyType({"stem": only_on_rtx(traits), "frame": only_on_rtx(traits)})
    example = Example(
        "float[1,1,4096] x",
        before="y = Conv<strides=[128]>(x, float[512,1,512])",
        after="a = Reshape(x, [1,32,128]); b = Transpose<perm=[0,2,1]>(a); y = Conv(b, float[512,128,4])",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return not conv.transposed and any(axis.stride > 1 for axis in conv.axes)

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        require_unmarked(node, UNSHUFFLED)
        if any(axis.begin >= axis.span for axis in conv.axes):
            raise Refused("pad-exceeds-kernel", f"{conv}: some outputs see only padding")
        found = _candidates(node, conv, (context.multiple,) if context.multiple else context.target.multiples[:3])
        source = graph.producer(node.inputs[0])
        if source and source.op == "Transpose" and BORDER in source.made_by:  # classic TensorRT would shuffle it twice
            return (replace(each, kind="frame") for each in found)
        return found


def _candidates(node: Node, conv: Convolution, multiples: Sequence[int]) -> Iterator[Candidate]:
    folded = conv.inputs * math.prod(axis.stride for axis in conv.axes)
    widths = [1]
    if conv.inputs // conv.groups <= _THIN and not conv.depthwise:
        widths += [w for w in (2, 4, 8, 16, 32, 64) if folded * w <= _WIDEST_INPUT and conv.outputs * w <= _WIDEST]
    for width in widths:
        summary = f"fold the stride of {conv} into channels"
        if width > 1:
            summary += f", {width} outputs at a time"
        for channels, multiple in _paddings(conv, folded * width, multiples):
            # Twice the outputs at a time would fit the same channels, and halve a long kernel.
            sparse = width < widths[-1] and 2 * width * max(folded, conv.outputs) <= channels
            if sparse and _kind(conv) == "filter-bank" and (width, multiple) != (1, multiples[0]):
                continue
            build = partial(_build, node, conv, width, multiple, multiples[0])
            yield Candidate([node], build, summary, {"width": width, "multiple": multiple}, _kind(conv))


def _paddings(conv: Convolution, channels: int, multiples: Sequence[int]) -> list[tuple[int, int]]:
    """Each size that the channels can be rounded up to, with the least multiple that gives it. Groups get none."""
    if conv.groups > 1:
        return [(0, 1)]
    return sorted({round_up(channels, multiple): multiple for multiple in reversed(multiples)}.items())


def _kind(conv: Convolution) -> str:
    if all(axis.span <= axis.stride for axis in conv.axes):
        return "patch"
    return "filter-bank" if sum(axis.kernel > 1 for axis in conv.axes) == 1 and conv.taps >= 32 else "stem"


def _build(node: Node, conv: Convolution, width: int, multiple: int, least: int, edit: Edit) -> None:
    last = max(i for i, axis in enumerate(conv.axes) if axis.stride > 1)
    outputs = [width if i == last else 1 for i in range(len(conv.axes))]
    inputs = [axis.stride * factor for axis, factor in zip(conv.axes, outputs, strict=True)]
    folded = Folded.of(conv, inputs, outputs)
    channels, padded = folded.aligned(multiple)[0], folded.aligned(least)[1]
    results: list[Size] = []
    ends: list[int] = []

    def fold(data: str) -> str:
        data, explicit = with_explicit_pads(edit, data, conv)
        lengths: list[Size] = []
        most: list[int] = []
        sizes = edit.sizes(data, len(inputs) + 2)[2:]
        for axis, taps, a, b, length in zip(explicit.axes, folded.taps, inputs, outputs, sizes, strict=True):
            results.append(axis.output(length))
            reach = (results[-1] + b - 1) // b + taps.last
            beyond = reach - (length + a - 1) // a
            ends.append(max(beyond, 0) if isinstance(beyond, int) else 0)
            lengths.append(reach - ends[-1])
            most.append(a * (taps.last + 1) + axis.begin + axis.end + axis.stride - axis.span)
        data = resized(edit, data, [length * a for length, a in zip(lengths, inputs, strict=True)], most)
        data = folded.source.fold(edit, data, conv.inputs, lengths)
        return edit.pad(data, {1: (0, channels - conv.inputs * folded.source.count)})

    data = edit.beneath_quantizers(node.inputs[0], fold)
    result = folded.emit(edit, node, data, folded.axes(ends), channels, padded)
    if width == 1 and padded == conv.outputs:
        edit.replace(node.outputs[0], result)
    else:
        unfold_after_activation(edit, node, result, folded.result, conv.outputs, results if width > 1 else ())
