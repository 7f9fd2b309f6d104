"""Removes the addition of a tensor of zeros to a convolution's result."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from onnx import numpy_helper

from rewriter.pass_api import Candidate, Context, Edit, Graph, Node, Pass, Refusal, Traits, operators


class DropZeros(Pass):
    summary = "Remove an Add of zeros after a convolution, as exporters write for an unused conditioning input"
    traits = Traits(composes=True)

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            if node.op != "Add":
                continue
            for data, other in (node.inputs, node.inputs[::-1]):
                layer, shape = _layer_behind(graph, data), graph.info(data).shape
                if layer and shape and shape == graph.info(other).shape and _is_zeros(graph, other):
                    yield Candidate([node, layer], partial(_build, node, data), "drop an Add of zeros")
                    break


def _layer_behind(graph: Graph, name: str) -> Node | None:
    """The convolution that makes a tensor, or of whose result it is a part."""
    node = graph.producer(name)
    if node is not None and node.op in ("Slice", "Split"):
        node = graph.producer(node.inputs[0])
    return node if node is not None and node.op in operators.CONVOLUTIONS else None


def _is_zeros(graph: Graph, name: str) -> bool:
    node = graph.producer(name)
    if node is not None and node.op == "ConstantOfShape":
        fill = node.attribute("value")
        return fill is None or not numpy_helper.to_array(fill).any()
    value = graph.constant(name)
    return value is not None and not value.any()


def _build(node: Node, data: str, edit: Edit) -> None:
    edit.replace(node.outputs[0], data)
