"""Rewrites a head of fully connected layers as convolutions, so that it stays in NCHW."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from rewriter.pass_api import (
    DLAS,
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    arguments,
    operators,
    value_of,
)
from rewriter.pass_api.internal import Array, NodePass, Offers

from ..common.builds import copy_on
from ..common.tensors import has_constants, is_float, is_per_channel
from .lower_activations import lowering_of, reciprocal


class GemmToConv(NodePass):
    """A lone fully connected layer needs no rewrite. This keeps the nodes between and behind such layers in NCHW, so
    that they do not fall back to the GPU. The first kernel covers the map that was flattened. It can take along
    activations that read a tensor twice, such as SiLU, and then also does the work of `lower-activations`.

    Refusals:
        not-fully-connected: It is no product of FP32 or FP16 vectors and a matrix, with one bias for all rows.
    """

    summary = "Rewrite Flatten with Gemm or MatMul as a convolution, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-matmul",))
    ops = operators.PRODUCTS
    example = Example(
        "float[1,16,2,2] x",
        before="a = Flatten(x); b = MatMul(a, float[64,32]); c = Relu(b); y = MatMul(c, float[32,10])",
        after="a = Conv(x, float[32,16,2,2]); b = Relu(a); c = Conv(b, float[10,32,1,1]); y = Flatten(c)",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if refused := _refusal(graph, node):
            raise refused
        chain, head, kernel = _chain(graph, node), _head(graph, node), context.target.dla_limits["kernel"]
        yield Candidate(chain, partial(_build, chain, kernel, False), _summary(chain))
        if head != chain:
            yield Candidate(head, partial(_build, head, kernel, True), _summary(head), {"form": "head"})


def _summary(nodes: list[Node]) -> str:
    return f"{', '.join(each.op for each in nodes)} on NCHW tensors, as convolution"


def _chain(graph: Graph, first: Node) -> list[Node]:
    chain = [first]
    while (reader := graph.sole_consumer(chain[-1].outputs[0])) and _follows(graph, reader, chain[-1].outputs):
        chain.append(reader)
    return chain


def _head(graph: Graph, first: Node) -> list[Node]:
    """All that is computed from a layer's result alone, with each node behind those that it reads."""
    head, made = [first], set(first.outputs)
    for node in head:
        for reader in graph.consumers(node.outputs[0]):
            converts = reader.op == "Cast" and is_float(graph, reader.outputs[0])  # as at the end of an FP16 model
            if made.isdisjoint(reader.outputs) and (converts or _follows(graph, reader, made)):
                head.append(reader)
                made.update(reader.outputs)
    return head


def _refusal(graph: Graph, node: Node) -> Refused | None:
    if not has_constants(graph, node):
        return Refused("weights-not-constant", "its second operand or its bias is quantized or not constant")
    if graph.info(node.input(0)).rank != 2 or graph.info(node.input(1)).rank != 2 or node.attribute("transA"):
        return Refused("not-fully-connected", "it does not multiply a batch of vectors by a matrix")
    if not is_float(graph, node.input(0)):
        return Refused("not-fully-connected", "its type is neither FP32 nor FP16")
    if node.input(2) and not is_per_channel(graph, node.inputs[2], 2):
        return Refused("not-fully-connected", "its bias differs between the rows")
    return None


def _follows(graph: Graph, node: Node, made: Collection[str]) -> bool:
    """Whether a node computes the same if the tensors `made` are (N, C, 1, 1), and not (N, C)."""
    others = [name for name in node.inputs if name and name not in made]
    if len(node.outputs) != 1 or not all(map(graph.is_constant, others)):
        return False
    if node.op in operators.PRODUCTS:
        return node.inputs[0] in made and _refusal(graph, node) is None
    if node.op == "Softmax":
        return arguments.axes(graph, node) == [1]
    if node.op in ("Add", "Sub", "Mul", "Div", "PRelu"):
        return all(is_per_channel(graph, name, 2) for name in others)
    return node.op in ("BatchNormalization", "Dropout") or (node.op in operators.UNARY and node.op != "Cast")


