"""Local rules: a pattern of a few operators, a condition, and a replacement."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from onnx import TensorProto

from rewriter.graph.node import Node
from rewriter.graph.tensors import FLOATS
from rewriter.pass_api.contract import Candidate, Context
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.graph import Graph
from rewriter.pass_api.scans import NodePass, Offers

_COMMUTATIVE = ("Add", "And", "Equal", "Max", "Min", "Mul", "Or")
_MULTIPLYING = frozenset({"Div", "Mul", "Neg", "Pow"})
_MOST_STEPS = 5  # nodes in one product
_SIX_DIGITS = 5e-6
_TWO_ROUNDINGS: dict[int, float] = {TensorProto.FLOAT16: 2**-10, TensorProto.BFLOAT16: 2**-7}


class Op:
    """A node of one of the types `op`, whose first inputs match `inputs`. An Add or a Mul matches in either order.

    An input is an `Op`, a `Product` or a `OneOf`; a name, which stands for the same tensor wherever it occurs; or a
    number, for a constant of one element that equals it as nearly as its type can. `name` names the node and the
    tensor that it makes. Nothing outside the match may read that tensor, unless the node is the outermost or is
    `shared`. `when` is a further condition on the node, such as one on its attributes.
    """

    def __init__(
        self,
        op: str | Collection[str],
        *inputs: Pattern,
        name: str = "",
        shared: bool = False,
        when: Callable[[Graph, Node], bool] | None = None,
    ) -> None:
        self.ops = frozenset([op] if isinstance(op, str) else op)
        self.inputs, self.name, self.shared, self.when = inputs, name, shared, when


class Product:
    """The product of `factors` and the number `times`, in any order and grouping, in floating point.

    It may be written with Mul, Neg, Div by a number, and Pow for equal factors. Its numbers must give `times` to six
    digits, or as nearly as their type can. Nothing outside the match may read a partial product.
    """

    def __init__(self, *factors: Pattern, times: float = 1.0) -> None:
        self.factors, self.times = factors, times


class OneOf:
    """The first of several patterns that matches."""

    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


Pattern = Op | Product | OneOf | str | float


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


@dataclass(frozen=True)
class _Factoring:
    """`nodes` multiply the tensors `factors` and the number `times`."""

    factors: tuple[str, ...] = ()
    times: float = 1.0
    nodes: tuple[Node, ...] = ()


def _scalar(graph: Graph, name: str) -> float | None:
    value = graph.constant(name) if graph.info(name).size == 1 else None
    return None if value is None or value.dtype.kind in "OSUcb" else float(value.item())


def _operands(graph: Graph, node: Node) -> tuple[list[str], float] | None:
    """The tensors and the number that one node multiplies; None if it does something else."""
    if node.op == "Neg":
        return [node.input(0)], -1.0
    first, second = node.input(0), node.input(1)
    number = _scalar(graph, second)
    if node.op == "Pow":
        return ([first] * int(number), 1.0) if number in (2, 3) else None
    if node.op == "Div":
        return ([first], 1 / number) if number else None
    if number is not None:
        return [first], number
    number = _scalar(graph, first)
    return ([first, second], 1.0) if number is None else ([second], number)


def _factorings(graph: Graph, names: Sequence[str], most: int, done: _Factoring) -> Iterator[_Factoring]:
    """Each way to go on from `done` through the tensors `names`, to at most `most` factors, shortest first."""
    if len(done.factors) + len(names) > most:
        return
    if not names:
        yield done
        return
    name, *rest = names
    yield from _factorings(graph, rest, most, _Factoring((*done.factors, name), done.times, done.nodes))
    node = graph.producer(name)
    if node and node.op in _MULTIPLYING and len(done.nodes) < _MOST_STEPS and (found := _operands(graph, node)):
        further = _Factoring(done.factors, done.times * found[1], (*done.nodes, node))
        yield from _factorings(graph, [*found[0], *rest], most, further)


def _entered(match: Match, node: Node, name: str, shared: bool = False) -> Match:
    unshared = match._unshared if shared or not match.nodes else (*match._unshared, name)
    return Match((*match.nodes, node), match._tensors, unshared)


def _product(graph: Graph, pattern: Product, name: str, match: Match) -> Iterator[Match]:
    dtype, count = graph.info(name).dtype, len(pattern.factors)
    if dtype not in FLOATS:
        return
    tolerance = _TWO_ROUNDINGS.get(dtype, _SIX_DIGITS)
    for found in _factorings(graph, [name], count, _Factoring()):
        if len(found.factors) == count and math.isclose(found.times, pattern.times, rel_tol=tolerance):
            further = match
            for node in found.nodes:
                further = _entered(further, node, node.outputs[0])
            for factors in dict.fromkeys(itertools.permutations(found.factors)):
                yield from _all(graph, pattern.factors, factors, further)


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
    elif isinstance(pattern, Product):
        yield from _product(graph, pattern, name, match)
    elif not isinstance(pattern, Op):
        if _is_number(graph, name, pattern):
            yield match
    elif (node := graph.producer(name)) and node.op in pattern.ops:
        if pattern.when and not pattern.when(graph, node):
            return
        orders = [node.inputs]
        if node.op in _COMMUTATIVE and pattern.inputs:
            orders = [node.inputs, node.inputs[::-1]] if len(node.inputs) == 2 else []
        for named in _named(_entered(match, node, name, pattern.shared), pattern.name, name):
            for inputs in orders:
                yield from _all(graph, pattern.inputs, inputs, named)


def _outermost(pattern: Pattern) -> frozenset[str]:
    if isinstance(pattern, OneOf):
        return frozenset().union(*map(_outermost, pattern.choices))
    if isinstance(pattern, Product):
        is_bare = len(pattern.factors) == 1 and pattern.times == 1
        return _MULTIPLYING | _outermost(pattern.factors[0]) if is_bare else _MULTIPLYING
    return pattern.ops if isinstance(pattern, Op) else frozenset()


def _operators(pattern: Pattern) -> frozenset[str]:
    if isinstance(pattern, OneOf):
        return frozenset().union(*map(_operators, pattern.choices))
    if isinstance(pattern, Product):
        return _MULTIPLYING.union(*map(_operators, pattern.factors))
    return pattern.ops.union(*map(_operators, pattern.inputs)) if isinstance(pattern, Op) else frozenset()


def _landmarks(pattern: Pattern, counts: Counter[str]) -> frozenset[str] | None:
    """The rarest operators of which every match has one; None if a match needs no operator."""
    if isinstance(pattern, OneOf):
        choices = [_landmarks(each, counts) for each in pattern.choices]
        return None if None in choices else frozenset().union(*filter(None, choices))
    if not isinstance(pattern, Op | Product):
        return None
    own, parts = (pattern.ops, pattern.inputs) if isinstance(pattern, Op) else (None, pattern.factors)
    options = filter(None, [own, *(_landmarks(each, counts) for each in parts)])
    return min(options, key=lambda ops: sum(counts[op] for op in ops), default=None)


def _ends(graph: Graph, pattern: Pattern) -> Iterator[Node]:
    """The nodes at which a match can end. Most patterns end in a common operator, and have a rare one further in."""
    outermost, operators = _outermost(pattern), _operators(pattern)
    nodes = [node for node in graph.nodes if node.op in operators]
    landmarks = _landmarks(pattern, Counter(node.op for node in nodes)) or outermost
    reached: set[str] = set()
    for node in nodes:
        if node.op in landmarks or not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            if node.op in outermost:
                yield node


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

    def scanned(self, graph: Graph) -> Iterator[Node]:
        return _ends(graph, self.pattern)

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
