"""Replaces a sequence, which TensorRT has no type for, by the tensors in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Refused
from rewriter.pass_api.internal import NodePass, Offers, split_lengths

from ..common.releases import REQUIRED


class UnpackSequences(NodePass):
    """TensorRT has no sequences. PyTorch writes SplitToSequence and SequenceConstruct for `unbind` and `chunk`.

    Refusals:
        dynamic-sequence: The sequence is changed, or is read at positions that vary.
    """

    summary = "Replace a sequence that is read at constant positions, or only joined, by Slice and Concat"
    traits = REQUIRED
    ops = ("SplitToSequence", "SequenceConstruct")
    example = Example(
        "float[1,8,4] x => float[1,4,4] y",
        before="a = SplitToSequence<axis=1>(x, 4); y = SequenceAt(a, 1)",
        after="y = Slice(x, [4], [8], [1])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        readers = graph.consumers(node.outputs[0])
        if not readers or graph.is_output(node.outputs[0]) or not all(_is_plain(graph, each) for each in readers):
            raise Refused("dynamic-sequence", "the sequence is changed, or read at positions that vary")
        yield Candidate([node, *readers], partial(_build, node, readers), f"unpack the sequence of {node.op}")


def _is_plain(graph: Graph, reader: Node) -> bool:
    return reader.op == "ConcatFromSequence" or (reader.op == "SequenceAt" and graph.is_constant(reader.input(1)))


def _piece(node: Node, axis: int, start: int, length: int, edit: Edit) -> str:
    piece = edit.slice(node.inputs[0], {axis: (start, start + length)})
    is_kept = node.input(1) or node.attribute("keepdims", 1)
    return piece if is_kept else edit.with_axes("Squeeze", piece, [axis])


def _elements(node: Node, edit: Edit) -> list[Callable[[], str]]:
    """For each position, what gives its tensor."""
    if node.op == "SequenceConstruct":
        return [partial(str, name) for name in node.inputs]
    data = edit.info(node.inputs[0])
    lengths = split_lengths(node, data, edit.constant(node.input(1)))
    if lengths is None or data.rank is None:
        raise Refused("dynamic-shape", "the lengths of the pieces are not constant; use --static")
    elements: list[Callable[[], str]] = []
    start = 0
    for length in lengths:
        elements.append(partial(_piece, node, node.attribute("axis", 0) % data.rank, start, length, edit))
        start += length
    return elements


def _build(node: Node, readers: Sequence[Node], edit: Edit) -> None:
    elements = _elements(node, edit)
    for reader in readers:
        if reader.op == "SequenceAt":
            position = edit.constant(reader.inputs[1])
            if position is None or position.size != 1 or not -len(elements) <= position.item() < len(elements):
                raise Refused("dynamic-sequence", f"{reader!r} reads no single position of the sequence")
            result = elements[position.item()]()
        else:
            axis, parts = reader.attribute("axis"), [element() for element in elements]
            if reader.attribute("new_axis"):
                parts = [edit.with_axes("Unsqueeze", part, [axis]) for part in parts]
            result = edit.op("Concat", *parts, axis=axis)
        edit.replace(reader.outputs[0], result)
