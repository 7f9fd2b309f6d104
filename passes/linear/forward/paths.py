"""The paths on which a scale and a shift for each channel can move forward, up to the layers that absorb them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rewriter.pass_api import Graph, Node, Refused, arguments, operators
from rewriter.pass_api.internal import Array, product

from ...common.channelwise import mixed_axes
from .weights import require_absorbing

_LONGEST = 8  # nodes between the scale and a layer
_AVERAGES = operators.MEANS | operators.RESIZES


@dataclass(frozen=True)
class Port:
    """A tensor, and the axis of its channels."""

    name: str
    axis: int


def width(graph: Graph, port: Port) -> int:
    """The number of channels; 0 if it is not fixed."""
    size = (graph.info(port.name).shape or ())[port.axis : port.axis + 1]
    return size[0] if size and isinstance(size[0], int) else 0


def _axis_after_reshape(graph: Graph, node: Node, axis: int) -> int | None:
    before, after = graph.info(node.inputs[0]).shape or (), graph.info(node.outputs[0]).shape or ()
    for place, size in enumerate(after):
        if size == before[axis] and product(after[:place]) == product(before[:axis]):
            return place
    return None


def _adds_zeros(graph: Graph, node: Node) -> bool:
    if node.op == "Pad":
        return arguments.padding(graph, node).mode == "constant"
    if node.op != "AveragePool" or not node.attribute("count_include_pad"):
        return False
    axes = arguments.pool(graph, node)
    return (
        axes is None or bool(node.attribute("ceil_mode")) or any(axis.begin or axis.end or axis.same for axis in axes)
    )


def _axis_after(graph: Graph, node: Node, axis: int, has_shift: bool) -> int | None:
    """Where the channels are in the result of a node that commutes with the scale and the shift."""
    if node.op == "Transpose":
        return arguments.permutation(graph, node).index(axis)
    if node.op in operators.RESHAPES:
        return _axis_after_reshape(graph, node, axis)
    if node.op == "Split":
        return axis
    if node.op == "Slice":
        return None if arguments.axes(graph, node) is None else axis
    if node.op == "Concat":
        return axis if arguments.axes(graph, node) == [axis] else None
    if node.op not in _AVERAGES | operators.MAXIMA | {"Pad"} or len(node.outputs) > 1:
        return None
    mixed = mixed_axes(graph, node)
    if node.op in operators.RESIZES and arguments.resizing(graph, node).by == "sizes":
        mixed = () if width(graph, Port(node.inputs[0], axis)) == width(graph, Port(node.outputs[0], axis)) else None
    if (
        mixed is None
        or axis in mixed
        or (node.op in operators.RESIZES and not arguments.resizing(graph, node).is_plain)
    ):
        return None
    if _adds_zeros(graph, node) and (has_shift or (node.op == "Pad" and not arguments.padding(graph, node).is_zeros)):
        return None
    return axis if node.attribute("keepdims", 1) else axis - sum(each < axis for each in mixed)


def picks(graph: Graph, node: Node, axis: int) -> list[Array] | None:
    """For each output of a node with one operand, the channels of that operand that it has."""
    channels = np.arange(width(graph, Port(node.inputs[0], axis)))
    if node.op == "Split" and arguments.axes(graph, node) == [axis]:
        ends = list(itertools.accumulate(width(graph, Port(name, axis)) for name in node.outputs))
        return np.split(channels, ends[:-1]) if ends[-1] == len(channels) else None
    if node.op == "Slice" and axis in (arguments.axes(graph, node) or ()):
        cuts = arguments.cuts(graph, node)
        return None if cuts is None else [channels[cuts.get(axis, slice(None))]]
    return [channels] * len(node.outputs)


def data_of(node: Node) -> Sequence[str]:
    return node.inputs if node.op == "Concat" else node.inputs[:1]


class Paths:
    """`steps` has the nodes that were reached on complete paths, each with the channel axis of its data."""

    def __init__(self, graph: Graph, has_shift: bool) -> None:
        self._graph, self._has_shift = graph, has_shift
        self.steps: dict[Node, int] = {}
        self.obstacles: list[Refused] = []

    def take(self, reader: Node, port: Port) -> bool:
        """Record the paths through a reader, if each of them ends in a layer."""
        found = self._through(reader, port, _LONGEST)
        if found is None or any(self.steps.get(node, axis) != axis for node, axis in found.items()):
            return False
        self.steps |= found
        return True

    def _through(self, node: Node, port: Port, depth: int) -> dict[Node, int] | None:
        graph = self._graph
        if node.op == "QuantizeLinear":
            self.obstacles.append(Refused("quantization-would-change", "it would move past a Q/DQ pair"))
        if not depth or port.name not in data_of(node) or port.name in node.inputs[len(data_of(node)) :]:
            return None
        if node.op in operators.WEIGHTED:
            try:
                return {node: port.axis} if require_absorbing(graph, node, port.axis, self._has_shift) else None
            except Refused as refused:
                self.obstacles.append(refused)
                return None
        axis = _axis_after(graph, node, port.axis, self._has_shift)
        if axis is None or not all(width(graph, Port(name, port.axis)) for name in data_of(node)):
            return None
        if picks(graph, node, port.axis) is None:
            return None
        found = {node: port.axis}
        for name in node.outputs:
            readers = [each for each in graph.consumers(name) if each.op != "Shape"]
            if graph.is_output(name) or not readers:
                return None
            for reader in readers:
                further = self._through(reader, Port(name, axis), depth - 1)
                if further is None:
                    return None
                found |= further
        return found
