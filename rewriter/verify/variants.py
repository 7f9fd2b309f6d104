"""Changes made to a private copy of a model so that it can be run, or so that a comparison means more."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from rewriter.graph import operators
from rewriter.graph.load import tensors_in
from rewriter.graph.model import Graph, Model
from rewriter.graph.node import Node
from rewriter.graph.tensors import FLOATS, Array, is_external

UNRUNNABLE = (TensorProto.BFLOAT16, TensorProto.DOUBLE, TensorProto.FLOAT16)
Replacement = Callable[[Graph, Node], Sequence[NodeProto] | None]


def bodies(proto: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    pending: list[GraphProto | FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        yield (body := pending.pop())
        pending += [a.g for node in body.node for a in node.attribute if a.HasField("g")]


def substitute(proto: ModelProto, model: Model, replace: Replacement) -> None:
    """Swap nodes of `proto`, a copy of `model`, for what `replace` gives. Also sorts them and drops their names."""

    def visit(body: GraphProto | FunctionProto, graph: Graph) -> None:
        copies = {tuple(node.output): node for node in body.node}
        nodes: list[NodeProto] = []
        for node in graph.nodes:
            copy = copies[node.outputs]
            inner = [a.g for a in copy.attribute if a.HasField("g")]
            for pair in zip(inner, node._subgraphs, strict=False):
                visit(*pair)
            nodes += replace(graph, node) or [copy]
        del body.node[:], body.value_info[:]  # ONNX Runtime refuses stale shapes and repeated node names
        body.node.extend(nodes)
        for made in body.node:
            made.ClearField("name")

    for body, graph in zip((proto.graph, *proto.functions), (model.graph, *model.functions), strict=True):
        visit(body, graph)


def _constant(name: str, value: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def undilated(graph: Graph, node: Node) -> list[NodeProto] | None:
    """ONNX Runtime refuses SAME padding with dilation; a kernel with zeros between its taps is the same convolution."""
    dilations = node.attribute("dilations", [1])
    if node.op != "Conv" or not node.attribute("auto_pad", "").startswith("SAME") or max(dilations) == 1:
        return None
    weights = graph.constant(node.inputs[1])
    if weights is None:
        return None
    spans = [(k - 1) * d + 1 for k, d in zip(weights.shape[2:], dilations, strict=True)]
    spread, name = np.zeros((*weights.shape[:2], *spans), weights.dtype), f"{node.outputs[0]}:undilated"
    spread[(..., *(slice(None, None, d) for d in dilations))] = weights
    kept = {key: node.attribute(key) for key in ("auto_pad", "group", "strides")}
    return [
        _constant(name, spread),
        helper.make_node("Conv", [node.inputs[0], name, *node.inputs[2:]], node.outputs, **kept),
    ]


def jittered(size: float) -> Replacement:
    """Adds noise of `size` times their magnitude to the results of all sums of products, as another order would."""

    def replace(graph: Graph, node: Node) -> list[NodeProto] | None:
        result = node.outputs[0] if node.outputs else ""
        if node.op not in operators.WEIGHTED or graph.info(result).dtype not in FLOATS:
            return None
        nodes = undilated(graph, node) or [NodeProto.FromString(node._proto.SerializeToString())]
        nodes[-1].output[0] = f"{result}:0"

        def add(op: str, *sources: int, **attributes: float) -> None:
            number = int(nodes[-1].output[0].rpartition(":")[2]) + 1
            nodes.append(helper.make_node(op, [f"{result}:{i}" for i in sources], [f"{result}:{number}"], **attributes))  # type: ignore[arg-type]

        add("Cast", 0, to=TensorProto.FLOAT)
        add("Abs", 1)
        add("ReduceMean", 2, keepdims=0)
        add("RandomNormalLike", 1, scale=size, seed=float(node._place))
        add("Mul", 3, 4)
        add("Add", 1, 5)
        add("Cast", 6, to=graph.info(result).dtype)
        nodes[-1].output[0] = result
        return nodes

    return replace


def unrounded(graph: Graph, node: Node) -> list[NodeProto] | None:
    """A per-tensor Q/DQ pair as its clipping alone: a last-bit difference can tip its rounding by a whole step."""
    source = graph.producer(node.input(0)) if node.op == "DequantizeLinear" else None
    if source is None or source.op != "QuantizeLinear":
        return undilated(graph, node)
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
        for value in (*body.input, *body.output) if isinstance(body, GraphProto) else ():
            if value.type.tensor_type.elem_type in UNRUNNABLE:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (a for node in body.node for a in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i in UNRUNNABLE:
                attribute.i = TensorProto.FLOAT
