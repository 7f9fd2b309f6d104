"""Finds the regions whose operators, in another layout, need fewer Transposes around them.

A layout spreads from each family that has several views, as far as handlers carry it. A minimum cut then picks the
nodes that take it. A family needs one Transpose for each order of axes that is asked of it, beyond the first.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from rewriter.pass_api import Graph, Node, connected, is_weight, operators

from .cut import SINK, SOURCE, Network
from .families import Families, Family, Layout, View, arranged, layout_between, order_of
from .handlers import Handler, Move, move_of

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


class Search:
    def __init__(self, graph: Graph, handlers: Mapping[str, Handler]) -> None:
        self.graph, self.handlers, self.families = graph, handlers, Families(graph)
        self.places = {node: place for place, node in enumerate(graph.nodes)}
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
            move = move_of(self.handlers, self.graph, node, name, layout)
            if move is None or any(self.is_attention(self.families.of(port)) for port in move.ports):
                continue
            moves[node] = move
            for port, taken in move.ports.items():
                family = self.families.of(port)
                if (family, family.views[port]) not in crossed:
                    crossed.add((family, family.views[port]))
                    pending += self._neighbours(family, family.views[port], taken)
        return moves

    def _neighbours(self, family: Family, view: View, layout: Layout) -> Iterator[tuple[Node, str, Layout]]:
        """The nodes that no Transpose parts from `view`, each with the layout that would keep it so."""
        for node, name in self.ends(family):
            own = family.views[name]
            if node is not None and order_of(own) == order_of(view):
                yield node, name, layout if own == view else layout_between(own, arranged(view, layout))

    def cheapest(self, moves: Moves, favoured: Collection[Node] = ()) -> tuple[list[Region], list[Region]]:
        """The regions of the cheapest choice among `moves`: with the fewest nodes, and with the most."""
        network = Network()
        for family in self._touched(moves):
            self._price(network, family, moves, order_of, family.size * _ELEMENT)
            self._price(network, family, moves, tuple, 1)
            self._keep_quantizers(network, family, moves)
        for node in favoured:
            network.link(SOURCE, node, _FAVOUR)
        moved, left = network.sides()
        fewest = self._regions({node: move for node, move in moves.items() if node in moved})
        most = self._regions({node: move for node, move in moves.items() if node not in left})
        return fewest, most

    def _price(self, network: Network, family: Family, moves: Moves, key: Callable[[View], View], cost: int) -> None:
        """Charge `cost` for each distinct `key` among the views that are asked of a family."""
        settled: set[View] = set()
        if_left: dict[View, list[Node | None]] = defaultdict(list)
        if_moved: dict[View, list[Node | None]] = defaultdict(list)
        for node, name in self.ends(family):
            old, new = key(family.views[name]), key(_view_at(family, node, name, moves))
            if old == new:
                settled.add(old)
            else:
                if_left[old].append(node)
                if_moved[new].append(node)
        for view, nodes in if_left.items():
            if view not in settled:
                network.link(SOURCE, all_moved := object(), cost)
                for node in nodes:
                    network.link(all_moved, node)
        for view, nodes in if_moved.items():
            if view not in settled:
                network.link(any_moved := object(), SINK, cost)
                for node in nodes:
                    network.link(node, any_moved)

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

    def _regions(self, moves: Moves) -> list[Region]:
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
