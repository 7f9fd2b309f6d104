"""How each operator works on tensors whose axes are in another order. An operator without a handler is a border."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Edit, Graph, Node, Refusal, arguments, is_weight, operators
from rewriter.pass_api.internal import Array, has_weights, is_expanded

from ..common.affine import affine_of
from ..common.marks import AS_CONVOLUTION, would_undo
from ..common.tensors import has_constants, is_dequantized

T = TypeVar("T")
# For each axis of a tensor's twin, the axis of the tensor that it is; None for a further axis of size 1.
Layout = tuple[int | None, ...]


@dataclass(frozen=True)
class Move:
    """`write` gets the node's inputs, with twins in place of the ports, and returns the twins of its outputs."""

    ports: Mapping[str, Layout]  # all outputs, and the inputs that change their layout
    write: Callable[[Edit, list[str]], Sequence[str]]


Handler = Callable[[Graph, Node, Layout], Move | None]


def _rank(layout: Layout) -> int:
    return len(layout) - layout.count(None)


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


def on_first(node: Node, layout: Layout, **values: Any) -> Move:
    """The first input and all outputs take the layout, and the node takes these arguments."""
    ports = dict.fromkeys((node.inputs[0], *node.outputs), layout)
    return Move(ports, lambda edit, inputs: edit.restated(node, inputs, **values))


def product_refusal(graph: Graph, node: Node, *sources: str) -> Refusal | None:
    """Why a convolution must not become a MatMul. `sources` are tensors ahead of it that it would read as well."""
    if AS_CONVOLUTION in node.marks:
        return would_undo(node)
    if not has_weights(graph, node):
        return Refusal(node, "weights-not-constant", "its weights are computed at run time, or can be overridden")
    if is_dequantized(graph, *node.inputs, *sources):
        return Refusal(node, "quantization-would-change", "TensorRT fuses its Q/DQ nodes and its bias as a convolution")
    return None


def conv_as_product(node: Node, edit: Edit, inputs: list[str]) -> list[str]:
    """For a convolution whose data has each output's taps, with their channels, along its last axis."""
    matrix = edit.weight(inputs[1], lambda array: np.moveaxis(array, (0, 1), (-1, -2)).reshape(-1, len(array)))
    geometry = dict.fromkeys(("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"))
    [product] = edit.clone(node, [inputs[0], matrix], "MatMul", **geometry)
    return [edit.op("Add", product, inputs[2]) if node.input(2) else product]


def _places(graph: Graph, node: Node, layout: Layout) -> list[int]:
    """Where the axes that a node works along are in the twin; none if they are not known."""
    return [layout.index(axis) for axis in arguments.axes(graph, node, _rank(layout)) or ()]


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
    attributes: dict[str, Any] = (
        {"axis": layout.index(node.attribute("axis") % _rank(layout))} if node.op == "Concat" else {}
    )

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        pairs = zip(node.inputs, inputs, strict=True)
        operands = [_weight(edit, new, layout) if old in weights else new for old, new in pairs]
        return edit.clone(node, operands, **attributes)

    return Move(ports, write)


def along_axis(graph: Graph, node: Node, layout: Layout) -> Move | None:
    """Before opset 13 a Softmax takes in all the axes behind its own, which must then stay the last."""
    places = _places(graph, node, layout)
    if not places or (node.op == "Gather" and graph.info(node.inputs[1]).rank != 1):
        return None
    if node.op in operators.SOFTMAXES and graph.opset < 13 and _rank(layout[min(places) :]) != len(places):
        return None
    return on_first(node, layout, axis=min(places))


def along_axes(graph: Graph, node: Node, layout: Layout) -> Move | None:
    places = _places(graph, node, layout)
    return on_first(node, layout, axes=places) if places else None


def _quantizer(graph: Graph, node: Node, layout: Layout) -> Move | None:
    return on_first(node, layout) if graph.info(node.inputs[1]).size == 1 else None


def _softmax(graph: Graph, node: Node, layout: Layout) -> Move | None:
    return None if _only_widens(layout) else along_axis(graph, node, layout)


def _layer_norm(graph: Graph, node: Node, layout: Layout) -> Move | None:
    normalized = tuple(arguments.axes(graph, node) or ())
    if len(node.outputs) > 1 or None in layout or layout[-len(normalized) :] != normalized:
        return None
    if any(graph.info(name).rank not in range(len(normalized) + 1) for name in node.inputs[1:] if name):
        return None
    return on_first(node, layout)


