"""Changes made to a private copy of a model so that it can be run, or so that a comparison means more."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from rewriter.graph.arguments import quantizer
from rewriter.graph.load import tensors_in
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of, proto_of, subgraphs_in
from rewriter.graph.serialize import copy_of, keep_only, refill
from rewriter.graph.tensors import FLOATS, is_external, numpy_type
from rewriter.runtime.rounding import Rounding, rounded
from rewriter.runtime.steps import Replacement, Steps
from rewriter.runtime.sums import summed_precisely, transformed_precisely

UNRUNNABLE = (TensorProto.BFLOAT16, TensorProto.DOUBLE, TensorProto.FLOAT16)
# Attributes that only allow a runtime to give another order, or to round more.
_LOOSE = {"TopK": "sorted", "com.microsoft::MatMulNBits": "accuracy_level"}
_STORED = ":stored"
_SAMPLE = 4099  # a prime, so that its repeats do not line up with a tensor's rows


def bodies(proto: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    pending: list[GraphProto | FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        yield (body := pending.pop())
        pending += [graph for node in body.node for graph in subgraphs_in(node)]


def substitute(proto: ModelProto, model: Model, replace: Replacement, wide: bool, rounding: Rounding | None) -> None:
    """Swap nodes of `proto`, a copy of `model`, for what `replace` gives. Also sorts them and drops their names.

    `wide` makes every floating-point type FP32, the only one for which ONNX Runtime has all operators. `rounding` then
    names the tensors to round to a half type and back: left to itself, ONNX Runtime computes those in FP32.
    """

    def visit(body: GraphProto | FunctionProto, graph: Scope) -> None:
        copies = {tuple(node.output): node for node in body.node}
        nodes: list[NodeProto] = []
        for node in graph.nodes:
            copy = copies[node.outputs]
            for pair in zip(subgraphs_in(copy), bodies_of(node), strict=False):
                visit(*pair)
            standing = replace(graph, node) or [copy]
            for made in standing if wide else ():
                _widen_node(made, _widened_types(graph, node, made is not copy))
            nodes += rounded(graph, node, standing, rounding) if rounding else standing
        refill(body.node, nodes)
        refill(body.value_info, graph.rank_hints(graph.nodes))  # ONNX Runtime refuses stale shapes and repeated names
        for made in body.node:
            made.ClearField("name")

    for body, graph in zip((proto.graph, *proto.functions), (model.graph, *model.functions), strict=True):
        visit(body, graph)
    proto.functions.extend(model.references.values())
    if wide:
        for function in proto.functions[len(model.functions) :]:
            for node in function.node:
                _widen_node(node, UNRUNNABLE)
        _widen_tensors(proto)


def _widened_types(graph: Scope, node: Node, is_replaced: bool) -> tuple[int, ...]:
    """A replacement keeps the FP64 that it brings in itself."""
    if is_replaced and graph.info(node.outputs[0]).dtype != TensorProto.DOUBLE:
        return TensorProto.BFLOAT16, TensorProto.FLOAT16
    return UNRUNNABLE


def _widen_node(node: NodeProto, types: tuple[int, ...]) -> None:
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype") and attribute.i in types:
            attribute.i = TensorProto.FLOAT


def _cast_external_tensors(body: GraphProto | FunctionProto) -> None:
    """A large model runs with its weights in a file, where they keep their type. A cast behind each widens it."""

    def is_narrow(tensor: TensorProto) -> bool:
        return tensor.data_type in UNRUNNABLE and is_external(tensor)

    def cast(name: str) -> NodeProto:
        return helper.make_node("Cast", [name + _STORED], [name], to=TensorProto.FLOAT)

    for place in reversed(range(len(body.node))):
        node = body.node[place]
        if node.op_type == "Constant" and any(is_narrow(attribute.t) for attribute in node.attribute):
            body.node.insert(place + 1, cast(node.output[0]))
            node.output[0] += _STORED
    if isinstance(body, GraphProto):
        inputs = {value.name: value for value in body.input}
        for tensor in filter(is_narrow, body.initializer):
            body.node.insert(0, cast(tensor.name))
            if tensor.name in inputs:
                body.input.remove(inputs[tensor.name])
            tensor.name += _STORED


def _widen_tensors(proto: ModelProto) -> None:
    for tensor in tensors_in(proto):
        if tensor.data_type in UNRUNNABLE and not is_external(tensor):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for body in bodies(proto):
        _cast_external_tensors(body)
        if isinstance(body, GraphProto):
            for value in (*body.input, *body.output, *body.value_info):
                if value.type.tensor_type.elem_type in UNRUNNABLE:
                    value.type.tensor_type.elem_type = TensorProto.FLOAT


def _undilated(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """ONNX Runtime refuses SAME padding with dilation; a kernel with zeros between its taps is the same convolution."""
    if node.op != "Conv" or not node.attribute("auto_pad", "").startswith("SAME"):
        return None
    dilations = node.attribute("dilations", [1])
    weights = graph.info(node.inputs[1])
    if max(dilations) == 1 or weights.static is None:
        return None
    outputs, inputs, *kernel = weights.static
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    kernels = steps.op("Reshape", node.inputs[1], steps.constant([-1, 1, *kernel], np.int64))
    one = steps.constant(np.ones([1] * len(weights.static)), numpy_type(weights.dtype))
    spread = steps.op("ConvTranspose", kernels, one, strides=dilations)  # in the graph, as a DQ may make the weights
    spread = steps.op("Reshape", spread, steps.constant([outputs, inputs, *spans], np.int64))
    kept = {key: node.attribute(key) for key in ("auto_pad", "group", "strides")}
    return steps.op("Conv", data, spread, *node.inputs[2:], **kept)


def _padded_apart(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """From opset 19 on, ONNX Runtime 1.23 miscounts the padding of an average pool if it is not the same all round."""
    if node.op != "AveragePool" or graph.opset < 19 or not node.attribute("count_include_pad"):
        return None
    pads = node.attribute("pads", [])
    if len(set(pads)) < 2 or node.attribute("ceil_mode"):
        return None
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    padded = steps.op("Pad", data, steps.constant([0, 0, *begins, 0, 0, *ends], np.int64))
    kept = {key: node.attribute(key) for key in ("dilations", "kernel_shape", "strides")}
    return steps.op("AveragePool", padded, **kept)


def _grouped(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """ONNX Runtime takes a group norm's variance from the mean of the squares, which an offset spoils."""
    if node.op != "GroupNormalization" or graph.opset < 21:
        return None
    groups, dtype = node.attribute("num_groups"), graph.info(node.outputs[0]).dtype or TensorProto.FLOAT
    wide = steps.op("Reshape", steps.cast(data), steps.constant([0, groups, -1], np.int64))
    ones, zeros = steps.constant(np.ones(groups)), steps.constant(np.zeros(groups))
    result = steps.op("InstanceNormalization", wide, ones, zeros, epsilon=node.attribute("epsilon", 1e-5))
    shape = steps.op("Concat", steps.op("Shape", data, end=2), steps.constant([-1], np.int64), axis=0)
    gain, bias = (steps.op("Unsqueeze", steps.cast(name), steps.constant([1], np.int64)) for name in node.inputs[1:])
    result = steps.op("Add", steps.op("Mul", steps.op("Reshape", result, shape), gain), bias)
    return steps.cast(steps.op("Reshape", result, steps.op("Shape", data)), dtype)


