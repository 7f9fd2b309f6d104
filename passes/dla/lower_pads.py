"""Spells a Pad of zeros with operators that the DLA has under every release."""

from __future__ import annotations

from functools import partial

import numpy as np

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
    Refused,
    Traits,
    arguments,
)
from rewriter.pass_api.internal import WOULD_UNDO, NodePass, Offers

from ..common.marks import FOLDED
from ..common.tensors import has_quantizer, is_float

_PADS = "only-pads"
_LONGEST_SHUFFLE = 6  # nodes between a Pad and the convolution that it serves


class LowerPads(NodePass):
    """The DLA has no Pad before TensorRT 10.4. Padding of the channels becomes a Concat with zeros. Padding of the
    height and the width becomes a depthwise convolution that only copies, and that counts towards the DLA's FLOPs.

    Refusals:
        not-zero-padding: The Pad does not fill with zeros.
        not-spatial-padding: The Pad crops, or pads the batch.
        pad-exceeds-kernel: No kernel that the DLA takes can pad that much.
        too-wide: A convolution that pads that much would exceed the DLA's buffer.
    """

    summary = "Spell a Pad of zeros as a Concat of zeros or as a convolution that only pads, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-pad-layer",), marks=(_PADS, FOLDED))  # to fold it would add the next Pad
    ops = ("Pad",)
    example = Example(
        "float[1,16,8,8] x",
        before="y = Pad(x, [0,0,2,0,0,0,1,0])",
        after="y = Conv<group=16, pads=[3,0,3,0]>(x, float[16,1,4,1])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        data, target = node.inputs[0], context.target
        if graph.is_constant(data) or graph.info(data).rank != 4 or not is_float(graph, data):
            return
        if node.made_by and _serves_a_lowered_pad(graph, node):
            raise Refused(WOULD_UNDO, "it serves a convolution that stands for a Pad itself")
        padding, shape = arguments.padding(graph, node), graph.info(data).static
        if not padding.is_zeros:
            raise Refused("not-zero-padding", "it does not fill with zeros")
        if padding.amounts is None or shape is None:
            raise Refused("dynamic-shape", "its input's shape or its amounts are not constant; use --static")
        if 0 in padding.axes or padding.crops or 0 in shape:
            raise Refused("not-spatial-padding", "it crops, or pads the batch")
        for index, total in enumerate(map(sum, padding.amounts[2:])):
            if total > min(target.dla_limits["pad"], target.dla_limits["kernel"] - 1):
                raise Refused("pad-exceeds-kernel", "no kernel that the DLA takes can pad that much")
            if total and not target.buffer_fits(_copying(shape[1], index, total), shape):
                raise Refused("too-wide", "a convolution that pads that much would exceed the buffer")
        if has_quantizer([graph.producer(data), *graph.consumers(node.outputs[0])]):
            raise Refused("quantization-would-change", "it would put a layer with no scales among Q/DQ nodes")
        yield Candidate([node], partial(_build, node, shape[1], padding.amounts), "spell Pad with simpler operators")


def _serves_a_lowered_pad(graph: Graph, node: Node) -> bool:
    """Whether another pass has added this Pad for one of our convolutions. To lower it too would never end."""
    nodes = {node}
    for _ in range(_LONGEST_SHUFFLE):
        nodes = {reader for each in nodes for name in each.outputs for reader in graph.consumers(name)}
        if any(each.op == "Conv" and _PADS in each.marks for each in nodes):
            return True
        nodes = {each for each in nodes if each.op != "Conv"}
    return False


def _copying(channels: int, index: int, total: int) -> Convolution:
    """Pads one axis by `total` in all. The DLA pads by less than the kernel, so the kernel spans that amount."""
    axes = [Axis(), Axis()]
    axes[index] = Axis(total + 1, begin=total, end=total)
    return Convolution(channels, channels, channels, tuple(axes))


def _padding_convolution(edit: Edit, data: str, channels: int, index: int, before: int, after: int) -> str:
    conv, taps = _copying(channels, index, before + after), np.zeros((channels, before + after + 1))
    taps[:, after] = 1
    return edit.op("Conv", data, edit.literal(taps.reshape(channels, 1, *conv.kernel), data), **conv.attributes())


def _zeros(edit: Edit, like: str, channels: int) -> list[str]:
    batch, _, *grid = edit.info(like).static or ()
    return [edit.literal(np.zeros((batch, channels, *grid)), like)] if channels else []


def _build(node: Node, channels: int, amounts: list[tuple[int, int]], edit: Edit) -> None:
    data = node.inputs[0]
    for index, (before, after) in enumerate(amounts[2:]):
        if before or after:
            data = _padding_convolution(edit, data, channels, index, before, after)
    before, after = amounts[1]
    if before or after:
        data = edit.op("Concat", *_zeros(edit, data, before), data, *_zeros(edit, data, after), axis=1)
    edit.replace(node.outputs[0], data)
