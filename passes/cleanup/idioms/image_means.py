"""One spelling for the mean over all positions of an image or a volume."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Pass, Traits, arguments, operators

from ...common.norms.trace import FLOATS

_RANKS = (4, 5)


class UnifyImageMeans(Pass):
    """A ReduceMean over H and W, two means in turn, and an AveragePool of the whole image become GlobalAveragePool.

    A Flatten follows where the axes were dropped. An AveragePool stays for the DLA, which has no global pool.
    """

    summary = "Give the mean over an image one spelling"
    traits = Traits(tidies=True)
    example = Example(
        "float[n,8,7,7] x",
        "r = ReduceMean<axes=[3], keepdims=0>(x); y = ReduceMean<axes=[2], keepdims=0>(r)",
        "a = GlobalAveragePool(x); y = Flatten(a)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        for node in graph.nodes:
            if node.op not in ("ReduceMean", "AveragePool"):
                continue
            data = graph.info(node.input(0))
            if data.rank not in _RANKS or data.dtype not in FLOATS:
                continue
            if node.op == "ReduceMean" and (means := _means(graph, node)):
                # Ahead of a GlobalAveragePool, a Transpose can no longer be merged into the axes.
                source = graph.producer(node.inputs[0])
                is_transposed = source is not None and source.op == "Transpose"
                yield Candidate(means, partial(_build, means), "ReduceMean as GlobalAveragePool", late=is_transposed)
            elif node.op == "AveragePool" and context.target.name in GPUS and _covers_all(graph, node):
                # A window that TensorRT cannot build is repaired first, so that `check` asks for that.
                yield Candidate([node], partial(_build, [node]), "AveragePool as GlobalAveragePool", late=True)


def _covers_all(graph: Graph, pool: Node) -> bool:
    window, lengths = arguments.pool(graph, pool), (graph.info(pool.inputs[0]).shape or ())[2:]
    if window is None or any(axis.begin or axis.end or axis.dilation > 1 for axis in window):
        return False
    return tuple(axis.kernel for axis in window) == lengths


def _means(graph: Graph, first: Node) -> list[Node]:
    """The means from `first` on that reduce just the spatial axes, and keep all of them or none."""
    rank, means = graph.info(first.inputs[0]).rank or 0, list[Node]()
    left, reduced = list(range(rank)), set[int]()
    node: Node | None = first
    while node and node.op == "ReduceMean" and (axes := arguments.axes(graph, node)):
        means.append(node)
        reduced.update(left[axis] for axis in axes)
        if not node.attribute("keepdims", 1):
            left = [each for axis, each in enumerate(left) if axis not in axes]
        if reduced == set(range(2, rank)):
            return means if len(left) in (2, rank) else []
        node = graph.sole_consumer(node.outputs[0])
    return []


def _build(nodes: list[Node], edit: Edit) -> None:
    """The pool is a copy of the last node, so that findings and INT8 scales stay with it."""
    name, schema = nodes[-1].outputs[0], operators.schema(nodes[-1].op, edit.opset)
    dropped = dict.fromkeys(schema.attributes if schema else ())
    [mean] = edit.clone(nodes[-1], nodes[0].inputs[:1], "GlobalAveragePool", **dropped)
    edit.replace(name, edit.op("Flatten", mean) if edit.info(name).rank == 2 else mean)
