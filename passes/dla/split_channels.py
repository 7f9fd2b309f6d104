"""Splits a convolution with more channels than the DLA takes."""

from __future__ import annotations

from functools import partial

from rewriter.pass_api import DLAS, Candidate, Context, Convolution, Edit, Graph, Node, Refused, Traits
from rewriter.pass_api.internal import ConvolutionPass, Offers

from ..common.marks import PARTIAL_SUM
from .pieces import even_bounds, input_splits, joined, output_pieces

_SPLIT = "split-by-channels"


class SplitChannels(ConvolutionPass):
    summary = "Split a convolution with more than the DLA's 8192 input or output channels"
    targets = DLAS
    traits = Traits(repairs=("dla-channels",), partial_sums=True, marks=(_SPLIT, PARTIAL_SUM))

    def wants(self, conv: Convolution, context: Context) -> bool:
        return max(conv.inputs, conv.outputs) > context.target.dla_limits["channels"]

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        limit, widest = context.target.dla_limits["channels"], max(conv.inputs, conv.outputs) // conv.groups
        if node.marks.count(_SPLIT) > 1:  # by outputs and by inputs; another pass has widened it
            raise Refused("already-split", f"{conv} is a piece of an earlier split")
        if conv.groups == 1 and conv.outputs > limit:
            bounds = even_bounds(conv.outputs, limit)
            summary = f"split {conv} into {len(bounds) - 1} by output channels"
            return [Candidate([node], partial(_build, node, conv, bounds), summary, {"form": "outputs"})]
        if conv.transposed:
            raise Refused("transposed", f"{conv}: a ConvTranspose is split only by its output channels")
        if conv.groups > 1 and widest > limit:
            raise Refused("too-wide", f"{conv}: a single group has more than {limit} channels")
        return input_splits(graph, node, conv, limit // widest if conv.groups > 1 else limit)


def _build(node: Node, conv: Convolution, bounds: list[int], edit: Edit) -> None:
    edit.replace(node.outputs[0], joined(edit, output_pieces(edit, node, conv, bounds)))
