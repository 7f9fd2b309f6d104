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
        if not self._capacities:
            return set(), set()
        import networkx

        graph = networkx.DiGraph()
        graph.add_nodes_from((SOURCE, SINK))
        graph.add_weighted_edges_from(((*arc, limit) for arc, limit in self._capacities.items()), "capacity")
        flow = networkx.flow.boykov_kolmogorov(graph, SOURCE, SINK)
        flow.remove_edges_from([(a, b) for a, b, arc in flow.edges(data=True) if arc["flow"] == arc["capacity"]])
        return networkx.descendants(flow, SOURCE), networkx.ancestors(flow, SINK)
