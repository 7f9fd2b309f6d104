"""Operators that treat all positions alike, and so work on a folded tensor as they do on a plain one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rewriter.pass_api import Edit, Graph, Node, is_weight, operators
from rewriter.pass_api.internal import Array, Size

from .polyphase import Fold
from .refold import Layout
from .tensors import has_constants

_POINTWISE = operators.UNARY | operators.QUANTIZERS | operators.BROADCASTING | {"BatchNormalization"}


def operands(graph: Graph, node: Node) -> list[str] | None:
    """The inputs that must be folded like the output; None if the node cannot work on folded tensors."""
    shape = graph.info(node.outputs[0]).shape if node.op in _POINTWISE and len(node.outputs) == 1 else None
    if shape is None or len(shape) < 3 or not isinstance(shape[1], int):
        return None
    if node.op in operators.UNARY or node.op in operators.QUANTIZERS:
        scalars = all(graph.info(name).size == 1 for name in node.inputs[1:] if name)
        return [node.inputs[0]] if scalars and not is_weight(graph, node.inputs[0]) else None
    if node.op == "BatchNormalization":
        return [node.inputs[0]] if has_constants(graph, node) else None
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


def emit(edit: Edit, node: Node, fold: Fold | Layout, folded: Callable[[str], str], surplus: int = 0) -> str:
    """The node on folded operands, which end in `surplus` channels whose values do not matter."""
    carried = operands(edit.graph, node) or ()
    axis = 0 if node.op == "BatchNormalization" else -1 - len(fold.factors)

    def spread(array: Array) -> Array:
        if not surplus:
            return fold.per_channel(array, axis)
        ends = [(0, 0)] * array.ndim
        ends[axis] = (0, surplus)
        return np.pad(fold.per_channel(array, axis), ends, "edge")

    def convert(name: str) -> str:
        if name in carried:
            return folded(name)
        if not name or (edit.info(name).size == 1 and node.op != "BatchNormalization"):
            return name
        return edit.weight(name, spread)

    return edit.clone(node, [convert(name) for name in node.inputs])[0]


def follower(graph: Graph, name: str) -> Node | None:
    """The pointwise node that alone reads a tensor, and that TensorRT can therefore fuse into the layer ahead."""
    reader = graph.sole_consumer(name)
    if reader is None or set(operands(graph, reader) or ()) != {name} or reader.op == "Cast":
        return None
    return reader if graph.info(reader.outputs[0]).shape == graph.info(name).shape else None


def unfold_after_activation(
    edit: Edit, node: Node, folded: str, fold: Fold, channels: int, lengths: Sequence[Size]
) -> None:
    """Replace a convolution's output. Surplus channels are cut, and the rest unfolded, only after its followers."""
    name, real, width = node.outputs[0], channels * fold.count, edit.sizes(folded)[1]
    assert isinstance(width, int)
    while reader := follower(edit.graph, name):
        folded, name = emit(edit, reader, fold, {name: folded}.__getitem__, width - real), reader.outputs[0]
    plain = fold.unfold(edit, edit.slice(folded, {1: (0, real)}), channels)
    cuts = {axis: (0, length) for axis, length in enumerate(lengths, 2)}
    edit.replace(name, edit.requantized(name, edit.slice(plain, cuts)))
