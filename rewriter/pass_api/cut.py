"""The minimum cut by which regions get their borders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

SOURCE, SINK = "source", "sink"
UNLIMITED = 2**256


class Network:
    def __init__(self) -> None:
        self._capacities: Counter[tuple[Hashable, Hashable]] = Counter()

    def link(self, start: Hashable, end: Hashable, capacity: int = UNLIMITED) -> None:
        """It costs `capacity` to have `start` on the source's side and `end` on the sink's."""
        self._capacities[start, end] += capacity

    def sides(self) -> tuple[set[Hashable], set[Hashable]]:
        """The vertices that every minimum cut leaves with the source, and those that every one leaves with the sink."""
        capacities, ends = self._capacities, {SOURCE, SINK}
        tied = {vertex for arc in capacities if ends.isdisjoint(arc) for vertex in arc}
        lone = {vertex for arc in capacities for vertex in arc} - tied - ends  # these follow their stronger link
        first = {vertex for vertex in lone if capacities[SOURCE, vertex] > capacities[vertex, SINK]}
        last = {vertex for vertex in lone if capacities[SOURCE, vertex] < capacities[vertex, SINK]}
        if not tied:
            return first, last
        import networkx  # this takes longer than all of a small model's rewriting

        graph = networkx.DiGraph()
        graph.add_nodes_from((SOURCE, SINK))
        arcs = ((*arc, limit) for arc, limit in capacities.items() if lone.isdisjoint(arc))
        graph.add_weighted_edges_from(arcs, "capacity")
        flow = networkx.flow.boykov_kolmogorov(graph, SOURCE, SINK)
        flow.remove_edges_from([(a, b) for a, b, arc in flow.edges(data=True) if arc["flow"] == arc["capacity"]])
        return first | networkx.descendants(flow, SOURCE), last | networkx.ancestors(flow, SINK)
