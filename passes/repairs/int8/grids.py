"""The INT8 grid that a tensor's values lie on already, and the one that they are all rounded to later."""

from __future__ import annotations

from rewriter.pass_api import Edit, Graph, Node, is_weight
from rewriter.pass_api.internal import FLOATS, int8, picked_from, saturates_alike, selects

from ...common.builds import copy_on

_DEEPEST = 12  # nodes that pick values, between a pair and its use


def pair_behind(graph: Graph, name: str) -> tuple[Node, Node] | None:
    """The Q and the DQ node that make an activation, if they have one scale and give back the type that they take."""
    after = graph.producer(name)
    scale = int8.scale_of(graph, after, "DequantizeLinear")
    before = graph.producer(after.inputs[0]) if after and scale else None
    if (
        after is None
        or before is None
        or scale != int8.scale_of(graph, before, "QuantizeLinear")
        or is_weight(graph, name)
    ):
        return None
    return (before, after) if graph.info(before.inputs[0]).dtype == graph.info(name).dtype else None


def source_pair(graph: Graph, name: str, depth: int = _DEEPEST) -> tuple[Node, Node] | None:
    """A pair on whose grid a tensor lies, as its values were only picked from that pair's, or from equal ones'."""
    if pair := pair_behind(graph, name):
        return pair
    node = graph.producer(name)
    if node is None or not depth or not (node.op == "Concat" or selects(graph, node)):
        return None
    first, *others = (source_pair(graph, each, depth - 1) for each in dict.fromkeys(picked_from(node)))
    return first if first and all(other and _scale(graph, other) == _scale(graph, first) for other in others) else None


def _scale(graph: Graph, pair: tuple[Node, Node]) -> float | None:
    return int8.scale_of(graph, pair[0], "QuantizeLinear")


def dequantized(edit: Edit, name: str, quantizer: Node) -> str:
    """A tensor behind a new pair, which is like that of a Q node."""
    return edit.op("DequantizeLinear", copy_on(edit, quantizer, name), *quantizer.inputs[1:])


def readers_of(graph: Graph, name: str) -> list[Node]:
    """Those that see its values."""
    return [node for node in graph.consumers(name) if node.op not in ("Shape", "Size")]


def quantizers_ahead(graph: Graph) -> dict[str, Node]:
    """For each tensor that nothing sees but through equal Q nodes, one of those.

    To round such a tensor with that node's scale changes no result.
    """
    found: dict[str, Node] = {}

    def end_of(reader: Node, name: str) -> Node | None:
        if int8.scale_of(graph, reader, "QuantizeLinear"):
            return reader if reader.inputs[0] == name else None
        others = reader.inputs[len(picked_from(reader)) :]
        if not saturates_alike(graph, reader) or name in others:
            return None
        return one_of([found.get(result) for result in reader.outputs if result])

    def one_of(ends: list[Node | None]) -> Node | None:
        scales = {int8.scale_of(graph, end, "QuantizeLinear") for end in ends}
        return ends[0] if len(scales) == 1 else None

    for node in reversed(graph.nodes):
        for name in node.outputs:
            is_inner = name and not graph.is_output(name) and graph.info(name).dtype in FLOATS
            if is_inner and (end := one_of([end_of(reader, name) for reader in readers_of(graph, name)])):
                found[name] = end
    return found


def up_to_the_quantizers(graph: Graph, name: str) -> list[Node]:
    """For one of the tensors of `quantizers_ahead`: the nodes from it to those Q nodes, and with them."""
    found = dict.fromkeys(readers_of(graph, name))
    pending = list(found)
    while pending:
        node = pending.pop()
        results = () if node.op == "QuantizeLinear" else filter(None, node.outputs)
        later = [reader for result in results for reader in readers_of(graph, result) if reader not in found]
        found.update(dict.fromkeys(later))
        pending += later
    return list(found)
