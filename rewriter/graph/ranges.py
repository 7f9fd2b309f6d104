"""The values that one node can give, from those that its inputs can have. It tells where Inf and NaN can arise.

Ordinary values are taken not to overflow in sums and products, so a square is finite. A constant beyond FP16's range,
such as a mask of -1e9, is no ordinary value: an engine may hold it as Inf.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rewriter.graph import operators
from rewriter.graph.node import Node
from rewriter.graph.tensors import Array

ORDINARY, _HUGE = 1e19, 1e38  # the bounds of ordinary values, and of those that are finite but come from a mask
FP16_LIMIT = 65504.0
_HANDING_ON = operators.MOVES | operators.MAXIMA | {"Cast", "CastLike", "Dropout", "ReduceMin", "TopK"}


@dataclass(frozen=True)
class Range:
    """`skips_zero` says that no value is 0, whatever the bounds. `cause` names what makes it other than finite."""

    low: float = -ORDINARY
    high: float = ORDINARY
    has_nan: bool = False
    skips_zero: bool = False
    cause: str = ""

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return not self.has_nan and self.size <= ORDINARY

    @property
    def has_inf(self) -> bool:
        return self.size == math.inf

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high and not self.skips_zero


Lookup = Callable[[str], Range]
_ANYTHING = Range(-math.inf, math.inf, has_nan=True)


def of_constant(value: Array, name: str = "") -> Range:
    if not value.size or value.dtype.kind in "OSUc":
        return Range()
    wide = value if value.dtype.kind in "biuf" else value.astype(np.float32)
    low, high, cause = float(wide.min()), float(wide.max()), f"the constant '{name}'"
    if math.isnan(low):
        return replace(_ANYTHING, cause=cause)
    if wide.dtype.kind == "f":
        low = min(low, -_HUGE) if low < -FP16_LIMIT else low
        high = max(high, _HUGE) if high > FP16_LIMIT else high
    return Range(low, high, skips_zero=bool(wide.all()), cause=cause)


def hull(parts: Iterable[Range]) -> Range:
    listed = list(parts)
    return Range(
        min(part.low for part in listed),
        max(part.high for part in listed),
        any(part.has_nan for part in listed),
        not any(part.has_zero for part in listed),
        next((part.cause for part in listed if not part.is_finite), ""),
    )


def mixture(parts: Iterable[Range]) -> Range:
    """What any arithmetic without poles makes of these."""
    whole = hull([Range(), *parts])
    return Range(-whole.size, whole.size, whole.has_nan or whole.has_inf, cause=whole.cause)


def _through(function: Callable[[Array], Any], data: Range) -> Range:
    """For a function that only rises or only falls. It is taken in FP32, so that it overflows as it does in a run."""
    with np.errstate(all="ignore"):
        ends = function(np.array([data.low, data.high], np.float32))
    return _ANYTHING if np.isnan(ends).any() else Range(float(ends.min()), float(ends.max()))


def _negated(data: Range) -> Range:
    return replace(data, low=-data.high, high=-data.low)


def _absolute(data: Range) -> Range:
    return replace(data, low=max(data.low, -data.high, 0), high=data.size)


def _sum(a: Range, b: Range) -> Range:
    low, high = a.low + b.low, a.high + b.high
    cancels = math.isnan(a.low + b.high) or math.isnan(a.high + b.low)
    return _ANYTHING if cancels else Range(low, high)


def _product(a: Range, b: Range) -> Range:
    if (a.has_inf and b.has_zero) or (b.has_inf and a.has_zero):
        return _ANYTHING
    corners = [x * y if x and y else 0.0 for x in (a.low, a.high) for y in (b.low, b.high)]
    return Range(min(corners), max(corners), skips_zero=not (a.has_zero or b.has_zero))


def _inverse(data: Range) -> Range:
    if data.low > 0 or data.high < 0:
        return Range(1 / data.high, 1 / data.low)
    if data.has_zero:
        return Range(0 if data.low >= 0 else -math.inf, math.inf)
    return Range(0 if data.low >= 0 else -ORDINARY, ORDINARY, skips_zero=not data.has_inf)


def _power(base: Range, exponent: Range) -> Range:
    if exponent.low != exponent.high:
        if base.low < 0:
            return _ANYTHING
        return _through(np.exp, _product(_logarithm(base), exponent))
    power = exponent.low
    if power < 0:
        return _inverse(_power(base, _negated(exponent)))
    if power % 2 == 0:
        base = _absolute(base)
    with np.errstate(all="ignore"):
        ends = np.power([base.low, base.high], power)
    if np.isnan(ends).any():
        return _ANYTHING
    low, high = ends.tolist() if base.has_inf else np.clip(ends, -_HUGE, _HUGE).tolist()
    return Range(low, high, skips_zero=not base.has_zero)


def _logarithm(data: Range) -> Range:
    if data.low == 0 and not data.has_zero:
        data = replace(data, low=1 / _HUGE)
    return _through(np.log, data)


def _maximum(a: Range, b: Range) -> Range:
    return Range(max(a.low, b.low), max(a.high, b.high))


def _minimum(a: Range, b: Range) -> Range:
    return Range(min(a.low, b.low), min(a.high, b.high))


def _total(data: Range) -> Range:
    """A sum of one or more elements."""
    whole = mixture([data])
    return replace(
        whole, low=data.low if data.low >= 0 else whole.low, high=data.high if data.high <= 0 else whole.high
    )


def _argument(node: Node, index: int, name: str, default: float, get: Lookup) -> Range:
    value = node.attribute(name, default)
    return get(node.inputs[index]) if node.input(index) else of_constant(np.array(value, np.float32), name)


def _clip(node: Node, get: Lookup) -> Range:
    """A bound that is not given is the largest number, and so stops an Inf."""
    raised = _maximum(get(node.inputs[0]), _argument(node, 1, "min", -_HUGE, get))
    return _minimum(raised, _argument(node, 2, "max", _HUGE, get))


def _pad(node: Node, get: Lookup) -> Range:
    data, fills = get(node.inputs[0]), node.attribute("mode", "constant") == "constant"
    return hull([data, _argument(node, 2, "value", 0, get)]) if fills else data


def _mean(node: Node, get: Lookup) -> Range:
    data = get(node.inputs[0])
    if node.attribute("mode") == "cubic" or data.has_inf:
        return mixture([data])
    if node.attribute("count_include_pad") and (any(node.attribute("pads", ())) or node.attribute("auto_pad")):
        data = hull([data, Range(0, 0)])
    return Range(data.low, data.high)


def _layer(node: Node, get: Lookup) -> Range:
    """A mel filter bank keeps a power spectrum from being negative."""
    operands = [get(name) for name in node.inputs if name]
    result, beta = mixture(operands), node.attribute("beta", 1)
    if min(node.attribute("alpha", 1), beta, *(each.low for each in operands)) < 0:
        return result
    return replace(result, low=operands[2].low * beta if operands[2:] else 0)


def _norm(node: Node, get: Lookup) -> Range:
    return mixture(map(get, node.inputs[:1])) if node.attribute("epsilon", 1) > 0 else _ANYTHING


def _softmax(node: Node, get: Lookup) -> Range:
    """A row that is -Inf throughout gives NaN."""
    return Range(0, 1, has_nan=get(node.inputs[0]).has_inf)


def _multiplied(node: Node, get: Lookup) -> Range:
    a, b = map(get, node.inputs)
    return _power(a, Range(2, 2)) if node.inputs[0] == node.inputs[1] else _product(a, b)


def _folded(step: Callable[[Range, Range], Range]) -> Callable[[Node, Lookup], Range]:
    return lambda node, get: functools.reduce(step, map(get, node.inputs))


_OF_ONE: dict[str, Callable[[Range], Range]] = {
    **dict.fromkeys(_HANDING_ON, lambda data: data),
    **dict.fromkeys(("Cos", "Sin"), lambda data: Range(-1, 1, has_nan=data.has_inf)),
    **dict.fromkeys(("CumSum", "ReduceSum"), _total),
    **dict.fromkeys(
        ("GlobalLpPool", "LpPool", "ReduceL1", "ReduceL2", "ReduceSumSquare"), lambda data: _total(_absolute(data))
    ),
    "Abs": _absolute,
    "Cosh": lambda data: _through(np.cosh, _absolute(data)),
    "Log": _logarithm,
    "LpNormalization": lambda data: Range(-1, 1, has_nan=data.has_zero or data.has_inf),
    "Neg": _negated,
    "Reciprocal": _inverse,
    "ReduceLogSum": lambda data: _logarithm(_total(data)),
    "Relu": lambda data: _maximum(data, Range(0, 0)),
    "Sqrt": lambda data: _power(data, Range(0.5, 0.5)),
}
_RULES: dict[str, Callable[[Node, Lookup], Range]] = {
    **dict.fromkeys(operators.WEIGHTED, _layer),
    **dict.fromkeys(operators.MEANS | operators.RESIZES, _mean),
    **dict.fromkeys(operators.SELF_NORMS, _norm),
    **dict.fromkeys(("Add", "Sum"), _folded(_sum)),
    "BatchNormalization": lambda node, get: mixture([get(node.inputs[0])]),
    "Clip": _clip,
    "Concat": lambda node, get: hull(map(get, node.inputs)),
    "Div": _folded(lambda a, b: _product(a, _inverse(b))),
    "Max": _folded(_maximum),
    "Min": _folded(_minimum),
    "Mod": _folded(lambda a, b: _ANYTHING if b.has_zero else mixture([a])),
    "Mul": _multiplied,
    "Pad": _pad,
    "Pow": _folded(_power),
    "Softmax": _softmax,
    "Sub": _folded(lambda a, b: _sum(a, _negated(b))),
    "Where": lambda node, get: hull(map(get, node.inputs[1:])),
}


def _raw(node: Node, get: Lookup) -> Range:
    operator = operators.describe(node.op)
    if operator.monotonic:
        return _through(operator.monotonic, get(node.inputs[0]))
    if node.op in _OF_ONE:
        return _OF_ONE[node.op](get(node.inputs[0]))
    if node.op in _RULES:
        return _RULES[node.op](node, get)
    result = mixture(get(name) for name in node.inputs if name)
    if operator.within_one:
        result = Range(-1, 1)
    return replace(result, low=0) if operator.never_negative else result


def of_output(node: Node, get: Lookup) -> Range:
    """The range of a node's outputs. An operator that has no rule, such as a plugin, is taken to have no pole."""
    read: list[Range] = []

    def noted(name: str) -> Range:
        read.append(get(name))
        return read[-1]

    result = _raw(node, noted)
    given = hull([Range(), *read])
    limit = _HUGE if given.size > ORDINARY or (node.op == "Pad" and result.size > ORDINARY) else ORDINARY
    low = result.low if result.low == -math.inf else min(max(result.low, -limit), limit)
    high = result.high if result.high == math.inf else min(max(result.high, -limit), limit)
    return Range(low, high, result.has_nan or given.has_nan, result.skips_zero, given.cause or repr(node))
