"""Splits a convolution that exceeds the DLA's convolution buffer into the fewest pieces that fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rewriter.pass_api import DLAS, Candidate, Context, Convolution, Graph, Node, Refused, Traits, operators
from rewriter.pass_api.internal import NodePass, Offers, require_weights

from ..common.builds import replacing
from ..common.marks import PARTIAL_SUM
from ..common.splitting import sum_of_kernel_pieces
from .pieces import input_splits, largest


class SplitCbuf(NodePass):
    summary = "Split a convolution that exceeds the DLA's buffer, by input channels, groups or kernel rows"
    targets = DLAS
    traits = Traits(repairs=("dla-cbuf", "dla-cbuf-grouped"), partial_sums=True, marks=(PARTIAL_SUM,))
    ops = operators.CONVOLUTIONS

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        conv, fits = graph.convolution(node), partial(context.target.buffer_fits, shape=graph.sample(node.input(0)))
        if conv and not fits(conv):
            require_weights(graph, node)
            yield from _splits(graph, node, conv, fits, context.target.dla_limits["pad"])


def _splits(graph: Graph, node: Node, conv: Convolution, fits: Callable[[Convolution], bool], pad: int) -> Offers:
    """One step: pieces that are still too large are split again in the next round."""
    height = conv.axes[0]

    def channels(rows: int) -> int:
        axes = (replace(height, kernel=rows), *conv.axes[1:])
        return largest(conv.inputs, lambda count: fits(replace(conv, inputs=count, groups=1, axes=axes)))

    def pieces(rows: int) -> int:
        runs = (min(rows, height.kernel - start) for start in range(0, height.kernel, rows))
        return sum(-(-conv.inputs // channels(run)) for run in runs)

    if not channels(1):
        raise Refused("too-wide", f"{conv}: even one kernel row of one channel exceeds the buffer")
    if conv.groups > 1:
        yield from input_splits(graph, node, conv, max(channels(height.kernel) * conv.groups // conv.inputs, 1))
    elif most := channels(height.kernel):
        yield from input_splits(graph, node, conv, most)
    else:
        rows = min(range(1, largest(height.kernel, lambda count: channels(count) > 0) + 1), key=pieces)
        count = -(-height.kernel // rows)
        build = replacing(node, sum_of_kernel_pieces, conv, 0, rows, pad)
        yield Candidate([node], build, f"split {conv} into {count} by kernel rows", {"form": "rows", "pieces": count})
