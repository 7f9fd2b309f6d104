"""Folds a Pad of zeros into the convolution that reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rewriter.pass_api import (
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Match,
    Node,
    OneOf,
    Op,
    Refused,
    Rule,
    Traits,
    arguments,
)
from rewriter.pass_api.internal import geometry_of

from ..common.tensors import has_fixed_pads, overpadded, sees_its_input

_PAD = Op("Pad", name="pad", shared=True)
_QUANTIZED = Op("DequantizeLinear", OneOf(Op("QuantizeLinear", _PAD, shared=True), _PAD), shared=True)


class FoldPad(Rule):
    """TensorRT runs a Pad as a kernel of its own, and the DLA has none before TensorRT 10.4. A convolution pads for
    free.

    Refusals:
        not-zero-padding: The Pad reflects, repeats the edge, or fills with another value than zero.
        not-spatial-padding: The Pad crops, or pads the batch or the channels.
        pad-exceeds-kernel: The padding would be as large as the kernel, or more than the DLA takes.
    """

    summary = "Fold a Pad of zeros into the convolution that follows it, also across a Q/DQ pair"
    traits = Traits(repairs=("dla-pad-layer",))
    pattern = Op("Conv", OneOf(_PAD, _QUANTIZED))
    example = Example(
        "float[1,16,32,32] x",
        before="a = Pad(x, [0,0,1,1,0,0,1,1]); y = Conv(a, float[32,16,3,3])",
        after="y = Conv<pads=[1,1,1,1]>(x, float[32,16,3,3])",
    )

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        node, *between, pad = match.nodes
        if (conv := graph.convolution(node)) is None:
            return False
        rank, limit = len(conv.axes) + 2, context.target.dla_limits.get("pad")
        if any(_scales_positions(graph, each, rank) for each in between):
            raise Refused("quantization-would-change", f"the scale behind {pad!r} varies with the position")
        if not _arrives_as_zero(graph, pad, between[::-1]):
            raise Refused("not-zero-padding", f"{pad!r} does not fill with zeros")
        padded = _padded(graph, conv, pad)
        if not sees_its_input(padded) if limit is None else any(overpadded(axis, limit) for axis in padded.axes):
            raise Refused("pad-exceeds-kernel", f"{conv} cannot take that much padding on this target")
        return True

    def describe(self, match: Match) -> str:
        return f"fold {match.node('pad')!r} into {match.nodes[0]!r}"

    def rewrite(self, edit: Edit, match: Match) -> str:
        node, *between, pad = match.nodes
        data, conv = pad.inputs[0], _padded(edit.graph, geometry_of(edit.graph, node), pad)
        for quantizer in reversed(between):
            [data] = edit.clone(quantizer, [data, *quantizer.inputs[1:]])
        return edit.clone(node, [data, *node.inputs[1:]], **conv.attributes())[0]


def _arrives_as_zero(graph: Graph, pad: Node, quantizers: Sequence[Node]) -> bool:
    """Whether the convolution reads zeros where the Pad fills."""
    padding = arguments.padding(graph, pad)
    if padding.mode != "constant" or (fill := padding.fill) is None:
        return False
    for node in quantizers:
        quantizer = arguments.quantizer(graph, node)
        if quantizer is None or (node.op == "QuantizeLinear" and fill.any()):
            return False
        fill = quantizer.zero if node.op == "QuantizeLinear" else fill != quantizer.zero
    return not fill.any()


def _scales_positions(graph: Graph, quantizer: Node, rank: int) -> bool:
    """Whether the scale varies along an axis that a Pad could lengthen."""
    if graph.info(quantizer.input(1)).size == 1:
        return False
    return bool(quantizer.attribute("block_size")) or arguments.axes(graph, quantizer, rank) != [1]


def _padded(graph: Graph, conv: Convolution, pad: Node) -> Convolution:
    padding = arguments.padding(graph, pad, len(conv.axes) + 2)
    if padding.amounts is None or not has_fixed_pads(conv):
        raise Refused("unknown-geometry", f"the padding of {pad!r} or of the convolution is not constant")
    if padding.crops or min(padding.axes, default=2) < 2:
        raise Refused("not-spatial-padding", f"{pad!r} crops, or pads the batch or the channels")
    pairs = zip(conv.axes, padding.amounts[2:], strict=True)
    return replace(conv, axes=tuple(replace(a, begin=a.begin + b, end=a.end + e) for a, (b, e) in pairs))
