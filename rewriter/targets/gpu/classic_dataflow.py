"""The activations of one side of a change, with the nodes that make and read them."""

from __future__ import annotations

from rewriter.graph.change import Side
from rewriter.graph.node import Node
from rewriter.targets.gpu.costs import is_activation


class Dataflow:
    """The answers are remembered, so the side must not change meanwhile."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._data: dict[str, bool] = {}
        self._operands: dict[Node, list[str]] = {}

    def is_data(self, name: str) -> bool:
        """Whether a tensor is an activation, and not a weight or a shape."""
        found = self._data.get(name)
        if found is None:
            found = self._data[name] = bool(name) and is_activation(self.side, name)
        return found

    def operands(self, node: Node) -> list[str]:
        found = self._operands.get(node)
        if found is None:
            found = self._operands[node] = []
            for name in node.inputs:
                if self.is_data(name) and name not in found:
                    found.append(name)
        return found

    def readers(self, name: str) -> list[Node]:
        return [node for node in self.side.consumers(name) if node.op != "Shape"]

    def has_one_use(self, name: str) -> bool:
        return len(self.readers(name)) == 1 and not self.side.is_output(name)
