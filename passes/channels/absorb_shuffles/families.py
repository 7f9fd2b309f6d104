"""Sorts a graph's tensors into families that must hold their channels in one order, and those into regions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rewriter.pass_api import Convolution, Graph, Node, is_weight
from rewriter.pass_api.internal import Array, connected, has_weights

from ...common.channelwise import Channelwise, channelwise, joins_channels
from ...common.tensors import channels_of
from .selections import Selection

_MAX_WEIGHTS = 2**24  # of a grouped convolution once it is dense
_MAX_SIZE_NODES = 256  # that compute the sizes of selections from one Shape


@dataclass(eq=False)
class Family:
    """Tensors that channelwise operators join. It is `pinned` if anything else needs its channels as they are.

    `heads` are the nodes that bring channels in, and `readers` those that take them on: convolutions that mix channels,
    Concats, and the first nodes of selections. `sized` are the selections whose sizes come from its shapes.
    """

    channels: int
    tensors: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    heads: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    sized: list[Node] = field(default_factory=list)
    pinned: bool = False


@dataclass(frozen=True)
class Pick:
    """A selection's result, as channels of the nearest tensor that no selection makes."""

    root: str
    channels: Array


class Analysis:
    def __init__(self, graph: Graph, selections: Sequence[Selection]) -> None:
        self.graph = graph
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.selections = {selection.nodes[0]: selection for selection in selections}
        self._first = {node: selection.nodes[0] for selection in selections for node in selection.nodes}
        self.picks: dict[str, Pick] = {}
        self.channelwise: dict[Node, Channelwise] = {}
        self.mixers: dict[Node, Convolution] = {}
        self.concats: dict[Node, None] = {}
        self.families: dict[str, Family] = {}
        for node in graph.nodes:
            self._classify(node)
        self._gather_families()
        for family in dict.fromkeys(self.families.values()):
            for name in family.tensors:
                self._note_maker(family, name)
                self._note_readers(family, name)
        self._pin_concats()
        self.leaves: dict[str, list[str]] = defaultdict(list)  # by root: the picks that more than selections read
        for name, pick in self.picks.items():
            family = self.families[name]
            if family.pinned or family.nodes or any(reader not in self.selections for reader in family.readers):
                self.leaves[pick.root].append(name)

    def _classify(self, node: Node) -> None:
        graph = self.graph
        if selection := self.selections.get(node):
            start = self.picks.get(selection.source)
            for name, picked in selection.picks.items():
                self.picks[name] = Pick(start.root, start.channels[picked]) if start else Pick(selection.source, picked)
        elif found := channelwise(graph, node):
            self.channelwise[node] = found
        elif joins_channels(graph, node):
            if all(channels_of(graph, name) and not is_weight(graph, name) for name in node.inputs):
                self.concats[node] = None
        elif (conv := graph.convolution(node)) and not conv.depthwise and has_weights(graph, node):
            is_known = channels_of(graph, node.inputs[0]) == conv.inputs and channels_of(graph, node.outputs[0])
            if is_known and (conv.groups == 1 or conv.inputs * conv.outputs * conv.taps <= _MAX_WEIGHTS):
                self.mixers[node] = conv

    def sources(self, node: Node) -> Sequence[str]:
        """The inputs whose channels a node follows."""
        if node in self.channelwise:
            return self.channelwise[node].sources
        return node.inputs if node in self.concats else node.inputs[:1]

    def results(self, node: Node) -> Sequence[str]:
        return list(self.selections[node].picks) if node in self.selections else node.outputs

    def _gather_families(self) -> None:
        links = {node: [*self.sources(node), *node.outputs] for node in self.channelwise}
        for nodes in connected(links):
            tensors = list(dict.fromkeys(name for node in nodes for name in links[node]))
            family = Family(channels_of(self.graph, tensors[0]), tensors, list(nodes))
            self.families.update(dict.fromkeys(tensors, family))
        for node in (*self.selections, *self.concats, *self.mixers):
            for name in (*self.sources(node), *self.results(node)):
                if name not in self.families:
                    self.families[name] = Family(channels_of(self.graph, name), [name])

    def _note_maker(self, family: Family, name: str) -> None:
        maker = self.graph.producer(name)
        if maker in self._first:
            family.heads.append(self._first[maker])
        elif maker in self.mixers or maker in self.concats:
            family.heads.append(maker)
        elif maker not in self.channelwise:
            family.pinned = True

    def _note_readers(self, family: Family, name: str) -> None:
        readers = self.graph.consumers(name)
        if self.graph.is_output(name) or not (readers or name in self.picks):
            family.pinned = True
        for reader in readers:
            if reader in self.selections or reader in self.mixers or reader in self.concats:
                family.readers.append(reader)
            elif reader.op == "Shape" and (sized := self._sized_by(reader)):
                family.sized += sized
            elif reader not in self.channelwise or name not in self.sources(reader):
                family.pinned = True

    def _sized_by(self, shape: Node) -> list[Node]:
        """The selections that a Shape serves; none if it serves anything else, and so outlives them."""
        served, seen, pending = [], {shape}, [shape]
        while pending:
            names = pending.pop().outputs
            readers = [reader for name in names for reader in self.graph.consumers(name)]
            if not readers or any(map(self.graph.is_output, names)) or len(seen) > _MAX_SIZE_NODES:
                return []
            for reader in readers:
                if reader in self._first and reader.inputs[0] not in names:
                    served.append(self._first[reader])
                elif reader not in seen:
                    if any((self.graph.info(name).rank or 0) > 1 for name in reader.outputs):
                        return []
                    seen.add(reader)
                    pending.append(reader)
        return served

    def _pin_concats(self) -> None:
        """A Concat whose result must stay as it is stays too, and so must its inputs."""
        pending = [family for family in dict.fromkeys(self.families.values()) if family.pinned]
        while pending:
            for head in pending.pop().heads:
                if head in self.concats:
                    del self.concats[head]
                    for name in head.inputs:
                        if not self.families[name].pinned:
                            self.families[name].pinned = True
                            pending.append(self.families[name])

    def regions(self) -> list[list[Node]]:
        """The selections and Concats that must change together, where there is a selection among them."""
        links: dict[Node, list[object]] = {}
        for node in sorted([*self.selections, *self.concats], key=self.places.__getitem__):
            names = (*self.sources(node), *self.results(node))
            links[node] = [node, *(self.families[name] for name in names if not self.families[name].pinned)]
            links[node] += [name for name in names if name in self.picks]
        for family in dict.fromkeys(self.families.values()):
            if not family.pinned:
                for node in family.sized:
                    links[node].append(family)
        return [list(nodes) for nodes in connected(links) if any(node in self.selections for node in nodes)]

    def is_divisible(self, root: str) -> bool:
        """Whether the convolutions behind a tensor can make each selection of it directly, with no work done twice."""
        family = self.families[root]
        if family.pinned or not all(head in self.mixers for head in family.heads):
            return False
        if not all(reader in self.selections and reader.inputs[0] == root for reader in family.readers):
            return False
        return sum(len(self.picks[name].channels) for name in self.leaves[root]) <= family.channels

    def is_paddable(self, family: Family) -> bool:
        """Padding would break up the groups of a convolution."""
        convs = [self.mixers[node] for node in (*family.heads, *family.readers) if node in self.mixers]
        return not family.pinned and all(conv.groups == 1 for conv in convs)
