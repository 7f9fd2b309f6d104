"""The work that a head does at each position, as the same work on NCHW maps with operators that the DLA has."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from rewriter.pass_api import Axis, Edit, Graph, Node, arguments, value_of
from rewriter.pass_api.internal import Array

from ..lower_activations import lowering_of, reciprocal
from ..positions import Level, Levels, Lost, shapes_of
from .maps import Maps, Writer, runs_of

_ACTIVATIONS = ("Abs", "Clip", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
_ARITHMETIC = ("Add", "Div", "Max", "Min", "Mul", "Sub")
_MOST_COPIES = 32  # of a Softmax or a product on one level
MOST_RUNS = 64  # Slices to gather one operand

Layer = Callable[[Edit, str], str]  # writes a layer on an NCHW tensor


def computed(graph: Graph, node: Node, known: Mapping[str, Levels], maps: Maps) -> Levels:
    """The output of a node that computes on tensors which are `known`, and on constants."""
    [shape] = shapes_of(graph, node)
    if not all(name in known or graph.is_constant(name) for name in node.inputs if name):
        raise Lost
    if node.op in _ARITHMETIC and len(node.inputs) == 2:
        if node.op == "Div" and node.inputs[1] in known:
            raise Lost
        result = _elementwise(node, known, maps, partial(_arithmetic, node))
    elif node.inputs[0] not in known or any(name in known for name in node.inputs[1:]):
        raise Lost
    elif node.op in _ACTIVATIONS or lowering_of(graph, node):
        result = _elementwise(node, known, maps, partial(_activation, node))
    else:
        data = known[node.inputs[0]]
        result = _along(data, maps, *_across_planes(graph, node, data))
        if node.op in ("MatMul", "ReduceSum"):  # they may drop the axis
            result = result.reshaped(shape)
    if result.shape != shape:
        raise Lost
    return result


Arrange = Callable[[Array], Array]  # lays a constant out like the planes that it meets
Elementwise = Callable[[Edit, Mapping[str, str], Arrange], str]


def _elementwise(node: Node, known: Mapping[str, Levels], maps: Maps, emit: Elementwise) -> Levels:
    operands = {name: known[name] for name in node.inputs if name in known}
    first, *others = operands.values()
    if not all(map(first.is_aligned_with, others)):
        raise Lost
    results, start = [], 0
    for index, part in enumerate(first.parts):
        spread = np.broadcast_arrays(*(each.parts[index].planes for each in operands.values()))
        order = np.argsort(spread[0], axis=None, kind="stable")  # as they lie in their maps, which takes fewer Slices
        planes = {name: each.reshape(-1)[order] for name, each in zip(operands, spread, strict=True)}
        if any(len(runs_of(each)) > MOST_RUNS for each in planes.values()):
            raise Lost
        arrange = partial(_arranged, part.with_planes(spread[0]), first.axis, start, order)
        made = maps.add(order.size, partial(_write_elementwise, emit, planes, arrange))
        results.append(made[np.argsort(order)].reshape(spread[0].shape))
        start += part.shape[first.axis or 0]
    return first.with_planes(results)


def _write_elementwise(emit: Elementwise, planes: Mapping[str, Array], arrange: Arrange, writer: Writer) -> str:
    return emit(writer.edit, {name: writer.gathered(each) for name, each in planes.items()}, arrange)


def _arranged(level: Level, axis: int | None, start: int, order: Array, constant: Array) -> Array:
    """The DLA broadcasts a constant only over whole planes, so one that varies by position is written out in full."""
    constant = constant.reshape((1,) * (len(level.shape) - constant.ndim) + constant.shape)
    if axis is not None and constant.shape[axis] > 1:
        constant = constant.take(range(start, start + level.shape[axis]), axis)
    if constant.size == 1:
        return constant.reshape(1, 1, 1, 1)
    if all(constant.shape[each] == 1 for each in (0, *level.span)):
        return np.broadcast_to(constant, level.planes.shape).reshape(-1)[order].reshape(1, -1, 1, 1)
    batch = len(constant)
    full = np.broadcast_to(constant, (batch, *level.shape[1:])).reshape(batch, level.outer, -1, level.inner)
    return full.transpose(0, 1, 3, 2).reshape(batch, -1, *level.grid).take(order, 1)


def _arithmetic(node: Node, edit: Edit, operands: Mapping[str, str], arrange: Arrange) -> str:
    if node.op == "Div":
        factor = edit.store(arrange(reciprocal(edit, node.inputs[1])), node.inputs[1])
        return edit.op("Mul", operands[node.inputs[0]], factor)
    return edit.clone(node, [operands.get(name) or edit.weight(name, arrange) for name in node.inputs])[0]


def _activation(node: Node, edit: Edit, operands: Mapping[str, str], arrange: Arrange) -> str:
    data = operands[node.inputs[0]]
    if lowering := lowering_of(edit.graph, node):
        return lowering(edit, node, data)
    return edit.clone(node, [data, *node.inputs[1:]])[0]


def _across_planes(graph: Graph, node: Node, data: Levels) -> tuple[int, int, Layer]:
    """The axis along which a node combines planes, the number of planes that it makes of them, and its NCHW form."""
    axes = arguments.axes(graph, node, len(data.shape)) or []
    if node.op == "Softmax" and axes:
        if math.prod(data.shape[axis] for axis in axes[1:]) > 1:
            raise Lost
        return axes[0], data.shape[axes[0]], partial(_softmax, node)
    conv = graph.convolution(node)
    if conv and not conv.transposed and conv.groups == 1 and all(axis == Axis() for axis in conv.axes):
        return 1, conv.outputs, partial(_convolution, node, conv.outputs)
    matrix = graph.info(node.input(1)).static
    if node.op == "MatMul" and matrix and len(matrix) <= 2:
        return -1, math.prod(matrix[1:]), partial(_product, node)
    if node.op == "ReduceSum" and len(axes) == 1:
        return axes[0], 1, partial(_sum, data.shape[axes[0]])
    raise Lost


def _along(data: Levels, maps: Maps, axis: int, count: int, layer: Layer) -> Levels:
    """Run a layer once for each row of planes along an axis."""
    axis, results = data.free_axis(axis), []
    for part in data.parts:
        rows = np.moveaxis(part.planes, axis, -1)
        groups = rows.reshape(-1, rows.shape[-1])
        if len(groups) > _MOST_COPIES or any(len(runs_of(group)) > MOST_RUNS for group in groups):
            raise Lost
        made = [maps.add(count, partial(_write_layer, layer, group)) for group in groups]
        results.append(np.moveaxis(np.reshape(made, (*rows.shape[:-1], count)), -1, axis))
    return data.with_planes(results)


def _write_layer(layer: Layer, planes: Array, writer: Writer) -> str:
    return layer(writer.edit, writer.gathered(planes))


def _softmax(node: Node, edit: Edit, data: str) -> str:
    if edit.opset >= 13:
        return edit.clone(node, [data], axis=1)[0]
    # Before opset 13, a Softmax takes in all the axes behind its own.
    return edit.transpose(edit.clone(node, [edit.transpose(data, [0, 2, 3, 1])], axis=3)[0], [0, 3, 1, 2])


def _convolution(node: Node, outputs: int, edit: Edit, data: str) -> str:
    weights = edit.weight(node.inputs[1], lambda array: array.reshape(outputs, -1, 1, 1))
    plain = dict.fromkeys(("auto_pad", "dilations", "pads", "strides"))
    return edit.clone(node, [data, weights, *node.inputs[2:]], "Conv", kernel_shape=[1, 1], **plain)[0]


def _product(node: Node, edit: Edit, data: str) -> str:
    features = len(value_of(edit, node.inputs[1]))
    weights = edit.weight(node.inputs[1], lambda array: array.T.reshape(-1, features, 1, 1))
    return edit.clone(node, [data, weights], "Conv", kernel_shape=[1, 1])[0]


def _sum(channels: int, edit: Edit, data: str) -> str:
    return edit.op("Conv", data, edit.literal(np.ones((1, channels, 1, 1)), data), kernel_shape=[1, 1])
