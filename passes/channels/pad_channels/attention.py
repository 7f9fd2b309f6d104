"""Attention, whose heads are padded one by one. Zeros in a query or a key add nothing to the scores."""

from __future__ import annotations

from dataclasses import replace

from rewriter.pass_api import Edit, Graph, Node, arguments, is_weight, operators

from .analysis import Analysis, Port, Step, copying
from .spaces import Layouts, Space, unify

_ON_THE_WAY = operators.RESHAPES | {"Div", "Gather", "Mul", "Slice", "Split", "Transpose"}
_FARTHEST = 6  # nodes from the reshape into heads to their product


def _is_product_of_data(graph: Graph, node: Node) -> bool:
    return node.op == "MatMul" and not any(is_weight(graph, name) for name in node.inputs)


def _leads_to_a_product(graph: Graph, reshape: Node) -> bool:
    ring = [reshape]
    for _ in range(_FARTHEST):
        readers = [reader for node in ring for name in node.outputs for reader in graph.consumers(name)]
        if any(_is_product_of_data(graph, reader) for reader in readers):
            return True
        ring = [reader for reader in dict.fromkeys(readers) if reader.op in _ON_THE_WAY]
    return False


def _last_axis(graph: Graph, reshape: Node, source: Space, size: int) -> Space | None:
    """The space of a reshape's last axis, if it parts channels into heads, keeps a head, or joins heads."""
    if source.is_head and size % source.size == 0:
        return source if size == source.size else Space(size, parts=(source,) * (size // source.size))
    if not 1 < size < source.size or source.size % size or not _leads_to_a_product(graph, reshape):
        return None
    head = Space(size, is_head=True)
    return head if unify(source, Space(source.size, parts=(head,) * (source.size // size))) else None


def _with_last_size(edit: Edit, shape: str, rank: int, size: int) -> str:
    if (value := edit.constant(shape)) is not None:
        return edit.ints([*value.tolist()[:-1], size])
    return edit.op("Concat", edit.slice(shape, {0: (0, rank - 1)}), edit.ints([size]), axis=0)


def reshape(analysis: Analysis, node: Node, port: Port) -> Step | None:
    graph = analysis.graph
    before, after = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
    if not analysis.pads_heads or port.axis != -1 or not before or not after:
        return None
    if not isinstance(size := after[-1], int) or size < 2:
        return None
    may_copy_the_channels = len(after) > len(before) and after[len(before) - 1] == before[-1] != size
    if may_copy_the_channels or (node.op == "Flatten" and size != port.space.size):
        return None
    if (space := _last_axis(graph, node, port.space, size)) is None:
        return None

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        if node.op != "Reshape":
            return edit.clone(node, operands)
        padded = layouts(space).size
        [result] = edit.clone(node, [operands[0], _with_last_size(edit, operands[1], len(after), padded)])
        edit.declare(result, [*edit.sizes(node.outputs[0])[:-1], padded])
        return [result]

    return Step({node.inputs[0]: port}, {node.outputs[0]: replace(port, space=space)}, rewrite)


def gather(analysis: Analysis, node: Node, port: Port) -> Step | None:
    """Takes the queries, the keys or the values out of a projection that makes all three."""
    rank, axes = analysis.graph.info(node.inputs[0]).rank or 0, arguments.axes(analysis.graph, node)
    if not port.space.is_head or not axes or axes[0] >= port.axis + rank:
        return None
    return copying(node, {node.inputs[0]: port}, port, {})


def product(analysis: Analysis, node: Node) -> Step | None:
    """Queries times keys, or weights times values."""
    left, right = (analysis.ports.get(name) for name in node.inputs[:2])
    if not _is_product_of_data(analysis.graph, node) or right is None or not right.space.is_head:
        return None
    if any((analysis.graph.info(name).rank or 0) < 2 for name in node.inputs):
        return None
    if left is None and right.axis == -1:
        return copying(node, {node.inputs[1]: right}, replace(right, filler=0.0 if right.filler == 0 else None), {})
    if left is None or (left.axis, right.axis) != (-1, -2) or 0 not in (left.filler, right.filler):
        return None
    if not unify(left.space, right.space):
        return None
    inputs = dict(zip(node.inputs, (left, right), strict=True))
    return Step(inputs, {}, lambda _, edit, operands: edit.clone(node, operands))
