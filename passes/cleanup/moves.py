"""Merges two operators in a row that only move data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, arguments, operators
from rewriter.pass_api.internal import counted

from .shapes import constant_shape, write_reshape
from .sweeps import TIDIES, Place, sweep


class MergeMoves(Pass):
    """Two reshapes, two Unsqueezes or two Transposes in a row become one, if nothing else reads the tensor between
    them. A Concat loses its empty operands.

    The other passes have a turn first, since the reshapes of a pixel shuffle or a channel shuffle tell what it is.
    """

    summary = "Merge reshapes or Transposes that follow each other"
    traits = TIDIES
    example = Example(
        "float[n,8,4,4] x",
        before="a = Flatten(x); b = Reshape(a, [-1,2,64]); y = Relu(b)",
        after="a = Reshape(x, [0,2,64]); y = Relu(a)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        merged: dict[Node, Place] = {}
        for node in graph.nodes:
            merge = _MERGES.get(node.op)
            inner = graph.producer(node.input(0)) if merge else None
            if merge and inner and inner not in merged and graph.sole_consumer(node.input(0)) is node:
                if place := merge(graph, inner, node):
                    merged[node] = place
            elif node.op == "Concat" and (place := _without_empty_parts(graph, node)):
                merged[node] = place
        if merged:
            summary = f"simplify {counted(len(merged), 'place')} where data is only moved"
            yield sweep(list(merged), list(merged.values()), summary, late=True)


def _restating(node: Node, sources: Sequence[str], **values: Sequence[int]) -> Place:
    def write(edit: Edit, current: Sequence[str]) -> str:
        return edit.restated(node, current, **values)[0]

    return Place(node.outputs[0], sources, write)


def _reshapes(graph: Graph, inner: Node, outer: Node) -> Place | None:
    if inner.op not in operators.RESHAPES:
        return None
    if inner.op == outer.op == "Unsqueeze":
        return _unsqueezes(graph, inner, outer)
    reshape = next((node for node in (outer, inner) if node.op == "Reshape"), None)
    shape = constant_shape(graph, outer, inner.input(0))
    if reshape is None or shape is None:
        return None
    return Place(outer.outputs[0], inner.inputs[:1], partial(write_reshape, reshape, shape))


def _unsqueezes(graph: Graph, inner: Node, outer: Node) -> Place | None:
    first, second = arguments.axes(graph, inner), arguments.axes(graph, outer)
    if first is None or second is None:
        return None
    others = [axis for axis in range(graph.info(outer.outputs[0]).rank or 0) if axis not in second]
    axes = sorted([*second, *(others[axis] for axis in first)])
    return _restating(outer, [inner.input(0), *outer.inputs[1:]], axes=axes)


def _transposes(graph: Graph, inner: Node, outer: Node) -> Place | None:
    if inner.op != "Transpose":
        return None
    first, second = arguments.permutation(graph, inner), arguments.permutation(graph, outer)
    if not first or sorted(first) != sorted(second) or sorted(first) != list(range(len(first))):
        return None
    order = [first[axis] for axis in second]
    if order == sorted(order):
        return Place(outer.outputs[0], inner.inputs)
    return _restating(outer, inner.inputs, perm=order)


def _without_empty_parts(graph: Graph, node: Node) -> Place | None:
    along = arguments.axes(graph, node)
    if not along:
        return None
    parts = [name for name in node.inputs if (graph.info(name).shape or ())[along[0] : along[0] + 1] != (0,)]
    return _restating(node, parts) if 0 < len(parts) < len(node.inputs) else None


_MERGES: dict[str, Callable[[Graph, Node, Node], Place | None]] = {
    **dict.fromkeys(operators.RESHAPES, _reshapes),
    "Transpose": _transposes,
}
