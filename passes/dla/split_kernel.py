"""Splits a kernel that is larger than the DLA takes into a sum of smaller ones."""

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

from ..common.splitting import sum_of_kernel_pieces
from .pieces import PARTIAL_SUM


class SplitKernel(Pass):
    summary = "Split a kernel larger than the DLA's 32 into a sum of smaller ones"
    targets = DLAS
    traits = Traits(repairs=("dla-kernel",), partial_sums=True, marks=(PARTIAL_SUM,))

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        limit = context.target.dla_limits["kernel"]
        for node, conv in (
            yield from convolutions(graph, lambda conv: not conv.transposed and max(conv.kernel) > limit)
        ):
            index = conv.kernel.index(max(conv.kernel))
            count = -(-conv.kernel[index] // limit)
            for taps in dict.fromkeys((-(-conv.kernel[index] // count), limit)):
                summary = f"split the kernel of {conv} into {count}"
                yield Candidate(
                    [node],
                    partial(_build, node, conv, index, taps, context.target.dla_limits["pad"]),
                    summary,
                    {"taps": taps},
                )


def _build(node: Node, conv: Convolution, index: int, taps: int, pad: int, edit: Edit) -> None:
    edit.replace(node.outputs[0], sum_of_kernel_pieces(edit, node, conv, index, taps, pad))
