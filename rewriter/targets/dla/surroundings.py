"""The placement around a change, before and after it.

Only a bounded neighbourhood is read, so that judging a change costs the same in a model of any size.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rewriter.graph.change import Change, Side
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, reads_of
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer, bytes_of
from rewriter.targets.dla.verdicts import Prediction, depends_on_neighbours, predict

_NEIGHBOURS = 64  # nodes; the neighbourhood grows by whole rings until it has this many
_MOST_READERS = 32  # a tensor with more, such as a mask for every block, does not make its readers neighbours


class Surroundings:
    def __init__(self, dla: Hardware) -> None:
        self.dla = dla
        self._known: dict[Node, Prediction] = {}

    def current(self, scope: Scope, node: Node) -> Prediction:
        """A node's place in the graph as it is."""
        known = self._known.get(node)
        if known is None or self._may_vary(scope, node):
            known = self._known[node] = predict(Layer(scope, node), self.dla)
        return known

    def _may_vary(self, scope: Scope, node: Node) -> bool:
        if node.op == "Add" and len(scope.sample(node.outputs[0]) or ()) != 2:
            return False
        return depends_on_neighbours(node)

    def _touching(self, scope: Scope, node: Node) -> Iterator[Node]:
        for name in (*reads_of(node), *node.outputs):
            source = scope.producer(name)
            if source is not None:
                yield source
            readers = scope.readers.get(name, ())
            if 0 < len(readers) <= _MOST_READERS and not scope.is_constant(name):
                yield from readers

    def _ring(self, scope: Scope, inner: Iterable[Node], seen: set[Node]) -> list[Prediction]:
        ring = []
        for node in inner:
            for other in self._touching(scope, node):
                if other not in seen:
                    seen.add(other)
                    ring.append(self.current(scope, other))
        return [each for each in ring if each.place != "constant"]

    def edited(self, change: Change) -> tuple[list[Prediction], list[Prediction]]:
        """The nodes that go and those that come, each with the neighbours whose place changes with them."""
        old = [self.current(change.scope, node) for node in change.removed]
        new = [predict(Layer(change, node), self.dla) for node in change.added]
        for each in self._ring(change.scope, (*change.removed, *change.added), set(change.removed)):
            if self._may_vary(change.scope, each.node):
                later = predict(Layer(change, each.node), self.dla)
                if later.place != each.place:
                    old.append(each)
                    new.append(later)
        return old, new

    def around(self, scope: Scope, edited: Sequence[Prediction]) -> list[Prediction]:
        """The nodes that stay as they are, near those that do not."""
        seen = {each.node for each in edited}
        found: list[Prediction] = []
        ring = [each for each in edited if each.place != "constant"]
        while ring and len(found) < _NEIGHBOURS:
            ring = self._ring(scope, [each.node for each in ring], seen)
            found += ring
        return found


def crossing_bytes(view: Side, predictions: Sequence[Prediction], dla: Hardware) -> int:
    """The size of the tensors that pass between DLA and GPU among these nodes. Repairs to come count as made."""
    sides = {each.node: each.place == "dla" or each.repairable for each in predictions if each.place in ("dla", "gpu")}
    made_on = {name: side for node, side in sides.items() for name in node.outputs}
    crossing = {name for node, side in sides.items() for name in reads_of(node) if made_on.get(name, side) != side}
    return sum(bytes_of(view, name, dla) for name in crossing)
