"""Splits a convolution with more channels than the DLA takes."""

from __future__ import annotations

from functools import partial

from rewriter.pass_api import DLAS, Candidate, Context, Convolution, Edit, Example, Graph, Node, Refused, Traits
from rewriter.pass_api.internal import ConvolutionPass, Offers

from ..common.marks import PARTIAL_SUM
from .pieces import even_bounds, input_splits, joined, output_pieces

_SPLIT = "split-by-channels"


class SplitChannels(ConvolutionPass):
    """Too many outputs are computed in pieces and joined by a Concat. Too many inputs are split as by `split-cbuf`. The
    Slice or Concat on the wide tensor stays on the GPU.

    Refusals:
        transposed: A ConvTranspose is split only by its output channels.
        too-wide: A single group has too many channels.
        already-split: The convolution is a piece of an earlier split.
        producer-not-splittable: The DLA has no Slice in this release, and the layer before cannot be split either.
    """

    summary = "Split a convolution with more than the DLA's 8192 input or output channels"
    targets = DLAS
    traits = Traits(repairs=("dla-channels",), partial_sums=True, marks=(_SPLIT, PARTIAL_SUM))
    example = Example(
        "float[1,16,2,2] x",
        before="y = Conv(x, float[9000,16,1,1])",
        after="a = Conv(x, float[4512,16,1,1]); b = Conv(x, float[4488,16,1,1]); y = Concat<axis=1>(a, b)",
    )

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
