"""How the operators between layers work on padded channels. An operator without a handler is a border."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rewriter.pass_api import Carrier, Node, integers, is_expanded, is_weight, operators

from .analysis import Analysis, Port, Step
from .spaces import Layouts, Space, unify

_FP16_MAX = 65504.0
_KEEP_ZERO = {"Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "HardSwish", "Mish", "Swish", "Tanh", "Erf", "Sin"}
_KEEP_ZERO |= {"Softsign", "Abs", "Neg", "Identity", "Cast", "Atan", "Sign", "Floor", "Ceil", "Round"}
_KEEP_FINITE = _KEEP_ZERO | {"Sigmoid", "HardSigmoid", "Softplus", "Cos", "Clip", "ThresholdedRelu", "Shrink"}
_KEEP_FINITE |= {"Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean", "PRelu"}
_EXACT: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}


def _filler(op: str, operands: Sequence[float | None]) -> float | None:
    """What an elementwise operator leaves in the extra channels; NaN if that may not be finite."""
    if op in _EXACT and None not in operands:
        with np.errstate(all="ignore"):  # in FP16, since the engine may run in it
            return float(_EXACT[op](*map(np.float16, operands)))
    if (op in _KEEP_ZERO and operands[0] == 0) or (op == "Mul" and 0 in operands):
        return 0.0
    divisor, exponent = (operands[-1] if op == name else None for name in ("Div", "Pow"))
    return None if op in _KEEP_FINITE or abs(divisor or 0) >= 1 or exponent in (1, 2, 3) else math.nan


def _through(node: Node, source: Port, result: Port, spread: Sequence[float] = ()) -> Step | None:
    """The first input and the output are padded. `spread` has the fill of each per-channel constant that follows."""
    if len(node.outputs) != 1 or not abs(result.filler or 0) <= _FP16_MAX:
        return None

    def rewrite(carrier: Carrier, layouts: Layouts) -> list[str]:
        inputs = [carrier.carried(node.inputs[0]), *map(carrier.plain, node.inputs[1:])]
        for i, fill in enumerate(spread[: len(inputs) - 1], 1):
            inputs[i] = inputs[i] and _constant(carrier, layouts, source.space, inputs[i], -1, fill)
        return carrier.edit.clone(node, inputs)

    return Step({node.inputs[0]: source}, {node.outputs[0]: result}, rewrite)


def _constant(carrier: Carrier, layouts: Layouts, space: Space, name: str, axis: int, fill: float) -> str:
    return carrier.edit.weight(name, lambda array: layouts(space).spread(array, axis, fill))


def _unary(analysis: Analysis, node: Node, port: Port) -> Step | None:
    return _through(node, port, replace(port, filler=_filler(node.op, [port.filler])))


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


def _other_axes(analysis: Analysis, node: Node, port: Port) -> Step | None:
    """Operators that work along axes of their own, which must not be the channels'."""
    graph, filler = analysis.graph, _spatial(port).filler
    rank = graph.info(node.inputs[0]).rank or 0
    if node.op == "Slice":
        axes = integers(graph, node, 3, "axes")
    elif node.op == "Pad":
        pads, listed = integers(graph, node, 1, "pads") or [], integers(graph, node, 3, "axes")
        every = [] if listed is None or not pads else listed or list(range(rank))
        axes = [axis for i, axis in enumerate(every) if pads[i] or pads[i + len(every)]]
        value = graph.constant(node.inputs[2]) if node.input(2) else node.attribute("value", 0)
        filler = math.nan if value is None or not np.all(abs(value) <= _FP16_MAX) else None if np.any(value) else filler
    elif node.op in operators.REDUCTIONS:
        axes = integers(graph, node, 1, "axes")
    else:
        axis = node.attribute("axis", -1 if graph.opset >= 13 else 1)
        axes, filler = [axis] if graph.opset >= 13 or not rank else list(range(axis % rank, rank)), None
    if not rank or not axes or port.axis + rank in [axis % rank for axis in axes]:
        return None
    dropped = node.op in operators.REDUCTIONS and not node.attribute("keepdims", 1)
    shift = sum(axis % rank > port.axis + rank for axis in axes) if dropped else 0
    return _through(node, port, Port(port.space, port.axis + shift, filler))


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
    change = [extra * (axis == rank + port.axis) for axis in range(rank)]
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
    return _through(node, port, replace(port, axis=order.index(port.axis + len(order)) - len(order))) if order else None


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
        sizes = [layouts(space).size if a == i else d if isinstance(d, int) else -1 for a, d in enumerate(after)]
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