def _lowest_kept(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """Of values that are all -Inf, ONNX Runtime's GlobalMaxPool gives the lowest finite number."""
    rank = graph.info(node.input(0)).rank
    if node.op != "GlobalMaxPool" or graph.opset < 18 or not rank:
        return None
    return steps.op("ReduceMax", data, steps.constant(range(2, rank), np.int64))


def _derandomized(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """A random tensor as one fixed sample of its distribution, so that two models draw the same numbers."""
    if not node.op.startswith("Random") or graph.info(node.outputs[0]).dtype not in FLOATS:
        return None
    random = np.random.default_rng(0)
    if "Normal" in node.op:
        values = node.attribute("mean", 0.0) + node.attribute("scale", 1.0) * random.standard_normal(_SAMPLE)
    else:
        low = node.attribute("low", 0.0)
        values = low + (node.attribute("high", 1.0) - low) * random.random(_SAMPLE)
    sample = steps.constant(values, numpy_type(graph.info(node.outputs[0]).dtype))
    shape = steps.op("Shape", data) if data else steps.constant(node.attribute("shape"), np.int64)
    period = steps.constant(_SAMPLE, np.int64)
    place = steps.places(shape)
    index = steps.op("Sub", place, steps.op("Mul", steps.op("Div", place, period), period))  # opset 9 has no Mod
    return steps.op("Gather", sample, index)


def mended(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """Adds to `steps` what stands in for a node that reads `data`, if it needs that, and returns the result."""
    precise = summed_precisely, transformed_precisely
    for mend in (_undilated, _derandomized, *precise, _padded_apart, _grouped, _lowest_kept):
        if result := mend(graph, node, steps, data):
            return result
    return None


def repeatable(graph: Scope, node: Node) -> list[NodeProto] | None:
    """What every run needs: nodes that ONNX Runtime accepts, that answer alike each time, and that sum accurately."""
    if (loose := _LOOSE.get(node.op)) and node.attribute(loose) is not None:
        strict = copy_of(proto_of(node))
        keep_only(strict.attribute, lambda each: each.name != loose)
        return [strict]
    if len(node.outputs) != 1:
        return None
    steps = Steps(node.outputs[0] + ":mended")
    return steps.giving(node.outputs[0]) if mended(graph, node, steps, node.input(0)) else None


def unrounded(graph: Scope, node: Node) -> list[NodeProto] | None:
    """A per-tensor Q/DQ pair as its clipping alone: a last-bit difference can tip its rounding by a whole step.

    A pair that is spelled out in floating point loses its Round.
    """
    if node.op == "Round":
        return [helper.make_node("Identity", node.inputs, node.outputs)]
    source = graph.producer(node.input(0)) if node.op == "DequantizeLinear" else None
    if source is None or source.op != "QuantizeLinear":
        return repeatable(graph, node)
    first, second = quantizer(graph, source), quantizer(graph, node)
    if first is None or second is None or not first.is_undone_by(second):
        return None
    if (dtype := numpy_type(first.dtype or TensorProto.UINT8)).kind not in "iu":
        return None
    steps, limits, scale = Steps(node.outputs[0] + ":clipped"), np.iinfo(dtype), first.scale
    ends = (limits.min - first.zero.item(), limits.max - first.zero.item())
    low, high = (steps.constant(end * scale.item(), scale.dtype) for end in ends)
    steps.op("Min", steps.op("Max", source.inputs[0], low), high)
    return steps.giving(node.outputs[0])
