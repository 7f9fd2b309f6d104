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
from rewriter.pass_api.cut import SINK, SOURCE, Network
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


def _link(network: Network, name: str, ends: Sequence[Hashable]) -> None:
    """Make it cost 1 to part the vertices that share a tensor."""
    if len(ends) == 1 or set(ends) == {SOURCE, SINK}:  # no choice changes its cost
        return
    if len(ends) == 2:
        network.link(ends[0], ends[1], 1)
        network.link(ends[1], ends[0], 1)
        return
    network.link((name, 0), (name, 1), 1)
    for end in ends:
        network.link(end, (name, 0))
        network.link((name, 1), end)


def grow_regions(graph: Graph, ports: Mapping[Node, Collection[str]], seeds: Collection[Node]) -> list[list[Node]]:
    """The regions around `seeds` that have the fewest border tensors, and among those the most nodes.

    `ports` is in topological order, and so is each region. The choice is a minimum cut between seeds and borders.
    """
    network = Network()
    near = [node for group in connected(ports) if any(node in seeds for node in group) for node in group]
    for name in dict.fromkeys(name for node in near for name in ports[node]):
        touching: dict[Hashable, None] = {SINK: None} if graph.is_output(name) else {}
        for node in (graph.producer(name), *graph.consumers(name)):
            if node is None or name not in ports.get(node, ()):
                touching[SINK] = None
            else:
                touching[SOURCE if node in seeds else node] = None
        _link(network, name, list(touching))
    _, outside = network.sides()
    chosen = {node: ports[node] for node in near if node not in outside}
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

    def step(self, node: Node, ports: Collection[str], write: Callable[[Edit, list[str]], Sequence[str]]) -> None:
        """Rewrite a node. `write` gets its inputs, with twins in place of the `ports`, and returns its new outputs."""
        inputs = [self.carried(name) if name in ports else self.plain(name) for name in node.inputs]
        for name, twin in zip(node.outputs, write(self.edit, inputs), strict=True):
            self.made(name, twin, carried=name in ports)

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
