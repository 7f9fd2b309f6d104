"""Reads a dynamic size from the input that brings it in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass
from rewriter.pass_api.internal import Dim, counted, crops_a_dynamic_axis

from .sweeps import TIDIES, Place, sweep


class TraceSizes(Pass):
    """Exporters ask each layer's result for the size of the batch. Such a tensor then has a second reader, which keeps
    the layers on its two sides from being merged or moved. The input that the tensor comes from has the same size, and
    one Shape of it serves the whole model.
    """

    summary = "Read a dynamic size from the input that has it, and not from a layer's result"
    traits = TIDIES
    example = Example(
        "float[n,8] x => float[n,8] y",
        before="a = Relu(x); b = Shape(a); c = Gather(b, 0); d = Cast<to=1>(c); y = Div(a, d)",
        after="a = Relu(x); b = Shape(x); c = Gather(b, 0); d = Cast<to=1>(c); y = Div(a, d)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        picks = {node: measured for node in graph.nodes if (measured := _measured(graph, node))}
        if not picks:
            return
        origins, nodes, places = _origins(graph), [], []
        for node, measured in picks.items():
            origin = origins.get(measured)
            if origin and origin != measured and _has_sizes(graph, origin, node):
                nodes.append(node)
                places.append(Place(node.outputs[0], [origin], partial(_read, node)))
        if nodes:
            yield sweep(nodes, places, f"read {counted(len(nodes), 'size')} from the inputs")


def _origins(graph: Graph) -> dict[str, str]:
    """For each tensor, the input that it comes from. It is empty behind a crop of a dynamic axis."""
    origins = {name: name for name in graph.inputs if not graph.has_default(name)}
    for node in graph.nodes:
        if found := [origins[name] for name in node.inputs if name in origins]:
            origin = found[0] if all(found) and not crops_a_dynamic_axis(graph, node) else ""
            origins.update(dict.fromkeys(filter(None, node.outputs), origin))
    return origins


def _measured(graph: Graph, node: Node) -> str:
    """The tensor from whose Shape the node picks some sizes; empty if it does not."""
    source = graph.producer(node.input(0)) if node.op in ("Gather", "Slice") else None
    return source.inputs[0] if source and source.op == "Shape" else ""


def _has_sizes(graph: Graph, name: str, pick: Node) -> bool:
    """Whether dynamic sizes are picked, and each is that of exactly one axis of the tensor."""
    value, shape = graph.info(pick.outputs[0]).value, graph.info(name).shape or ()
    if value is None or value.ndim > 1:
        return False
    dynamic = [size for size in value.reshape(-1).tolist() if not isinstance(size, int)]
    return bool(dynamic) and all(shape.count(size) == 1 for size in dynamic)


def _read(pick: Node, edit: Edit, sources: Sequence[str]) -> str:
    (name,), value = sources, edit.info(pick.outputs[0]).value
    assert value is not None
    shape: Sequence[Dim] = edit.info(name).shape or ()
    if value.ndim == 0:
        return edit.op("Gather", edit.op("Shape", name), edit.store(np.array(shape.index(value.item()), np.int64)))
    sizes = edit.sizes(name)
    return edit.ints([size if isinstance(size, int) else sizes[shape.index(size)] for size in value.tolist()])
