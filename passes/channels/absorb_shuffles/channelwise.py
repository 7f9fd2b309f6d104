"""Operators that work on each channel apart, and so can take their channels in any order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rewriter.pass_api import Array, Edit, Graph, Node, integers, is_expanded, is_weight, operators

from .selections import channels_of

_ARITHMETIC = operators.BROADCASTING - operators.COMPARISONS - {"Where"}
_UNARY = operators.UNARY - {"Cast", "IsInf", "IsNaN", "Not"}


@dataclass(frozen=True)
class Channelwise:
    """`data` has the places of the inputs that carry the channels; `constants` has, by place, a channel axis."""

    node: Node
    data: tuple[int, ...] = (0,)
    constants: dict[int, int] = field(default_factory=dict)

    def emit(self, edit: Edit, order: Array, carried: Callable[[str], str], plain: Callable[[str], str]) -> str:
        """The node on tensors that hold the channels `order`."""
        inputs = []
        for place, name in enumerate(self.node.inputs):
            if place in self.data:
                inputs.append(carried(name))
            elif name and place in self.constants:
                inputs.append(edit.weight(name, partial(np.take, indices=order, axis=self.constants[place])))
            else:
                inputs.append(plain(name))
        if tuple(inputs) == self.node.inputs:
            return self.node.outputs[0]
        if self.node.op in operators.CONVOLUTIONS:
            return edit.clone(self.node, inputs, group=len(order))[0]
        return edit.clone(self.node, inputs)[0]


def _arithmetic(graph: Graph, node: Node, rank: int, channels: int) -> Channelwise | None:
    data, constants = [], {}
    for place, name in enumerate(node.inputs):
        shape = graph.info(name).shape
        if shape is None:
            return None
        size = shape[1 - rank] if len(shape) >= rank - 1 else 1
        if size == channels and len(shape) == rank and not is_weight(graph, name):
            data.append(place)
        elif size == channels != 1 and graph.is_constant(name) and not is_expanded(graph, name):
            constants[place] = 1 - rank
        elif size != 1:
            return None
    return Channelwise(node, tuple(data), constants) if data else None


def _is_spatial(graph: Graph, node: Node, rank: int) -> bool:
    """Whether an operator with axes of its own leaves the channels alone, whatever their number."""
    if node.op in operators.REDUCTIONS:
        axes = integers(graph, node, 1, "axes")
        return bool(axes) and all(axis % rank > 1 for axis in axes or ()) and bool(node.attribute("keepdims", 1))
    if node.op == "Pad":
        pads = integers(graph, node, 1, "pads") or []
        return not node.input(3) and len(pads) == 2 * rank and pads[1] == pads[1 + rank] == 0
    if node.op in ("Resize", "Upsample"):
        scales = graph.constant(node.inputs[min(2, len(node.inputs) - 1)]) if len(node.inputs) > 1 else None
        crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
        is_listed = scales is not None and scales.shape == (rank,) and not node.attribute("axes")
        return is_listed and not crops and scales is not None and bool(scales[1] == 1)
    return node.op in operators.POOLS or node.op in operators.GLOBAL_POOLS


def channelwise(graph: Graph, node: Node) -> Channelwise | None:
    channels = channels_of(graph, node.outputs[0]) if len(node.outputs) == 1 else 0
    if not channels or is_weight(graph, node.outputs[0]):
        return None
    rank = graph.info(node.outputs[0]).rank or 0
    if node.op in _ARITHMETIC:
        return _arithmetic(graph, node, rank, channels)
    if channels_of(graph, node.input(0)) != channels:
        return None
    parameters = [name for name in node.inputs[1:] if name]
    if node.op in _UNARY or _is_spatial(graph, node, rank):
        return Channelwise(node)
    if node.op in operators.QUANTIZERS:
        return Channelwise(node) if all(graph.info(name).size == 1 for name in parameters) else None
    conv = graph.convolution(node)
    if (conv and conv.depthwise) or node.op in ("BatchNormalization", "InstanceNormalization"):
        constants = dict.fromkeys(range(1, len(node.inputs)), 0)
        return Channelwise(node, constants=constants) if all(is_weight(graph, name) for name in parameters) else None
    return None
