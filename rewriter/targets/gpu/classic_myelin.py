"""Predicts which nodes classic TensorRT hands to Myelin, its compiler for norms and attention.

A region starts at a norm or a Softmax of a product, and takes in all that it can reach without crossing a convolution,
a pool or a Resize. Inside it, most reshapes, Transposes and activations cost nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rewriter.graph import operators
from rewriter.graph.change import Side
from rewriter.graph.node import Node
from rewriter.targets.gpu.classic_dataflow import Dataflow

_TAKEN = operators.POINTWISE | operators.NORMS | operators.PRODUCTS | operators.SOFTMAXES | operators.REDUCTIONS
_TAKEN |= operators.RESHAPES | {"Concat", "Slice", "Split", "Transpose"}
_TAKEN -= {"LeakyRelu", "PRelu"}
_MOST_NODES = 48  # that are searched for a region's start
_NEAR = 4  # nodes between a Softmax and its product, or a root and its mean


def _comes_from(side: Side, name: str, ops: frozenset[str]) -> bool:
    """Whether one of these operators makes the tensor, perhaps through some pointwise nodes."""
    ring = [name]
    for _ in range(_NEAR):
        sources = [source for source in map(side.producer, ring) if source]
        if any(source.op in ops for source in sources):
            return True
        ring = [each for source in sources if source.op in operators.POINTWISE for each in source.inputs]
    return False


def starts_a_region(side: Side, node: Node) -> bool:
    if node.op == "Div":  # a norm that is spelled out
        root = side.producer(node.input(1))
        return root is not None and root.op == "Sqrt" and _comes_from(side, root.inputs[0], operators.MEANS)
    if node.op == "Softmax":
        return _comes_from(side, node.inputs[0], operators.PRODUCTS)
    return node.op in operators.SELF_NORMS


def any_starts_a_region(side: Side, nodes: Iterable[Node]) -> bool:
    return any(starts_a_region(side, node) for node in nodes)


class Regions:
    """`may_exist` is False for a side that is known to have none, which spares the search."""

    def __init__(self, flow: Dataflow, may_exist: bool) -> None:
        self._flow, self.may_exist = flow, may_exist
        self._known: dict[Node, bool] = {}

    def __contains__(self, node: Node) -> bool:
        if not self.may_exist or node.op not in _TAKEN:
            return False
        if node not in self._known:
            self._search(node)
        return self._known[node]

    def _search(self, first: Node) -> None:
        """Breadth first. All the nodes that it meets share the answer."""
        met, found = [first], False
        for node in met:
            found = self._known.get(node) or starts_a_region(self._flow.side, node)
            if found or len(met) > _MOST_NODES:
                break
            met += [other for other in self._neighbours(node) if other.op in _TAKEN and other not in met]
        for node in met:
            self._known.setdefault(node, found)

    def _neighbours(self, node: Node) -> Iterator[Node]:
        flow = self._flow
        yield from filter(None, map(flow.side.producer, flow.operands(node)))
        for name in filter(flow.is_data, node.outputs):
            yield from flow.readers(name)
