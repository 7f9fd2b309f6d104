"""How each operator works on tensors whose axes are in another order. An operator without a handler is a border."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Array, Edit, Graph, Node, integers, is_expanded, is_weight, operators, value_of

from ...common.cuts import axes_of, with_axes
from .families import Layout

T = TypeVar("T")


@dataclass(frozen=True)
class Move:
    """`write` gets the node's inputs, with twins in place of the ports, and returns the twins of its outputs."""

    ports: Mapping[str, Layout]  # all outputs, and the inputs that change their layout
    write: Callable[[Edit, list[str]], Sequence[str]]


Handler = Callable[[Graph, Node, Layout], Move | None]


def _rank(layout: Layout) -> int:
    return len(layout) - layout.count(None)


def _place(layout: Layout, axis: int) -> int:
    """Where an axis, which may count from the end, is in the twin."""
    return layout.index(axis % _rank(layout))


def _listed(values: Sequence[T], layout: Layout, filler: T) -> list[T]:
    return [filler if axis is None else values[axis] for axis in layout]


def _only_widens(layout: Layout) -> bool:
    """Reductions and norms gain nothing from further axes alone, and TensorRT may give them slower kernels."""
    axes = [axis for axis in layout if axis is not None]
    return None in layout and axes == sorted(axes)


def _aligned(layout: Layout, rank: int) -> Layout:
    """The layout of an operand of lower rank, which is broadcast from the right."""
    missing = _rank(layout) - rank
    return tuple(None if axis is None or axis < missing else axis - missing for axis in layout)


def _rearranged(array: Array, layout: Layout) -> Array:
    moved = array.transpose([axis for axis in layout if axis is not None])
    return moved.reshape(_listed(array.shape, layout, 1))


def _weight(edit: Edit, name: str, layout: Layout) -> str:
    return edit.weight(name, lambda array: _rearranged(array, _aligned(layout, array.ndim)))


def _on_first(node: Node, layout: Layout, **attributes: Any) -> Move:
    """The first input and all outputs take the layout."""
    ports = dict.fromkeys((node.inputs[0], *node.outputs), layout)
    return Move(ports, lambda edit, inputs: edit.clone(node, inputs, **attributes))


def _with_list(node: Node, layout: Layout, index: int, name: str, values: Sequence[int]) -> Move:
    """Like `_on_first`, with new values for a list that is an attribute or an input, by opset."""
    if not node.input(index) and node.attribute(name) is not None:
        return _on_first(node, layout, **{name: list(values)})

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        return edit.clone(node, [*inputs[:index], edit.ints(values), *inputs[index + 1 :]])

    return Move(_on_first(node, layout).ports, write)


def _unary(graph: Graph, node: Node, layout: Layout) -> Move | None:
    return _on_first(node, layout)


def _all_inputs(graph: Graph, node: Node, layout: Layout) -> Move | None:
    ports, weights = {node.outputs[0]: layout}, set()
    for name in node.inputs:
        info = graph.info(name)
        if info.rank is None:
            return None
        if info.size == 1 and info.rank < _rank(layout):
            continue
        if is_weight(graph, name) and not is_expanded(graph, name):
            weights.add(name)
        else:
            ports[name] = _aligned(layout, info.rank)
    attributes: dict[str, Any] = {"axis": _place(layout, node.attribute("axis"))} if node.op == "Concat" else {}

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        pairs = zip(node.inputs, inputs, strict=True)
        operands = [_weight(edit, new, layout) if old in weights else new for old, new in pairs]
        return edit.clone(node, operands, **attributes)

    return Move(ports, write)


def _along_axis(graph: Graph, node: Node, layout: Layout) -> Move | None:
    if node.op == "Gather" and graph.info(node.inputs[1]).rank != 1:
        return None
    return _on_first(node, layout, axis=_place(layout, node.attribute("axis", 0)))


def _quantizer(graph: Graph, node: Node, layout: Layout) -> Move | None:
    return _on_first(node, layout) if graph.info(node.inputs[1]).size == 1 else None


def _first_of_trailing(layout: Layout, axis: int) -> int | None:
    """Where the axes from `axis` on begin in the twin; None if they are not its last."""
    axis %= _rank(layout)
    first = min(layout.index(each) for each in range(axis, _rank(layout)))
    return first if all(each is None or each >= axis for each in layout[first:]) else None


def _softmax(graph: Graph, node: Node, layout: Layout) -> Move | None:
    if graph.opset >= 13:
        axis: int | None = _place(layout, node.attribute("axis", -1))
    else:
        axis = _first_of_trailing(layout, node.attribute("axis", 1))
    return None if axis is None or _only_widens(layout) else _on_first(node, layout, axis=axis)


def _layer_norm(graph: Graph, node: Node, layout: Layout) -> Move | None:
    axis = node.attribute("axis", -1) % _rank(layout)
    normalized = tuple(range(axis, _rank(layout)))
    if len(node.outputs) > 1 or None in layout or layout[axis:] != normalized:
        return None
    if any(graph.info(name).rank not in range(len(normalized) + 1) for name in node.inputs[1:] if name):
        return None
    return _on_first(node, layout)


def _per_channel(graph: Graph, node: Node, layout: Layout) -> Move | None:
    """For operators that treat all positions of a channel alike."""
    return _on_first(node, layout) if layout[:2] == (0, 1) and None not in layout else None


