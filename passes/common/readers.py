"""Whether anything uses a tensor."""

from __future__ import annotations

from rewriter.pass_api import Graph


def is_read(graph: Graph, name: str) -> bool:
    """By a node, or as an output."""
    return graph.is_output(name) or bool(graph.consumers(name))
