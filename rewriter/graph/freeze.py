"""Replaces shape arithmetic by its result, once the input shapes are frozen."""

from __future__ import annotations

from rewriter.graph.commit import commit
from rewriter.graph.draft import Draft
from rewriter.graph.model import Model, Scope

_MAKER = "static"


def fold_shape_arithmetic(model: Model) -> None:
    """Store every small tensor that follows from shapes alone."""
    for scope in reversed(model.scopes()):
        _fold(scope)


def _fold(scope: Scope) -> None:
    derived: set[str] = set()
    for node in scope.nodes:
        from_shapes = node.op == "Shape" or derived.intersection(node.inputs)
        if from_shapes and all(scope.info(name).known is not None for name in node.outputs):
            derived.update(node.outputs)
    folded = [node for node in scope.nodes if derived.intersection(node.outputs)]
    values = {}
    for name in (name for node in folded for name in node.outputs):
        value = scope.info(name).known
        read = scope.is_output(name) or any(not derived.intersection(n.outputs) for n in scope.consumers(name))
        if value is not None and read:
            values[name] = value
    if not values:
        return
    draft = Draft(scope, folded[0], _MAKER)
    for name, value in values.items():
        draft.replace(name, draft.store(value, name))
    draft.remove(folded)
    commit(draft.finish(), _MAKER)
