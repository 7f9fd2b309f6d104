"""Spells a Pad of zeros with operators that the DLA has under every release."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import (
    DLAS,
    Axis,
    Candidate,
    Context,
    Convolution,
    Edit,
    Graph,
    Node,
    Pass,
    Refusal,
    Target,
    Traits,
)

from ..common.pads import Amounts, amounts_of, fills_with_zeros
from ..common.traits import FOLDED

_PADS = "only-pads"
_LONGEST_SHUFFLE = 6  # nodes between a Pad and the convolution that it serves


class LowerPads(Pass):
    summary = "Spell a Pad of zeros as a Concat of zeros or as a convolution that only pads, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-pad-layer",), marks=(_PADS, FOLDED))  # to fold it would add the next Pad

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            if node.op != "Pad" or graph.is_constant(node.inputs[0]):
                continue
            data = graph.info(node.inputs[0])
            if data.rank != 4 or data.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
                continue
            if not node.made_by or not _serves_a_lowered_pad(graph, node):
                yield _proposal(graph, node, context.target)


def _serves_a_lowered_pad(graph: Graph, node: Node) -> bool:
    """Whether another pass has added this Pad for one of our convolutions. To lower it too would never end."""
    nodes = {node}
    for _ in range(_LONGEST_SHUFFLE):
        nodes = {reader for each in nodes for name in each.outputs for reader in graph.consumers(name)}
        if any(each.op == "Conv" and _PADS in each.marks for each in nodes):
            return True
        nodes = {each for each in nodes if each.op != "Conv"}
    return False


def _proposal(graph: Graph, node: Node, target: Target) -> Candidate | Refusal:
    if not fills_with_zeros(graph, node):
        return Refusal(node, "not-zero-padding", "it does not fill with zeros")
    amounts, shape = amounts_of(graph, node, 4), graph.info(node.inputs[0]).static
    if amounts is None or shape is None:
        return Refusal(node, "dynamic-shape", "its input's shape or its amounts are not constant; use --static")
    if amounts[0] != (0, 0) or min(map(min, amounts)) < 0 or 0 in shape:
        return Refusal(node, "not-spatial-padding", "it crops, or pads the batch")
    for index, total in enumerate(map(sum, amounts[2:])):
        if total > min(target.dla_limits["pad"], target.dla_limits["kernel"] - 1):
            return Refusal(node, "pad-exceeds-kernel", "no kernel that the DLA takes can pad that much")
        if total and not target.buffer_fits(_copying(shape[1], index, total), shape):
            return Refusal(node, "too-wide", "a convolution that pads that much would exceed the buffer")
    neighbours = [graph.producer(node.inputs[0]), *graph.consumers(node.outputs[0])]
    if any(each and each.op in ("QuantizeLinear", "DequantizeLinear") for each in neighbours):
        return Refusal(node, "quantization-would-change", "it would put a layer with no scales among Q/DQ nodes")
    return Candidate([node], partial(_build, node, shape[1], amounts), "spell Pad with simpler operators")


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


def _build(node: Node, channels: int, amounts: Amounts, edit: Edit) -> None:
    data = node.inputs[0]
    for index, (before, after) in enumerate(amounts[2:]):
        if before or after:
            data = _padding_convolution(edit, data, channels, index, before, after)
    before, after = amounts[1]
    if before or after:
        data = edit.op("Concat", *_zeros(edit, data, before), data, *_zeros(edit, data, after), axis=1)
    edit.replace(node.outputs[0], data)
