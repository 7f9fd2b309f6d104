"""Follows the ranges of values through a model with finite inputs, on demand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from rewriter.graph import operators
from rewriter.graph.arguments import fill
from rewriter.graph.change import Change
from rewriter.graph.guards import of_node
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, bodies_of, reads_of
from rewriter.graph.ranges import Lookup, Range, hull, mixture, of_constant
from rewriter.graph.tensors import FLOATS
from rewriter.graph.view import View

_OF_A_TYPE: dict[int, Range] = {TensorProto.BOOL: Range(0, 1), TensorProto.UINT8: Range(0, 255)}


def _truth(view: View, node: Node, get: Lookup) -> Range:
    """A condition that holds everywhere or nowhere, such as the mask of an input that has no padding."""

    def operand(index: int) -> Range:
        found = get(node.inputs[index])
        return Range(int(found.low > 0), int(found.has_nan or found.size > 0))

    if node.op == "Cast" or operators.describe(node.op).keeps_scale:
        return operand(0)
    if node.op == "Not":
        return Range(1 - operand(0).high, 1 - operand(0).low)
    if node.op in ("And", "Or"):
        joined = min if node.op == "And" else max
        return Range(joined(operand(0).low, operand(1).low), joined(operand(0).high, operand(1).high))
    if node.op == "GreaterOrEqual" and view.info(node.inputs[0]).dtype == TensorProto.INT64:
        return Range(int(get(node.inputs[0]).low >= 0 >= get(node.inputs[1]).high), 1)
    return _OF_A_TYPE[TensorProto.BOOL]


def _made(view: View, node: Node, name: str, get: Lookup) -> Range:
    dtype = view.info(name).dtype
    if node.op in ("Shape", "Size"):
        return Range(1)
    if node.op == "ConstantOfShape":
        return of_constant(fill(node), name)
    if node.op == "Range" and get(node.inputs[2]).low > 0 and get(node.inputs[0]).is_finite:
        return Range(get(node.inputs[0]).low)
    if node.op == "Where" and (condition := get(node.inputs[0])).low == condition.high:
        return get(node.inputs[1 if condition.low else 2])
    if dtype == TensorProto.BOOL:
        return _truth(view, node, get)
    if dtype in _OF_A_TYPE:
        return _OF_A_TYPE[dtype]
    found = of_node(view, node, get)
    if not dtype or dtype in FLOATS:
        return found
    if not found.is_finite or node.op == "TopK":
        return Range()
    return Range(float(np.floor(found.low)), float(np.ceil(found.high)))


def _callers(body: Scope) -> Iterator[tuple[Scope, Node]]:
    for scope in [body.parent] if body.parent else body.model.scopes():
        for node in scope.members:
            if body in bodies_of(node) or body is body.model.callee(node):
                yield scope, node


class _Walk:
    """With `alone`, the inputs of every loop and function count as finite, which ends the recursion."""

    def __init__(self, alone: bool = False) -> None:
        self._own: dict[Scope, dict[str, Range]] | None = defaultdict(dict) if alone else None

    def _known(self, scope: Scope) -> dict[str, Range]:
        return scope.ranges if self._own is None else self._own[scope]

    def range(self, scope: Scope, name: str) -> Range:
        scope = scope.owner(name)
        known, pending = self._known(scope), [name]
        while name not in known:
            tensor = pending[-1]
            node = None if scope.is_constant(tensor) else scope.producer(tensor)
            reads = reads_of(node) if node else ()
            if missing := [each for each in reads if each not in known and scope.producer(each)]:
                pending += missing
            elif pending.pop() not in known:
                known[tensor] = self._computed(scope, tensor)
        return known[name]

    def _computed(self, scope: Scope, name: str) -> Range:
        value, node = scope.weights(name), scope.producer(name)
        if value is not None:
            return of_constant(value, name)
        if node is None:
            return self._input(scope, name)
        if node.op == "If":
            place = node.outputs.index(name)
            return hull(self.range(body, body.outputs[place]) for body in bodies_of(node))
        callee = scope.model.callee(node)
        if bodies := [callee] if callee else bodies_of(node):
            return mixture([*self._arguments(scope, node), *(each for body in bodies for each in self._results(body))])
        return _made(scope, node, name, lambda each: self.range(scope, each))

    def _arguments(self, scope: Scope, node: Node) -> list[Range]:
        return [self.range(scope, name) for name in node.inputs if name]

    def _results(self, body: Scope) -> list[Range]:
        walk = _Walk(alone=True) if self._own is None else self
        return [walk.range(body, name) for name in body.outputs]

    def _input(self, scope: Scope, name: str) -> Range:
        if scope is scope.model.graph or self._own is not None:
            return _OF_A_TYPE.get(scope.info(name).dtype, Range())
        arguments = [each for caller in _callers(scope) for each in self._arguments(*caller)]
        return mixture([*arguments, *(self._results(scope) if scope.parent else ())])


def range_of(scope: Scope, name: str) -> Range:
    """The values that a tensor can have for some finite input of the model."""
    return _Walk().range(scope, name)


def ranges_after(change: Change, anew: bool = False) -> Lookup:
    """The same for the scope with the change made. A replaced tensor keeps its range, unless it is found `anew`."""
    known = {name: of_constant(value, name) for name, value in change.constants.items()}

    def get(name: str) -> Range:
        return known.get(name) or range_of(change.scope, name)

    for node in change.added:
        for name in node.outputs:
            if name and (anew or name not in change.replaced):
                value = change.constant(name)
                known[name] = _made(change, node, name, get) if value is None else of_constant(value, name)
    return get
