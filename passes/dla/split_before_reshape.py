"""Splits a convolution whose output is reshaped and then cut up, as the DLA refuses a Reshape beside a Slice."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from rewriter.pass_api import (
    DLAS,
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
from rewriter.pass_api.internal import Array, NodePass, Offers, require_weights

from ..common.marks import PARTIAL_SUM
from ..common.tensors import is_read
from .positions import Level, Levels, Lost, laid_out, moved


class SplitBeforeReshape(NodePass):
    """The DLA refuses a Reshape beside a Split, which is how attention takes its queries, keys and values from one
    convolution. Each part gets a convolution of its own.

    Refusals:
        grouped: The convolution has groups, so each piece would need a Slice of the input.
        not-by-channels: The cuts do not follow the convolution's output channels.
    """

    summary = "Split a convolution whose output is reshaped and then split, as in attention, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-shuffle",), marks=(PARTIAL_SUM,))  # the mark keeps the pieces from being merged
    ops = operators.CONVOLUTIONS
    example = Example(
        "float[1,32,8,8] x",
        before="a = Conv(x, float[64,32,1,1]); b = Reshape(a, [1,2,32,64]); y1, y2 = Split<axis=2>(b)",
        after="""a = Conv(x, float[32,32,1,1]); y1 = Reshape(a, [1,2,16,64]); b = Conv(x, float[32,32,1,1])
                 y2 = Reshape(b, [1,2,16,64])""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        conv = graph.convolution(node)
        reshape = graph.sole_consumer(node.outputs[0]) if conv and len(conv.axes) == 2 else None
        if conv is None or reshape is None or reshape.op != "Reshape" or graph.is_output(reshape.outputs[0]):
            return
        if reshape.made_by:  # it is where another pass wants it
            return
        cuts = [reader for reader in graph.consumers(reshape.outputs[0]) if reader.op != "Shape"]
        if cuts and all(each.op in ("Slice", "Split") for each in cuts):
            require_weights(graph, node)
            yield _candidate(graph, node, conv, reshape, cuts)


def _candidate(graph: Graph, node: Node, conv: Convolution, reshape: Node, cuts: list[Node]) -> Candidate:
    shape = graph.info(node.outputs[0]).static
    if shape is None:
        raise Refused("dynamic-shape", f"{conv}: its output has a dynamic shape; use --static")
    if conv.groups > 1:
        raise Refused("grouped", f"{conv}: its pieces would each need a Slice of the input")
    pieces: dict[str, Level] = {}
    try:
        reshaped = moved(graph, reshape, [Levels((Level.of_map(shape, np.arange(conv.outputs)),))])
        for cut in cuts:
            pieces.update(zip(cut.outputs, (each.parts[0] for each in moved(graph, cut, reshaped)), strict=True))
    except Lost:
        raise Refused("not-by-channels", f"{conv}: the cuts do not follow its output channels") from None
    pieces = {name: level for name, level in pieces.items() if is_read(graph, name)}
    if not pieces:
        raise Refused("not-by-channels", f"{conv}: nothing reads the cuts")
    summary = f"split {conv} into {len(pieces)} by output channels"
    return Candidate([node, reshape, *cuts], partial(_build, node, conv, pieces), summary)


def _take(channels: Array, axis: int, array: Array) -> Array:
    return array.take(channels, axis)


def _build(node: Node, conv: Convolution, pieces: Mapping[str, Level], edit: Edit) -> None:
    for name, level in pieces.items():
        channels = level.planes.reshape(-1)
        weights, bias = partial(_take, channels, 1 if conv.transposed else 0), partial(_take, channels, 0)
        piece = emit_convolution(edit, node, replace(conv, outputs=channels.size), node.inputs[0], weights, bias)
        edit.replace(name, laid_out(edit, level, [piece]))
