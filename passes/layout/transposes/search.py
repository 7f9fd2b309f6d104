"""Finds the regions whose operators, in another layout, need fewer Transposes around them.

A layout spreads from each family that has several views, as far as handlers carry it. A minimum cut then picks the
nodes that take it. A family needs one Transpose for each order of axes that is asked of it, beyond the first.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rewriter.pass_api import Graph, Node, is_weight, operators
from rewriter.pass_api.internal import SINK, SOURCE, Network, connected

from ..moves import Handler, Layout, Move, rank_of
from .families import Families, Family, View, arranged, layout_between, order_of

# Costs, in which one reshape counts 1.
_ELEMENT = 1024  # for each element that a Transpose moves
_FAVOUR = 16  # for leaving a favoured node as it is

Moves = Mapping[Node, Move]


@dataclass(frozen=True)
class Region:
    moves: Moves  # in topological order
    families: list[Family]  # all that the moves touch
    elements_saved: int
    transposes_saved: int
    views_saved: int

    @property
    def saving(self) -> int:
        return self.elements_saved * _ELEMENT + self.views_saved


def _view_at(family: Family, node: Node | None, name: str, moves: Moves) -> View:
    """The view that a node would read or write in place of the tensor `name`."""
    layout = moves[node].ports.get(name) if node is not None and node in moves else None
    return family.views[name] if layout is None else arranged(family.views[name], layout)


def _are_fused(graph: Graph, source: Node, reader: Node) -> bool:
    if "QuantizeLinear" in (source.op, reader.op):
        return True
    if source.op == "DequantizeLinear":
        return reader.op in operators.WEIGHTED
    ahead = graph.producer(source.input(0))
    is_quantized = source.op in operators.WEIGHTED and ahead is not None and ahead.op == "DequantizeLinear"
    return is_quantized and reader.op in ("Add", "BatchNormalization", "Relu")


def _price(network: Network, asked: Sequence[tuple[Node | None, View, View]], cost: int) -> None:
    """Charge `cost` for each distinct view of a family. A node asks for one if it is left, and one if moved."""
    settled = {old for _, old, new in asked if old == new}
    if_left: dict[View, list[Node | None]] = {}
    if_moved: dict[View, list[Node | None]] = {}
    for node, old, new in asked:
        if old != new and old not in settled:
            if_left.setdefault(old, []).append(node)
        if old != new and new not in settled:
            if_moved.setdefault(new, []).append(node)
    for nodes in if_left.values():
        network.link(SOURCE, all_moved := object(), cost)
        for node in nodes:
            network.link(all_moved, node)
    for nodes in if_moved.values():
        network.link(any_moved := object(), SINK, cost)
        for node in nodes:
            network.link(node, any_moved)


class Search:
    def __init__(self, graph: Graph, handlers: Mapping[str, Handler]) -> None:
        self.graph, self.handlers, self.families = graph, handlers, Families(graph)
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self._ranks: dict[Node, int | None] = {}
        self._attends: dict[Family, bool] = {}
        self._ends: dict[Family, list[tuple[Node | None, str]]] = {}

    def ends(self, family: Family) -> list[tuple[Node | None, str]]:
        """The node that writes a family and those that read it, each with its tensor."""
        if family not in self._ends:
            self._ends[family] = [(self.graph.producer(family.root), family.root), *family.uses]
        return self._ends[family]

    def is_attention(self, family: Family) -> bool:
        """Whether a product of two activations touches it. TensorRT fuses those with their Transposes, by pattern."""
        if family not in self._attends:
            products = [node for node, _ in self.ends(family) if node is not None and node.op == "MatMul"]
            self._attends[family] = any(not any(is_weight(self.graph, n) for n in node.inputs) for node in products)
        return self._attends[family]

    def spreads(self) -> Iterator[Moves]:
        """For each layout that would spare some node a relayout, all the connected nodes that could take it."""
        tried: set[tuple[Node, str, Layout]] = set()
        for family in self.families.several:
            ends = self.ends(family)
            for wanted in dict.fromkeys(family.views[name] for _, name in ends):
                for node, name in ends:
                    layout = layout_between(family.views[name], wanted)
                    if node is None or (node, name, layout) in tried:
                        continue
                    if moves := self._spread(node, name, layout):
                        tried.update((each, *port) for each, move in moves.items() for port in move.ports.items())
                        yield moves

    def _spread(self, first: Node, tensor: str, start: Layout) -> Moves:
        moves: dict[Node, Move] = {}
        crossed: set[tuple[Family, View]] = set()
        pending = deque([(first, tensor, start)])
        while pending:
            node, name, layout = pending.popleft()
            if node in moves or layout == tuple(range(len(layout))):
                continue
            move = self._move(node, name, layout)
            if move is None:
                continue
            families = list(map(self.families.of, move.ports))
            if any(not family.size or self.is_attention(family) for family in families):
                continue
            moves[node] = move
            for family, (port, taken) in zip(families, move.ports.items(), strict=True):
                view = family.views[port]
                if (family, view) not in crossed:
                    crossed.add((family, view))
                    pending += self._neighbours(family, view, taken)
        return moves

    def _move(self, node: Node, name: str, layout: Layout) -> Move | None:
        """How a node would work if its input or output `name` had the layout; None if it cannot."""
        if node not in self._ranks:
            self._ranks[node] = rank_of(self.handlers, self.graph, node)
        if self._ranks[node] != len(layout) - layout.count(None):
            return None
        move = self.handlers[node.op](self.graph, node, layout)
        return move if move is not None and move.ports.get(name) == layout else None

    def _neighbours(self, family: Family, view: View, layout: Layout) -> Iterator[tuple[Node, str, Layout]]:
        """The nodes that no Transpose parts from `view`, each with the layout that would keep it so."""
        for node, name in self.ends(family):
            own = family.views[name]
            if node is not None and order_of(own) == order_of(view):
                yield node, name, layout if own == view else layout_between(own, arranged(view, layout))

    def cheapest(self, moves: Moves, favoured: Collection[Node] = ()) -> tuple[Moves, Moves]:
        """The cheapest choice among `moves`: with the fewest nodes, and with the most."""
        network = Network()
        for family in self._touched(moves):
            views = [(node, family.views[n], _view_at(family, node, n, moves)) for node, n in self.ends(family)]
            distinct = {view for _, old, new in views for view in (old, new)}
            if len(set(map(order_of, distinct))) == len(distinct):  # each view takes a Transpose
                _price(network, views, family.size * _ELEMENT + 1)
            else:
                orders = [(node, order_of(old), order_of(new)) for node, old, new in views]
                _price(network, orders, family.size * _ELEMENT)
                _price(network, views, 1)
            self._keep_quantizers(network, family, moves)
        for node in favoured:
            network.link(SOURCE, node, _FAVOUR)
        moved, left = network.sides()
        fewest = {node: move for node, move in moves.items() if node in moved}
        most = {node: move for node, move in moves.items() if node not in left}
        return fewest, most

    def _keep_quantizers(self, network: Network, family: Family, moves: Moves) -> None:
        """Let no relayout come between nodes that TensorRT fuses into one quantized layer."""
        source = self.graph.producer(family.root)
        if source is None:
            return
        for reader, name in family.uses:
            if reader is None or name != family.root or not _are_fused(self.graph, source, reader):
                continue
            together = _view_at(family, source, name, moves) == _view_at(family, reader, name, moves)
            for node, other in ((source, reader), (reader, source)):
                if _view_at(family, node, name, moves) != family.views[name]:
                    network.link(node, other if together else SINK)

    def _touched(self, moves: Moves) -> list[Family]:
        return list(dict.fromkeys(self.families.of(name) for move in moves.values() for name in move.ports))

    def regions(self, moves: Moves) -> list[Region]:
        ordered = sorted(moves, key=self.places.__getitem__)
        groups = connected({node: [self.families.of(name) for name in moves[node].ports] for node in ordered})
        parts = [{node: moves[node] for node in group} for group in groups]
        return [self.region(part, self._touched(part)) for part in parts]

    def region(self, moves: Moves, families: list[Family]) -> Region:
        """What is saved if the moves are made, and each family gets only the relayouts that it then needs."""
        elements = transposes = views = 0
        for family in families:
            ends = self.ends(family)
            asked = {_view_at(family, node, name, moves) for node, name in ends}
            spared = family.transposes - (len({order_of(view) for view in asked}) - 1)
            transposes += spared
            elements += spared * family.size
            views += len({name for _, name in ends}) - len(asked)
        return Region(moves, families, elements, transposes, views)

    def nodes_of(self, region: Region) -> list[Node]:
        """Its relayouts, the nodes that it rewrites, and the neighbours that another region might rewrite."""
        relayouts = [node for family in region.families for node in family.relayouts]
        shapes = [node for family in region.families for node in family.shapes]
        ends = [node for family in region.families for node, _ in self.ends(family)]
        neighbours = [node for node in ends if node is not None and node.op in self.handlers]
        relayouts.sort(key=self.places.__getitem__)
        return list(dict.fromkeys([*relayouts, *region.moves, *shapes, *neighbours]))