def _per_channel(graph: Graph, node: Node, layout: Layout) -> Move | None:
    """For operators that treat all positions of a channel alike."""
    return on_first(node, layout) if layout[:2] == (0, 1) and None not in layout else None


def _batch_norm(graph: Graph, node: Node, layout: Layout) -> Move | None:
    """Where the channels leave the second axis, it becomes a Mul and an Add."""
    if len(node.outputs) > 1 or node.attribute("training_mode") or _rank(layout) < 2:
        return None
    if layout[1] == 1:
        return on_first(node, layout)
    source = graph.producer(node.inputs[0])
    if source is not None and source.op in operators.CONVOLUTIONS:  # TensorRT folds it into the weights
        return None
    if graph.info(node.inputs[0]).dtype != TensorProto.FLOAT or not has_constants(graph, node):
        return None

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        factor, shift = (np.asarray(each, np.float32) for each in affine_of(edit, node, node.inputs[0]))
        shape = [-1 if axis == 1 else 1 for axis in layout]
        times = edit.store(factor.reshape(shape), node.inputs[1])
        plus = edit.store(shift.reshape(shape), node.inputs[2])
        return [edit.op("Add", edit.op("Mul", inputs[0], times), plus)]

    return Move(on_first(node, layout).ports, write)


def pad(graph: Graph, node: Node, layout: Layout) -> Move | None:
    if arguments.tensor(graph, node, "axes"):
        return along_axes(graph, node, layout)
    amounts = arguments.padding(graph, node, _rank(layout)).amounts
    if amounts is None:
        return None
    return on_first(node, layout, pads=[pair[side] for side in (0, 1) for pair in _listed(amounts, layout, (0, 0))])


def _tile(graph: Graph, node: Node, layout: Layout) -> Move | None:
    repeats = arguments.listed(graph, node, "repeats")
    return on_first(node, layout, repeats=_listed(repeats, layout, 1)) if repeats else None


def _reduction(graph: Graph, node: Node, layout: Layout) -> Move | None:
    places = sorted(_places(graph, node, layout))
    if not places or _only_widens(layout):
        return None
    move = (
        on_first(node, layout, axes=places)
        if node.op in operators.REDUCTIONS
        else on_first(node, layout, axis=places[0])
    )
    if node.attribute("keepdims", 1):
        return move
    kept = [axis for axis in range(_rank(layout)) if layout.index(axis) not in places]
    result = tuple(None if axis is None else kept.index(axis) for axis in layout if axis is None or axis in kept)
    return Move({node.inputs[0]: layout, node.outputs[0]: result}, move.write)


def _resize(graph: Graph, node: Node, layout: Layout) -> Move | None:
    """Only into a layout whose first two axes keep their sizes, as every TensorRT release and the DLA take that."""
    order, resizing = [axis for axis in layout if axis is not None], arguments.resizing(graph, node)
    index = arguments.place(node.op, graph.opset, resizing.by)
    if None in layout or not resizing.is_plain or index is None:
        return None
    before, after = graph.info(node.inputs[0]).shape or (), graph.info(node.outputs[0]).shape or ()
    if any(resizing.scales[axis] != 1 if resizing.scales else before[axis] != after[axis] for axis in order[:2]):
        return None
    if node.attribute("axes"):
        return along_axes(graph, node, layout)
    if values := arguments.listed(graph, node, resizing.by):
        return on_first(node, layout, **{resizing.by: [values[axis] for axis in order]})

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        return edit.restated(node, inputs, **{resizing.by: edit.op("Gather", inputs[index], edit.ints(order))})

    return Move(on_first(node, layout).ports, write)


HANDLERS: Mapping[str, Handler] = {
    **dict.fromkeys(operators.UNARY, lambda graph, node, layout: on_first(node, layout)),
    **dict.fromkeys((*operators.BROADCASTING, "Concat"), _all_inputs),
    **dict.fromkeys(("Split", "Gather"), along_axis),
    **dict.fromkeys(operators.QUANTIZERS, _quantizer),
    **dict.fromkeys(operators.SOFTMAXES, _softmax),
    **dict.fromkeys((*operators.GLOBAL_POOLS, "InstanceNormalization", "GroupNormalization"), _per_channel),
    **dict.fromkeys(operators.of_kind(operators.Kind.REDUCTION, operators.Kind.INDEX), _reduction),
    **dict.fromkeys(operators.RESIZES, _resize),
    **dict.fromkeys(operators.TRAILING_NORMS, _layer_norm),
    "BatchNormalization": _batch_norm,
    "Pad": pad,
    "Slice": along_axes,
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
