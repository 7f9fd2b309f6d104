"""Operators that work on each channel apart, and so can take their channels in any order and number."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rewriter.pass_api import Edit, Graph, Node, arguments, is_weight, operators
from rewriter.pass_api.internal import Array, is_expanded

from .tensors import channels_of

_ALONG_AXES = operators.POOLS | operators.GLOBAL_POOLS | operators.REDUCTIONS | operators.SOFTMAXES | {"Slice"}


def mixed_axes(graph: Graph, node: Node) -> Collection[int] | None:
    """The axes along which a node combines, moves or counts the elements of its first input; None if not known."""
    if node.op in operators.UNARY:
        return ()
    if node.op == "Pad":
        padding = arguments.padding(graph, node)
        return None if padding.amounts is None else padding.axes
    if node.op in operators.RESIZES:
        resizing = arguments.resizing(graph, node)
        if resizing.scales and resizing.is_plain:
            return [axis for axis, scale in enumerate(resizing.scales) if scale != 1]
        return arguments.axes(graph, node)
    return arguments.axes(graph, node) if node.op in _ALONG_AXES else None


def joins_channels(graph: Graph, node: Node | None) -> bool:
    return node is not None and node.op == "Concat" and arguments.axes(graph, node) == [1]


@dataclass(frozen=True)
class Channelwise:
    """`data` has the places of the inputs that carry the channels; `constants` has, by place, a channel axis."""

    node: Node
    data: tuple[int, ...] = (0,)
    constants: dict[int, int] = field(default_factory=dict)

    @property
    def sources(self) -> list[str]:
        return [self.node.inputs[place] for place in self.data]

    def emit(self, edit: Edit, order: Array, carried: Callable[[str], str], plain: Callable[[str], str] = str) -> str:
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


def channelwise(graph: Graph, node: Node) -> Channelwise | None:
    """Only of a node whose result a convolution could read, after a DequantizeLinear if need be."""
    channels = channels_of(graph, node.outputs[0]) if len(node.outputs) == 1 else 0
    if not channels or is_weight(graph, node.outputs[0]):
        return None
    rank, parameters = graph.info(node.outputs[0]).rank or 0, [name for name in node.inputs[1:] if name]
    if node.op in operators.QUANTIZERS:
        return Channelwise(node) if all(graph.info(name).size == 1 for name in parameters) else None
    if operators.describe(node.op).changes_type or node.op == "Where":
        return None
    if node.op in operators.BROADCASTING:
        return _arithmetic(graph, node, rank, channels)
    if channels_of(graph, node.input(0)) != channels or graph.info(node.input(0)).rank != rank:
        return None
    conv = graph.convolution(node)
    if (conv and conv.depthwise) or node.op in operators.CHANNEL_NORMS:
        constants = dict.fromkeys(range(1, len(node.inputs)), 0)
        return Channelwise(node, constants=constants) if all(is_weight(graph, name) for name in parameters) else None
    axes = mixed_axes(graph, node)
    return Channelwise(node) if axes is not None and 1 not in axes and node.op != "Slice" else None
