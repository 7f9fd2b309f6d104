"""The minimum cut by which regions get their borders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

SOURCE, SINK = "source", "sink"
UNLIMITED = 2**256


def _star(vertices: Iterable[Hashable], cost: int) -> tuple[Hashable, list[Hashable], int]:
    """A vertex that stands for all, the others, and their links' capacity. Two need no further vertex."""
    first, *others = dict.fromkeys(vertices)
    return (first, others, cost) if len(others) < 2 else (object(), [first, *others], UNLIMITED)


class Network:
    def __init__(self) -> None:
        self._capacities: Counter[tuple[Hashable, Hashable]] = Counter()

    def link(self, start: Hashable, end: Hashable, capacity: int = UNLIMITED) -> None:
        """It costs `capacity` to have `start` on the source's side and `end` on the sink's."""
        self._capacities[start, end] += capacity

    def charge_unless_all(self, vertices: Iterable[Hashable], cost: int) -> None:
        """It costs `cost`, once, to have any of the vertices on the sink's side."""
        hub, others, capacity = _star(vertices, cost)
        self.link(SOURCE, hub, cost)
        for vertex in others:
            self.link(hub, vertex, capacity)

    def charge_if_any(self, vertices: Iterable[Hashable], cost: int) -> None:
        """It costs `cost`, once, to have any of the vertices on the source's side."""
        hub, others, capacity = _star(vertices, cost)
        self.link(hub, SINK, cost)
        for vertex in others:
            self.link(vertex, hub, capacity)

    def sides(self) -> tuple[set[Hashable], set[Hashable]]:
        """The vertices that every minimum cut leaves with the source, and those that every one leaves with the sink."""
        capacities, ends = self._capacities, {SOURCE, SINK}
        pulls = {vertex: capacities[SOURCE, vertex] - capacities[vertex, SINK] for arc in capacities for vertex in arc}
        inner = {arc: limit for arc, limit in capacities.items() if ends.isdisjoint(arc)}
        first = {vertex: pull for vertex, pull in pulls.items() if pull > 0 and vertex not in ends}
        last = {vertex: -pull for vertex, pull in pulls.items() if pull < 0 and vertex not in ends}
        if not inner:
            return set(first), set(last)
        import networkx  # this takes longer than all of a small model's rewriting

        graph = networkx.DiGraph()
        graph.add_nodes_from((SOURCE, SINK))
        graph.add_weighted_edges_from(((*arc, limit) for arc, limit in inner.items()), "capacity")
        graph.add_weighted_edges_from(((SOURCE, vertex, pull) for vertex, pull in first.items()), "capacity")
        graph.add_weighted_edges_from(((vertex, SINK, pull) for vertex, pull in last.items()), "capacity")
        flow = networkx.flow.boykov_kolmogorov(graph, SOURCE, SINK)
        flow.remove_edges_from([(a, b) for a, b, arc in flow.edges(data=True) if arc["flow"] == arc["capacity"]])
        return networkx.descendants(flow, SOURCE), networkx.ancestors(flow, SINK)
