"""One spelling for SiLU."""

from __future__ import annotations

from rewriter.pass_api import Edit, Example, Graph, Match, Node, OneOf, Op, Product

from .activations import Activation

_DIVISOR = Op("Add", Op("Exp", Product("x", times=-1)), 1)
_GATE = OneOf(Op("Sigmoid", Op("Mul", "x", 1)), Op("Reciprocal", _DIVISOR), Op("Div", 1, _DIVISOR))


def _is_plain(graph: Graph, node: Node) -> bool:
    return bool(node.attribute("alpha", 1.0) == 1)


class UnifySilu(Activation):
    """SiLU, or Swish, is spelled as a Sigmoid and a Mul. Every release builds those, and fuses them."""

    summary = "Give SiLU one spelling"
    example = Example(
        "float[n,64] x",
        "m = Neg(x); e = Exp(m); d = Add(1.0, e); y = Div(x, d)",
        "a = Sigmoid(x); y = Mul(x, a)",
    )
    pattern = OneOf(Op("Swish", "x", when=_is_plain), Op("Div", "x", _DIVISOR), Op("Mul", "x", _GATE))

    def rewrite(self, edit: Edit, match: Match) -> str:
        return edit.op("Mul", match["x"], edit.op("Sigmoid", match["x"]))
