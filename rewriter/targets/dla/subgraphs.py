"""Groups the DLA's nodes into subgraphs: connected, and with no path that leaves one and comes back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from graphlib import TopologicalSorter

from rewriter.graph.node import Node, reads_of
from rewriter.pass_api.regions import connected
from rewriter.targets.dla.verdicts import Prediction


def is_on_dla(each: Prediction) -> bool:
    return each.place == "dla"


def subgraphs(
    predictions: Iterable[Prediction], placed: Callable[[Prediction], bool] = is_on_dla
) -> list[list[Prediction]]:
    """The subgraphs that the `placed` nodes of one scope form, in the order of their first nodes."""
    by_node = {each.node: each for each in predictions if each.place != "constant"}
    makers = {name: node for node in by_node for name in node.outputs if name}
    sources = {node: [makers[name] for name in reads_of(node) if name in makers] for node in by_node}
    joins = {node for node, each in by_node.items() if each.place == "alias" or (placed(each) and not each.alone)}
    links = {node: [node] for node in by_node}
    exits: dict[Node, int] = {}  # the most times that a path to a node has left the DLA
    for node in TopologicalSorter(sources).static_order():
        exits[node] = 0
        for source in sources[node]:
            leaves = source in joins and node not in joins
            exits[node] = max(exits[node], exits[source] + 1 if leaves else exits[source])
        for source in sources[node]:
            if node in joins and source in joins and exits[source] == exits[node]:
                links[node].append(source)
    leaders = {node: group[0] for group in connected(links) for node in group}
    groups: dict[Node, list[Prediction]] = {}
    for each in filter(placed, by_node.values()):
        groups.setdefault(leaders[each.node], []).append(each)
    return list(groups.values())
