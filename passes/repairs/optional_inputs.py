"""Rewrites the two ways of omitting an optional input that TensorRT's parser does not understand."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from onnx import TensorProto

from rewriter.pass_api import Candidate, Context, Edit, Graph, Node, Pass

from ..common.cuts import with_axes
from ..common.releases import PARSED, REQUIRED, UNLESS_PARSED

# For each operator, the last input, which the parser reads even if its name is empty.
_ALWAYS_READ = {"Conv": 2, "Gemm": 2, "Slice": 4, "Split": 1, "Squeeze": 1, "Trilu": 1}
_ALWAYS_READ |= {"QuantizeLinear": 2, "DequantizeLinear": 2}


class RepairOptionalInputs(Pass):
    summary = "State the axes of a Slice, and drop an empty name at the end of the inputs, where the parser needs it"
    traits = REQUIRED
    traits_by_kind = UNLESS_PARSED

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        for node in graph.nodes:
            if node.op not in _ALWAYS_READ:
                continue
            if count := _unstated_axes(graph, node):
                is_parsed = len(node.inputs) == 3 and graph.info(node.inputs[1]).dtype == TensorProto.INT32
                summary, kind = "state the axes of the Slice", PARSED if is_parsed else ""
                yield Candidate([node], partial(_build, node, count), summary, kind=kind)
            elif node.inputs[_ALWAYS_READ[node.op] :] == ("",):
                yield Candidate([node], partial(_build, node, 0), f"drop the empty input of the {node.op}")


def _unstated_axes(graph: Graph, node: Node) -> int:
    """The number of axes that a Slice cuts without naming them, if it leaves others whole."""
    if node.op != "Slice" or node.input(3):
        return 0
    count = graph.info(node.input(1)).size or 0
    return count if count < (graph.info(node.input(0)).rank or 0) else 0


def _build(node: Node, axes: int, edit: Edit) -> None:
    inputs = with_axes(edit, node.inputs, range(axes)) if axes else list(node.inputs)
    while not inputs[-1]:
        inputs.pop()
    for old, new in zip(node.outputs, edit.clone(node, inputs), strict=True):
        edit.replace(old, new)
