"""Operators that treat all positions alike, and so work on a folded tensor as they do on a plain one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rewriter.pass_api import Edit, Graph, Node, Size, is_weight, operators

from ._polyphase import Fold


def operands(graph: Graph, node: Node) -> list[str] | None:
    """The inputs that must be folded like the output; None if the node cannot work on folded tensors."""
    shape = graph.info(node.outputs[0]).shape if len(node.outputs) == 1 else None
    if shape is None or len(shape) < 3 or not isinstance(shape[1], int):
        return None
    if node.op in operators.UNARY or node.op in operators.QUANTIZERS:
        scalars = all(graph.info(name).size == 1 for name in node.inputs[1:] if name)
        return [node.inputs[0]] if scalars and not is_weight(graph, node.inputs[0]) else None
    if node.op == "BatchNormalization":
        return [node.inputs[0]] if all(map(graph.is_constant, node.inputs[1:])) else None
    if node.op not in operators.BROADCASTING:
        return None
    found = []
    for name in node.inputs:
        dims = graph.info(name).shape
        if dims is None:
            return None
        dims = (1,) * (len(shape) - len(dims)) + dims
        if is_weight(graph, name) or graph.info(name).size == 1:
            if any(d != 1 for d in (dims[0], *dims[2:])):
                return None
        elif dims[1:] == shape[1:] and graph.info(name).rank == len(shape):
            found.append(name)
        else:
            return None
    return found or None


def emit(edit: Edit, node: Node, fold: Fold, folded: Callable[[str], str]) -> str:
    """The node on folded operands."""
    carried = operands(edit.graph, node) or ()
    axis = 0 if node.op == "BatchNormalization" else -1 - len(fold.factors)

    def convert(name: str) -> str:
        if name in carried:
            return folded(name)
        if not name or (edit.info(name).size == 1 and axis):
            return name
        return edit.weight(name, lambda array: fold.per_channel(array, axis))

    return edit.clone(node, [convert(name) for name in node.inputs])[0]


def unfold_after_activation(
    edit: Edit, node: Node, folded: str, fold: Fold, channels: int, lengths: Sequence[Size]
) -> None:
    """Replace a convolution's output, unfolding only after the pointwise nodes that TensorRT fuses into it."""
    graph, name = edit.graph, node.outputs[0]
    while (reader := graph.sole_consumer(name)) and set(operands(graph, reader) or ()) == {name}:
        if graph.info(reader.outputs[0]).shape != graph.info(name).shape:
            break
        folded, name = emit(edit, reader, fold, {name: folded}.__getitem__), reader.outputs[0]
    cuts = {axis: (0, length) for axis, length in enumerate(lengths, 2)}
    edit.replace(name, edit.slice(fold.unfold(edit, folded, channels), cuts))
