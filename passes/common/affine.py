"""Nodes that scale and shift each channel by constants."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rewriter.pass_api import Edit, Graph, Node, value_of
from rewriter.pass_api.internal import Array

from .tensors import is_per_channel

Affine = tuple[Array | float, Array | float]  # a scale and a shift, for each channel or for all
AFFINE = frozenset({"Add", "BatchNormalization", "Div", "Mul", "Sub"})


def data_input(graph: Graph, node: Node) -> str:
    """The first input, unless that is the constant of an operator that takes it on either side."""
    is_swapped = node.op in ("Add", "Sub", "Mul") and graph.is_constant(node.input(0))
    return node.input(1 if is_swapped else 0)


def is_affine(graph: Graph, node: Node, data: str, channels: int, rank: int, axis: int = 1) -> bool:
    """Whether a node is one, for its input `data` of that rank, with that many channels on that axis."""
    others = [name for name in node.inputs if name != data]
    if node.op not in AFFINE or len(others) != len(node.inputs) - 1 or not all(map(graph.is_constant, others)):
        return False
    if node.op == "BatchNormalization":
        inference = axis == 1 and len(node.outputs) == 1 and not node.attribute("training_mode")
        return inference and [graph.info(name).static for name in node.inputs[1:]] == [(channels,)] * 4
    if node.op == "Div" and node.inputs[0] != data:
        return False
    return is_per_channel(graph, others[0], rank, axis) and graph.info(others[0]).size in (1, channels)


def affine_of(edit: Edit, node: Node, data: str) -> Affine:
    """In FP64."""
    values = [value_of(edit, name).astype(np.float64).reshape(-1) for name in node.inputs if name != data]
    if node.op == "BatchNormalization":
        gamma, beta, mean, variance = values
        scale = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return scale, beta - mean * scale
    if node.op in ("Mul", "Div"):
        return (values[0] if node.op == "Mul" else 1 / values[0]), 0.0
    if node.op == "Sub":
        return (1.0, -values[0]) if node.inputs[0] == data else (-1.0, values[0])
    return 1.0, values[0]


def chain_of(edit: Edit, nodes: Sequence[Node], data: str, channels: int) -> tuple[Array, Array]:
    """The scale and the shift of each channel, for such nodes one after another."""
    scale, shift = np.ones(channels), np.zeros(channels)
    for node in nodes:
        factor, term = affine_of(edit, node, data)
        scale, shift, data = scale * factor, shift * factor + term, node.outputs[0]
    return scale, shift
