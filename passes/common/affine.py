"""Nodes that scale and shift each channel by constants."""

from __future__ import annotations

import numpy as np

from rewriter.pass_api import Edit, Graph, Node, value_of
from rewriter.pass_api.internal import Array

Affine = tuple[Array | float, Array | float]  # a scale and a shift, for each channel or for all


def is_affine(graph: Graph, node: Node, data: str, channels: int, rank: int) -> bool:
    """Whether a node is one, for its input `data` of that many channels and that rank."""
    others = [name for name in node.inputs if name != data]
    if len(others) != len(node.inputs) - 1 or not all(map(graph.is_constant, others)):
        return False
    if node.op == "BatchNormalization":
        inference = len(node.outputs) == 1 and not node.attribute("training_mode")
        return inference and [graph.info(name).static for name in node.inputs[1:]] == [(channels,)] * 4
    if node.op not in ("Add", "Sub", "Mul", "Div") or (node.op == "Div" and node.inputs[0] != data):
        return False
    shape = graph.info(others[0]).static
    if shape is None or len(shape) > rank:
        return False
    shape = (1,) * (rank - len(shape)) + shape
    return shape[1] in (1, channels) and set(shape[:1] + shape[2:]) == {1}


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
