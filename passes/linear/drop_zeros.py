"""Removes the addition of a tensor of zeros to a convolution's result."""

from __future__ import annotations

from onnx import numpy_helper

from rewriter.pass_api import Context, Edit, Example, Graph, Match, OneOf, Op, Rule, Traits, operators

_LAYER = Op(operators.CONVOLUTIONS, name="data", shared=True)
_PART = Op(("Slice", "Split"), Op(operators.CONVOLUTIONS, shared=True), name="data", shared=True)


class DropZeros(Rule):
    """The zeros must have the shape of the convolution's result. TensorRT for RTX 1.6.1 cannot build a Piper voice that
    has such Adds.
    """

    summary = "Remove an Add of zeros after a convolution, as exporters write for an unused conditioning input"
    traits = Traits(composes=True)
    pattern = Op("Add", OneOf(_LAYER, _PART), "zeros")
    example = Example(
        "float[1,16,100] x",
        before="a = Conv(x, float[32,16,1]); b = Add(a, float[1,32,100]{0}); y = Tanh(b)",
        after="a = Conv(x, float[32,16,1]); y = Tanh(a)",
    )

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        shape, source = graph.info(match["data"]).shape, graph.producer(match["zeros"])
        if not shape or shape != graph.info(match["zeros"]).shape:
            return False
        if source is not None and source.op == "ConstantOfShape":
            fill = source.attribute("value")
            return fill is None or not numpy_helper.to_array(fill).any()
        value = graph.constant(match["zeros"])
        return value is not None and not value.any()

    def describe(self, match: Match) -> str:
        return "drop an Add of zeros"

    def rewrite(self, edit: Edit, match: Match) -> str:
        return match["data"]
