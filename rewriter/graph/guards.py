"""Ranges that are narrower than a node's operands alone suggest, because those operands depend on each other."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from rewriter.graph import arguments, operators
from rewriter.graph.node import Node
from rewriter.graph.ranges import ORDINARY, Lookup, Range, hull, of_output
from rewriter.graph.view import View

_ALIASES = operators.RESHAPES | {"Cast", "Expand", "Identity"}
_DEPTH = 5  # nodes between a guard and what it guards
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual", "Less": "Greater", "LessOrEqual": "GreaterOrEqual"}
_NEGATED = {"Greater": "LessOrEqual", "GreaterOrEqual": "Less", "Less": "GreaterOrEqual", "LessOrEqual": "Greater"}


def _maker(view: View, name: str, *ops: str) -> Node | None:
    """The node that makes a tensor's values, if it is one of `ops`."""
    node = view.definition(name)
    while node is not None and node.op in _ALIASES:
        node = view.definition(node.inputs[0])
    return node if node is not None and node.op in ops else None


def _compared(op: str, data: Range, other: Range, holds: bool) -> Range:
    """What is left of `data` where its comparison with `other` holds, or fails."""
    if op == "Equal":
        is_zero = other.low == other.high == 0
        return other if holds else replace(data, skips_zero=data.skips_zero or is_zero)
    op = op if holds else _NEGATED[op]
    is_strict, has_nan = not op.endswith("OrEqual"), data.has_nan and not holds
    if op.startswith("Greater"):
        low = max(data.low, other.low)
        return Range(low, max(data.high, low), has_nan, is_strict and other.low == 0, data.cause)
    high = min(data.high, other.high)
    return Range(min(data.low, high), high, has_nan, is_strict and other.high == 0, data.cause)


def _implied(view: View, condition: str, holds: bool, get: Lookup) -> dict[str, Range]:
    """What a condition tells of the tensors that it tests."""
    node = view.definition(condition)
    if node is None or not node.inputs:
        return {}
    name = node.inputs[0]
    data = get(name)
    if node.op == "Not":
        return _implied(view, name, not holds, get)
    if node.op in ("Cast", "Identity"):
        return _implied(view, name, holds, get) | ({name: replace(data, skips_zero=True)} if holds else {})
    if node.op == ("And" if holds else "Or"):
        return _implied(view, name, holds, get) | _implied(view, node.inputs[1], holds, get)
    if node.op == "IsNaN" and not holds:
        return {name: replace(data, has_nan=False)}
    if node.op == "IsInf" and not holds:
        low = max(data.low, -ORDINARY) if node.attribute("detect_negative", 1) else data.low
        high = min(data.high, ORDINARY) if node.attribute("detect_positive", 1) else data.high
        return {name: replace(data, low=low, high=high)}
    if node.op != "Equal" and node.op not in _MIRRORED:
        return {}
    other = node.inputs[1]
    found = {
        name: _compared(node.op, data, get(other), holds),
        other: _compared(_MIRRORED.get(node.op, node.op), get(other), data, holds),
    }
    for tested, narrowed in list(found.items()):
        source = view.definition(tested)
        if source is not None and source.op == "Abs" and not narrowed.has_zero:
            found[source.inputs[0]] = replace(get(source.inputs[0]), skips_zero=True)
    return found


def _where(view: View, node: Node, get: Lookup) -> Range:
    """Each branch counts only where it is taken, as in Where(d == 0, 0, n / d)."""

    def given(facts: dict[str, Range], name: str, depth: int) -> Range:
        source = view.definition(name) if facts and depth else None
        if name in facts or source is None or source.op not in operators.ELEMENTWISE or source.op == "Where":
            return facts.get(name) or get(name)
        return of_output(source, lambda each: given(facts, each, depth - 1))

    taken = (_implied(view, node.inputs[0], holds, get) for holds in (True, False))
    return hull(given(facts, name, _DEPTH) for facts, name in zip(taken, node.inputs[1:], strict=True))


def _less_its(view: View, node: Node | None, reduction: str) -> bool:
    """Whether a node subtracts a reduction of a tensor from that tensor."""
    source = _maker(view, node.inputs[1], reduction) if node else None
    return node is not None and source is not None and source.inputs[0] == node.inputs[0]


def _squared(view: View, name: str) -> str | None:
    node = _maker(view, name, "Mul", "Pow")
    return node.inputs[0] if node and arguments.exponent(view, node) == 2 else None


def _is_variance(view: View, node: Node) -> bool:
    """Whether a Sub takes the square of a tensor's mean from the mean of its squares."""
    means = ("ReduceMean", "GlobalAveragePool")
    first, second = _maker(view, node.inputs[0], *means), _maker(view, _squared(view, node.inputs[1]) or "", *means)
    return first is not None and second is not None and _squared(view, first.inputs[0]) == second.inputs[0]


def _masks_no_whole_row(view: View, softmax: Node, get: Lookup) -> bool:
    """Whether a Softmax reads finite scores plus a constant mask, such as a causal one, that leaves each row some."""
    node = _maker(view, softmax.inputs[0], "Add", "Where")
    if node is None or softmax.attribute("axis", -1) not in (-1, (view.info(softmax.inputs[0]).rank or 0) - 1):
        return False
    first, second = node.inputs[-2:]
    for scores, other in ((first, second), (second, first)):
        mask = view.constant(other if node.op == "Add" else node.inputs[0])
        if mask is not None and get(scores).is_finite and get(other).high < math.inf:
            is_open = np.isfinite(mask) if node.op == "Add" else mask == (scores == first)
            return bool(np.atleast_1d(is_open).any(-1).all())
    return False


def of_node(view: View, node: Node, get: Lookup) -> Range:
    """The range of a node's floating-point outputs, given that of any tensor ahead of it."""
    if node.op == "Where":
        return _where(view, node, get)
    if node.op == "DequantizeLinear":
        source = _maker(view, node.inputs[0], "QuantizeLinear")
        return Range(0) if source is not None and get(source.inputs[0]).low >= 0 else Range()
    result = of_output(node, get)
    if node.op == "Softmax" and result.has_nan and _masks_no_whole_row(view, node, get):
        return Range(0, 1)
    if node.op == "Sub" and (_less_its(view, node, "ReduceMin") or _is_variance(view, node)):
        return replace(result, low=0)
    if node.op == "Sub" and _less_its(view, node, "ReduceMax"):
        return replace(result, high=0)
    if node.op == "ReduceSum" and (exponentials := _maker(view, node.inputs[0], "Exp")):
        is_softmax = _less_its(view, _maker(view, exponentials.inputs[0], "Sub"), "ReduceMax")
        return replace(result, low=1) if is_softmax else result
    return result
