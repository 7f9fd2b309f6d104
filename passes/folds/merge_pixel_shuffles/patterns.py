"""Finds the operators that move positions into channels or back, however an exporter spelled them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rewriter.pass_api import Graph, Node, Op, arguments
from rewriter.pass_api.internal import Dim, matches_at, quotient

from ...common.channelwise import joins_channels
from ...common.refold import Layout
from ...common.tensors import channels_of

_SHUFFLE = Op("Reshape", Op("Transpose", Op("Reshape", shared=True), shared=True))


@dataclass(frozen=True)
class Shuffle:
    """`nodes`, the last one first, lead from `source` to its folded form, or with `unfolds` to its plain one."""

    nodes: tuple[Node, ...]
    source: str
    layout: Layout
    unfolds: bool

    @property
    def output(self) -> str:
        return self.nodes[0].outputs[0]

    def __str__(self) -> str:
        return f"the {'depth-to-space' if self.unfolds else 'space-to-depth'} '{self.nodes[0].name}'"


def _operator(graph: Graph, node: Node) -> Shuffle | None:
    size, unfolds = node.attribute("blocksize", 0), node.op == "DepthToSpace"
    channels = channels_of(graph, node.outputs[0] if unfolds else node.inputs[0])
    if not channels or size < 1:
        return None
    layout = Layout.of((size, size), channels)
    if node.attribute("mode", "DCR") == "CRD":
        layout = Layout(np.moveaxis(layout.places.reshape(channels, size, size), 0, -1))
    return Shuffle((node,), node.inputs[0], layout, unfolds)


def _grouped(pieces: Sequence[int], sizes: Sequence[Dim], shape: Sequence[Dim]) -> list[list[int]] | None:
    """For each axis of `shape`, the run of `pieces` that a Reshape makes of it. `sizes` are the pieces' lengths."""
    pending = [piece for piece in pieces if sizes[piece] != 1]
    groups: list[list[int]] = []
    for length in shape:
        groups.append([])
        rest: Dim | None = length
        while rest != 1:
            if rest is None or not pending:
                return None
            piece = pending.pop(0)
            groups[-1].append(piece)
            inner = sizes[pending[0]] if pending else None
            # A dynamic length cut into (length // n, n): the Reshape itself fails unless n divides it.
            if not isinstance(rest, int) and isinstance(inner, int) and inner > 0 and rest // inner == sizes[piece]:
                rest = inner
            else:
                rest = quotient(rest, sizes[piece])
    return None if pending else groups


def _layout(folded: list[list[int]], plain: list[list[int]], sizes: Sequence[Dim]) -> Layout | None:
    """The layout, if the two groupings differ only in that the innermost pieces of the lengths are in the channels."""
    batch, channels, *lengths = folded
    known = {piece: size for piece in channels if isinstance(size := sizes[piece], int)}
    if batch != plain[0] or len(known) < len(channels):
        return None
    positions = []
    for outer, whole in zip(lengths, plain[2:], strict=True):
        if whole[: len(outer)] != outer:
            return None
        positions.append(whole[len(outer) :])
    axes = [*positions, plain[1]]
    places = np.arange(math.prod(known.values())).reshape(list(known.values()))
    places = places.transpose([channels.index(piece) for axis in axes for piece in axis])
    return Layout(places.reshape([math.prod(known[piece] for piece in axis) for axis in axes]))


def _reshapes(graph: Graph, last: Node) -> Shuffle | None:
    """Reshape, Transpose, Reshape."""
    if not (match := next(matches_at(graph, _SHUFFLE, last.outputs[0]), None)):
        return None
    _, middle, first = match.nodes
    before, sizes, after = (graph.info(name).shape for name in (first.inputs[0], first.outputs[0], last.outputs[0]))
    if before is None or sizes is None or after is None or 0 in sizes or not 3 <= len(before) == len(after) <= 5:
        return None
    pieces = range(len(sizes))
    source = _grouped(pieces, sizes, before)
    result = _grouped(arguments.permutation(graph, middle), sizes, after)
    if source is None or result is None:
        return None
    for unfolds, layout in ((True, _layout(source, result, sizes)), (False, _layout(result, source, sizes))):
        if layout is not None:
            return Shuffle((last, middle, first), first.inputs[0], layout, unfolds)
    return None


def _strided_cuts(graph: Graph, node: Node) -> dict[int, tuple[int, int]] | None:
    """The start and the step on each axis of a Slice that takes every so many positions, right to the end."""
    shape, cuts = graph.info(node.inputs[0]).shape or (), arguments.cuts(graph, node) or {}
    for axis, cut in cuts.items():
        length = shape[axis]
        if not 0 <= cut.start < cut.step or (isinstance(length, int) and length % cut.step):
            return None
        if cut.stop <= (length - cut.step + cut.start if isinstance(length, int) else arguments.FAR - 1):
            return None
    return {axis: (cut.start, cut.step) for axis, cut in cuts.items()}


def _focus(graph: Graph, concat: Node) -> Shuffle | None:
    """A Concat of strided Slices of one tensor, one for each position in a block, as in YOLOv5's Focus layer."""
    rank = graph.info(concat.outputs[0]).rank
    if rank is None or not joins_channels(graph, concat):
        return None
    nodes, origins, positions = [concat], set(), []
    for name in concat.inputs:
        cuts: dict[int, tuple[int, int]] = {}
        while (node := graph.producer(name)) and node.op == "Slice":
            further = _strided_cuts(graph, node)
            if not further or cuts.keys() & further.keys() or min(further) < 2:
                break
            cuts.update(further)
            nodes.append(node)
            name = node.inputs[0]
        if not cuts:
            return None
        position, steps = zip(*(cuts.get(axis, (0, 1)) for axis in range(2, rank)), strict=True)
        origins.add((name, steps))
        positions.append(position)
    source, factors = origins.pop()
    channels = channels_of(graph, source)
    if origins or not channels or len(positions) != math.prod(factors):
        return None
    if sorted(positions) != list(itertools.product(*map(range, factors))):
        return None
    places = np.empty((*factors, channels), np.int64)
    for number, position in enumerate(positions):
        places[position] = np.arange(number * channels, (number + 1) * channels)
    return Shuffle(tuple(dict.fromkeys(nodes)), source, Layout(places), False)


FINDERS = {"DepthToSpace": _operator, "SpaceToDepth": _operator, "Reshape": _reshapes, "Concat": _focus}