def _image(edit: Edit, name: str, features: int, kernel: int) -> str:
    """The NCHW tensor that was flattened to `name` or, if no kernel can cover one, a reshape of `name`."""
    source = name
    while (node := edit.graph.producer(source)) and node.op in operators.RESHAPES:
        source = node.inputs[0]
        sizes = [size for size in (edit.info(source).shape or ())[1:] if isinstance(size, int)]
        if edit.info(source).rank == 4 and len(sizes) == 3 and np.prod(sizes) == features and max(sizes[1:]) <= kernel:
            return source
    return edit.reshape(name, [edit.sizes(name)[0], features, 1, 1])


def _constant(edit: Edit, name: str, factor: float = 1.0) -> Array:
    array = value_of(edit, name)
    return array if factor == 1 else (array * factor).astype(array.dtype)


def _convolution(edit: Edit, node: Node, image: str) -> str:
    matrix = _constant(edit, node.inputs[1], node.attribute("alpha", 1.0))
    matrix = matrix if node.attribute("transB") else matrix.T
    kernel = [size if isinstance(size, int) else 1 for size in edit.sizes(image)[2:]]
    inputs = [image, edit.store(np.ascontiguousarray(matrix).reshape(len(matrix), -1, *kernel), node.inputs[1])]
    if node.input(2):
        bias = _constant(edit, node.inputs[2], node.attribute("beta", 1.0)).reshape(-1)
        inputs.append(edit.store(np.broadcast_to(bias, len(matrix)).copy(), node.inputs[2]))
    return edit.clone(node, inputs, "Conv", kernel_shape=kernel, alpha=None, beta=None, transA=None, transB=None)[0]


def _on_images(edit: Edit, node: Node, images: Mapping[str, str], lowers: bool) -> str:
    """What a node computes, given the (N, C, 1, 1) form of the tensors that it reads."""
    data = next(images[name] for name in node.inputs if name in images)
    if node.op in operators.PRODUCTS:
        return _convolution(edit, node, data)
    if node.op == "Softmax":
        return edit.clone(node, [data], axis=1)[0]
    lowering = lowering_of(edit.graph, node) if lowers else None
    if lowering and node.op == "Div":
        return edit.op("Mul", data, edit.store(_per_channel(reciprocal(edit, node.inputs[1])), node.inputs[1]))
    if node.op in operators.BROADCASTING:
        return edit.clone(node, [images.get(name) or edit.weight(name, _per_channel) for name in node.inputs])[0]
    return (lowering or copy_on)(edit, node, data)


def _per_channel(array: Array) -> Array:
    return array.reshape(1, -1, 1, 1)


def _hand_over(edit: Edit, name: str, image: str) -> None:
    graph, last = edit.graph, name
    while (reader := graph.sole_consumer(last)) and reader.op in operators.RESHAPES:  # as in squeeze-and-excite
        last = reader.outputs[0]
        shape = graph.info(last).shape
        if shape is not None and shape[1:] == (edit.info(image).shape or ())[1:]:
            edit.replace(last, image)
            return
    edit.replace(name, edit.op("Flatten", image, axis=1))


def _build(nodes: list[Node], kernel: int, lowers: bool, edit: Edit) -> None:
    graph, first, inside = edit.graph, nodes[0], set(nodes)
    features = _constant(edit, first.inputs[1]).shape[1 if first.attribute("transB") else 0]
    images = {first.inputs[0]: _image(edit, first.inputs[0], features, kernel)}
    for node in nodes:
        images[node.outputs[0]] = _on_images(edit, node, images, lowers)
    for name in (node.outputs[0] for node in nodes):
        readers = graph.consumers(name)
        if graph.is_output(name) or not readers or not inside.issuperset(readers):
            _hand_over(edit, name, images[name])
