"""Computes the results of constant nodes, to be stored in their place."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.tensors import Array


def folded(scope: Scope, nodes: Sequence[Node]) -> tuple[list[Node], dict[str, Array]]:
    """Of nodes in topological order: those that can go, and the values of their tensors that the rest needs.

    A node whose results cannot be computed stays.
    """
    results: dict[Node, dict[str, Array]] = {}

    def is_needed(name: str) -> bool:
        return scope.is_output(name) or any(reader not in results for reader in scope.consumers(name))

    for node in reversed(nodes):
        needed = [name for name in node.outputs if name and is_needed(name)]
        values = {name: value for name in needed if (value := scope.constant(name)) is not None}
        if len(values) == len(needed) and all(value.shape == scope.info(name).static for name, value in values.items()):
            results[node] = values
    gone = list(reversed(results))
    return gone, {name: value for node in gone for name, value in results[node].items()}
