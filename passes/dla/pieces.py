"""A convolution in pieces along its channels, with or without Slice nodes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rewriter.pass_api import Candidate, Convolution, Edit, Graph, Node, Refused, emit_convolution, operators
from rewriter.pass_api.internal import Array, has_weights, round_up

from ..common.channelwise import channelwise, joins_channels
from ..common.tensors import channels_of

_ALIGNMENTS = (32, 16, 1)  # the DLA packs 32 channels in INT8 and 16 in FP16
_DEEPEST = 12  # nodes between a split convolution and those that produce its input

Bounds = Sequence[int]  # from 0 to the number of channels


def largest(count: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `count` that fits; 0 if none does."""
    low, high = 0, count
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def even_bounds(count: int, most: int, unit: int = 1) -> list[int]:
    """The fewest runs of at most `most` items of `unit` channels each, aligned where that takes no further run."""
    even = math.ceil(count / math.ceil(count / most))
    aligned = (round_up(even, alignment // math.gcd(alignment, unit)) for alignment in _ALIGNMENTS)
    step = next(each for each in aligned if each <= most)
    return [n * unit for n in (*range(0, count, step), count)]


def _take(axis: int, start: int, stop: int, array: Array) -> Array:
    return array.take(range(start, stop), axis)


def _sliced(edit: Edit, name: str, bounds: Bounds) -> list[str]:
    def cut(run: tuple[int, int], data: str) -> str:
        return edit.slice(data, {1: run})

    return [edit.beneath_quantizers(name, partial(cut, run)) for run in itertools.pairwise(bounds)]


def joined(edit: Edit, parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else edit.op("Concat", *parts, axis=1)


def output_pieces(edit: Edit, node: Node, conv: Convolution, bounds: Bounds) -> list[str]:
    """An ungrouped convolution's output, in runs of channels."""
    return [
        emit_convolution(
            edit,
            node,
            replace(conv, outputs=stop - start),
            node.inputs[0],
            partial(_take, int(conv.transposed), start, stop),
            partial(_take, 0, start, stop),
        )
        for start, stop in itertools.pairwise(bounds)
    ]


def _concat_bounds(graph: Graph, node: Node | None) -> list[int] | None:
    """Where the inputs of a Concat along the channels begin and end."""
    if node is None or not joins_channels(graph, node):
        return None
    counts = [channels_of(graph, name) for name in node.inputs]
    return [0, *itertools.accumulate(counts)] if all(counts) else None


class _Producers:
    """Makes runs of a tensor's channels by splitting the nodes that produce it."""

    def __init__(self, edit: Edit) -> None:
        self.edit, self.graph = edit, edit.graph
        self.whole: set[str] = set()
        self.split: set[str] = set()

    def pieces(self, name: str, bounds: Bounds, depth: int = 0) -> list[str]:
        if len(bounds) == 2:
            self.whole.add(name)
            return [name]
        node = self.graph.producer(name)
        if node is None or len(node.outputs) != 1 or name in self.split or depth > _DEEPEST:
            raise Refused("producer-not-splittable", f"'{name}' does not come from a convolution of its own")
        self.split.add(name)
        parts = self._of(node, bounds, depth + 1)
        if self.graph.sole_consumer(name) is None:
            self.edit.replace(name, joined(self.edit, parts))
        return parts

    def _of(self, node: Node, bounds: Bounds, depth: int) -> list[str]:
        edit, graph, runs = self.edit, self.graph, list(itertools.pairwise(bounds))
        conv = graph.convolution(node)
        if conv and conv.groups == 1 and has_weights(graph, node):
            self.whole.add(node.inputs[0])
            return output_pieces(edit, node, conv, bounds)
        if edges := _concat_bounds(graph, node):
            by_start: dict[int, str] = {}
            for name, (start, stop) in zip(node.inputs, itertools.pairwise(edges), strict=True):
                inner = [start, *(bound for bound in bounds if start < bound < stop), stop]
                by_start.update(zip(inner, self.pieces(name, [bound - start for bound in inner], depth), strict=False))
            return [joined(edit, [part for at, part in by_start.items() if start <= at < stop]) for start, stop in runs]
        step = None if conv or node.op in operators.QUANTIZERS else channelwise(graph, node)
        if step is None:
            raise Refused("producer-not-splittable", f"{node!r} cannot be split along its channels")
        self.whole.update(name for name in node.inputs if name not in step.sources)
        columns = [self.pieces(name, bounds, depth) for name in step.sources]
        rows = [dict(zip(step.sources, row, strict=True)) for row in zip(*columns, strict=True)]
        return [step.emit(edit, np.arange(*run), row.__getitem__) for run, row in zip(runs, rows, strict=True)]


def _from_producers(edit: Edit, name: str, bounds: Bounds) -> list[str]:
    producers = _Producers(edit)
    parts = producers.pieces(name, bounds)
    if both := producers.whole & producers.split:
        raise Refused("producer-not-splittable", f"'{min(both)}' would be needed both whole and in pieces")
    return parts


def _build(node: Node, conv: Convolution, bounds: Bounds, slices: bool, edit: Edit) -> None:
    parts = (_sliced if slices else _from_producers)(edit, node.inputs[0], bounds)
    results = []
    for data, (start, stop) in zip(parts, itertools.pairwise(bounds), strict=True):
        if conv.groups == 1:
            piece, weights = replace(conv, inputs=stop - start), partial(_take, 1, start, stop)
            results.append(emit_convolution(edit, node, piece, data, weights, None if start else lambda bias: bias))
        else:
            first, last = (bound * conv.outputs // conv.inputs for bound in (start, stop))
            groups, rows = (stop - start) * conv.groups // conv.inputs, partial(_take, 0, first, last)
            piece = replace(conv, inputs=stop - start, outputs=last - first, groups=groups)
            results.append(emit_convolution(edit, node, piece, data, rows, rows))
    total = joined(edit, results) if conv.groups > 1 else functools.reduce(partial(edit.op, "Add"), results)
    edit.replace(node.outputs[0], total)


def input_splits(graph: Graph, node: Node, conv: Convolution, most: int) -> Iterator[Candidate]:
    """The ways to cut a Conv into pieces of at most `most` input channels or, if it has groups, of `most` groups."""
    by = "groups" if conv.groups > 1 else "input channels"
    unit = conv.inputs // conv.groups if conv.groups > 1 else 1
    bounds = even_bounds(conv.inputs // unit, most, unit)
    forms = {"slice": bounds, "producer": bounds}
    if conv.groups == 1 and (edges := _concat_bounds(graph, graph.producer(node.inputs[0]))):
        inner = (a + bound for a, b in itertools.pairwise(edges) for bound in even_bounds(b - a, most))
        if (at_concat := sorted(set(inner))) != bounds:
            forms["concat"] = at_concat
    for form, cuts in forms.items():
        summary = f"split {conv} into {len(cuts) - 1} by {by}"
        if form != "slice":
            summary += ", with no Slice"
        build = partial(_build, node, conv, cuts, form == "slice")
        yield Candidate([node], build, summary, {"form": form, "pieces": len(cuts) - 1})
