"""Folds a Pad of zeros into the convolution that reads it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rewriter.pass_api import Candidate, Context, Convolution, Edit, Graph, Node, Pass, Refusal, Traits, integers

from .move_pads import overpadded


class FoldPad(Pass):
    summary = "Fold a Pad of zeros into the convolution that follows it"
    order = 6
    traits = Traits(repairs=("dla-pad-layer",))

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            pad = graph.producer(node.input(0)) if node.op == "Conv" else None
            if pad is not None and pad.op == "Pad" and (conv := graph.convolution(node)):
                yield _proposal(graph, node, conv, pad, context.target.dla_limits.get("pad"))


def _amounts(graph: Graph, pad: Node, rank: int) -> list[tuple[int, int]] | None:
    """What a Pad adds before and after on each axis, if that is constant."""
    pads, axes = integers(graph, pad, 1, "pads"), integers(graph, pad, 3, "axes")
    if pads is None or axes is None or len(pads) != 2 * (len(axes) or rank):
        return None
    by_axis = {axis % rank: (pads[i], pads[i + len(pads) // 2]) for i, axis in enumerate(axes or range(rank))}
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]


def _proposal(graph: Graph, node: Node, conv: Convolution, pad: Node, limit: int | None) -> Candidate | Refusal:
    fill = graph.constant(pad.inputs[2]) if pad.input(2) else pad.attribute("value", 0.0)
    if pad.attribute("mode", "constant") != "constant" or fill is None or fill != 0:
        return Refusal(node, "not-zero-padding", f"{pad!r} does not fill with zeros")
    amounts = _amounts(graph, pad, len(conv.axes) + 2)
    if amounts is None or any(axis.same for axis in conv.axes):
        return Refusal(node, "unknown-geometry", f"the padding of {pad!r} or of the convolution is not constant")
    if amounts[:2] != [(0, 0)] * 2 or min(map(min, amounts)) < 0:
        return Refusal(node, "not-spatial-padding", f"{pad!r} crops, or pads the batch or the channels")
    axes = tuple(replace(a, begin=a.begin + b, end=a.end + e) for a, (b, e) in zip(conv.axes, amounts[2:], strict=True))
    if any(max(a.begin, a.end) >= a.span if limit is None else overpadded(a, limit) for a in axes):
        return Refusal(node, "pad-exceeds-kernel", f"{conv} cannot take that much padding on this target")
    return Candidate([node, pad], partial(_build, node, replace(conv, axes=axes), pad), f"fold {pad!r} into {conv}")


def _build(node: Node, conv: Convolution, pad: Node, edit: Edit) -> None:
    edit.replace(node.outputs[0], edit.clone(node, [pad.inputs[0], *node.inputs[1:]], **conv.attributes())[0])
