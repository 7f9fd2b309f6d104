"""What the rules for activations share."""

from __future__ import annotations

from rewriter.pass_api import GPUS, Context, Graph, Match, Rule, Traits

from ...common.norms.trace import FLOATS


class Activation(Rule):
    """A rule for a function of the tensor "x". The DLA lacks most of their operators, and has spellings of its own."""

    targets = GPUS
    traits = Traits(tidies=True)

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        """A constant of one element may have more axes than the data, and so change the shape."""
        data = graph.info(match["x"])
        constants = [name for node in match.nodes for name in node.inputs if name and graph.is_constant(name)]
        widens = any((graph.info(name).rank or 0) > (data.rank or 0) for name in constants)
        return data.dtype in FLOATS and not widens
