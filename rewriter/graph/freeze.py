"""Makes constant what the user says will not vary: shape arithmetic, and weights that are listed as inputs."""

from __future__ import annotations

from rewriter.graph.commit import commit
from rewriter.graph.draft import Draft
from rewriter.graph.folding import folded
from rewriter.graph.inference import infer_declared
from rewriter.graph.model import Model, Scope

_MAKER = "static"


def overridable_weights(model: Model) -> list[str]:
    """The initializers that are also inputs, and so only defaults to ONNX. TensorRT takes them as constants."""
    graph = model.graph
    return [name for name in graph.inputs if name in graph.initializers and graph.stored(name) is None]


def make_weights_constant(model: Model) -> list[str]:
    """Take those initializers off the inputs, and return them. Call it before the sample shapes are set."""
    graph, names = model.graph, overridable_weights(model)
    if names:
        graph.input_set = graph.input_set.difference(names)
        graph.inputs = tuple(name for name in graph.inputs if name in graph.input_set)
        graph.changed = True
        infer_declared(model)
    return names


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
    nodes, values = folded(scope, [node for node in scope.nodes if derived.intersection(node.outputs)])
    if not values:
        return
    draft = Draft(scope, nodes[0], _MAKER)
    for name, value in values.items():
        draft.replace(name, draft.store(value, name))
    draft.remove(nodes)
    commit(draft.finish(), _MAKER)
