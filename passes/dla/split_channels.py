"""Splits a convolution with more channels than the DLA takes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rewriter.pass_api import (
    DLAS,
    Candidate,
    Context,
    Convolution,
    Edit,
    Graph,
    Node,
    Pass,
    Refusal,
    Traits,
    convolutions,
)

from .pieces import PARTIAL_SUM, even_bounds, input_splits, joined, output_pieces

_SPLIT = "split-by-channels"


class SplitChannels(Pass):
    summary = "Split a convolution with more than the DLA's 8192 input or output channels"
    targets = DLAS
    traits = Traits(repairs=("dla-channels",), partial_sums=True, marks=(_SPLIT, PARTIAL_SUM))

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        limit = context.target.dla_limits["channels"]
        for node, conv in (yield from convolutions(graph, lambda conv: max(conv.inputs, conv.outputs) > limit)):
            widest = max(conv.inputs, conv.outputs) // conv.groups
            if node.marks.count(_SPLIT) > 1:  # by outputs and by inputs; another pass has widened it
                yield Refusal(node, "already-split", f"{conv} is a piece of an earlier split")
            elif conv.groups == 1 and conv.outputs > limit:
                bounds = even_bounds(conv.outputs, limit)
                summary = f"split {conv} into {len(bounds) - 1} by output channels"
                yield Candidate([node], partial(_build, node, conv, bounds), summary, {"form": "outputs"})
            elif conv.transposed:
                yield Refusal(node, "transposed", f"{conv}: a ConvTranspose is split only by its output channels")
            elif conv.groups > 1 and widest > limit:
                yield Refusal(node, "too-wide", f"{conv}: a single group has more than {limit} channels")
            else:
                yield from input_splits(graph, node, conv, limit // widest if conv.groups > 1 else limit)


def _build(node: Node, conv: Convolution, bounds: list[int], edit: Edit) -> None:
    edit.replace(node.outputs[0], joined(edit, output_pieces(edit, node, conv, bounds)))
