"""Changes made to a private copy of a model so that it can be run, or so that a comparison means more."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from rewriter.graph import operators
from rewriter.graph.load import tensors_in
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of, proto_of
from rewriter.graph.tensors import FLOATS, Array, is_external, numpy_type

UNRUNNABLE = (TensorProto.BFLOAT16, TensorProto.DOUBLE, TensorProto.FLOAT16)
Replacement = Callable[[Scope, Node], Sequence[NodeProto] | None]
_SAMPLE = 4099  # a prime, so that its repeats do not line up with a tensor's rows


def bodies(proto: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    pending: list[GraphProto | FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        yield (body := pending.pop())
        pending += [a.g for node in body.node for a in node.attribute if a.HasField("g")]


def substitute(proto: ModelProto, model: Model, replace: Replacement) -> None:
    """Swap nodes of `proto`, a copy of `model`, for what `replace` gives. Also sorts them and drops their names."""

    def visit(body: GraphProto | FunctionProto, graph: Scope) -> None:
        copies = {tuple(node.output): node for node in body.node}
        nodes: list[NodeProto] = []
        for node in graph.nodes:
            copy = copies[node.outputs]
            inner = [a.g for a in copy.attribute if a.HasField("g")]
            for pair in zip(inner, bodies_of(node), strict=False):
                visit(*pair)
            nodes += replace(graph, node) or [copy]
        del body.node[:], body.value_info[:]  # ONNX Runtime refuses stale shapes and repeated node names
        body.node.extend(nodes)
        body.value_info.extend(graph.rank_hints(graph.nodes))
        for made in body.node:
            made.ClearField("name")

    for body, graph in zip((proto.graph, *proto.functions), (model.graph, *model.functions), strict=True):
        visit(body, graph)


def _constant(name: str, value: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _undilated(graph: Scope, node: Node) -> list[NodeProto] | None:
    """ONNX Runtime refuses SAME padding with dilation; a kernel with zeros between its taps is the same convolution."""
    dilations = node.attribute("dilations", [1])
    if node.op != "Conv" or not node.attribute("auto_pad", "").startswith("SAME") or max(dilations) == 1:
        return None
    weights = graph.constant(node.inputs[1])
    if weights is None:
        return None
    spans = [(k - 1) * d + 1 for k, d in zip(weights.shape[2:], dilations, strict=True)]
    spread, name = np.zeros((*weights.shape[:2], *spans), weights.dtype), f"{node.outputs[0]}:undilated"
    spread[tuple(slice(None, None, d) for d in (1, 1, *dilations))] = weights
    kept = {key: node.attribute(key) for key in ("auto_pad", "group", "strides")}
    return [
        _constant(name, spread),
        helper.make_node("Conv", [node.inputs[0], name, *node.inputs[2:]], node.outputs, **kept),
    ]


def _derandomized(graph: Scope, node: Node) -> list[NodeProto] | None:
    """A random tensor as one fixed sample of its distribution, so that two models draw the same numbers."""
    if not node.op.startswith("Random") or graph.info(node.outputs[0]).dtype not in FLOATS:
        return None
    random, name = np.random.default_rng(0), node.outputs[0]
    if "Normal" in node.op:
        sample = node.attribute("mean", 0.0) + node.attribute("scale", 1.0) * random.standard_normal(_SAMPLE)
    else:
        low = node.attribute("low", 0.0)
        sample = low + (node.attribute("high", 1.0) - low) * random.random(_SAMPLE)

    def step(result: str, op: str, *sources: str, **attributes: Any) -> NodeProto:
        return helper.make_node(op, [f"{name}:{source}" for source in sources], [f"{name}:{result}"], **attributes)

    return [
        helper.make_node("Shape", node.inputs, [f"{name}:shape"])
        if node.inputs
        else _constant(f"{name}:shape", np.array(node.attribute("shape"), np.int64)),
        _constant(f"{name}:sample", sample.astype(numpy_type(graph.info(name).dtype))),
        _constant(f"{name}:period", np.array(_SAMPLE, np.int64)),
        step("count", "ReduceProd", "shape"),
        step("ones", "ConstantOfShape", "count", value=numpy_helper.from_array(np.ones(1, np.float32))),
        step("place", "NonZero", "ones"),  # opset 9 has neither Range nor Mod
        step("lap", "Div", "place", "period"),
        step("start", "Mul", "lap", "period"),
        step("index", "Sub", "place", "start"),
        step("drawn", "Gather", "sample", "index"),
        helper.make_node("Reshape", [f"{name}:drawn", f"{name}:shape"], [name]),
    ]


def repeatable(graph: Scope, node: Node) -> list[NodeProto] | None:
    """What every run needs: nodes that ONNX Runtime accepts, and that answer alike each time."""
    return _undilated(graph, node) or _derandomized(graph, node)


def jittered(size: float, seed: int) -> Replacement:
    """Adds noise of `size` times their magnitude to the results of all sums of products, as another order would."""

    def replace(graph: Scope, node: Node) -> list[NodeProto] | None:
        result = node.outputs[0] if node.outputs else ""
        if node.op not in operators.WEIGHTED or graph.info(result).dtype not in FLOATS:
            return repeatable(graph, node)
        nodes = _undilated(graph, node) or [NodeProto.FromString(proto_of(node).SerializeToString())]
        nodes[-1].output[0] = f"{result}:0"

        def add(op: str, *sources: int, **attributes: Any) -> None:
            number = int(nodes[-1].output[0].rpartition(":")[2]) + 1
            nodes.append(helper.make_node(op, [f"{result}:{i}" for i in sources], [f"{result}:{number}"], **attributes))

        # The noise is a fast sine of the value: ONNX Runtime lacks the random operators in some opsets.
        for value in (1e-30, 1009 + 373 * seed, size * math.sqrt(2)):
            add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))
        add("Cast", 0, to=TensorProto.FLOAT)
        add("Abs", 4)
        add("ReduceMean", 5, keepdims=0)
        add("Add", 6, 1)  # 7: the magnitude
        add("Div", 2, 7)
        add("Mul", 4, 8)
        add("Sin", 9)
        add("Mul", 3, 7)
        add("Mul", 10, 11)  # 12: the noise
        add("Add", 4, 12)
        add("Cast", 13, to=graph.info(result).dtype)
        nodes[-1].output[0] = result
        return nodes

    return replace


def unrounded(graph: Scope, node: Node) -> list[NodeProto] | None:
    """A per-tensor Q/DQ pair as its clipping alone: a last-bit difference can tip its rounding by a whole step."""
    source = graph.producer(node.input(0)) if node.op == "DequantizeLinear" else None
    if source is None or source.op != "QuantizeLinear":
        return repeatable(graph, node)
    scales = [graph.constant(each.inputs[1]) for each in (source, node)]
    zeros = [graph.constant(each.inputs[2]) if each.input(2) else np.zeros((), np.uint8) for each in (source, node)]
    scale, zero = scales[0], zeros[0]
    if scale is None or zero is None or scale.size != 1 or zero.dtype.kind not in "iu":
        return None
    if not all(b is not None and np.array_equal(a, b) for a, b in ((scale, scales[1]), (zero, zeros[1]))):
        return None
    name, limits = node.outputs[0], np.iinfo(zero.dtype)
    low, high = (np.array((end - zero.item()) * scale.item(), scale.dtype) for end in (limits.min, limits.max))
    return [
        _constant(f"{name}:low", low),
        _constant(f"{name}:high", high),
        helper.make_node("Max", [source.inputs[0], f"{name}:low"], [f"{name}:above"]),
        helper.make_node("Min", [f"{name}:above", f"{name}:high"], [name]),
    ]


def widen(proto: ModelProto) -> None:
    """Make every floating-point type FP32, the only one for which ONNX Runtime has all operators."""
    for tensor in tensors_in(proto):
        if tensor.data_type in UNRUNNABLE and not is_external(tensor):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for body in bodies(proto):
        for value in (*body.input, *body.output, *body.value_info) if isinstance(body, GraphProto) else ():
            if value.type.tensor_type.elem_type in UNRUNNABLE:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (a for node in body.node for a in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i in UNRUNNABLE:
                attribute.i = TensorProto.FLOAT
