"""Replaces shape arithmetic by its result, once the input shapes are frozen."""

from __future__ import annotations

from rewriter.graph.edit import Edit
from rewriter.graph.model import Model


def fold_shape_arithmetic(model: Model) -> None:
    """Store every small tensor that follows from shapes alone."""
    for graph in reversed(model.scopes()):
        derived: set[str] = set()
        for node in graph.nodes:
            from_shapes = node.op == "Shape" or derived.intersection(node.inputs)
            if from_shapes and all(graph.info(name).known is not None for name in node.outputs):
                derived.update(node.outputs)
        folded = [node for node in graph.nodes if derived.intersection(node.outputs)]
        if not any(graph.consumers(name) or name in graph.outputs for name in derived):
            continue
        edit = Edit(graph, folded[0], "static")
        for name in (name for node in folded for name in node.outputs):
            value = graph.info(name).known
            read = name in graph.outputs or any(not derived.intersection(n.outputs) for n in graph.consumers(name))
            if value is not None and read:
                edit.replace(name, edit.store(value, name))
        if edit._replaced:
            edit.remove(folded)
            edit._finish()
            edit._commit()
