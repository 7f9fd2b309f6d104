"""A dilated convolution as a sum of convolutions with one tap each, none of which reads any padding."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rewriter.pass_api import Axis, Candidate, Convolution, Edit, Graph, Node, Target, emit_convolution
from rewriter.pass_api.internal import Array

from .padding import Padder, padded_by_copies

TAPS = "taps"  # the kind of these candidates


@dataclass(frozen=True)
class _Piece:
    """Along one axis: some taps as the window `axis`, the inputs that they read, and the outputs that they miss."""

    taps: slice
    axis: Axis
    reads: tuple[int, int]
    misses: tuple[int, int] = (0, 0)  # before and after


def _single_taps(axis: Axis, length: int) -> Iterator[_Piece]:
    """A tap that sees only padding is left out."""
    outputs = axis.output(length)
    for tap in range(axis.kernel):
        offset = tap * axis.dilation - axis.begin  # of what the first output reads
        first, last = max(-(offset // axis.stride), 0), min((length - 1 - offset) // axis.stride, outputs - 1)
        if first <= last:
            reads = first * axis.stride + offset, last * axis.stride + offset + 1
            yield _Piece(slice(tap, tap + 1), Axis(stride=axis.stride), reads, (first, outputs - 1 - last))


def _pieces(graph: Graph, node: Node, conv: Convolution, split: Sequence[bool]) -> list[list[_Piece]]:
    lengths = (graph.info(node.inputs[0]).static or ())[2:]
    return [
        list(_single_taps(axis, length)) if is_split else [_Piece(slice(None), axis, (0, length))]
        for axis, length, is_split in zip(conv.axes, lengths, split, strict=True)
    ]


def count_pieces(graph: Graph, node: Node, conv: Convolution, split: Sequence[bool]) -> int:
    return math.prod(map(len, _pieces(graph, node, conv, split)))


def tap_splits(graph: Graph, node: Node, conv: Convolution, split: Sequence[bool], target: Target) -> list[Candidate]:
    """The ways to split a 2D Conv on a plain map, along the axes for which `split` is true."""
    rows, columns = _pieces(graph, node, conv, split)
    build = partial(_build, node, conv, rows, columns)
    count = len(rows) * len(columns)
    summary = f"split {conv} into {count} by taps" if count > 1 else f"keep only what sees the input of {conv}"
    found = [Candidate([node], partial(build, Edit.pad), summary, {"form": "taps"}, TAPS)]
    if any(any(piece.misses) for piece in rows + columns):
        by_copies = partial(build, partial(padded_by_copies, target))
        found.append(Candidate([node], by_copies, f"{summary}, with no Pad", {"form": "taps-and-copies"}, TAPS))
    return found


def _build(
    node: Node, conv: Convolution, rows: Sequence[_Piece], columns: Sequence[_Piece], pad: Padder, edit: Edit
) -> None:
    """The terms of a kernel row are added before their height is padded. A term that misses nothing adds the bias."""
    whole = next(((row, column) for row in rows for column in columns if not any(row.misses + column.misses)), None)

    def term(row: _Piece, column: _Piece) -> str:
        def weights(array: Array) -> Array:
            return array[:, :, row.taps, column.taps]

        data = edit.slice(node.inputs[0], {2: row.reads, 3: column.reads})
        piece, has_bias = replace(conv, axes=(row.axis, column.axis)), (row, column) == whole
        result = emit_convolution(edit, node, piece, data, weights, (lambda bias: bias) if has_bias else None)
        return pad(edit, result, {3: column.misses})

    add = partial(functools.reduce, partial(edit.op, "Add"))
    total = add([pad(edit, add([term(row, column) for column in columns]), {2: row.misses}) for row in rows])
    if node.input(2) and whole is None:
        total = edit.op("Add", total, edit.weight(node.inputs[2], lambda bias: bias.reshape(1, -1, 1, 1)))
    edit.replace(node.outputs[0], total)
