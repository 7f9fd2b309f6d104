"""Rewrites a ConvTranspose as a Conv and a pixel shuffle, or as a matrix product and an overlap-add."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from functools import partial
from types import MappingProxyType

import numpy as np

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
from rewriter.pass_api.internal import Array, ConvolutionPass, Offers, Size

from ..common.marks import SHUFFLED, UNSHUFFLED
from ..common.pointwise import unfold_after_activation
from ..common.polyphase import Folded, output_length
from ..common.tensors import has_constants
from ..common.traits import only_on_rtx

_THIN = 8  # output channels of a group, below which TensorRT and cuDNN have no good kernel
_MOST_SHIFTS = 16


class DeconvToConv(ConvolutionPass):
    """A ConvTranspose with few output channels or a large kernel gets slow kernels, or falls back from the DLA. A Conv
    computes each block of outputs in its channels, and a shuffle spreads them out. Activations stay next to the Conv.
    Where frames overlap, as in an inverse STFT, a 1x1 Conv can instead make whole frames, which are shifted and added.
    """

    summary = "Rewrite ConvTranspose as Conv and a pixel shuffle: inverse STFTs, vocoder upsamplers, mask heads"
    # In its sweep, no estimated gain proved a loss, hence the small margin.
    traits = Traits(repairs=("dla-deconv-kernel",), margin=0.05, marks=(SHUFFLED,))
    traits_by_kind = MappingProxyType({"wide": only_on_rtx(traits)})
    example = Example(
        "float[1,24,16,16] x",
        before="y = ConvTranspose<strides=[2,2]>(x, float[24,2,2,2])",
        after="""a = Conv(x, float[8,24,1,1]); b = Reshape(a, [1,2,2,2,16,16]); c = Transpose<perm=[0,3,4,1,5,2]>(b)
                 y = Reshape(c, [1,2,32,32])""",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return conv.transposed

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        if UNSHUFFLED in node.marks:
            return
        kind = "thin" if conv.outputs // conv.groups < _THIN and not conv.depthwise else "wide"
        build = partial(_build, node, conv, context.multiple or context.target.multiples[0])
        yield Candidate([node], partial(build, False), f"{conv} as a Conv and a shuffle", {"form": "shuffle"}, kind)
        if conv.groups == 1 and any(axis.span > axis.stride > 1 for axis in conv.axes):
            summary = f"{conv} as a product and an overlap-add"
            yield Candidate([node], partial(build, True), summary, {"form": "overlap-add"}, kind)


def _build(node: Node, conv: Convolution, multiple: int, overlap_add: bool, edit: Edit) -> None:
    strides = [axis.stride for axis in conv.axes]
    folded = Folded.of(conv, [1] * len(strides), strides)
    lengths = edit.sizes(node.inputs[0], len(strides) + 2)[2:]
    results = [output_length(axis, length, True) for axis, length in zip(conv.axes, lengths, strict=True)]
    # The blocks of output outnumber the input's positions by a constant.
    surplus = [-((a.begin + a.end + a.stride - a.span - a.output_padding) // a.stride) for a in conv.axes]
    ends = [extra + taps.last for extra, taps in zip(surplus, folded.taps, strict=True)]
    if overlap_add:
        blocks = [length + extra for length, extra in zip(lengths, surplus, strict=True)]
        result = _overlap_add(edit, node, folded, ends, blocks)
    else:
        result = folded.emit(edit, node, node.inputs[0], [max(end, 0) for end in ends], 0, folded.aligned(multiple)[1])
    unfold_after_activation(edit, node, result, folded.result, conv.outputs, results)


def _overlap_add(edit: Edit, node: Node, folded: Folded, ends: Sequence[int], blocks: Sequence[Size]) -> str:
    """One 1x1 convolution makes every frame; the frames' hops are then shifted and summed."""
    conv, rank = folded.conv, len(blocks)
    shifts = list(itertools.product(*(range(0, t.last - t.first + 1, t.dilation) for t in folded.taps)))
    bias = edit.constant(node.inputs[2]) if node.input(2) else None
    if len(shifts) > _MOST_SHIFTS:
        raise Refused("too-large", f"{len(shifts)} frames overlap")
    if not has_constants(edit, node):
        raise Refused("quantization-would-change", "the frames would be summed between the layer and its quantizer")
    channels = conv.outputs * folded.result.count

    def weights(array: Array) -> Array:
        stacked = np.moveaxis(folded.weights(array).reshape(channels, conv.inputs, -1), 2, 0)
        return stacked.reshape(-1, conv.inputs, *[1] * rank)

    product = Convolution(conv.inputs, channels * len(shifts), 1, (Axis(),) * rank)
    frames = emit_convolution(edit, node, product, node.inputs[0], weights, None)
    frames = edit.pad(frames, {i + 2: (-t.first, max(ends[i], 0)) for i, t in enumerate(folded.taps)})
    terms = []
    for number, shift in enumerate(shifts):
        cuts = {i + 2: (start, blocks[i] + start) for i, start in enumerate(shift)}
        terms.append(edit.slice(frames, {1: (number * channels, (number + 1) * channels), **cuts}))
    if bias is not None:
        terms.append(edit.store(folded.result.per_channel(bias).reshape(-1, *[1] * rank), node.inputs[2]))
    return functools.reduce(lambda a, b: edit.op("Add", a, b), terms)
