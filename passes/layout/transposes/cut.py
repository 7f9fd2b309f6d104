"""A minimum cut with integer capacities, by Dinic's method."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import pairwise

SOURCE, SINK = "source", "sink"
UNLIMITED = 2**256


class Network:
    def __init__(self) -> None:
        self._left: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)

    def link(self, start: Hashable, end: Hashable, capacity: int = UNLIMITED) -> None:
        """It costs `capacity` to have `start` on the source's side and `end` on the sink's."""
        self._left[start][end] = self._left[start].get(end, 0) + capacity
        self._left[end].setdefault(start, 0)

    def sides(self) -> tuple[set[Hashable], set[Hashable]]:
        """The vertices that every minimum cut leaves with the source, and those that every one leaves with the sink."""
        while SINK in (levels := self._distances(SOURCE)):
            self._fill(levels)
        return set(levels), set(self._distances(SINK, backward=True))

    def _distances(self, first: Hashable, backward: bool = False) -> dict[Hashable, int]:
        found, pending = {first: 0}, deque([first])
        while pending:
            vertex = pending.popleft()
            for other, capacity in self._left[vertex].items():
                if other not in found and (self._left[other][vertex] if backward else capacity) > 0:
                    found[other] = found[vertex] + 1
                    pending.append(other)
        return found

    def _fill(self, levels: dict[Hashable, int]) -> None:
        """Saturate all shortest paths."""
        left = self._left
        ahead = {v: [other for other in left[v] if levels.get(other) == level + 1] for v, level in levels.items()}
        path: list[Hashable] = [SOURCE]
        while path:
            vertex = path[-1]
            if vertex == SINK:
                flow = min(left[a][b] for a, b in pairwise(path))
                for a, b in pairwise(path):
                    left[a][b] -= flow
                    left[b][a] += flow
                path = [SOURCE]
            elif not ahead[vertex]:
                path.pop()
                if path:
                    ahead[path[-1]].pop()
            elif left[vertex][ahead[vertex][-1]] > 0:
                path.append(ahead[vertex][-1])
            else:
                ahead[vertex].pop()
