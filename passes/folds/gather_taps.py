"""Fills the channels of a thin input with its neighbouring positions, by a small Conv instead of a shuffle."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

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
    Pass,
    Refusal,
    Refused,
    Traits,
    convolutions,
    emit_convolution,
)
from rewriter.pass_api.internal import Array, Size, round_up

from ..common.marks import FOLDED, UNSHUFFLED
from ..common.tensors import is_dequantized, require_small_pads
from .stages import Block, label

_THIN = 4  # input channels
_DEEP = 64  # products in one output's sum, below which a second layer cannot pay
_LONG = 32  # taps along an axis, from which positions are gathered even if that repeats them
_MOST_REPEATS = 16
_CHANNELS = range(8, 65)  # of the gathered tensor
_ALIGNMENT = 8


def _is_wanted(conv: Convolution) -> bool:
    return not conv.transposed and conv.groups == 1 and conv.inputs <= _THIN and conv.taps * conv.inputs >= _DEEP


class GatherTaps(Pass):
    """A layer with at most 4 input channels cannot fill the Tensor Cores. A small Conv with weights of 0 and 1 gathers
    neighbouring samples into channels, and the layer runs on those. Unlike `fold-stride`, this needs no shuffle or Pad,
    each of which is a kernel of its own. Layers with the same window, such as the two halves of an STFT, share the
    gathering layer. On the DLA, both strides can be within the limit where their product is not. Layers with Q/DQ nodes
    are refused.
    """

    summary = "Gather neighbouring positions into the channels by a small Conv: filter banks, stems, patch embeddings"
    traits = Traits(repairs=("dla-stride",), least_gain_us=3, marks=(FOLDED, UNSHUFFLED))
    example = Example(
        "float[1,1,4096] x",
        before="y = Conv<strides=[128]>(x, float[514,1,512])",
        after="a = Conv<strides=[8]>(x, float[8,1,8]); y = Conv<strides=[16]>(a, float[514,8,64])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        families: dict[tuple[str, tuple[Axis, ...]], dict[Node, Convolution]] = defaultdict(dict)
        for node, conv in (yield from convolutions(graph, _is_wanted)):
            if FOLDED in node.marks or not _blocks(conv):
                continue
            try:
                if not graph.is_constant(node.inputs[1]) or is_dequantized(graph, node.inputs[0]):
                    raise Refused("quantization-would-change", f"{conv}: the gathering layer would have no scales")
                require_small_pads(conv)
                families[node.inputs[0], conv.axes][node] = conv
            except Refused as refused:
                yield Refusal(node, refused.code, str(refused))
        for convs in families.values():  # siblings, such as the real and imaginary filters of an STFT, gather once
            conv = next(iter(convs.values()))
            what = str(conv) if len(convs) == 1 else f"{len(convs)} siblings of {conv}"
            for block in _blocks(conv):
                summary = f"gather {label(block)} taps of {what} into channels"
                yield Candidate(list(convs), partial(_build, convs, block), summary, {"block": label(block)})


def _gathered(axis: Axis, wanted: int) -> int:
    """How many taps of an axis go into the channels."""
    if axis.dilation > 1 or axis.kernel < 2 * wanted:
        return 1
    return wanted if axis.kernel >= _LONG else math.gcd(axis.stride, wanted)


def _blocks(conv: Convolution) -> list[Block]:
    found = []
    for wanted in (2, 4, 8, 16, 32, 64):
        block = tuple(_gathered(axis, wanted) for axis in conv.axes)
        repeats = math.prod(n // math.gcd(n, axis.stride) for n, axis in zip(block, conv.axes, strict=True))
        if conv.inputs * math.prod(block) in _CHANNELS and repeats <= _MOST_REPEATS:
            found.append(block)
    return list(dict.fromkeys(found))


def _factored(axis: Axis, taps: int, length: Size) -> tuple[Axis, Axis]:
    """A window as one that gathers `taps` positions, and one over those. Zero taps round the kernel up."""
    if taps == 1:
        return Axis(), axis
    stride = math.gcd(taps, axis.stride)
    kernel = round_up(axis.kernel, taps)
    end = axis.end + kernel - axis.kernel
    unused = stride - 1  # padding that the last gathering window does not reach, at most
    if isinstance(length, int):
        unused = min((length + axis.begin + end - taps) % stride, end)
    # The gathering windows that would see only padding become the second layer's pads.
    before = max((axis.begin - taps) // stride + 1, 0)
    after = max((end - unused - taps) // stride + 1, 0)
    if isinstance(length, int):
        end -= unused
    gathering = Axis(taps, stride, 1, axis.begin - before * stride, end - after * stride)
    return gathering, Axis(kernel // taps, axis.stride // stride, taps // stride, before, after)


def _weights(block: Block, channels: int, array: Array) -> Array:
    """With the taps of each block in the input channels, and zeros up to whole blocks and to `channels`."""
    outputs, inputs, *kernel = array.shape
    rank = len(block)
    zero_taps = [(0, -size % taps) for size, taps in zip(kernel, block, strict=True)]
    array = np.pad(array, [(0, 0), (0, 0), *zero_taps])
    blocks = [size // taps for size, taps in zip(array.shape[2:], block, strict=True)]
    split = [size for pair in zip(blocks, block, strict=True) for size in pair]
    outer, inner = range(2, 2 * rank + 2, 2), range(3, 2 * rank + 2, 2)
    used = inputs * math.prod(block)
    array = array.reshape(outputs, inputs, *split).transpose(0, 1, *inner, *outer).reshape(outputs, used, *blocks)
    return np.pad(array, [(0, 0), (0, channels - used), *[(0, 0)] * rank])


def _build(convs: Mapping[Node, Convolution], block: Block, edit: Edit) -> None:
    node, conv = next(iter(convs.items()))
    source = node.inputs[0]
    lengths = edit.sizes(source, len(block) + 2)[2:]
    first, second = zip(*map(_factored, conv.axes, block, lengths), strict=True)
    used = conv.inputs * math.prod(block)
    channels = round_up(used, _ALIGNMENT)
    ones = edit.literal(np.eye(channels, used).reshape(channels, conv.inputs, *block), source)
    gathered = edit.op("Conv", source, ones, **Convolution(conv.inputs, channels, 1, first).attributes())
    for node, conv in convs.items():
        rest = replace(conv, inputs=channels, axes=second)
        edit.replace(node.outputs[0], emit_convolution(edit, node, rest, gathered, partial(_weights, block, channels)))
