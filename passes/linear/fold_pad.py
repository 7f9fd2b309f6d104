"""Folds a Pad of zeros into the convolution that reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rewriter.pass_api import Array, Candidate, Context, Convolution, Edit, Example, Graph, Node, Pass, Refusal, Traits

from ..common.pads import amounts_of, fill_of
from ..dla.move_pads import overpadded


class FoldPad(Pass):
    """TensorRT runs a Pad as a kernel of its own, and the DLA has none before TensorRT 10.4. A convolution pads for
    free.

    Refusals:
        not-zero-padding: The Pad reflects, repeats the edge, or fills with another value than zero.
        not-spatial-padding: The Pad crops, or pads the batch or the channels.
        pad-exceeds-kernel: The padding would be as large as the kernel, or more than the DLA takes.
    """

    summary = "Fold a Pad of zeros into the convolution that follows it, also across a Q/DQ pair"
    traits = Traits(repairs=("dla-pad-layer",))
    example = Example(
        "float[1,16,32,32] x",
        before="a = Pad(x, [0,0,1,1,0,0,1,1]); y = Conv(a, float[32,16,3,3])",
        after="y = Conv<pads=[1,1,1,1]>(x, float[32,16,3,3])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            path = _path_from_pad(graph, node) if node.op == "Conv" else []
            if path and (conv := graph.convolution(node)):
                yield _proposal(graph, node, conv, path, context.target.dla_limits.get("pad"))


def _path_from_pad(graph: Graph, node: Node) -> list[Node]:
    """The Pad ahead of a convolution, and then the Q/DQ nodes between the two; empty if there is no such Pad."""
    path: list[Node] = []
    source = graph.producer(node.input(0))
    for op in ("DequantizeLinear", "QuantizeLinear"):
        if source is None or source.op != op:
            break
        path.insert(0, source)
        source = graph.producer(source.input(0))
    return [source, *path] if source is not None and source.op == "Pad" else []


def _zero_point(graph: Graph, quantizer: Node) -> Array | None:
    return graph.constant(quantizer.inputs[2]) if quantizer.input(2) else np.zeros(())


def _arrives_as_zero(graph: Graph, pad: Node, quantizers: Sequence[Node]) -> bool:
    """Whether the convolution reads zeros where the Pad fills."""
    fill = fill_of(graph, pad)
    if pad.attribute("mode", "constant") != "constant" or fill is None:
        return False
    for quantizer in quantizers:
        zero = _zero_point(graph, quantizer)
        if zero is None or (quantizer.op == "QuantizeLinear" and fill.any()):
            return False
        fill = zero if quantizer.op == "QuantizeLinear" else fill != zero
    return not fill.any()


def _scales_positions(graph: Graph, quantizer: Node, rank: int) -> bool:
    """Whether the scale varies along an axis that a Pad could lengthen."""
    if graph.info(quantizer.input(1)).size == 1:
        return False
    return bool(quantizer.attribute("block_size")) or quantizer.attribute("axis", 1) % rank != 1


def _proposal(graph: Graph, node: Node, conv: Convolution, path: list[Node], limit: int | None) -> Candidate | Refusal:
    pad, *quantizers = path
    if any(_scales_positions(graph, each, len(conv.axes) + 2) for each in quantizers):
        return Refusal(node, "quantization-would-change", f"the scale behind {pad!r} varies with the position")
    if not _arrives_as_zero(graph, pad, quantizers):
        return Refusal(node, "not-zero-padding", f"{pad!r} does not fill with zeros")
    amounts = amounts_of(graph, pad, len(conv.axes) + 2)
    if amounts is None or any(axis.same for axis in conv.axes):
        return Refusal(node, "unknown-geometry", f"the padding of {pad!r} or of the convolution is not constant")
    if amounts[:2] != [(0, 0)] * 2 or min(map(min, amounts)) < 0:
        return Refusal(node, "not-spatial-padding", f"{pad!r} crops, or pads the batch or the channels")
    axes = tuple(replace(a, begin=a.begin + b, end=a.end + e) for a, (b, e) in zip(conv.axes, amounts[2:], strict=True))
    if any(max(a.begin, a.end) >= a.span if limit is None else overpadded(a, limit) for a in axes):
        return Refusal(node, "pad-exceeds-kernel", f"{conv} cannot take that much padding on this target")
    build = partial(_build, node, replace(conv, axes=axes), path)
    return Candidate([node, *path], build, f"fold {pad!r} into {conv}")


def _build(node: Node, conv: Convolution, path: Sequence[Node], edit: Edit) -> None:
    pad, *quantizers = path
    data = pad.inputs[0]
    for quantizer in quantizers:
        [data] = edit.clone(quantizer, [data, *quantizer.inputs[1:]])
    edit.replace(node.outputs[0], edit.clone(node, [data, *node.inputs[1:]], **conv.attributes())[0])
