"""Spells a Pad of zeros with operators that the DLA has under every release."""

from __future__ import annotations

from functools import partial

import numpy as np

from rewriter.pass_api import (
    DLAS,
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Target,
    Traits,
    arguments,
)
from rewriter.pass_api.internal import WOULD_UNDO, NodePass, Offers

from ..common.marks import FOLDED
from ..common.tensors import has_quantizer, is_float
from .padding import padded_by_copies

_PADS = "only-pads"
_LONGEST_SHUFFLE = 6  # nodes between a Pad and the convolution that it serves


class LowerPads(NodePass):
    """The DLA has no Pad before TensorRT 10.4. Padding of the channels becomes a Concat with zeros. Padding of the
    height and the width becomes depthwise convolutions that only copy, and that count towards the DLA's FLOPs. Each
    adds at most 31 rows or columns, to as many channels as fit the DLA's buffer.

    Refusals:
        not-zero-padding: The Pad does not fill with zeros.
        not-spatial-padding: The Pad crops, or pads the batch.
        pad-exceeds-kernel: It would take over 8 convolutions in a row to pad that much.
        too-wide: The DLA's buffer takes so little of the tensor that an axis would need over 64 convolutions.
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
        data = node.inputs[0]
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
        if has_quantizer([graph.producer(data), *graph.consumers(node.outputs[0])]):
            raise Refused("quantization-would-change", "it would put a layer with no scales among Q/DQ nodes")
        build = partial(_build, node, padding.amounts, context.target)
        yield Candidate([node], build, "spell Pad with simpler operators")


def _serves_a_lowered_pad(graph: Graph, node: Node) -> bool:
    """Whether another pass has added this Pad for one of our convolutions. To lower it too would never end."""
    nodes = {node}
    for _ in range(_LONGEST_SHUFFLE):
        nodes = {reader for each in nodes for name in each.outputs for reader in graph.consumers(name)}
        if any(each.op == "Conv" and _PADS in each.marks for each in nodes):
            return True
        nodes = {each for each in nodes if each.op != "Conv"}
    return False


def _zeros(edit: Edit, like: str, channels: int) -> list[str]:
    batch, _, *grid = edit.info(like).static or ()
    return [edit.literal(np.zeros((batch, channels, *grid)), like)] if channels else []


def _build(node: Node, amounts: list[tuple[int, int]], target: Target, edit: Edit) -> None:
    data = padded_by_copies(target, edit, node.inputs[0], {2: amounts[2], 3: amounts[3]})
    before, after = amounts[1]
    if before or after:
        data = edit.op("Concat", *_zeros(edit, data, before), data, *_zeros(edit, data, after), axis=1)
    edit.replace(node.outputs[0], data)
