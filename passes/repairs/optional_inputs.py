"""Rewrites the two ways of omitting an optional input that TensorRT's parser does not understand."""

from __future__ import annotations

from functools import partial

from onnx import TensorProto

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, arguments
from rewriter.pass_api.internal import NodePass, Offers

from ..common.releases import PARSED, REQUIRED, UNLESS_PARSED

# For each operator, the last input, which the parser reads even if its name is empty.
_ALWAYS_READ = {"Conv": 2, "Gemm": 2, "Slice": 4, "Split": 1, "Squeeze": 1, "Trilu": 1}
_ALWAYS_READ |= {"QuantizeLinear": 2, "DequantizeLinear": 2}


class RepairOptionalInputs(NodePass):
    """TensorRT's parser refuses a Slice without `axes` that has fewer starts than its data has axes. It also refuses an
    empty name as the last input of Conv, Gemm, Slice, Split, Squeeze, Trilu or a Q/DQ node.
    """

    summary = "State the axes of a Slice, and drop an empty name at the end of the inputs, where the parser needs it"
    traits = REQUIRED
    traits_by_kind = UNLESS_PARSED
    ops = _ALWAYS_READ
    example = Example(
        "float[4,16,8] x",
        before="y = Slice(x, [0], [2])",
        after="y = Slice(x, [0], [2], [0])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        axes = arguments.axes(graph, node) if node.op == "Slice" and node.input(1) and not node.input(3) else None
        if axes and len(axes) != graph.info(node.inputs[0]).rank:
            is_parsed = len(node.inputs) == 3 and graph.info(node.inputs[1]).dtype == TensorProto.INT32
            kind = PARSED if is_parsed else ""
            yield Candidate([node], partial(_build, node, {"axes": axes}), "state the axes of the Slice", kind=kind)
        elif node.inputs[_ALWAYS_READ[node.op] :] == ("",):
            yield Candidate([node], partial(_build, node, {}), f"drop the empty input of the {node.op}")


def _build(node: Node, values: dict[str, list[int]], edit: Edit) -> None:
    inputs = list(node.inputs)
    while not inputs[-1]:
        inputs.pop()
    for old, new in zip(node.outputs, edit.restated(node, inputs, **values), strict=True):
        edit.replace(old, new)