def _operands(analysis: Analysis, node: Node) -> Step | None:
    """Elementwise operators and Concat: every operand that has the channels carries the padding."""
    graph = analysis.graph
    shape = graph.info(node.outputs[0]).shape
    tracked = [analysis.ports[name] for name in node.inputs if name in analysis.ports]
    if not shape or not tracked:
        return None
    joins = node.op == "Concat" and node.attribute("axis") % len(shape) == tracked[0].axis + len(shape)
    lead = next((port for port in tracked if joins or port.space.size == shape[port.axis]), None)
    if lead is None:
        return None
    ports: dict[str, Port] = {}
    constants: dict[int, Port] = {}
    fillers: list[float | None] = []
    for i, name in enumerate(node.inputs):
        dims = graph.info(name).shape
        size = None if dims is None else dims[lead.axis] if len(dims) >= -lead.axis else 1
        if not isinstance(size, int) or size == 0:
            return None
        broadcasts = node.op != "Concat" and size == 1 and not (lead.space.size == 1 and name in analysis.ports)
        if broadcasts:
            value = graph.constant(name)
            if value is not None and not np.all(np.isfinite(value)):
                return None
            fillers.append(float(value.reshape(())) if value is not None and value.size == 1 else None)
        elif is_weight(graph, name) and not is_expanded(graph, name):
            fill = float(i == 1 and node.op in ("Div", "Pow"))
            if fill and not graph.is_constant(name):
                return None
            constants[i] = Port(Space(size) if joins else lead.space, lead.axis, fill)
            fillers.append(fill)
        else:
            port = ports.get(name) or analysis.take(name, lead.axis, size)
            if port is None:
                return None
            ports[name] = port
            fillers.append(port.filler)
    filler = (fillers[0] if len(set(fillers)) == 1 else None) if node.op == "Concat" else _filler(node.op, fillers)
    if not abs(filler or 0) <= _FP16_MAX or not (joins or all(unify(lead.space, p.space) for p in ports.values())):
        return None
    parts = tuple((constants.get(i) or ports[name]).space for i, name in enumerate(node.inputs)) if joins else ()
    space = Space(sum(part.size for part in parts), parts=parts) if joins else lead.space

    def rewrite(carrier: Carrier, layouts: Layouts) -> list[str]:
        inputs = [carrier.carried(name) if name in ports else carrier.plain(name) for name in node.inputs]
        for i, port in constants.items():
            inputs[i] = _constant(carrier, layouts, port.space, inputs[i], port.axis, port.filler or 0)
        return carrier.edit.clone(node, inputs)

    return Step(ports, {node.outputs[0]: Port(space, lead.axis, filler)}, rewrite)


_HANDLERS: dict[str, Callable[[Analysis, Node, Port], Step | None]] = {
    **dict.fromkeys(operators.UNARY, _unary),
    **dict.fromkeys(operators.POOLS | operators.GLOBAL_POOLS, _pool),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _norm),
    **dict.fromkeys(operators.QUANTIZERS, _quantizer),
    **dict.fromkeys(("Slice", "Pad", "Softmax", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"), _other_axes),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(operators.RESHAPES, _reshape),
    "Shape": _shape,
    "Split": _split,
    "Transpose": _transpose,
}


def step_of(analysis: Analysis, node: Node) -> Step | None:
    if node.op in operators.BROADCASTING or node.op == "Concat":
        return _operands(analysis, node)
    handler, port = _HANDLERS.get(node.op), analysis.ports.get(node.input(0))
    return handler(analysis, node, port) if handler and port and all(node.outputs) else None
