"""How the operators between layers work on padded channels. An operator without a handler is a border."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rewriter.pass_api import Edit, Node, arguments, operators

from ...common.channelwise import mixed_axes
from ...common.tensors import has_constants
from . import attention
from .analysis import Analysis, Port, Step, copying
from .fillers import FP16_MAX, filler_after, is_finite
from .operands import operands_step
from .spaces import Layouts, Space, unify


def _through(node: Node, source: Port, result: Port, spread: Sequence[float] = ()) -> Step | None:
    """The first input and the output are padded. `spread` has the fill of each per-channel constant that follows."""
    if len(node.outputs) != 1 or not is_finite(result.filler):
        return None
    constants = {place: Port(source.space, -1, fill) for place, fill in enumerate(spread, 1) if node.input(place)}
    return copying(node, {node.inputs[0]: source}, result, constants)


def _unary(analysis: Analysis, node: Node, port: Port) -> Step | None:
    return _through(node, port, replace(port, filler=filler_after(node.op, [port.filler])))


def _place(analysis: Analysis, node: Node, port: Port) -> int:
    """The axis of the channels, counted from the front; negative if the rank is not known."""
    return port.axis + (analysis.graph.info(node.inputs[0]).rank or 0)


def _spatial(port: Port) -> Port:
    return replace(port, filler=0.0 if port.filler == 0 else None)


def _norm(analysis: Analysis, node: Node, port: Port) -> Step | None:
    """A zero scale and bias give zeros, since the variance has an epsilon added or is set to 1."""
    if _place(analysis, node, port) != 1 or not has_constants(analysis.graph, node):
        return None
    if node.op == "InstanceNormalization" and node.attribute("epsilon", 1e-5) < 1e-7:
        return None
    return _through(node, port, replace(port, filler=0.0), spread=(0, 0, 0, 1))


def _quantizer(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph, result = analysis.graph, replace(port, filler=None)
    if node.attribute("block_size") or not graph.info(node.inputs[0]).rank:
        return None
    if graph.info(node.inputs[1]).size == 1 or arguments.axes(graph, node) != [_place(analysis, node, port)]:
        return _through(node, port, result)
    return _through(node, port, result, spread=(1, 0)) if has_constants(graph, node) else None


def _along_other_axes(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph, place, operator = analysis.graph, _place(analysis, node, port), operators.describe(node.op)
    axes, keeps_zero = mixed_axes(graph, node), operator.keeps_zero
    if axes is None or (not axes and node.op not in operators.RESIZES):
        return None
    if node.op == "Slice" and not arguments.listed(graph, node, "axes"):  # a repair states them first
        return None
    if place in axes or (node.op in operators.POOLS | operators.GLOBAL_POOLS and place != 1):
        return None
    if node.op == "Pad":
        fill = arguments.padding(graph, node).fill
        if fill is None or not np.all(abs(fill) <= FP16_MAX):
            return None
        keeps_zero = not fill.any()
    elif not operator.keeps_finite:
        return None
    dropped_behind = 0 if node.attribute("keepdims", 1) else sum(axis > place for axis in axes)
    filler = _spatial(port).filler if keeps_zero else None
    return _through(node, port, Port(port.space, port.axis + dropped_behind, filler))


def _resize(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    shape, resizing = graph.info(node.outputs[0]).shape, arguments.resizing(graph, node)
    if not shape or shape[port.axis] != port.space.size or not resizing.is_plain:
        return None
    if resizing.by == "scales" or node.attribute("axes"):
        return _along_other_axes(analysis, node, port)

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        sizes = _grown(edit, operands[3], len(shape), port, layouts(port.space).size - port.space.size)
        return edit.restated(node, operands, sizes=sizes)

    return Step({node.inputs[0]: port}, {node.outputs[0]: _spatial(port)}, rewrite)


def _grown(edit: Edit, vector: str, rank: int, port: Port, extra: int) -> str:
    """A shape with `extra` added to its channels."""
    change = [0] * rank
    change[port.axis] = extra
    value = edit.constant(vector)
    if value is not None:
        return edit.ints([int(d) for d in value + change])
    return edit.op("Add", vector, edit.ints(change))


def _shape(analysis: Analysis, node: Node, port: Port) -> Step | None:
    rank = analysis.graph.info(node.inputs[0]).rank
    if not rank or node.attribute("start") or node.attribute("end") is not None:
        return None

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        shape = edit.clone(node, operands)[0]
        return [_grown(edit, shape, rank, port, port.space.size - layouts(port.space).size)]

    return Step({node.inputs[0]: port}, {}, rewrite)


def _transpose(analysis: Analysis, node: Node, port: Port) -> Step | None:
    order = node.attribute("perm")
    if not order:
        return None
    rank = len(order)
    return _through(node, port, replace(port, axis=order.index(port.axis + rank) - rank))


def _reshape(analysis: Analysis, node: Node, port: Port) -> Step | None:
    return attention.reshape(analysis, node, port) or _plain_reshape(analysis, node, port)


def _plain_reshape(analysis: Analysis, node: Node, port: Port) -> Step | None:
    """The channel axis must survive, alone or flattened together with the axes after it."""
    graph = analysis.graph
    before, after = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
    if before is None or after is None or sum(not isinstance(d, int) for d in after) > 1:
        return None
    ahead, size = math.prod(before[: port.axis]), port.space.size
    for i, dim in enumerate(after):
        if not isinstance(dim, int) or math.prod(after[:i]) != ahead:
            continue
        if dim == size or (1 < size < dim and dim % size == 0):
            space = port.space if dim == size else Space(dim, parts=(port.space,), repeat=dim // size)
            break
    else:
        return None

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        if node.op != "Reshape" and size > 1:
            return edit.clone(node, operands)
        sizes = [d if isinstance(d, int) else -1 for d in after]
        sizes[i] = layouts(space).size
        return [edit.reshape(operands[0], sizes)]

    return Step({node.inputs[0]: port}, {node.outputs[0]: Port(space, i - len(after), port.filler)}, rewrite)


def _split(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    shapes = [graph.info(name).shape for name in node.outputs]
    sizes = [shape[port.axis] for shape in shapes if shape]
    rank = graph.info(node.inputs[0]).rank
    if not rank or len(sizes) != len(shapes) or not all(isinstance(size, int) and size for size in sizes):
        return None
    on_channels = arguments.axes(graph, node) == [port.axis + rank] and len(sizes) > 1
    parts = tuple(Space(size) if on_channels else port.space for size in sizes if isinstance(size, int))
    if on_channels and not unify(port.space, Space(port.space.size, parts=parts)):
        return None

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        if not on_channels:
            return edit.clone(node, operands)
        return edit.restated(node, operands, split=[layouts(part).size for part in parts], num_outputs=None)

    outputs = {name: replace(port, space=part) for name, part in zip(node.outputs, parts, strict=True)}
    return Step({node.inputs[0]: port}, outputs, rewrite)


_HANDLERS: dict[str, Callable[[Analysis, Node, Port], Step | None]] = {
    **dict.fromkeys(operators.UNARY, _unary),
    **dict.fromkeys(operators.POOLS | operators.GLOBAL_POOLS | operators.REDUCTIONS, _along_other_axes),
    **dict.fromkeys(("Pad", "Slice", "Softmax"), _along_other_axes),
    **dict.fromkeys(operators.CHANNEL_NORMS, _norm),
    **dict.fromkeys(operators.QUANTIZERS, _quantizer),
    **dict.fromkeys(operators.RESIZES, _resize),
    **dict.fromkeys(operators.RESHAPES, _reshape),
    "Gather": attention.gather,
    "Shape": _shape,
    "Split": _split,
    "Transpose": _transpose,
}


def step_of(analysis: Analysis, node: Node) -> Step | None:
    if node.op in operators.BROADCASTING or node.op == "Concat":
        return operands_step(analysis, node)
    handler, port = _HANDLERS.get(node.op), analysis.ports.get(node.input(0))
    is_plain = all(node.outputs) and node.input(0) not in node.inputs[1:]
    return handler(analysis, node, port) if handler and port and is_plain else None
