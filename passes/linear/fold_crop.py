"""Folds a Slice that trims a convolution's result into the convolution's padding."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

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
    arguments,
)
from rewriter.pass_api.internal import Dim, NodePass, Offers

from ..common.tensors import require_fixed_pads


class FoldCrop(NodePass):
    """Causal convolutions, and those with an even kernel, are often padded on both sides and then trimmed, and TensorRT
    runs the Slice as a copy. The Slice must be the only reader. On a dynamic axis it must count its start from the
    front and its end from the back, and leave something of the shortest input.

    Refusals:
        crop-exceeds-padding: The Slice may cut more than the convolution's padding adds.
    """

    summary = "Fold a Slice that trims a convolution's result into its padding, as in causal convolutions"
    traits = Traits(margin=0.0)  # the layer stays the same, and only computes less
    ops = ("Conv",)
    example = Example(
        "float[1,16,100] x",
        before="a = Conv<pads=[2,2]>(x, float[16,16,3]); y = Slice(a, [0], [-2], [2])",
        after="y = Conv<pads=[2,0]>(x, float[16,16,3])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        crop = graph.sole_consumer(node.outputs[0])
        if crop is None or crop.op != "Slice":
            return
        conv, cuts = graph.convolution(node), arguments.cuts(graph, crop)
        if not conv or not cuts or min(cuts) < 2 or any(cut.step != 1 for cut in cuts.values()):
            return
        require_fixed_pads(conv)
        axes, shape = list(conv.axes), graph.info(node.inputs[0]).shape
        for index, cut in cuts.items():
            length = shape[index] if shape else None
            trimmed = _trimmed(axes[index - 2], length, cut)
            if trimmed is None:
                raise Refused("crop-exceeds-padding", f"{crop!r} may cut more than the padding adds")
            if _can_be_empty(axes[index - 2], trimmed, length):
                raise Refused("can-be-empty", f"{crop!r} leaves nothing of a short input, which a Conv cannot do")
            axes[index - 2] = trimmed
        build = partial(_build, node, replace(conv, axes=tuple(axes)), crop)
        yield Candidate([node, crop], build, f"fold {crop!r} into {conv}")


def _trimmed(axis: Axis, length: Dim | None, cut: slice) -> Axis | None:
    """The window that gives only the outputs within `cut`, for an input of this length."""
    if isinstance(length, int):
        outputs = axis.output(length)
        assert isinstance(outputs, int)
        kept = range(outputs)[cut]
        end = max(axis.end - (outputs - kept.stop) * axis.stride, 0)
        result = replace(axis, begin=axis.begin - kept.start * axis.stride, end=end)
        return result if kept and result.begin >= 0 and result.output(length) == len(kept) else None
    if cut.start < 0 or 0 <= cut.stop < arguments.FAR:
        return None
    result = replace(axis, begin=axis.begin - cut.start * axis.stride, end=axis.end + min(cut.stop, 0) * axis.stride)
    return result if min(result.begin, result.end) >= 0 else None


def _can_be_empty(axis: Axis, trimmed: Axis, length: Dim | None) -> bool:
    """Whether the trimmed window finds no room in the shortest input that the original takes."""
    shortest = length if isinstance(length, int) else max(axis.span - axis.begin - axis.end, 1)
    return shortest + trimmed.begin + trimmed.end < trimmed.span


def _build(node: Node, conv: Convolution, crop: Node, edit: Edit) -> None:
    edit.replace(crop.outputs[0], edit.clone(node, node.inputs, **conv.attributes())[0])
