"""Finds the outputs of a region that need no run, as both sides compute them by the same operations."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from rewriter.graph import operators
from rewriter.graph.cutout import Cutout
from rewriter.graph.model import literal
from rewriter.graph.node import Node, bodies_of, id_of
from rewriter.graph.tensors import Stored


class _Expressions:
    """Numbers tensors so that two get one number only if the same operators make them from the same data."""

    def __init__(self, cutout: Cutout) -> None:
        self._cutout = cutout
        self._numbers: dict[Hashable, int] = {}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _of_data(self, tensor: Stored) -> int:
        array = self._cutout.storage.array(tensor)
        data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return self._number((array.dtype, array.shape, hashlib.sha256(data).digest()))

    def _of_node(self, node: Node, inputs: list[int]) -> list[int]:
        if node.op == "Identity":
            return inputs
        if node.op == "Constant" and (tensor := literal(node)) is not None:
            return [self._of_data(tensor)]
        is_repeatable = operators.is_repeatable(node.op, self._cutout.opset) and not bodies_of(node)
        operation = node.signature if is_repeatable else id_of(node)
        return [self._number((operation, *inputs, len(node.outputs), index)) for index in range(len(node.outputs))]

    def of_outputs(self, after: bool) -> list[int]:
        constants, made = self._cutout.constants, dict[str, int]()

        def number(name: str) -> int:
            if name not in made:
                made[name] = self._of_data(constants[name]) if name in constants else self._number(name)
            return made[name]

        for node in self._cutout.nodes(after):
            made.update(zip(node.outputs, self._of_node(node, [number(name) for name in node.inputs]), strict=True))
            made.pop("", None)
        return [number(name) for name in self._cutout.outputs]


def differing_outputs(cutout: Cutout) -> list[str]:
    """The outputs that the two sides compute in different ways."""
    expressions = _Expressions(cutout)
    sides = zip(cutout.outputs, expressions.of_outputs(after=False), expressions.of_outputs(after=True), strict=True)
    return [name for name, before, after in sides if before != after]
