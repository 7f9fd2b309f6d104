"""Follows the planes of NCHW tensors through reshapes, transposes, slices and joins that keep each plane in order.

A plane is one channel of a map: H x W positions for each item of the batch. Planes are known by number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rewriter.pass_api import Edit, Graph, Node, arguments, operators
from rewriter.pass_api.internal import Array

Shape = tuple[int, ...]


class Lost(Exception):
    """An operator mixes the positions, or does something else that cannot be followed."""


@dataclass(frozen=True, eq=False)
class Level:
    """A tensor whose planes all have one grid. An item of the batch lies in memory as (planes, positions, planes).

    Attributes:
        grid: H and W.
        shape: the tensor's shape.
        span: the axes over which the positions are spread. Empty if there is only one position.
        planes: the plane of each element. It has the tensor's rank, with the batch and the positions taken out.
        merged: how many planes share the axes of `span` ahead of the positions, and how many behind them.
    """

    grid: Shape
    shape: Shape
    span: range
    planes: Array
    merged: tuple[int, int] = (1, 1)

    @staticmethod
    def of_map(shape: Shape, planes: Array) -> Level:
        return Level(shape[2:], shape, range(2, 4), planes.reshape(1, -1, 1, 1))

    @property
    def outer(self) -> int:
        """The number of planes ahead of the positions."""
        if not self.span:
            return self.planes.size
        return math.prod(self.planes.shape[: self.span.start]) * self.merged[0]

    @property
    def inner(self) -> int:
        return self.planes.size // self.outer

    def is_aligned_with(self, other: Level) -> bool:
        """Whether the same index means the same position in both."""
        mine, theirs = ((each.grid, each.span, each.merged, len(each.shape), each.shape[0]) for each in (self, other))
        return mine == theirs and all(self.shape[axis] == other.shape[axis] for axis in self.span)

    def with_planes(self, planes: Array) -> Level:
        """The same positions with other planes, perhaps more or fewer of them."""
        sizes = (size if axis == 0 or axis in self.span else planes.shape[axis] for axis, size in enumerate(self.shape))
        return replace(self, shape=tuple(sizes), planes=planes)

    def reshaped(self, shape: Shape) -> Level:
        if len(shape) < 2 or shape[0] != self.shape[0]:
            raise Lost
        if math.prod(self.grid) == 1:
            return Level(self.grid, shape, range(0), self.planes.reshape(1, *shape[1:]))
        start, stop = 1, len(shape)
        while self.outer % math.prod(shape[1 : start + 1]) == 0:
            start += 1
        while stop - 1 > start and self.inner % math.prod(shape[stop - 1 :]) == 0:
            stop -= 1
        merged = self.outer // math.prod(shape[1:start]), self.inner // math.prod(shape[stop:])
        ones = [1] * (stop - start - 1)
        planes = self.planes.reshape(1, *shape[1:start], math.prod(merged), *ones, *shape[stop:])
        return Level(self.grid, shape, range(start, stop), planes, merged)

    def transposed(self, order: Sequence[int]) -> Level:
        places = [order.index(axis) for axis in self.span]
        span = range(places[0], places[0] + len(places)) if places else self.span
        if order[0] != 0 or places != list(span):
            raise Lost
        shape = tuple(self.shape[axis] for axis in order)
        return Level(self.grid, shape, span, self.planes.transpose(order), self.merged)


@dataclass(frozen=True, eq=False)
class Levels:
    """A tensor that is one level, or several joined along `axis`."""

    parts: tuple[Level, ...]
    axis: int | None = None

    @property
    def shape(self) -> Shape:
        shape = list(self.parts[0].shape)
        if self.axis is not None:
            shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape)

    def with_planes(self, planes: Sequence[Array]) -> Levels:
        return Levels(tuple(part.with_planes(each) for part, each in zip(self.parts, planes, strict=True)), self.axis)

    def free_axis(self, axis: int) -> int:
        """An axis, counted from the front, along which only the plane changes."""
        axis %= len(self.shape)
        if axis in (0, self.axis) or any(axis in part.span for part in self.parts):
            raise Lost
        return axis

    def is_aligned_with(self, other: Levels) -> bool:
        if self.axis != other.axis or len(self.parts) != len(other.parts):
            return False
        pairs = list(zip(self.parts, other.parts, strict=True))
        same_lengths = self.axis is None or all(a.shape[self.axis] == b.shape[self.axis] for a, b in pairs)
        return same_lengths and all(a.is_aligned_with(b) for a, b in pairs)

    def reshaped(self, shape: Shape) -> Levels:
        if self.axis is None:
            return Levels((self.parts[0].reshaped(shape),))
        kept = math.prod(self.shape[: self.axis]), self.shape[self.axis]
        for axis in range(1, len(shape)):
            if (math.prod(shape[:axis]), shape[axis]) == kept:
                shapes = ((*shape[:axis], part.shape[self.axis], *shape[axis + 1 :]) for part in self.parts)
                return Levels(tuple(map(Level.reshaped, self.parts, shapes)), axis)
        raise Lost

    def transposed(self, order: Sequence[int]) -> Levels:
        axis = None if self.axis is None else order.index(self.axis)
        return Levels(tuple(part.transposed(order) for part in self.parts), axis)

    def taken(self, indices: Sequence[int], axis: int) -> Levels:
        axis = self.free_axis(axis)
        if not indices or not all(-self.shape[axis] <= index < self.shape[axis] for index in indices):
            raise Lost
        return self.with_planes([part.planes.take(indices, axis) for part in self.parts])


def _concatenated(inputs: Sequence[Levels], axis: int) -> Levels:
    first = inputs[0]
    over_positions = axis == first.axis or any(axis in part.span for part in first.parts)
    if not over_positions and all(map(first.is_aligned_with, inputs)):
        columns = zip(*([part.planes for part in each.parts] for each in inputs), strict=True)
        return first.with_planes([np.concatenate(column, first.free_axis(axis)) for column in columns])
    if axis == 0 or any(each.axis not in (None, axis) for each in inputs):
        raise Lost
    return Levels(tuple(part for each in inputs for part in each.parts), axis)


def _sliced(graph: Graph, node: Node, data: Levels) -> Levels:
    cuts = arguments.cuts(graph, node)
    if cuts is None or any(cut.step < 1 for cut in cuts.values()):
        raise Lost
    for axis, cut in cuts.items():
        kept = range(data.shape[axis])[cut]
        if len(kept) != data.shape[axis]:
            data = data.taken(kept, axis)
    return data


def shapes_of(graph: Graph, node: Node) -> list[Shape]:
    """The shapes of a node's outputs, which must be static and not empty."""
    shapes = [graph.info(name).static or (0,) for name in node.outputs]
    if any(0 in shape for shape in shapes):
        raise Lost
    return shapes


