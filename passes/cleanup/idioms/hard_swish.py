"""One spelling for HardSwish, and one for the HardSigmoid in it."""

from __future__ import annotations

import math

from onnx import TensorProto

from rewriter.pass_api import Context, Edit, Example, Graph, Match, Node, OneOf, Op, Product, arguments
from rewriter.pass_api.internal import Pattern

from .activations import Activation

_FIRST_OPSET = 14  # of HardSwish
_SIXTH, _FIFTH = 1 / 6, 0.2  # the slopes of PyTorch and of Keras 2


def _clamped(line: Pattern, top: float, name: str = "") -> Pattern:
    """From 0 to `top`."""
    return OneOf(
        Op("Clip", line, name=name, when=lambda graph, node: arguments.bounds(graph, node) == (0, top)),
        Op("Min", OneOf(Op("Relu", line), Op("Max", line, 0)), top, name=name),
        Op("Max", Op("Min", line, top), 0, name=name),
        Op("Relu", Op("Min", line, top), name=name),
    )


def _is_that_of_hard_swish(graph: Graph, node: Node) -> bool:
    return math.isclose(node.attribute("alpha", _FIFTH), _SIXTH, rel_tol=5e-6) and node.attribute("beta", 0.5) == 0.5


def _has_operator(graph: Graph, data: str) -> bool:
    """TensorRT's HardSwish takes no BF16."""
    return graph.opset >= _FIRST_OPSET and graph.info(data).dtype != TensorProto.BFLOAT16


def _hard_sigmoid(edit: Edit, data: str, slope: float = _SIXTH) -> str:
    return edit.op("HardSigmoid", data, alpha=slope, beta=0.5)


_SHIFTED = Op("Add", "x", 3)
_UP_TO_SIX = _clamped(_SHIFTED, 6)
_UP_TO_ONE = _clamped(OneOf(Op("Add", Product("x", times=_SIXTH), 0.5), Product(_SHIFTED, times=_SIXTH)), 1)


class UnifyHardSwish(Activation):
    """A spelled-out hard swish, such as `x * relu6(x + 3) / 6`, becomes the operator HardSwish.

    Below opset 14, and in BF16, it becomes a HardSigmoid and a Mul.
    """

    summary = "Give HardSwish one spelling"
    example = Example(
        "float[n,64] x",
        "s = Add(x, 3.0); c = Clip(s, 0.0, 6.0); m = Mul(x, c); y = Div(m, 6.0)",
        "y = HardSwish(x)",
    )
    pattern = OneOf(
        Op("Mul", "x", Op("HardSigmoid", "x", name="operator", when=_is_that_of_hard_swish)),
        Op("Mul", "x", _UP_TO_ONE),
        Product("x", _UP_TO_SIX, times=_SIXTH),
    )

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        is_spelled = "operator" in match and not _has_operator(graph, match["x"])
        return not is_spelled and super().applies(graph, match, context)

    def rewrite(self, edit: Edit, match: Match) -> str:
        if _has_operator(edit.graph, match["x"]):
            return edit.op("HardSwish", match["x"])
        return edit.op("Mul", match["x"], _hard_sigmoid(edit, match["x"]))


class UnifyHardSigmoid(Activation):
    """A spelled-out hard sigmoid, such as `relu6(x + 3) / 6`, becomes the operator HardSigmoid."""

    summary = "Give HardSigmoid one spelling"
    example = Example(
        "float[n,64] x",
        "s = Add(x, 3.0); c = Clip(s, 0.0, 6.0); y = Div(c, 6.0)",
        "y = HardSigmoid<alpha=0.1667>(x)",
    )
    pattern = OneOf(
        _UP_TO_ONE,
        _clamped(Op("Add", Product("x", times=_FIFTH), 0.5), 1, name="keras"),
        Product(_UP_TO_SIX, times=_SIXTH),
        Op("Div", Op("Mul", "gated", _UP_TO_SIX), 6),
        Op("Mul", Op("Mul", "gated", _UP_TO_SIX), _SIXTH),
    )

    def rewrite(self, edit: Edit, match: Match) -> str:
        gate = _hard_sigmoid(edit, match["x"], _FIFTH if "keras" in match else _SIXTH)
        return edit.op("Mul", match["gated"], gate) if "gated" in match else gate
