"""Carries a changed layout through neighbouring operators, and converts only at the border.

A pass describes each node that could work in its layout by its ports, the tensors that would carry the layout. A node
without ports is a border.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from rewriter.graph.draft import Refused
from rewriter.graph.node import Node
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.graph import Graph

K = TypeVar("K", bound=Hashable)


def connected(ports: Mapping[Node, Iterable[K]]) -> list[list[Node]]:
    """The groups of nodes that are linked by shared keys, each in the order given."""
    sharing: dict[K, list[Node]] = defaultdict(list)
    for node, keys in ports.items():
        for key in keys:
            sharing[key].append(node)
    group: dict[Node, Node] = {}
    members: dict[Node, list[Node]] = defaultdict(list)
    for first in ports:
        pending = [] if first in group else [first]
        while pending:
            node = pending.pop()
            if node not in group:
                group[node] = first
                for key in ports[node]:
                    pending += sharing.pop(key, ())
        members[group[first]].append(first)
    return list(members.values())


def _reach(edges: Mapping[Hashable, Mapping[Hashable, int]], goal: Hashable) -> set[Hashable]:
    """The vertices from which `goal` can be reached along edges with capacity left."""
    found, pending = {goal}, [goal]
    while pending:
        vertex = pending.pop()
        new = [other for other in edges[vertex] if other not in found and edges[other][vertex] > 0]
        found.update(new)
        pending += new
    return found


def _saturate(edges: dict[Hashable, dict[Hashable, int]], source: Hashable, sink: Hashable) -> None:
    """Push a maximum flow, many disjoint unit paths to a sweep."""
    while True:
        seen: set[Hashable] = {source}
        path, stack, pushed = [source], [iter(edges[source].items())], False
        while stack:
            for step, capacity in stack[-1]:
                if capacity > 0 and step not in seen:
                    break
            else:
                path.pop()
                stack.pop()
                continue
            if step == sink:
                for a, b in zip(path, [*path[1:], sink], strict=True):
                    edges[a][b] -= 1
                    edges[b][a] += 1
                path, stack, pushed = path[:1], stack[:1], True
            else:
                seen.add(step)
                path.append(step)
                stack.append(iter(edges[step].items()))
        if not pushed:
            return


def _link(edges: dict[Hashable, dict[Hashable, int]], name: str, ends: Sequence[Hashable], unlimited: int) -> None:
    """Make it cost 1 to part the vertices that share a tensor."""
    if len(ends) == 1 or set(ends) == {"seeds", "border"}:  # no choice changes its cost
        return
    if len(ends) == 2:
        arcs = [(ends[0], ends[1], 1), (ends[1], ends[0], 1)]
    else:
        arcs = [((name, 0), (name, 1), 1)]
        for end in ends:
            arcs += [(end, (name, 0), unlimited), ((name, 1), end, unlimited)]
    for start, end, capacity in arcs:
        edges[start][end] = edges[start].get(end, 0) + capacity
        edges[end].setdefault(start, 0)


def grow_regions(graph: Graph, ports: Mapping[Node, Sequence[str]], seeds: Collection[Node]) -> list[list[Node]]:
    """The regions around `seeds` that have the fewest border tensors, and among those the most nodes.

    `ports` is in topological order, and so is each region. The choice is a minimum cut between seeds and borders.
    """
    chosen: dict[Node, Sequence[str]] = {}
    for group in connected(ports):
        if not any(node in seeds for node in group):
            continue
        edges: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        unlimited = 4 * len(group) + 4
        for name in dict.fromkeys(name for node in group for name in ports[node]):
            touching: dict[Hashable, None] = {"border": None} if graph.is_output(name) else {}
            for node in (graph.producer(name), *graph.consumers(name)):
                if node is None or name not in ports.get(node, ()):
                    touching["border"] = None
                else:
                    touching["seeds" if node in seeds else node] = None
            _link(edges, name, list(touching), unlimited)
        _saturate(edges, "seeds", "border")
        outside = _reach(edges, "border")
        chosen.update((node, ports[node]) for node in group if node not in outside)
    return [region for region in connected(chosen) if any(node in seeds for node in region)]


class Carrier:
    """Maps each tensor of a region to its twin in the new layout while the region is rewritten, in order.

    `enter(name, data)` converts a tensor that comes from outside, where `data` is that tensor or, if a Q/DQ pair makes
    it, maybe the pair's input. `leave(name, twin)` converts one back. Both return the new tensor.
    """

    def __init__(
        self, edit: Edit, nodes: Sequence[Node], enter: Callable[[str, str], str], leave: Callable[[str, str], str]
    ) -> None:
        self.edit, self._nodes, self._enter, self._leave = edit, dict.fromkeys(nodes), enter, leave
        self._twins: dict[str, str] = {}
        self._plain: dict[str, str] = {}
        self._inner = {name for node in nodes for name in node.outputs if name}

    def carried(self, name: str) -> str:
        """A tensor in the new layout."""
        if name not in self._twins:
            self._twins[name] = self.edit.beneath_quantizers(self.plain(name), lambda data: self._enter(name, data))
        return self._twins[name]

    def plain(self, name: str) -> str:
        """A tensor in its original layout."""
        if name in self._inner and name not in self._plain:
            self._plain[name] = self.edit.requantized(name, self._leave(name, self._twins[name]))
        return self._plain.get(name, name)

    def made(self, name: str, twin: str, carried: bool = True) -> None:
        """Record what stands for an output of a region's node, and whether it is in the new layout."""
        (self._twins if carried else self._plain)[name] = twin

    def close(self) -> None:
        """Give all readers outside the region their original tensors, and remove the old nodes."""
        graph = self.edit.graph
        results = [name for node in self._nodes for name in node.outputs if name]
        seen = [n for n in results if graph.is_output(n) or any(r not in self._nodes for r in graph.consumers(n))]
        if not seen:
            raise Refused("unused", "nothing reads what these nodes compute")
        for name in seen:
            self.edit.replace(name, self.plain(name))
        self.edit.remove(self._nodes)
