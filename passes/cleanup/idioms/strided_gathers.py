"""Drops the Gather by which PyTorch's dynamo exporter writes an `as_strided` that moves nothing."""

from __future__ import annotations

import numpy as np

from rewriter.pass_api import Context, Edit, Example, Graph, Match, Op, Rule, Traits, arguments
from rewriter.pass_api.internal import Dim, product

_Strides = list[Dim]  # by how much an index rises along each axis, from 0; it is 0 for an axis of size 1
_DEEPEST = 12  # nodes that compute the indices


class DropStridedGathers(Rule):
    """A Gather that picks every element of a flattened tensor, in order, gives that tensor again.

    PyTorch's dynamo exporter writes one behind the mean over a channels-last image.
    """

    summary = "Drop a Gather that picks all elements in their order"
    traits = Traits(tidies=True)
    example = Example(
        "float[1,4,7,7] x",
        "m = GlobalAveragePool(x); f = Reshape(m, [-1]); g = Gather(f, int64[1,4,1,1]{0,1,2,3}); y = Relu(g)",
        "a = GlobalAveragePool(x); y = Relu(a)",
    )
    pattern = Op("Gather", Op("Reshape", "x", name="flat", shared=True), "indices")

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        shape = graph.info(match["x"]).shape
        if graph.info(match["flat"]).rank != 1 or shape is None or graph.info(match["indices"]).shape != shape:
            return False
        in_order = [0 if size == 1 else product(shape[axis + 1 :]) for axis, size in enumerate(shape)]
        return _strides(graph, match["indices"], _DEEPEST) == in_order

    def rewrite(self, edit: Edit, match: Match) -> str:
        return match["x"]


def _strides(graph: Graph, name: str, depth: int) -> _Strides | None:
    """None unless the indices begin at 0 and rise evenly along each axis."""
    shape, node = graph.info(name).shape, graph.producer(name)
    if (value := graph.constant(name)) is not None:
        steps = [int(value.take(1, axis).flat[0]) if value.size and n > 1 else 0 for axis, n in enumerate(value.shape)]
        even = np.tensordot(steps, np.indices(value.shape), 1)
        return list(steps) if np.array_equal(value, even) else None
    if node is None or shape is None or not depth:
        return None
    if node.op == "Range":
        start, step = (arguments.listed(graph, node, each) for each in ("start", "delta"))
        return [step[0]] if start == [0] and step else None
    if node.op in ("Reshape", "Unsqueeze"):
        old, inner = graph.info(node.inputs[0]).shape or (), _strides(graph, node.inputs[0], depth - 1)
        if inner is None or [size for size in old if size != 1] != [size for size in shape if size != 1]:
            return None
        kept = iter([stride for stride, size in zip(inner, old, strict=True) if size != 1])
        return [0 if size == 1 else next(kept) for size in shape]
    if node.op == "Mul":
        factor, inner = graph.constant(node.inputs[1]), _strides(graph, node.inputs[0], depth - 1)
        if factor is None or factor.size != 1 or inner is None or len(inner) != len(shape):
            return None
        return [stride * int(factor.item()) for stride in inner]
    if node.op != "Add":
        return None
    total: _Strides = [0] * len(shape)
    for operand in node.inputs:
        if (part := _strides(graph, operand, depth - 1)) is None:
            return None
        for axis, stride in enumerate(part, len(shape) - len(part)):
            total[axis] += stride
    return total
