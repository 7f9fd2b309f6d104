"""Keeps INT8 scales with their tensors while a model is rewritten, and derives those that the graph implies."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rewriter.graph.change import Change, Side, scope_behind
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.operators import CONVOLUTIONS, RESIZES, WEIGHTED, describe, where
from rewriter.graph.selections import is_mixing, is_zero, saturates_alike, selects
from rewriter.graph.tensors import FLOATS
from rewriter.graph.weight_grids import INT8_MAX

# Rounding and saturating ahead of these gives the same as doing so after them.
_COMMUTING = where(lambda operator: operator.keeps_scale)
_ONE_OPERAND = _COMMUTING | RESIZES | {"Clip", "Pad"}
_ROUNDING = 1e-5


def _operands(graph: Side, node: Node) -> list[str]:
    """The activations that a node reads."""
    names = node.inputs[:1] if node.op in _ONE_OPERAND else node.inputs
    return [name for name in names if name and is_activation(graph, name)]


def is_activation(graph: Side, name: str) -> bool:
    is_fixed = graph.is_constant(name) or name in scope_behind(graph).initializers
    return graph.info(name).dtype in FLOATS and not is_fixed


def _cannot_grow(graph: Side, node: Node) -> bool:
    """Whether no element of the output is larger than the largest of its operands'."""
    if node.op in ("Concat", "Max", "Min"):
        return all(is_activation(graph, name) or is_zero(graph, name) for name in node.inputs)
    if node.op in CONVOLUTIONS and node.made_by and is_zero(graph, node.input(2)):  # it may copy or average
        weights = graph.constant(node.input(1))
        if weights is None or weights.min() < 0:
            return False
        rows = weights if node.op == "Conv" else np.swapaxes(weights, 0, 1)
        return bool(rows.reshape(len(rows), -1).sum(axis=1).max() <= 1 + _ROUNDING)
    return is_mixing(node)


def _stand_ins(change: Change) -> Iterator[tuple[str, str]]:
    """The new tensors that hold an old one's values, or some of them, in another layout; each with the old one.

    Those are the outputs of copied nodes, but not of a copy that computes a part of a sum, that other new nodes compute
    with, or that has grown by taking in other layers.
    """
    if change.traits.partial_sums or change.traits.rescales:
        return
    copied, excluded = set(change.copies.values()), _computed_with(change).union(change.replaced)
    is_merge = any(node.op in WEIGHTED and node not in copied for node in change.removed)
    for copy, original in change.copies.items():
        for name, source in zip(copy.outputs, original.outputs, strict=False):
            if name not in excluded and (not is_merge or _fits_in(change, name, source)):
                yield name, source


def _twins(change: Change) -> Iterator[tuple[str, str]]:
    """For a change that prunes: the tensors that stay, each with one of the same values that may go."""
    for node in change.added:
        if node not in change.copies:
            yield node.inputs[0], node.outputs[0]
        else:
            yield from zip(node.outputs, change.copies[node].outputs, strict=True)


def _computed_with(change: Change) -> set[str]:
    """The new tensors whose values reach, perhaps after moves, a new node that is no copy and does arithmetic."""
    found: set[str] = set()
    for node in reversed(change.added):
        if node not in change.copies and (found.intersection(node.outputs) or not saturates_alike(change, node)):
            found.update(name for name in node.inputs if name not in change.replaced)
    return found


def _fits_in(change: Change, name: str, source: str) -> bool:
    new, old = change.sample_info(name).size, change.scope.sample_info(source).size
    return new is not None and old is not None and new <= old


def _gain(graph: Side, node: Node) -> float:
    """The factor by which a node can make its operands larger; 0 if there is no such bound."""
    if node.op == "Mul":
        factors = [value for value in map(graph.constant, node.inputs) if value is not None and value.size]
        return float(np.abs(factors[0]).max()) if factors else 0
    return 1 if selects(graph, node) or _cannot_grow(graph, node) else 0


class Scales:
    """The scale of each tensor that has one. A rewrite never gives a name to other values, so names are safe keys."""

    def __init__(self, graph: Scope, given: Mapping[str, float]) -> None:
        self._graph, self._known = graph, dict(given)
        self._own = frozenset((*graph.inputs, *graph.producers))  # the tensors that no rewrite made
        self._spread(graph, graph.nodes)

    def on(self, graph: Scope) -> Scales:
        """The same scales for a part of the graph."""
        return Scales(graph, self._known)

    def follow(self, change: Change) -> None:
        """Give scales to the tensors that a change adds. Call it before the change is made."""
        if change.scope is not self._graph:
            return
        for name, source in _stand_ins(change):
            if source in self._known:
                self._known.setdefault(name, self._known[source])
        if change.prunes:
            for name, twin in _twins(change):
                if twin in self._known:
                    self._known.setdefault(name, self._known[twin])
        self._spread(change, change.added)

    def _spread(self, graph: Side, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if selects(graph, node):
                self._from_operands(graph, node)
        for node in reversed(nodes):
            for name in _operands(graph, node):
                self._from_readers(graph, name)

    def _from_operands(self, graph: Side, node: Node, gain: float = 1) -> None:
        operands = _operands(graph, node)
        if operands and all(name in self._known for name in operands):
            for name in node.outputs:
                if name and is_activation(graph, name):
                    self._known.setdefault(name, gain * max(self._known[operand] for operand in operands))

    def _from_readers(self, graph: Side, name: str) -> None:
        """A tensor needs no wider range than its readers' outputs, if they would saturate its values anyway."""
        if name in self._known or graph.is_output(name):
            return
        readers = [node for node in graph.consumers(name) if node.op not in ("Shape", "Size")]
        results = [out for node in readers for out in node.outputs if out and is_activation(graph, out)]
        is_covered = results and all(result in self._known for result in results)
        if is_covered and all(saturates_alike(graph, node) for node in readers):
            self._known[name] = max(self._known[result] for result in results)

    def missing(self) -> list[str]:
        """The tensors that lead to a quantized one and have no scale, in the graph's order.

        The input of a layer that the Q/DQ model left in floating point is not among them, nor is what only leads there.
        """
        graph = self._graph
        wanted: dict[str, None] = {}
        for node in reversed(graph.nodes):
            if any(name in self._known or name in wanted for name in node.outputs):
                for name in _operands(graph, node):
                    if name not in self._known and not (node.op in WEIGHTED and name in self._own):
                        wanted[name] = None
        return list(reversed(wanted))

    def complete(self) -> None:
        """After the last rewrite: fill in the missing scales that have a proven bound."""
        graph = self._graph
        self._spread(graph, graph.nodes)
        wanted = set(self.missing())
        for node in graph.nodes:
            if wanted.isdisjoint(node.outputs):
                continue
            if describe(node.op).within_one:
                self._known[node.outputs[0]] = 1 / INT8_MAX
            elif 0 < (gain := _gain(graph, node)) < math.inf:
                self._from_operands(graph, node, gain)
        self._spread(graph, graph.nodes)

    def add_peaks(self, peaks: Mapping[str, float]) -> None:
        """Take scales from the largest magnitudes that were seen."""
        self._known.update({name: peak / INT8_MAX for name, peak in peaks.items()})

    def current(self) -> dict[str, float]:
        """The scales of the tensors that the model has now, in its order."""
        graph = self._graph
        names = [*graph.inputs, *(name for node in graph.nodes for name in node.outputs)]
        return {name: self._known[name] for name in names if name in self._known}
