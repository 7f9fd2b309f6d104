"""Follows a tensor through the arithmetic on it, and writes each result as a polynomial."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Graph, Node, arguments, operators
from rewriter.pass_api.internal import Dim

from . import polynomials
from .polynomials import ONE, Polynomial, Term

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOATS = (TensorProto.FLOAT, *HALVES)
_MEANS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_EXPONENTS = {"Sqrt": 0.5, "Reciprocal": -1.0}
_MOST_NODES, _MOST_TERMS = 64, 8


def reduced_axes(graph: Graph, node: Node) -> tuple[int, ...]:
    """The axes of a mean or a sum, counted from the front; none for another node, or if they are not known."""
    axes = arguments.axes(graph, node) if node.op in _MEANS else None
    return tuple(sorted(set(axes or ())))


class Trace:
    """`values` has the tensors that follow from `source`, constants, and means over `axes` alone.

    One of lower rank than the source is a statistic without its reduced axes. A layer norm `is_centered`, and an
    RMS norm is not.
    """

    def __init__(
        self, graph: Graph, source: str, axes: tuple[int, ...], shape: Sequence[Dim], is_centered: bool
    ) -> None:
        self.is_centered = is_centered
        self.graph, self.source, self.axes, self.shape = graph, source, axes, tuple(shape)
        self.values: dict[str, Polynomial] = {source: {Term(data=1): np.ones(())}}
        self.nodes: list[Node] = []  # in topological order
        self.epsilon: float | None = None
        self.is_rescaled = False  # whether the root is of a multiple of the variance, such as a sum of squares
        pending = deque(graph.consumers(source))
        while pending and len(self.nodes) < _MOST_NODES:
            node = pending.popleft()
            if len(node.outputs) != 1 or node.outputs[0] in self.values:
                continue
            with np.errstate(all="ignore"):
                value = self._value(node)
            if value and len(value) <= _MOST_TERMS and graph.info(node.outputs[0]).dtype in FLOATS:
                self.values[node.outputs[0]] = value
                self.nodes.append(node)
                pending += graph.consumers(node.outputs[0])

    def is_whole(self, name: str) -> bool:
        """Whether a traced tensor has the source's shape."""
        return _fits(self.graph.info(name).shape, self.shape)

    def _value(self, node: Node) -> Polynomial | None:
        if node.op in ("Add", "Sub", "Mul", "Div", "Pow", "Max") and len(node.inputs) == 2:
            return self._binary(node)
        value = self.values.get(node.input(0))
        if value is None or node.op in ("Cast", "Identity"):
            return value
        if node.op in _EXPONENTS:
            return self._power(value, _EXPONENTS[node.op])
        if node.op == "Neg":
            return polynomials.scaled(value, -1)
        if node.op == "Relu":
            return value if polynomials.as_variance(value, self.is_centered) else None
        if node.op in operators.RESHAPES or node.op == "Expand":
            return value if self._stays_aligned(node, value) else None
        return self._reduced(node, value)

    def _operand(self, name: str, rank: int | None) -> Polynomial | None:
        info = self.graph.info(name)
        if name in self.values:
            return self.values[name] if info.rank == rank else None
        constant = self.graph.constant(name) if info.size == 1 or rank == len(self.shape) else None
        if constant is None or not constant.size:
            return None
        return {ONE: constant.astype(np.float64).reshape(() if constant.size == 1 else constant.shape)}

    def _binary(self, node: Node) -> Polynomial | None:
        rank = self.graph.info(node.outputs[0]).rank
        first, second = (self._operand(name, rank) for name in node.inputs)
        if first is None or second is None:
            return None
        if node.op in ("Add", "Sub"):
            return polynomials.total(first, polynomials.scaled(second, -1 if node.op == "Sub" else 1))
        if node.op in ("Mul", "Div"):
            factor = second if node.op == "Mul" else self._power(second, -1)
            return factor and polynomials.product(first, factor)
        if node.op == "Pow":
            exponent = _number(second)
            return None if exponent is None else self._power(first, exponent)
        value, floor = (second, first) if _number(second) is None else (first, second)
        is_guard = _number(floor) == 0 and polynomials.as_variance(value, self.is_centered)  # against rounding
        return value if is_guard else None

    def _power(self, value: Polynomial, exponent: float) -> Polynomial | None:
        """Any value can be squared. Only a constant, or a power of the deviation, takes another exponent."""
        if exponent == 2:
            return polynomials.product(value, value)
        if variance := polynomials.as_variance(value, self.is_centered):
            factor, epsilon = variance
            if self.epsilon not in (None, epsilon):
                return None
            self.is_rescaled |= not math.isclose(factor, 1, rel_tol=1e-3)
            self.epsilon, value = epsilon, {Term(deviation=2): np.array(factor)}
        term, *others = value
        degree = term.deviation * exponent
        if others or term != Term(deviation=term.deviation) or degree % 1:
            return None
        return {Term(deviation=int(degree)): value[term] ** exponent}

    def _reduced(self, node: Node, value: Polynomial) -> Polynomial | None:
        if reduced_axes(self.graph, node) != self.axes or not self.is_whole(node.inputs[0]):
            return None
        mean = polynomials.mean(value)
        if mean is None or node.op != "ReduceSum":
            return mean
        sizes = [size for axis in self.axes if isinstance(size := self.shape[axis], int)]
        return polynomials.scaled(mean, math.prod(sizes)) if len(sizes) == len(self.axes) else None

    def _stays_aligned(self, node: Node, value: Polynomial) -> bool:
        """Whether a reshape or an Expand only drops, restores or fills the reduced axes."""
        before, after = (self.graph.info(name).shape for name in (node.inputs[0], node.outputs[0]))
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        dropped = tuple(size for axis, size in enumerate(self.shape) if axis not in self.axes)
        if before is None or after is None:
            return False
        if node.op == "Expand":
            is_aligned = len(before) == len(after) == len(self.shape)
            return is_aligned and all(
                new in (old, own) for old, new, own in zip(before, after, self.shape, strict=True)
            )
        is_statistic = (_fits(before, kept) or _fits(before, dropped)) and polynomials.is_uniform(value)
        if not is_statistic:
            return before == after
        # A reshape keeps the number of elements, so one dynamic size may go by another name.
        return any(_fits(after, each) and sum(map(operator.ne, after, each)) <= 1 for each in (kept, dropped))


def _fits(shape: Sequence[Dim] | None, wanted: Sequence[Dim]) -> bool:
    """Whether the static sizes agree. A traced tensor's dynamic ones are the source's, by whatever name."""
    return shape is not None and _static_sizes(shape) == _static_sizes(wanted)


def _static_sizes(shape: Sequence[Dim]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def _number(value: Polynomial) -> float | None:
    return float(value[ONE].item()) if value.keys() == {ONE} and polynomials.is_uniform(value) else None
