"""The minimum cut by which regions get their borders."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping

SOURCE, SINK = "source", "sink"
UNLIMITED = 2**256
_Arcs = defaultdict[Hashable, Counter[Hashable]]  # capacities, by one end and then by the other
_Sides = tuple[set[Hashable], set[Hashable]]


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

    def sides(self) -> _Sides:
        """The vertices that every minimum cut leaves with the source, and those that every one leaves with the sink."""
        rest = _Remainder(self._capacities)
        rest.fill_evident_arcs()
        first, last = rest.sides_by_reach()
        return (first, last) if first.isdisjoint(last) else rest.sides_by_flow()


class _Remainder:
    """A network with the same minimum cuts. A vertex's pull is its capacity from the source, less that to the sink."""

    def __init__(self, capacities: Mapping[tuple[Hashable, Hashable], int]) -> None:
        self._pulls: Counter[Hashable] = Counter()
        self._outgoing: _Arcs = defaultdict(Counter)
        self._incoming: _Arcs = defaultdict(Counter)
        for (start, end), capacity in capacities.items():
            if start in (SINK, end) or end == SOURCE or (start, end) == (SOURCE, SINK) or not capacity:
                continue
            if start == SOURCE:
                self._pulls[end] += capacity
            elif end == SINK:
                self._pulls[start] -= capacity
            else:
                self._outgoing[start][end] = self._incoming[end][start] = capacity

    def fill_evident_arcs(self) -> None:
        """A vertex that is pulled at least as hard as its arcs can bear hands their capacity on, as a pull."""
        pending, done = list(self._pulls), set()
        while pending:
            vertex = pending.pop()
            pull = self._pulls[vertex]
            arcs = self._outgoing[vertex] if pull > 0 else self._incoming[vertex]
            if vertex in done or not 0 < arcs.total() <= abs(pull):
                continue
            done.add(vertex)
            for other in list(arcs):
                self._fill(*((vertex, other) if pull > 0 else (other, vertex)))
                pending.append(other)

    def _fill(self, start: Hashable, end: Hashable) -> None:
        """Turn an arc round, and move its capacity from one pull to the other. All cuts change by the same amount."""
        capacity = self._outgoing[start].pop(end)
        del self._incoming[end][start]
        self._outgoing[end][start] += capacity
        self._incoming[start][end] += capacity
        self._pulls[start] -= capacity
        self._pulls[end] += capacity

    def sides_by_reach(self) -> _Sides:
        """What the source reaches, and what reaches the sink. If no vertex is in both, these are the sides."""
        first, last = +self._pulls, -self._pulls
        return _reached(first, self._outgoing), _reached(last, self._incoming)

    def sides_by_flow(self) -> _Sides:
        import networkx  # this takes longer than all of a small model's rewriting

        graph = networkx.DiGraph()
        for start, arcs in self._outgoing.items():
            graph.add_weighted_edges_from(((start, end, limit) for end, limit in arcs.items()), "capacity")
        graph.add_weighted_edges_from(((SOURCE, vertex, pull) for vertex, pull in (+self._pulls).items()), "capacity")
        graph.add_weighted_edges_from(((vertex, SINK, pull) for vertex, pull in (-self._pulls).items()), "capacity")
        flow = networkx.flow.boykov_kolmogorov(graph, SOURCE, SINK)
        flow.remove_edges_from([(a, b) for a, b, arc in flow.edges(data=True) if arc["flow"] == arc["capacity"]])
        return networkx.descendants(flow, SOURCE), networkx.ancestors(flow, SINK)


def _reached(starts: Iterable[Hashable], arcs: _Arcs) -> set[Hashable]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = arcs[pending.pop()].keys() - found
        found |= new
        pending += new
    return found