def _batch_norm(graph: Graph, node: Node, layout: Layout) -> Move | None:
    """Where the channels leave the second axis, it becomes a Mul and an Add."""
    if len(node.outputs) > 1 or node.attribute("training_mode") or _rank(layout) < 2:
        return None
    if layout[1] == 1:
        return _on_first(node, layout)
    source = graph.producer(node.inputs[0])
    if source is not None and source.op in operators.CONVOLUTIONS:  # TensorRT folds it into the weights
        return None
    if graph.info(node.inputs[0]).dtype != TensorProto.FLOAT or not all(map(graph.is_constant, node.inputs[1:])):
        return None

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        scale, shift, mean, variance = (value_of(edit, name).astype(np.float64) for name in node.inputs[1:])
        factor = scale / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        shape = [-1 if axis == 1 else 1 for axis in layout]
        times = edit.store(factor.astype(np.float32).reshape(shape), node.inputs[1])
        plus = edit.store((shift - mean * factor).astype(np.float32).reshape(shape), node.inputs[2])
        return [edit.op("Add", edit.op("Mul", inputs[0], times), plus)]

    return Move(_on_first(node, layout).ports, write)


def _slice(graph: Graph, node: Node, layout: Layout) -> Move | None:
    axes = axes_of(graph, node)
    if axes is None:
        return None
    places = [_place(layout, axis) for axis in axes]
    if graph.opset < 10:
        return _on_first(node, layout, axes=places)
    return Move(_on_first(node, layout).ports, lambda edit, inputs: edit.clone(node, with_axes(edit, inputs, places)))


def _pad(graph: Graph, node: Node, layout: Layout) -> Move | None:
    if node.input(3):
        axes = integers(graph, node, 3, "axes")
        return _with_list(node, layout, 3, "axes", [_place(layout, axis) for axis in axes]) if axes else None
    pads, rank = integers(graph, node, 1, "pads"), _rank(layout)
    if not pads:
        return None
    return _with_list(node, layout, 1, "pads", _listed(pads[:rank], layout, 0) + _listed(pads[rank:], layout, 0))


def _tile(graph: Graph, node: Node, layout: Layout) -> Move | None:
    repeats = integers(graph, node, 1, "repeats")
    return _with_list(node, layout, 1, "repeats", _listed(repeats, layout, 1)) if repeats else None


def _reduction(graph: Graph, node: Node, layout: Layout) -> Move | None:
    by_index = node.op in ("ArgMax", "ArgMin")
    axes = [node.attribute("axis", 0)] if by_index else integers(graph, node, 1, "axes")
    if not axes or _only_widens(layout):
        return None
    places = sorted(_place(layout, axis) for axis in axes)
    move = _on_first(node, layout, axis=places[0]) if by_index else _with_list(node, layout, 1, "axes", places)
    if node.attribute("keepdims", 1):
        return move
    kept = [axis for axis in range(_rank(layout)) if layout.index(axis) not in places]
    result = tuple(None if axis is None else kept.index(axis) for axis in layout if axis is None or axis in kept)
    return Move({node.inputs[0]: layout, node.outputs[0]: result}, move.write)


def _resize(graph: Graph, node: Node, layout: Layout) -> Move | None:
    """Only into a layout whose first two axes keep their sizes, as every TensorRT release and the DLA take that."""
    order = [axis for axis in layout if axis is not None]
    if None in layout or node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    axes = [axis % len(order) for axis in node.attribute("axes", range(len(order)))]
    vectors = [index for index, name in enumerate(node.inputs) if index and graph.info(name).size == len(axes)]
    if len(vectors) != 1:
        return None
    index = vectors[0]
    value = graph.constant(node.inputs[index])
    if value is not None and value.dtype.kind == "f":
        resized = {axis for axis, scale in zip(axes, value.flat, strict=True) if scale != 1}
    else:
        before, after = graph.info(node.inputs[0]).shape or (), graph.info(node.outputs[0]).shape or ()
        resized = {axis for axis in axes if before[axis] != after[axis]}
    if resized.intersection(order[:2]):
        return None
    if node.attribute("axes"):
        return _on_first(node, layout, axes=[_place(layout, axis) for axis in axes])

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        vector = edit.op("Gather", inputs[index], edit.ints(order)) if value is None else edit.store(value[order])
        return edit.clone(node, [*inputs[:index], vector, *inputs[index + 1 :]])

    return Move(_on_first(node, layout).ports, write)


HANDLERS: Mapping[str, Handler] = {
    **dict.fromkeys(operators.UNARY, _unary),
    **dict.fromkeys((*operators.BROADCASTING, "Concat"), _all_inputs),
    **dict.fromkeys(("Split", "Gather"), _along_axis),
    **dict.fromkeys(operators.QUANTIZERS, _quantizer),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys((*operators.GLOBAL_POOLS, "InstanceNormalization", "GroupNormalization"), _per_channel),
    **dict.fromkeys((*operators.REDUCTIONS, "ArgMax", "ArgMin"), _reduction),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "Pad": _pad,
    "Slice": _slice,
    "Tile": _tile,
}


def rank_of(handlers: Mapping[str, Handler], graph: Graph, node: Node) -> int | None:
    """The rank of the layouts that a node's handler may be asked about; None if the node can take none."""
    handler = handlers.get(node.op)
    if handler is None or not all(node.outputs) or is_weight(graph, node.outputs[0]):
        return None
    if handler is _all_inputs:
        frame = node.outputs[0]
    elif node.inputs[0] in node.inputs[1:] or is_weight(graph, node.inputs[0]):
        return None
    else:
        frame = node.inputs[0]
    if any(graph.info(each).rank is None for each in node.outputs):
        return None
    rank = graph.info(frame).rank
    return rank if rank is not None and rank >= 2 else None
