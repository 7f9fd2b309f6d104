"""The shapes of the tensors in a sequence that one node makes."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.graph.dims import Dim
from rewriter.graph.node import Node
from rewriter.graph.tensors import Array, Info

_MOST_PIECES = 4096


def split_lengths(node: Node, data: Info, split: Array | None) -> list[int] | None:
    """The length of each piece of a SplitToSequence, given its input and the value of `split`; None if they vary."""
    axis = node.attribute("axis", 0)
    if data.shape is None or not -len(data.shape) <= axis < len(data.shape) or (node.input(1) and split is None):
        return None
    if split is not None and split.ndim:
        return [int(length) for length in split.reshape(-1)]
    whole, step = data.shape[axis], 1 if split is None else int(split)
    if not isinstance(whole, int) or step < 1 or whole > step * _MOST_PIECES:
        return None
    return [min(step, whole - start) for start in range(0, whole, step)]


def _elements(maker: Node, inputs: Sequence[Info]) -> list[Info]:
    if maker.op == "SequenceConstruct":
        return [Info(info.dtype, info.shape) for info in inputs]
    if maker.op != "SplitToSequence" or not inputs:
        return []
    data, elements = inputs[0], []
    for length in split_lengths(maker, data, inputs[1].known if maker.input(1) else None) or ():
        shape = list(data.shape or ())
        shape[maker.attribute("axis", 0)] = length
        if not maker.input(1) and not maker.attribute("keepdims", 1):
            del shape[maker.attribute("axis", 0)]
        elements.append(Info(data.dtype, tuple(shape)))
    return elements


def _joined(reader: Node, elements: Sequence[Info]) -> Info:
    shapes: list[list[Dim]] = [list(info.shape) for info in elements if info.shape is not None]
    if not shapes or len(shapes) < len(elements) or len(set(map(len, shapes))) > 1:
        return Info()
    result, axis = shapes[0], reader.attribute("axis", 0)
    if reader.attribute("new_axis"):
        result.insert(axis % (len(result) + 1), len(shapes))
    elif -len(result) <= axis < len(result):
        result[axis] = sum(shape[axis] for shape in shapes)
    return Info(elements[0].dtype, tuple(result))


def read_from(reader: Node, position: Info, maker: Node, inputs: Sequence[Info]) -> Info:
    """The output of a SequenceAt or ConcatFromSequence, given the node that makes the sequence and its inputs."""
    elements = _elements(maker, inputs)
    if reader.op == "ConcatFromSequence":
        return _joined(reader, elements)
    index = position.known
    if index is None or index.size != 1 or not -len(elements) <= index.item() < len(elements):
        return Info()
    return elements[int(index.item())]
