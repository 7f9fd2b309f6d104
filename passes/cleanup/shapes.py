"""Replaces the computed shape of a Reshape or a Resize by a constant."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, arguments
from rewriter.pass_api.internal import Dim, counted

from ..common.resizes import by_scales, whole_scales
from .sweeps import TIDIES, Place, sweep


class FoldShapes(Pass):
    """Exporters compute the shape of a Reshape with Shape, Gather, Unsqueeze and Concat nodes. A constant says the same
    if each dynamic size is that of the data's same axis, written 0, or if only one size is dynamic, written -1. A
    Resize to computed sizes gets constant scales, if each axis grows by a whole number.

    Dynamic sizes stay dynamic. A new -1 never stands beside a 0, as it could not be worked out for an empty tensor.
    """

    summary = "Make the computed shape of a Reshape or a Resize a constant, where 0, -1 or a scale can say it"
    traits = TIDIES
    example = Example(
        "float[n,t,64] x => float[n,t,8,8] y",
        before="a = Shape<end=2>(x); b = Concat<axis=0>(a, [8,8]); y = Reshape(x, b)",
        after="y = Reshape(x, [0,0,8,8])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        places = {node: place for node in graph.nodes if (place := _place(graph, node))}
        if places:
            yield sweep(list(places), list(places.values()), f"make {counted(len(places), 'computed shape')} constant")


def _place(graph: Graph, node: Node) -> Place | None:
    if node.op == "Reshape" and not graph.is_constant(node.input(1)):
        shape = constant_shape(graph, node, node.input(0))
        if shape is not None:
            return Place(node.outputs[0], node.inputs[:1], partial(write_reshape, node, shape))
    sizes = arguments.tensor(graph, node, "sizes") if node.op == "Resize" else ""
    if sizes and not graph.is_constant(sizes) and (scales := whole_scales(graph, node)):
        return Place(node.outputs[0], node.inputs[:1], lambda edit, sources: by_scales(edit, node, sources[0], scales))
    return None


def write_reshape(reshape: Node, shape: Sequence[int], edit: Edit, sources: Sequence[str]) -> str:
    return edit.clone(reshape, [sources[0], edit.ints(shape)], allowzero=None)[0]


def _entries(graph: Graph, name: str) -> list[Dim | None] | None:
    """Those of a vector, each None where it is not known."""
    info, maker = graph.info(name), graph.definition(name)
    if info.rank != 1 or info.size is None:
        return None
    if info.value is not None:
        return list(info.value.tolist())
    entries: list[Dim | None] = []
    for part in map(graph.info, maker.inputs) if maker and maker.op == "Concat" else [info]:
        entries += [None] * (part.size or 0) if part.value is None else part.value.reshape(-1).tolist()
    return entries if len(entries) == info.size else None


def constant_shape(graph: Graph, node: Node, data: str) -> list[int] | None:
    """The constant shape by which a Reshape of `data` gives the node's result, for every input; None if none does."""
    source, result = graph.info(data).shape or (), graph.info(node.outputs[0]).shape
    stated = _entries(graph, node.input(1)) if node.op == "Reshape" else None
    if result is None or (stated is not None and len(stated) != len(result)):
        return None
    shape = []
    for axis, (size, entry) in enumerate(zip(result, stated or result, strict=True)):
        is_copied = entry == 0 and stated is not None and not node.attribute("allowzero")
        if entry is not None and entry not in (0, -1) and not isinstance(size, int):
            size = entry
        if isinstance(size, int):
            if size <= 0:
                return None
            shape.append(size)
        elif source[axis : axis + 1] == (size,) or (is_copied and data == node.input(0)):
            shape.append(0)
        else:
            shape.append(-1)
    if shape.count(-1) > 1:
        return None
    if -1 in shape and 0 in shape and (stated is None or stated[shape.index(-1)] != -1):
        return None
    return shape
