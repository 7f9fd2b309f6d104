"""Finds the operators that only pick and reorder channels: shuffles, Gathers, Splits and Slices."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rewriter.pass_api import Graph, Node, arguments
from rewriter.pass_api.internal import Array, product

from ...common.tensors import channels_of, is_read


@dataclass(frozen=True, eq=False)
class Selection:
    """Nodes that make each tensor of `picks` from the listed channels of `source`."""

    nodes: tuple[Node, ...]
    source: str
    picks: dict[str, Array]


def _split(graph: Graph, node: Node, channels: int) -> Selection | None:
    sizes = [channels_of(graph, name) for name in node.outputs]
    if arguments.axes(graph, node) != [1] or sum(sizes) != channels:
        return None
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    picks = {name: np.arange(start, end) for name, (start, end) in zip(node.outputs, bounds, strict=True)}
    return Selection((node,), node.inputs[0], picks)


def _slice(graph: Graph, node: Node, channels: int) -> Selection | None:
    cuts = arguments.cuts(graph, node)
    if cuts is None or cuts.keys() - {1} or 1 not in (arguments.axes(graph, node) or ()):
        return None
    return Selection((node,), node.inputs[0], {node.outputs[0]: np.arange(channels)[cuts.get(1, slice(None))]})


def _gather(graph: Graph, node: Node, channels: int) -> Selection | None:
    if arguments.axes(graph, node) != [1]:
        return None
    indices = graph.constant(node.input(1))
    if indices is None or indices.ndim != 1 or np.any(indices < -channels) or np.any(indices >= channels):
        return None
    return Selection((node,), node.inputs[0], {node.outputs[0]: indices.astype(np.int64) % channels})


def _shuffle(graph: Graph, node: Node, channels: int) -> Selection | None:
    transpose = graph.sole_consumer(node.outputs[0])
    if transpose is None or transpose.op != "Transpose":
        return None
    back = graph.sole_consumer(transpose.outputs[0])
    if back is None or back.op != "Reshape":
        return None
    nodes = (node, transpose, back)
    return _permutation(graph, nodes, channels) or _deinterleaving(graph, nodes, channels)


def _deinterleaving(graph: Graph, nodes: tuple[Node, Node, Node], channels: int) -> Selection | None:
    """The shuffle of ShuffleNetV2's reference code: every n-th channel moves to a new first axis, which is indexed."""
    node, transpose, back = nodes
    shape, factored, stacked = (graph.info(name).shape for name in (node.inputs[0], node.outputs[0], back.outputs[0]))
    if not shape or not factored or not stacked or graph.is_output(back.outputs[0]):
        return None
    step = stacked[0]
    if not isinstance(step, int) or not step or stacked[1:] != (shape[0], channels // step, *shape[2:]):
        return None
    is_swap = transpose.attribute("perm") == [1, 0, *range(2, len(factored))]
    if not is_swap or factored[:2] != (shape[0] * (channels // step), step):
        return None
    gathers, picks = graph.consumers(back.outputs[0]), {}
    for gather in gathers:
        index = graph.constant(gather.input(1)) if gather.op == "Gather" and not gather.attribute("axis") else None
        if index is None or index.ndim or not -step <= index < step:
            return None
        picks[gather.outputs[0]] = np.arange(int(index) % step, channels, step)
    return Selection((*nodes, *gathers), node.inputs[0], picks)


def _permutation(graph: Graph, nodes: tuple[Node, Node, Node], channels: int) -> Selection | None:
    """A Reshape that factors the channels, a Transpose of those factors alone, and a Reshape back."""
    node, transpose, back = nodes
    shape, factored = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
    if not shape or not factored or graph.info(back.outputs[0]).shape != shape:
        return None
    order = list(transpose.attribute("perm", ()))
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if not moved or sorted(order) != list(range(len(factored))):
        return None
    for first, last in itertools.product(range(moved[0] + 1), range(moved[-1], len(order))):
        factors = [size for size in factored[first : last + 1] if isinstance(size, int)]
        is_fixed = len(factors) == last + 1 - first
        if is_fixed and product(factors) == channels and product(factored[:first]) == shape[0]:
            picked = np.arange(channels).reshape(factors).transpose([axis - first for axis in order[first : last + 1]])
            return Selection(nodes, node.inputs[0], {back.outputs[0]: picked.reshape(-1)})
    return None


_FINDERS: dict[str, Callable[[Graph, Node, int], Selection | None]] = {
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Reshape": _shuffle,
}


def selection_at(graph: Graph, node: Node) -> Selection | None:
    """The selection that begins at a node. One that a pass has written is there for a reason, and is left alone."""
    finder = _FINDERS.get(node.op)
    channels = channels_of(graph, node.input(0)) if finder else 0
    if finder is None or not channels or node.made_by or graph.is_constant(node.inputs[0]):
        return None
    found = finder(graph, node, channels)
    if found is None or not all(0 < len(picked) == channels_of(graph, name) for name, picked in found.picks.items()):
        return None
    return found if any(is_read(graph, name) for name in found.picks) else None
