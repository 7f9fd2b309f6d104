"""How the operators between layers work on padded channels. An operator without a handler is a border."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rewriter.pass_api import Carrier, Graph, Node, integers, operators

from ...common.pads import fill_of
from .analysis import Analysis, Port, Step
from .fillers import FP16_MAX, filler_after, is_finite
from .operands import operands_step
from .spaces import Layouts, Space, unify


def _through(node: Node, source: Port, result: Port, spread: Sequence[float] = ()) -> Step | None:
    """The first input and the output are padded. `spread` has the fill of each per-channel constant that follows."""
    if len(node.outputs) != 1 or not is_finite(result.filler):
        return None

    def rewrite(carrier: Carrier, layouts: Layouts) -> list[str]:
        inputs = [carrier.carried(node.inputs[0]), *map(carrier.plain, node.inputs[1:])]
        for i, fill in enumerate(spread[: len(inputs) - 1], 1):
            if inputs[i]:
                inputs[i] = carrier.edit.weight(inputs[i], partial(layouts(source.space).spread, axis=-1, fill=fill))
        return carrier.edit.clone(node, inputs)

    return Step({node.inputs[0]: source}, {node.outputs[0]: result}, rewrite)


def _unary(analysis: Analysis, node: Node, port: Port) -> Step | None:
    return _through(node, port, replace(port, filler=filler_after(node.op, [port.filler])))


def _is_second_axis(analysis: Analysis, node: Node, port: Port) -> bool:
    return analysis.graph.info(node.inputs[0]).rank == 1 - port.axis


def _spatial(port: Port) -> Port:
    return replace(port, filler=0.0 if port.filler == 0 else None)


def _pool(analysis: Analysis, node: Node, port: Port) -> Step | None:
    return _through(node, port, _spatial(port)) if _is_second_axis(analysis, node, port) else None


def _norm(analysis: Analysis, node: Node, port: Port) -> Step | None:
    """A zero scale and bias give zeros, since the variance has an epsilon added or is set to 1."""
    if not _is_second_axis(analysis, node, port) or not all(map(analysis.graph.is_constant, node.inputs[1:])):
        return None
    if node.op == "InstanceNormalization" and node.attribute("epsilon", 1e-5) < 1e-7:
        return None
    return _through(node, port, replace(port, filler=0.0), spread=(0, 0, 0, 1))


def _quantizer(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph, result = analysis.graph, replace(port, filler=None)
    rank = graph.info(node.inputs[0]).rank
    if node.attribute("block_size") or not rank:
        return None
    if graph.info(node.inputs[1]).size == 1 or node.attribute("axis", 1) % rank != port.axis + rank:
        return _through(node, port, result)
    constant = all(graph.is_constant(name) for name in node.inputs[1:] if name)
    return _through(node, port, result, spread=(1, 0)) if constant else None


def _without_channels(graph: Graph, node: Node, port: Port, axes: Sequence[int] | None) -> list[int]:
    """The axes counted from the front; none if they are not known, or if the channels' is among them."""
    rank = graph.info(node.inputs[0]).rank
    if not rank or not axes:
        return []
    counted = [axis % rank for axis in axes]
    return [] if port.axis + rank in counted else counted


def _slice(analysis: Analysis, node: Node, port: Port) -> Step | None:
    axes = _without_channels(analysis.graph, node, port, integers(analysis.graph, node, 3, "axes"))
    return _through(node, port, _spatial(port)) if axes else None


