"""Computes now what does not depend on the inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from onnx import TensorProto, helper

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, operators
from rewriter.pass_api.internal import connected, counted

from .sweeps import TIDIES

_SMALL = 2**14  # bytes; a result up to this size is stored whatever it comes from
_DEEPEST = 100  # nodes in a row that one turn computes
_Kind = operators.Kind
_FOLDED = operators.of_kind(
    _Kind.UNARY, _Kind.BROADCASTING, _Kind.PRODUCT, _Kind.REDUCTION, _Kind.INDEX, _Kind.RESHAPE, _Kind.MOVE
) | {"CastLike", "Concat", "ConstantOfShape", "CumSum", "Pad", "Range", "ScatterND", "Shape", "Size", "Trilu"}
# Casts to text and to types of under 16 bits round and saturate in ways of their own.
_PLAIN_TYPES = "BFLOAT16 BOOL DOUBLE FLOAT FLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_BYTES = {
    dtype: helper.tensor_dtype_to_np_dtype(dtype).itemsize
    for dtype in map(TensorProto.DataType.Value, _PLAIN_TYPES.split())
}


class FoldConstants(Pass):
    """What follows from constants and static sizes alone is stored under its own name, and Constant nodes become
    initializers.

    The file does not grow by it: a result of over 16 KiB is stored only if as much goes. So a large Expand, Tile or
    ConstantOfShape stays, as do a Cast to a wider type and the Transpose of weights that another node reads too.
    Nothing is folded through Q/DQ nodes, or from an initializer that is also an input.

    Refusals:
        not-computable: Neither NumPy nor ONNX's reference implementation computes the node.
    """

    summary = "Store what follows from constants and static sizes alone"
    traits = TIDIES
    example = Example(
        "float[n,8] x",
        before="a = Shape(x); b = Gather(a, 1); c = Cast<to=1>(b); y = Div(x, c)",
        after="y = Div(x, 8.0)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        computed = _constant_nodes(graph)
        folded = {node for group in _groups(graph, computed) for node in _affordable(graph, group)}
        if graph.initializers is not None:
            folded.update(node for node in graph.nodes if _is_literal(graph, node))
        if nodes := [node for node in graph.nodes if node in folded]:
            yield Candidate(nodes[:1], partial(_build, nodes), f"fold {counted(len(nodes), 'node')} into constants")


def _build(nodes: Sequence[Node], edit: Edit) -> None:
    edit.fold(nodes)


def _is_literal(graph: Graph, node: Node) -> bool:
    """A Constant node that can be an initializer. An output needs a node."""
    if node.op != "Constant" or not node.outputs or graph.is_output(name := node.outputs[0]):
        return False
    return graph.is_constant(name) and graph.info(name).dtype in _BYTES


def _is_stored(graph: Graph, name: str) -> bool:
    maker = graph.definition(name)
    return (maker is None or maker.op == "Constant") and graph.is_constant(name)


def _size(graph: Graph, name: str) -> int:
    """In bytes."""
    info = graph.info(name)
    return (info.size or 0) * _BYTES.get(info.dtype, 0)


def _constant_nodes(graph: Graph) -> list[Node]:
    """The nodes whose results follow from static sizes, or from stored tensors by way of such nodes."""
    depths: dict[str, int] = {}
    found = []
    for node in graph.nodes:
        if node.op not in _FOLDED or not all(graph.is_constant(name) for name in node.outputs):
            continue
        inputs = [name for name in node.inputs if name]
        if not all(graph.info(name).dtype in _BYTES for name in (*inputs, *node.outputs)):
            continue
        if node.op == "Identity" and graph.is_output(node.outputs[0]) and _is_stored(graph, inputs[0]):
            continue
        depth = 1 + max((depths.get(name, 0) for name in inputs), default=0)
        if _follows_from_sizes(graph, node):
            depth = 0
        elif depth > _DEEPEST or not all(name in depths or _is_stored(graph, name) for name in inputs):
            continue
        depths.update(dict.fromkeys(node.outputs, depth))
        found.append(node)
    return found


def _follows_from_sizes(graph: Graph, node: Node) -> bool:
    return all(graph.info(name).known is not None for name in node.outputs)


def _groups(graph: Graph, nodes: Sequence[Node]) -> list[list[Node]]:
    """The nodes that large tensors connect, each group in the graph's order."""
    large = {node: [name for name in (*node.inputs, *node.outputs) if _size(graph, name) > _SMALL] for node in nodes}
    return connected(large)


def _affordable(graph: Graph, group: Sequence[Node]) -> Collection[Node]:
    """All of a group if that adds no large tensor's worth to the file. Or else, all up to the first growth."""
    if not _grows(graph, group):
        return group
    shrinking: list[Node] = []
    left: set[str] = set()
    for node in group:
        made, read = (sum(_size(graph, name) for name in names) for names in (node.outputs, node.inputs))
        if left.isdisjoint(node.inputs) and made <= max(read, _SMALL):
            shrinking.append(node)
        else:
            left.update(node.outputs)
    if not _grows(graph, shrinking):
        shrinking += [node for node in group if node not in shrinking and _is_small(graph, node)]
        return shrinking
    return [node for node in group if _is_small(graph, node)]


def _is_small(graph: Graph, node: Node) -> bool:
    return all(_size(graph, name) <= _SMALL for name in node.outputs)


def _grows(graph: Graph, nodes: Sequence[Node]) -> bool:
    inside = set(nodes)

    def is_kept(name: str) -> bool:
        return graph.is_output(name) or not inside.issuperset(graph.consumers(name))

    made = {name for node in nodes for name in node.outputs if _size(graph, name) > _SMALL}
    if not made:
        return False
    own = set(graph.initializers or ())
    read = {name for node in nodes for name in node.inputs if name in own or graph.producer(name)} - made
    freed = sum(_size(graph, name) for name in read if _is_stored(graph, name) and not is_kept(name))
    return sum(_size(graph, name) for name in made if is_kept(name)) > freed
