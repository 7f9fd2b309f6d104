"""Spells activations that the DLA lacks with the operators that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from rewriter.pass_api import (
    DLAS,
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    arguments,
    operators,
    value_of,
)
from rewriter.pass_api.internal import Array, NodePass, Offers

from ..common.builds import replacing
from ..common.tensors import is_float

Lowering = Callable[[Edit, Node, str], str]  # writes what a node does to the tensor that it is given


class LowerActivations(NodePass):
    """Each of these would fall back to the GPU, and cut the DLA's subgraph in two. The pass takes HardSwish,
    HardSigmoid, Swish, Gelu's tanh form, Neg, Pow by 2 or 3, Div by a constant, and a Clip with bounds that the DLA
    lacks.
    """

    summary = "Spell hard-swish, hard-sigmoid, Div by a constant and the like with operators that the DLA has"
    targets = DLAS
    traits = Traits(repairs=("dla-clip",))
    ops = operators.UNARY | {"Div", "Pow"}
    example = Example(
        "float[1,16,8,8] x",
        before="y = HardSwish(x)",
        after="""a = Mul(x, float[1,1,1,1]{0.1667}); b = Add(a, float[1,1,1,1]{0.5}); c = Clip(b, 0.0, 1.0)
                 y = Mul(x, c)""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        data = node.input(0)
        if is_float(graph, data) and not graph.is_constant(data) and (lowering := lowering_of(graph, node)):
            yield Candidate([node], replacing(node, lowering, data), f"spell {node.op} with simpler operators")


def lowering_of(graph: Graph, node: Node) -> Lowering | None:
    if node.op == "Div":
        return _divide if graph.is_constant(node.input(1)) else None
    if node.op == "Pow":
        exponent = graph.info(node.input(1)).known
        return _POWERS.get(exponent.item()) if exponent is not None and exponent.ndim == 0 else None
    if node.op == "Gelu":
        return _gelu if node.attribute("approximate") == "tanh" else None
    if node.op == "Clip":
        bounds = arguments.bounds(graph, node)
        native = bounds is not None and bounds[0] == 0 and (1 <= bounds[1] <= 127 or bounds[1] == math.inf)
        return None if bounds is None or native else partial(_clamp, bounds[0], bounds[1])
    return _SIMPLE.get(node.op)


def _with(edit: Edit, op: str, data: str, value: float) -> str:
    return edit.op(op, data, edit.literal(np.full([1] * (edit.info(data).rank or 0), value), data))


def _ramp(edit: Edit, data: str, slope: float, offset: float) -> str:
    return edit.clip(_with(edit, "Add", _with(edit, "Mul", data, slope), offset), 0, 1)


def _hard_sigmoid(edit: Edit, node: Node, data: str) -> str:
    return _ramp(edit, data, node.attribute("alpha", 0.2), node.attribute("beta", 0.5))


def _hard_swish(edit: Edit, node: Node, data: str) -> str:
    return edit.op("Mul", data, _ramp(edit, data, 1 / 6, 0.5))


def _swish(edit: Edit, node: Node, data: str) -> str:
    alpha = node.attribute("alpha", 1.0)
    return edit.op("Mul", data, edit.op("Sigmoid", data if alpha == 1 else _with(edit, "Mul", data, alpha)))


def _negate(edit: Edit, node: Node, data: str) -> str:
    return _with(edit, "Mul", data, -1)


def _square(edit: Edit, node: Node, data: str) -> str:
    return edit.op("Mul", data, data)


def _cube(edit: Edit, node: Node, data: str) -> str:
    return edit.op("Mul", _square(edit, node, data), data)


def _gelu(edit: Edit, node: Node, data: str) -> str:
    """The tanh form, by (1 + tanh(y)) / 2 = sigmoid(2y)."""
    root = 2 * math.sqrt(2 / math.pi)
    factor = _with(edit, "Add", _with(edit, "Mul", _square(edit, node, data), 0.044715 * root), root)
    return edit.op("Mul", data, edit.op("Sigmoid", edit.op("Mul", data, factor)))


def _clamp(low: float, high: float, edit: Edit, node: Node, data: str) -> str:
    if low != -math.inf:
        data = _with(edit, "Max", data, low)
    return data if high == math.inf else _with(edit, "Min", data, high)


def reciprocal(edit: Edit, name: str) -> Array:
    divisor = value_of(edit, name)
    with np.errstate(all="ignore"):
        result: Array = np.asarray(1 / divisor.astype(np.float64)).astype(divisor.dtype)
    if not (np.isfinite(result) & (abs(result) >= np.finfo(divisor.dtype).tiny)).all():
        raise Refused("out-of-range", "the divisor's reciprocal does not fit its type")
    return result


def _divide(edit: Edit, node: Node, data: str) -> str:
    return edit.op("Mul", data, edit.store(reciprocal(edit, node.inputs[1]), node.inputs[1]))


_POWERS: dict[float, Lowering] = {2: _square, 3: _cube}
_SIMPLE: dict[str, Lowering] = {"HardSigmoid": _hard_sigmoid, "HardSwish": _hard_swish, "Neg": _negate, "Swish": _swish}