def _pad(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    pads, listed = integers(graph, node, 1, "pads"), integers(graph, node, 3, "axes")
    if not pads or listed is None:
        return None
    every = listed or range(graph.info(node.inputs[0]).rank or 0)
    padded = [axis for i, axis in enumerate(every) if pads[i] or pads[i + len(every)]]
    value = fill_of(graph, node)
    if not _without_channels(graph, node, port, padded) or value is None or not np.all(abs(value) <= FP16_MAX):
        return None
    return _through(node, port, replace(port, filler=None) if np.any(value) else _spatial(port))


def _reduction(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    axes = _without_channels(graph, node, port, integers(graph, node, 1, "axes"))
    if not axes:
        return None
    if node.attribute("keepdims", 1):
        return _through(node, port, _spatial(port))
    channel_axis = port.axis + (graph.info(node.inputs[0]).rank or 0)
    dropped_behind = [axis for axis in axes if axis > channel_axis]
    return _through(node, port, replace(_spatial(port), axis=port.axis + len(dropped_behind)))


def _softmax(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    rank = graph.info(node.inputs[0]).rank
    if not rank:
        return None
    axes = [node.attribute("axis", -1)]
    if graph.opset < 13:  # it works on all the axes from its own on
        axes = list(range(node.attribute("axis", 1) % rank, rank))
    return _through(node, port, replace(port, filler=None)) if _without_channels(graph, node, port, axes) else None


def _resize(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    shape, axes = graph.info(node.outputs[0]).shape, node.attribute("axes")
    cropping = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not shape or shape[port.axis] != port.space.size or cropping:
        return None
    if axes:
        touched = len(shape) + port.axis in [axis % len(shape) for axis in axes]
        return None if touched else _through(node, port, _spatial(port))
    if not (node.input(3) and graph.info(node.inputs[3]).size):
        scales = graph.constant(node.inputs[min(2, len(node.inputs) - 1)])
        return _through(node, port, _spatial(port)) if scales is not None and scales[port.axis] == 1 else None

    def rewrite(carrier: Carrier, layouts: Layouts) -> list[str]:
        sizes = _grown(
            carrier, carrier.plain(node.inputs[3]), len(shape), port, layouts(port.space).size - port.space.size
        )
        return carrier.edit.clone(node, [carrier.carried(node.inputs[0]), *node.inputs[1:3], sizes])

    return Step({node.inputs[0]: port}, {node.outputs[0]: _spatial(port)}, rewrite)


def _grown(carrier: Carrier, vector: str, rank: int, port: Port, extra: int) -> str:
    """A shape with `extra` added to its channels."""
    change = [0] * rank
    change[port.axis] = extra
    value = carrier.edit.constant(vector)
    if value is not None:
        return carrier.edit.ints([int(d) for d in value + change])
    return carrier.edit.op("Add", vector, carrier.edit.ints(change))


def _shape(analysis: Analysis, node: Node, port: Port) -> Step | None:
    rank = analysis.graph.info(node.inputs[0]).rank
    if not rank or node.attribute("start") or node.attribute("end") is not None:
        return None

    def rewrite(carrier: Carrier, layouts: Layouts) -> list[str]:
        shape = carrier.edit.clone(node, [carrier.carried(node.inputs[0])])[0]
        return [_grown(carrier, shape, rank, port, port.space.size - layouts(port.space).size)]

    return Step({node.inputs[0]: port}, {}, rewrite)


def _transpose(analysis: Analysis, node: Node, port: Port) -> Step | None:
    order = node.attribute("perm")
    if not order:
        return None
    rank = len(order)
    return _through(node, port, replace(port, axis=order.index(port.axis + rank) - rank))


def _reshape(analysis: Analysis, node: Node, port: Port) -> Step | None:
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

    def rewrite(carrier: Carrier, layouts: Layouts) -> list[str]:
        if node.op != "Reshape" and size > 1:
            return carrier.edit.clone(node, [carrier.carried(node.inputs[0]), *map(carrier.plain, node.inputs[1:])])
        sizes = [d if isinstance(d, int) else -1 for d in after]
        sizes[i] = layouts(space).size
        return [carrier.edit.reshape(carrier.carried(node.inputs[0]), sizes)]

    return Step({node.inputs[0]: port}, {node.outputs[0]: Port(space, i - len(after), port.filler)}, rewrite)


def _split(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    shapes = [graph.info(name).shape for name in node.outputs]
    sizes = [shape[port.axis] for shape in shapes if shape]
    rank = graph.info(node.inputs[0]).rank
    if not rank or len(sizes) != len(shapes) or not all(isinstance(size, int) and size for size in sizes):
        return None
    on_channels = node.attribute("axis", 0) % rank == port.axis + rank and len(sizes) > 1
    parts = tuple(Space(size) if on_channels else port.space for size in sizes if isinstance(size, int))
    if on_channels and not unify(port.space, Space(port.space.size, parts=parts)):
        return None

    def rewrite(carrier: Carrier, layouts: Layouts) -> list[str]:
        edit, data, widths = carrier.edit, carrier.carried(node.inputs[0]), [layouts(part).size for part in parts]
        if not on_channels:
            return edit.clone(node, [data, *map(carrier.plain, node.inputs[1:])])
        if edit.opset < 13:
            return edit.clone(node, [data], split=widths)
        return edit.clone(node, [data, edit.ints(widths)], num_outputs=None)

    outputs = {name: replace(port, space=part) for name, part in zip(node.outputs, parts, strict=True)}
    return Step({node.inputs[0]: port}, outputs, rewrite)


_HANDLERS: dict[str, Callable[[Analysis, Node, Port], Step | None]] = {
    **dict.fromkeys(operators.UNARY, _unary),
    **dict.fromkeys(operators.POOLS | operators.GLOBAL_POOLS, _pool),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _norm),
    **dict.fromkeys(operators.QUANTIZERS, _quantizer),
    **dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"), _reduction),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(operators.RESHAPES, _reshape),
    "Pad": _pad,
    "Shape": _shape,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}


def step_of(analysis: Analysis, node: Node) -> Step | None:
    if node.op in operators.BROADCASTING or node.op == "Concat":
        return operands_step(analysis, node)
    handler, port = _HANDLERS.get(node.op), analysis.ports.get(node.input(0))
    return handler(analysis, node, port) if handler and port and all(node.outputs) else None
