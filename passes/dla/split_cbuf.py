"""Splits a convolution that exceeds the DLA's convolution buffer into the fewest pieces that fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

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
    operators,
)
from rewriter.pass_api.internal import NodePass, Offers, require_weights

from ..common.marks import PARTIAL_SUM
from ..common.splitting import sum_of_kernel_pieces
from .pieces import input_splits, largest


class SplitCbuf(NodePass):
    """A convolution falls back to the GPU if its weights and a few rows of its input do not fit the DLA's convolution
    buffer (CBUF). The pass makes the fewest pieces that fit, cut at multiples of 32 or 16 channels where that takes no
    further piece, and adds their results. A grouped convolution is cut between its groups and joined by a Concat. Where
    no number of channels fits, the kernel's rows are cut. To do without Slices, which the DLA lacks in some releases,
    it can split the layer before too, or cut at a Concat that is already there.

    Refusals:
        too-wide: Even one row of the kernel, for one channel, exceeds the buffer.
        producer-not-splittable: The DLA has no Slice in this release, and the layer before cannot be split either.
    """

    summary = "Split a convolution that exceeds the DLA's buffer, by input channels, groups or kernel rows"
    targets = DLAS
    traits = Traits(repairs=("dla-cbuf", "dla-cbuf-grouped"), partial_sums=True, marks=(PARTIAL_SUM,))
    ops = operators.CONVOLUTIONS
    example = Example(
        "float[1,1707,3,3] x",
        before="y = Conv(x, float[16,1707,3,3])",
        after="""a = Slice(x, [0], [864], [1]); b = Slice(x, [864], [1707], [1]); c = Conv(a, float[16,864,3,3])
                 d = Conv(b, float[16,843,3,3]); y = Add(c, d)""",
    )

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
        summary = f"split {conv} into {count} by kernel rows"
        yield Candidate([node], partial(_build_rows, node, conv, rows, pad), summary, {"form": "rows", "pieces": count})


def _build_rows(node: Node, conv: Convolution, rows: int, pad: int, edit: Edit) -> None:
    edit.replace(node.outputs[0], sum_of_kernel_pieces(edit, node, conv, 0, rows, pad))
