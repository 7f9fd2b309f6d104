"""Local rules: a pattern of a few operators, a condition, and a replacement."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rewriter.graph.node import Node
from rewriter.pass_api.contract import Candidate, Context
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.graph import Graph
from rewriter.pass_api.scans import NodePass, Offers

_COMMUTATIVE = ("Add", "And", "Equal", "Max", "Min", "Mul", "Or")


class Op:
    """A node of one of the types `op`, whose first inputs match `inputs`. An Add or a Mul matches in either order.

    An input is an `Op` or a `OneOf`; a name, which stands for the same tensor wherever it occurs; or a number, for a
    constant of one element that equals it as nearly as its type can. `name` names the node and the tensor that it
    makes. Nothing outside the match may read that tensor, unless the node is the outermost or is `shared`.
    """

    def __init__(self, op: str | Collection[str], *inputs: Pattern, name: str = "", shared: bool = False) -> None:
        self.ops = frozenset([op] if isinstance(op, str) else op)
        self.inputs, self.name, self.shared = inputs, name, shared


class OneOf:
    """The first of several patterns that matches."""

    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


Pattern = Op | OneOf | str | float


@dataclass(frozen=True)
class Match:
    """`nodes` has the matched nodes, the outermost first. `match[name]` is a named tensor."""

    nodes: tuple[Node, ...] = ()
    _tensors: Mapping[str, str] = field(default_factory=dict)
    _unshared: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> str:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if self[name] in node.outputs)


def _is_number(graph: Graph, name: str, number: float) -> bool:
    value = graph.constant(name) if graph.info(name).size == 1 else None
    if value is None or value.dtype.kind in "OSUc":
        return False
    if value.dtype.kind in "biu" or float(number).is_integer():
        return bool(value.item() == number)
    return math.isclose(value.item(), number, rel_tol=1e-6) or bool(value.dtype.type(number) == value.item())


def _named(match: Match, label: str, name: str) -> Iterator[Match]:
    if not label or (label in match and match[label] == name):
        yield match
    elif label not in match:
        yield replace(match, _tensors={**match._tensors, label: name})


def _all(graph: Graph, patterns: Sequence[Pattern], names: Sequence[str], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
    elif names and names[0]:
        for further in _one(graph, patterns[0], names[0], match):
            yield from _all(graph, patterns[1:], names[1:], further)


def _one(graph: Graph, pattern: Pattern, name: str, match: Match) -> Iterator[Match]:
    """Each way in which the tensor `name` matches, given what is matched so far."""
    if isinstance(pattern, OneOf):
        for choice in pattern.choices:
            yield from _one(graph, choice, name, match)
    elif isinstance(pattern, str):
        yield from _named(match, pattern, name)
    elif not isinstance(pattern, Op):
        if _is_number(graph, name, pattern):
            yield match
    elif (node := graph.producer(name)) and node.op in pattern.ops:
        unshared = match._unshared if pattern.shared or not match.nodes else (*match._unshared, name)
        orders = [node.inputs]
        if node.op in _COMMUTATIVE and pattern.inputs:
            orders = [node.inputs, node.inputs[::-1]] if len(node.inputs) == 2 else []
        for named in _named(Match((*match.nodes, node), match._tensors, unshared), pattern.name, name):
            for inputs in orders:
                yield from _all(graph, pattern.inputs, inputs, named)


def _outermost(pattern: Pattern) -> frozenset[str]:
    if isinstance(pattern, OneOf):
        return frozenset().union(*map(_outermost, pattern.choices))
    return pattern.ops if isinstance(pattern, Op) else frozenset()


def matches_at(graph: Graph, pattern: Pattern, name: str) -> Iterator[Match]:
    """Each way in which the nodes that make a tensor match."""
    for match in _one(graph, pattern, name, Match()):
        inside = set(match.nodes)
        if all(not graph.is_output(each) and inside.issuperset(graph.consumers(each)) for each in match._unshared):
            yield replace(match, nodes=tuple(dict.fromkeys(match.nodes)))


class Rule(NodePass):
    """A pass that replaces the result of each `pattern` for which `applies` holds by what `rewrite` gives."""

    pattern: Pattern

    @property
    def ops(self) -> Collection[str]:
        return _outermost(self.pattern)

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        """False passes over a match in silence. To say why a match that looks fit is left, raise `Refused`."""
        return True

    @abstractmethod
    def rewrite(self, edit: Edit, match: Match) -> str:
        """Write the replacement, and return its tensor."""

    def describe(self, match: Match) -> str:
        """The words for one rewrite in a report."""
        return self.summary[:1].lower() + self.summary[1:]

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        matches = matches_at(graph, self.pattern, node.outputs[0])
        if match := next((each for each in matches if self.applies(graph, each, context)), None):
            yield Candidate(match.nodes, partial(self._build, match), self.describe(match))

    def _build(self, match: Match, edit: Edit) -> None:
        edit.replace(match.nodes[0].outputs[0], self.rewrite(edit, match))
