"""A pass in a package of its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, Refusal, is_weight


class TrimChannels(Pass):
    """Exports leave such a Slice behind when a head predicts more than the application reads: a mean and a variance of
    which only the mean is used, or 80 classes of which 3 matter.

    Refusals:
        grouped: Trimming would leave the convolution's groups uneven.
    """

    summary = "Drop the output channels of a convolution that a Slice discards"
    order = 5  # before the built-in passes, which then work on the smaller layer
    example = Example(
        "float[1,64,20,20] x",
        before="a = Conv(x, float[80,64,1,1]); y = Slice(a, [0], [3], [1])",
        after="y = Conv(x, float[3,64,1,1])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            conv = graph.convolution(node) if node.op == "Conv" else None
            cut = conv and graph.sole_consumer(node.outputs[0])
            if conv is None or cut is None or cut.op != "Slice":
                continue
            kept = _channels(graph, cut, conv.outputs, rank=2 + len(conv.axes))
            if kept is None:
                continue
            if conv.groups > 1:
                yield Refusal(node, "grouped", f"{conv}: trimming would leave its groups uneven")
            elif not all(is_weight(graph, name) for name in node.inputs[1:] if name):
                yield Refusal(node, "weights-not-constant", f"{conv}: its weights are computed at run time")
            else:
                summary = f"compute {len(kept)} of {conv.outputs} channels"
                yield Candidate([node, cut], partial(_build, node, cut, kept), summary)


def _channels(graph: Graph, cut: Node, count: int, rank: int) -> range | None:
    """The channels that a Slice keeps, if it cuts them alone, by constant bounds."""
    given = [graph.constant(name) for name in cut.inputs[1:] if name]
    bounds = [int(value.item()) for value in given if value is not None and value.size == 1]
    if len(bounds) != len(given) or not cut.input(3):
        return None
    start, end, axis, step = [*bounds, 1][:4]
    return (range(count)[start:end:step] or None) if axis % rank == 1 and step > 0 else None


def _build(node: Node, cut: Node, kept: range, edit: Edit) -> None:
    constants = [edit.weight(name, lambda array: array[kept]) for name in node.inputs[1:] if name]
    [trimmed] = edit.clone(node, [node.inputs[0], *constants])
    edit.replace(cut.outputs[0], trimmed)
