"""Stores the results of nodes in their place."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.graph.draft import Draft
from rewriter.graph.node import Node


def fold(draft: Draft, nodes: Sequence[Node]) -> bool:
    """Fold nodes, given in topological order, and tell whether any went. One that cannot be computed stays."""
    scope, gone = draft.scope, dict[Node, None]()

    def is_needed(name: str) -> bool:
        return scope.is_output(name) or any(reader not in gone for reader in scope.consumers(name))

    for node in reversed(nodes):
        needed = [name for name in node.outputs if name and is_needed(name)]
        values = {name: value for name in needed if (value := scope.constant(name)) is not None}
        if len(values) == len(needed) and all(value.shape == scope.info(name).static for name, value in values.items()):
            gone[node] = None
            for name, value in values.items():
                draft.settle(name, value)
    draft.remove(gone)
    return bool(gone)
