"""Looks for changes that would make a declined one pay, on an excerpt of the nodes around it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rewriter.engine.proposals import propose
from rewriter.engine.site import Hope, Site
from rewriter.errors import PassError
from rewriter.graph.change import Change
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, bodies_of, signature_of
from rewriter.graph.quantized import is_weight
from rewriter.graph.trial import Excerpt
from rewriter.pass_api.contract import Candidate, Context, Pass
from rewriter.targets.base import Verdict

_MOST_MEMBERS = 3
_RINGS, _ENOUGH_AROUND = 3, 16  # an excerpt grows by whole rings, until it has so many of them or so many more nodes
_MOST_READERS = 16  # a tensor with more does not make its readers neighbours
_MOST_NODES = 24  # that a member lists; a larger region is costly to try, and seldom needs help
# Effort is counted in nodes judged, so that no result depends on the machine's speed. A search may spend only so much
# in vain, and a little more for each declined candidate, which keeps it a small share of what the run spends.
_LEAST_EFFORT, _EFFORT_PER_CANDIDATE = 60, 0.4
_EFFORT_TO_ASK, _EFFORT_TO_REFUSE = 20, 5  # to ask all passes about an excerpt; to find that a candidate is not legal
_ALWAYS_TRIED = 4  # followers of a change, whatever effort is left


@dataclass(frozen=True, eq=False)
class Member:
    """A candidate, and the change that it gave when it was tried."""

    site: Site
    candidate: Candidate
    change: Change


@dataclass(frozen=True, eq=False)
class Group:
    """Changes in the order in which they are made, and the verdict on their `end`."""

    hope: Hope
    members: tuple[Member, ...]
    end: Change
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class _Start:
    """A declined candidate to begin a group with."""

    site: Site
    hope: Hope
    candidate: Candidate
    verdict: Verdict


def _neighbours(scope: Scope, node: Node) -> Iterator[Node]:
    for name in (*node.inputs, *node.outputs):
        if not name or is_weight(scope, name):
            continue
        if source := scope.producer(name):
            yield source
        if len(readers := scope.readers.get(name, ())) <= _MOST_READERS:
            yield from readers


def _ring(scope: Scope, nodes: Iterable[Node], known: Collection[Node]) -> list[Node]:
    reached = dict.fromkeys(other for node in nodes for other in _neighbours(scope, node))
    return [node for node in reached if node not in known and not bodies_of(node)]


def _with_surroundings(scope: Scope, nodes: Sequence[Node]) -> dict[Node, None]:
    found, ring = dict.fromkeys(nodes), nodes
    for _ in range(_RINGS):
        if len(found) < len(nodes) + _ENOUGH_AROUND:
            ring = _ring(scope, ring, found)
            found.update(dict.fromkeys(ring))
    return found


def _claimed(change: Change) -> Iterator[Node]:
    """The nodes that a change removes, and those straight before and after them."""
    for node in change.removed:
        yield node
        yield from filter(None, map(change.scope.producer, node.inputs))
        for name in node.outputs:
            yield from change.scope.consumers(name)


def _likeness(site: Site, candidate: Candidate) -> Hashable:
    """Equal for the same rewrite in the repeated blocks of a model."""
    scope = site.scope

    def described(node: Node) -> Hashable:
        shapes = tuple(map(scope.sample, (*node.inputs, *node.outputs)))
        return node.op if node.op == "Constant" else signature_of(node), shapes

    beside = Counter(map(described, _ring(scope, candidate.nodes, set(candidate.nodes))))
    own = tuple(map(described, candidate.nodes))
    return site.pass_name, tuple(candidate.params.items()), own, frozenset(beside.items())


def _is_small(candidate: Candidate) -> bool:
    return len(candidate.nodes) <= _MOST_NODES


def _is_plain(change: Change) -> bool:
    """Whether it can be made on trial, and has an estimate: it touches no subgraph and brings no custom operator."""
    return not change.imports and not any(map(bodies_of, (*change.removed, *change.added)))


def _key(site: Site, candidate: Candidate) -> Hashable:
    """Equal for a candidate that is offered again after another change, since copies of nodes keep their ids."""
    return site.pass_name, site.id, tuple(candidate.params.items())


def _starts(hopes: Sequence[tuple[Site, Hope]]) -> list[_Start]:
    """The likeliest first. The best sign is that another pass has hopes for the same node. The passes take turns."""
    wishes: dict[Node, set[str]] = defaultdict(set)
    for site, hope in hopes:
        for node in hope.later.candidate.nodes:
            wishes[node].add(site.pass_name)
    starts = [_Start(site, hope, hope.first.candidate, hope.first.verdict) for site, hope in hopes if hope.first]
    turns: Counter[tuple[bool, str]] = Counter()
    places: dict[_Start, tuple[bool, int]] = {}
    for start in sorted(starts, key=lambda each: -each.verdict.hope):
        if _is_small(start.candidate):
            name = start.site.pass_name
            is_alone = all(wishes[node] <= {name} for node in start.candidate.nodes)
            turns[is_alone, name] += 1
            places[start] = is_alone, turns[is_alone, name]
    return sorted(places, key=lambda start: places[start])


class Lookahead:
    """One search of a model that does not change meanwhile, and in which no change pays alone."""

    def __init__(
        self, passes: Mapping[str, Pass], context: Context, declined: Sequence[tuple[Site, Hope | None]]
    ) -> None:
        self._passes, self._context = passes, context
        hopes = [(site, hope) for site, hope in declined if hope]
        self._hopeful = {_key(site, hope.later.candidate): hope.later.verdict.hope for site, hope in hopes}
        self._declined = {_key(site, each) for site, _ in declined for each in site.candidates}
        self._untried = _starts(hopes)
        self._fruitless: set[Hashable] = set()
        self._effort_left = _LEAST_EFFORT + _EFFORT_PER_CANDIDATE * len(self._declined)

    def groups(self, beside: Sequence[Group]) -> list[Group]:
        """Further groups that pay. They adjoin neither each other nor those `beside`, so that all verdicts hold."""
        found: list[Group] = []
        taken = {node for group in beside for node in _claimed(group.end)}
        untried, self._untried = self._untried, []
        for start in untried:
            if self._effort_left <= 0:
                break
            if not taken.isdisjoint(start.candidate.nodes):
                self._untried.append(start)
                continue
            likeness, effort_left = _likeness(start.site, start.candidate), self._effort_left
            group = None if likeness in self._fruitless else self._completed(start)
            if group is None:
                self._fruitless.add(likeness)
                continue
            self._effort_left = effort_left
            if taken.isdisjoint(group.end.removed):
                taken.update(_claimed(group.end))
                found.append(group)
            else:
                self._untried.append(start)
        return found

    def _completed(self, start: _Start) -> Group | None:
        """Add the best follower, and then the next for as long as the verdict improves, until it pays."""
        site, hope = start.site, start.hope
        first = site.outline(start.candidate, sketch=False)
        if first is None or not _is_plain(first) or hope.is_barred(first):
            return None
        excerpt = Excerpt.of(site.scope, [*_with_surroundings(site.scope, start.candidate.nodes), *first.removed])
        group = Group(hope, (Member(site, start.candidate, first),), first, start.verdict)
        while len(group.members) < _MOST_MEMBERS and group.verdict.is_harmless and self._effort_left > 0:
            excerpt = excerpt.after(group.members[-1].change, group.members[-1].site.pass_name)
            options = list(self._options(excerpt, group))
            best = max(options, key=lambda each: (each.verdict.pays, each.verdict.rank), default=None)
            if best is None or not (best.verdict.pays or best.verdict.rank > group.verdict.rank):
                return None
            last = best.members[-1]
            longer = self._extended(excerpt, group, last.site, last.candidate, sketch=False)
            if longer is None or longer.verdict.pays:
                return longer
            group = longer
        return None

    def _options(self, excerpt: Excerpt, group: Group) -> Iterator[Group]:
        for number, (site, candidate) in enumerate(self._followers(excerpt)):
            if self._effort_left <= 0 and number >= _ALWAYS_TRIED:
                return
            longer = self._extended(excerpt, group, site, candidate, sketch=True)
            self._effort_left -= len(longer.end.removed) + len(longer.end.added) if longer else _EFFORT_TO_REFUSE
            if longer:
                yield longer

    def _followers(self, excerpt: Excerpt) -> list[tuple[Site, Candidate]]:
        """The hopeful candidates on or next to the group's nodes, best first, and then the new ones on them."""
        self._effort_left -= _EFFORT_TO_ASK
        made = set(excerpt.new_nodes())
        near = made.union(_ring(excerpt.scope, made, made))
        hopeful, new = [], []
        for site in self._sites(excerpt):
            for candidate in filter(_is_small, site.candidates):
                key = _key(site, candidate)
                if key in self._hopeful and not near.isdisjoint(candidate.nodes):
                    hopeful.append((site, candidate))
                elif key not in self._declined and not made.isdisjoint(candidate.nodes):
                    new.append((site, candidate))
        return sorted(hopeful, key=lambda each: -self._hopeful[_key(*each)]) + new

    def _sites(self, excerpt: Excerpt) -> Iterator[Site]:
        for name, rewrite in self._passes.items():
            with suppress(PassError):  # a pass is not at fault for what it does with a graph that never comes to be
                yield from propose(name, rewrite, 1, excerpt.scope, self._context).sites

    def _extended(self, excerpt: Excerpt, group: Group, site: Site, candidate: Candidate, sketch: bool) -> Group | None:
        try:
            change = site.outline(candidate, sketch)
        except PassError:
            return None
        if change is None or not _is_plain(change) or group.hope.is_barred(change):
            return None
        members, end = (*group.members, Member(site, candidate, change)), excerpt.ending_with(change)
        verdict = group.hope.judge.together(end, [member.change for member in members])
        return replace(group, members=members, end=end, verdict=verdict)
