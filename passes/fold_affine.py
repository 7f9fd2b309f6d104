"""Folds constant scales and shifts, and batch normalization, into the convolution before them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from rewriter.pass_api import (
    Array,
    Candidate,
    Context,
    Convolution,
    Edit,
    Graph,
    Node,
    Pass,
    Refusal,
    Refused,
    Traits,
    value_of,
    weights_refusal,
)

from .common.traits import SCALED

Affine = tuple[Array | float, Array | float]  # a scale and a shift, for each channel or for all


class FoldAffine(Pass):
    summary = "Fold constant Mul, Div, Add, Sub and BatchNormalization into the convolution before them"
    order = 5
    traits = Traits(proven_on=(), doubt="TensorRT usually fuses these nodes itself", marks=(SCALED,))

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            if (conv := graph.convolution(node)) is None:
                continue
            chain, name = [], node.outputs[0]
            while (reader := graph.sole_consumer(name)) and _is_affine(graph, reader, name, conv):
                chain.append(reader)
                name = reader.outputs[0]
            if not chain:
                continue
            if refusal := weights_refusal(graph, node):
                yield refusal
            elif not all(graph.is_constant(name) for name in node.inputs[1:] if name):
                yield Refusal(node, "quantization-would-change", f"{conv}: its weights are quantized")
            else:
                summary = f"fold {', '.join(each.op for each in chain)} into {conv}"
                yield Candidate([node, *chain], partial(_build, node, conv, chain), summary)


def _is_affine(graph: Graph, node: Node, data: str, conv: Convolution) -> bool:
    others = [name for name in node.inputs if name != data]
    if len(others) != len(node.inputs) - 1 or not all(map(graph.is_constant, others)):
        return False
    if node.op == "BatchNormalization":
        inference = len(node.outputs) == 1 and not node.attribute("training_mode")
        return inference and [graph.info(name).static for name in node.inputs[1:]] == [(conv.outputs,)] * 4
    if node.op not in ("Add", "Sub", "Mul", "Div") or (node.op == "Div" and node.inputs[0] != data):
        return False
    shape, rank = graph.info(others[0]).static, len(conv.axes) + 2
    if shape is None or len(shape) > rank:
        return False
    shape = (1,) * (rank - len(shape)) + shape
    return shape[1] in (1, conv.outputs) and set(shape[:1] + shape[2:]) == {1}


def _value(edit: Edit, name: str) -> Array:
    return value_of(edit, name).astype(np.float64)


def _affine(edit: Edit, node: Node, data: str) -> Affine:
    values = [_value(edit, name).reshape(-1) for name in node.inputs if name != data]
    if node.op == "BatchNormalization":
        gamma, beta, mean, variance = values
        scale = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return scale, beta - mean * scale
    if node.op in ("Mul", "Div"):
        return (values[0] if node.op == "Mul" else 1 / values[0]), 0.0
    if node.op == "Sub":
        return (1.0, -values[0]) if node.inputs[0] == data else (-1.0, values[0])
    return 1.0, values[0]


def _build(node: Node, conv: Convolution, chain: Sequence[Node], edit: Edit) -> None:
    scale, name = np.ones(conv.outputs), node.outputs[0]
    bias = _value(edit, node.inputs[2]) if node.input(2) else np.zeros(conv.outputs)
    weights = value_of(edit, node.inputs[1])
    with np.errstate(all="ignore"):
        for each in chain:
            factor, shift = _affine(edit, each, name)
            scale, bias, name = scale * factor, bias * factor + shift, each.outputs[0]
        if conv.transposed:
            factors = scale.reshape(conv.groups, 1, -1, 1)
            scaled = weights.reshape(conv.groups, conv.inputs // conv.groups, -1, conv.taps) * factors
        else:
            scaled = weights.reshape(conv.outputs, -1) * scale[:, None]
        folded = [scaled.reshape(weights.shape).astype(weights.dtype), bias.astype(weights.dtype)]
    if not all(np.isfinite(array).all() for array in folded):
        raise Refused("out-of-range", "the folded weights would not be finite in their type")
    stored = [edit.store(folded[0], node.inputs[1]), edit.store(folded[1], node.input(2) or f"{node.name}/bias")]
    edit.replace(name, edit.clone(node, [node.inputs[0], *stored])[0])