MOVES = operators.RESHAPES | {"Concat", "Gather", "Identity", "Slice", "Split", "Transpose"}


def moved(graph: Graph, node: Node, inputs: Sequence[Levels]) -> list[Levels]:
    """The outputs of one of `MOVES`, given its data inputs."""
    data, shapes = inputs[0], shapes_of(graph, node)
    rank = len(data.shape)
    axis = node.attribute("axis", 0) % rank
    if node.op == "Concat":
        return [_concatenated(inputs, axis)]
    if node.op == "Transpose":
        return [data.transposed(arguments.permutation(graph, node, rank))]
    if node.op == "Slice":
        return [_sliced(graph, node, data)]
    if node.op == "Gather":
        return [data.taken(arguments.listed(graph, node, "indices") or [], axis).reshaped(shapes[0])]
    if node.op == "Split":
        results, start = [], 0
        for shape in shapes:
            results.append(data.taken(range(start, start + shape[axis]), axis))
            start += shape[axis]
        return results
    return [data.reshaped(shapes[0])]


def laid_out(edit: Edit, level: Level, maps: Sequence[str]) -> str:
    """The tensor that `level` describes, from NCHW maps that hold its planes in order.

    One map may hold them all. With one for each outer plane, the transposes stay in rank 4.
    """
    if level.inner == 1:
        return edit.reshape(maps[0], level.shape)
    if len(maps) < level.outer:
        grouped = edit.reshape(maps[0], [level.shape[0], level.outer, level.inner, *level.grid])
        return edit.reshape(edit.transpose(grouped, [0, 1, 3, 4, 2]), level.shape)
    turned = [edit.transpose(name, [0, 2, 3, 1]) for name in maps]
    return edit.reshape(turned[0] if len(turned) == 1 else edit.op("Concat", *turned, axis=1), level.shape)
