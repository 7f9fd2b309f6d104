"""The operators that treat each row of a tensor alone, where a row is its last axis."""

from __future__ import annotations

from collections.abc import Iterator

from rewriter.pass_api import Graph, Node, arguments, grow_regions, is_weight, operators
from rewriter.pass_api.internal import is_expanded

from ...common.tensors import size_along

ALONG_ROWS = operators.TRAILING_NORMS | operators.SOFTMAXES | operators.REDUCTIONS | {"Concat", "Slice", "Split"}
Ports = dict[Node, tuple[str, ...]]  # for each node, its tensors that have the rows


def is_linear_layer(graph: Graph, node: Node) -> bool:
    """Whether it is a MatMul of data by a constant matrix."""
    if node.op != "MatMul" or is_weight(graph, node.inputs[0]):
        return False
    return is_weight(graph, node.inputs[1]) and len(graph.info(node.inputs[1]).static or ()) == 2


def _is_same_for_each_row(graph: Graph, name: str, rank: int) -> bool:
    info = graph.info(name)
    if info.size == 1 and (info.rank or 0) <= 1:
        return True
    is_row = info.rank in range(rank + 1) and info.size == size_along(graph, name, -1)
    return is_row and is_weight(graph, name) and not is_expanded(graph, name)


def _data_of(graph: Graph, node: Node, rank: int) -> list[str]:
    """The inputs that have the rows; empty if the node mixes rows."""
    if node.op == "MatMul":
        return [node.inputs[0]] if is_linear_layer(graph, node) else []
    if node.op in operators.UNARY:
        return [node.inputs[0]]
    if node.op in operators.QUANTIZERS:
        return [node.inputs[0]] if graph.info(node.inputs[1]).size == 1 else []
    if node.op in operators.BROADCASTING:
        return [name for name in node.inputs if not _is_same_for_each_row(graph, name, rank)]
    if node.op not in ALONG_ROWS or arguments.axes(graph, node) != [rank - 1]:
        return []
    if node.op in operators.TRAILING_NORMS and any(graph.info(name).rank != 1 for name in node.inputs[1:] if name):
        return []
    return list(node.inputs) if node.op == "Concat" else [node.inputs[0]]


def _ports(graph: Graph, node: Node, least_rank: int) -> tuple[str, ...]:
    shape = graph.info(node.outputs[0]).shape or ()
    data = _data_of(graph, node, len(shape)) if len(shape) >= least_rank else []
    ports = (*data, *node.outputs) if data else ()
    for name in ports:
        if not name or (graph.info(name).shape or ())[:-1] != shape[:-1] or not size_along(graph, name, -1):
            return ()
    return () if any(is_weight(graph, name) for name in data) else ports


def regions(graph: Graph, least_rank: int, without: frozenset[str] = frozenset()) -> Iterator[Ports]:
    """Those around the linear layers on data of at least that rank, each in order."""
    layers = [node for node in graph.nodes if is_linear_layer(graph, node)]
    layers = [node for node in layers if _ports(graph, node, least_rank)]
    if not layers:
        return
    ports = {
        node: found for node in graph.nodes if node.op not in without and (found := _ports(graph, node, least_rank))
    }
    for region in grow_regions(graph, ports, set(layers)):
        yield {node: ports[node] for node in region}


def layers_first(region: Ports) -> list[Node]:
    return sorted(region, key=lambda node: node.op != "MatMul")
