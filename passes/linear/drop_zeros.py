"""Removes the addition of a tensor of zeros to a convolution's result."""

from __future__ import annotations

from rewriter.pass_api import Context, Edit, Graph, Match, OneOf, Op, Rule, Traits, arguments, operators

_LAYER = Op(operators.CONVOLUTIONS, name="data", shared=True)
_PART = Op(("Slice", "Split"), Op(operators.CONVOLUTIONS, shared=True), name="data", shared=True)


class DropZeros(Rule):
    summary = "Remove an Add of zeros after a convolution, as exporters write for an unused conditioning input"
    traits = Traits(composes=True)
    pattern = Op("Add", OneOf(_LAYER, _PART), "zeros")

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        shape, source = graph.info(match["data"]).shape, graph.producer(match["zeros"])
        if not shape or shape != graph.info(match["zeros"]).shape:
            return False
        if source is not None and source.op == "ConstantOfShape":
            return not arguments.fill(source).any()
        value = graph.constant(match["zeros"])
        return value is not None and not value.any()

    def describe(self, match: Match) -> str:
        return "drop an Add of zeros"

    def rewrite(self, edit: Edit, match: Match) -> str:
        return match["data"]
