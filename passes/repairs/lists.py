"""The operators on sequences and optional values, worked out on the tensors that these hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto

from rewriter.pass_api import Edit, Node, Refused
from rewriter.pass_api.internal import split_lengths

from .terms import Term, joined, number


@dataclass(frozen=True)
class Stack:
    """The slices of a tensor along an axis whose length is dynamic. `is_kept`: each still has that axis."""

    whole: Term
    axis: int
    is_kept: bool


Value: TypeAlias = str | list[str] | Stack  # an optional value is its tensor, or an empty name


def _varies(what: str) -> Refused:
    return Refused("dynamic-sequence", f"{what} varies with the input")


def tensor(edit: Edit, value: Value) -> Term:
    if not isinstance(value, str):
        raise Refused("dynamic-sequence", "the sequence is an output, or goes into a subgraph that stays")
    return Term(edit, value)


def elements(value: Value) -> list[str]:
    if not isinstance(value, list):
        raise _varies("the length of the sequence")
    return value


def stacked(edit: Edit, names: Sequence[str], axis: int) -> Term:
    if not names:
        raise Refused("dynamic-sequence", "the sequence is empty")
    return joined([Term(edit, name).unsqueeze(axis) for name in names], axis)


def _position(edit: Edit, inputs: Sequence[Value], index: int, default: int) -> int:
    if not any(inputs[index:]):
        return default
    position = tensor(edit, inputs[index]).value
    if position is None or position.size != 1:
        raise _varies("a position in the sequence")
    if not -len(elements(inputs[0])) <= position.item() <= default:
        raise Refused("dynamic-sequence", f"the sequence has no position {position.item()}")
    return int(position.item())


def _split(edit: Edit, node: Node, inputs: Sequence[Value]) -> Value:
    whole, split = tensor(edit, inputs[0]), tensor(edit, inputs[1]).value if node.input(1) else None
    axis, is_kept = node.attribute("axis", 0) % whole.rank, bool(node.input(1) or node.attribute("keepdims", 1))
    lengths = split_lengths(node, edit.info(whole.name), split)
    if lengths is None:
        if node.input(1) and (split is None or split.ndim or split.item() != 1):
            raise _varies("the number of the pieces")
        return Stack(whole, axis, is_kept)
    ends = np.cumsum([0, *lengths]).tolist()
    pieces = (whole.slice(axis, start, start + length) for start, length in zip(ends, lengths, strict=False))
    return [(piece if is_kept else piece.squeeze(axis)).name for piece in pieces]


def _at(edit: Edit, node: Node, inputs: Sequence[Value]) -> Value:
    sequence, position = inputs[0], tensor(edit, inputs[1])
    if isinstance(sequence, Stack):
        piece = sequence.whole.take(position, sequence.axis)
        return (piece.unsqueeze(sequence.axis) if sequence.is_kept else piece).name
    names = elements(sequence)
    if position.value is None and len({edit.info(name).shape for name in names}) == 1:
        return stacked(edit, names, 0).take(position).name
    return names[_position(edit, inputs, 1, len(names) - 1)]


def _insert(edit: Edit, node: Node, inputs: Sequence[Value]) -> Value:
    names = list(elements(inputs[0]))
    names.insert(_position(edit, inputs, 2, len(names)), tensor(edit, inputs[1]).name)
    return names


def _erase(edit: Edit, node: Node, inputs: Sequence[Value]) -> Value:
    names = list(elements(inputs[0]))
    place = _position(edit, inputs, 1, len(names) - 1)
    return [name for index, name in enumerate(names) if index != place % len(names)]


def _length(edit: Edit, node: Node, inputs: Sequence[Value]) -> Value:
    sequence = inputs[0]
    count = sequence.whole.sizes[sequence.axis] if isinstance(sequence, Stack) else len(elements(sequence))
    return number(edit, count).name


def _concat(edit: Edit, node: Node, inputs: Sequence[Value]) -> Value:
    sequence, axis = inputs[0], node.attribute("axis")
    if not isinstance(sequence, Stack):
        names = elements(sequence)
        if node.attribute("new_axis") or not names:
            return stacked(edit, names, axis).name
        return edit.op("Concat", *names, axis=axis)
    whole = sequence.whole.unsqueeze(sequence.axis + 1) if sequence.is_kept else sequence.whole
    if node.attribute("new_axis"):
        return whole.move(sequence.axis, axis).name
    axis %= whole.rank - 1
    moved = whole.move(sequence.axis, axis)
    sizes = moved.sizes
    return moved.reshape(*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]).name


OPERATORS: dict[str, Callable[[Edit, Node, Sequence[Value]], Value]] = {
    "ConcatFromSequence": _concat,
    "Optional": lambda edit, node, inputs: inputs[0] if inputs else "",
    "OptionalGetElement": lambda edit, node, inputs: inputs[0],
    "OptionalHasElement": lambda edit, node, inputs: edit.store(np.array(bool(inputs) and inputs[0] != "")),
    "SequenceAt": _at,
    "SequenceConstruct": lambda edit, node, inputs: [tensor(edit, each).name for each in inputs],
    "SequenceEmpty": lambda edit, node, inputs: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SplitToSequence": _split,
}


def appended(body: GraphProto, carried: Sequence[Value]) -> dict[int, NodeProto]:
    """Of a Loop's carried values: the lists that begin empty and that each turn only appends to, with that node."""
    found = {}
    for place, value in enumerate(carried):
        old, new = body.input[2 + place].name, body.output[1 + place].name
        readers = [node for node in body.node if old in node.input or new in node.input]
        if value == [] and len(readers) == 1:
            [node] = readers
            if node.op_type == "SequenceInsert" and not any(node.input[2:]) and node.output[0] == new:
                found[place] = node
    return found
