"""The choosers that need no GPU: the target's judge, and `--force`."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace

from rewriter.engine.phases import CLEANUP
from rewriter.engine.site import Chooser, Decision, Hope, Site, Weighed
from rewriter.engine.soundness import removes_a_blocker
from rewriter.graph import operators
from rewriter.graph.change import Change
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.pass_api.contract import Candidate, traits_of
from rewriter.targets.base import UNJUDGED, Judge, Verdict

_NEARLY = 0.85  # a share of a gain
_REGION = 64  # nodes; the only candidate for a region this large usually pays, so it is written in full at once


@dataclass(frozen=True)
class _Judged:
    number: int  # of the candidate, in its site
    verdict: Verdict
    removed: frozenset[Node]
    closed: frozenset[Node]  # those of them that other rewrites can no longer serve afterwards

    @property
    def merit(self) -> tuple[bool, tuple[float, ...]]:
        return self.verdict.pays, self.verdict.rank


@dataclass
class _Ranking:
    """A site's legal candidates, best first. It holds for as long as the surroundings of `nodes` stay as they were."""

    ranked: list[_Judged]
    nodes: Collection[Node]
    surroundings: list[object]
    revision: int  # of the model, when it was last found to hold

    def holds(self, scope: Scope) -> bool:
        if self.revision != scope.model.revision and self.surroundings == _surroundings(scope, self.nodes):
            self.revision = scope.model.revision
        return self.revision == scope.model.revision


def _surroundings(scope: Scope, nodes: Collection[Node]) -> list[object]:
    """Compares equal later if no change has touched the nodes' neighbours, or a Q/DQ pair ahead of them."""
    names = [name for node in nodes for name in node.inputs]
    makers = list(map(scope.producers.get, names))
    earlier = [scope.producers.get(maker.inputs[0]) for maker in makers if maker and maker.inputs]
    shared = [len(scope.readers.get(name, ())) for name in names]
    return [makers, earlier, shared, [scope.consumers(name) for node in nodes for name in node.outputs]]


def _closed(change: Change) -> frozenset[Node]:
    """A node stays open to other rewrites if an operator of its type takes its place, and has no mark.

    A Transpose that is moved past a replaced layer does not: it can no longer cancel against its neighbour.
    """
    if change.traits.composes:
        return frozenset()
    successors = set() if change.traits.marks else {node.op for node in change.added}
    if any(node.op in operators.WEIGHTED and node.op not in successors for node in change.removed):
        successors.discard("Transpose")
    return frozenset(node for node in change.removed if node.op not in successors and node.op != "Constant")


def _identity(site: Site) -> object:
    """Equal for two sites that offer the same rewrites of the same nodes."""
    return id(site.proposer), tuple((tuple(each.nodes), tuple(each.params.items())) for each in site.candidates)


class _ByCost:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._rankings: dict[object, _Ranking] = {}
        self._written: dict[Site, dict[int, Change]] = {}  # the last best candidate that was written in full
        self._is_fit: dict[tuple[Site, int, int], bool] = {}  # by rival, candidate and revision of the model

    def __call__(self, site: Site) -> Decision | None:
        if site.tidies:
            return tidied(site)
        return site.agreed or self._alone(site)

    def _alone(self, site: Site) -> Decision | None:
        ranked = self._ranked(site)
        whole = self._written.pop(site, {})
        declined: Decision | None = None
        for each in ranked:
            candidate, verdict = site.candidates[each.number], each.verdict
            if not verdict.pays:
                is_refused = each is not ranked[0] and declined is None  # every better one has proved not to be legal
                return None if is_refused else declined or self._unpaid(site, ranked)
            if rival := self._better_rival(site, each):
                return Decision(
                    "better-alternative", f"{verdict.message}, but {rival} is estimated to save more", candidate
                )
            change = site.draft(candidate, whole.get(each.number))
            if change and site.scope.model.other_samples:  # a sketch was judged at the first shapes alone
                verdict = self._judge(change)
            if change and verdict.pays:
                self._written, self._is_fit = {}, {}
                return _decision(verdict, candidate, change)
            if change:
                declined = declined or _decision(verdict, candidate)
        return declined

    def _unpaid(self, site: Site, ranked: list[_Judged]) -> Decision:
        """For a site of which no candidate pays."""
        decision = _decision(ranked[0].verdict, site.candidates[ranked[0].number])
        hopeful = [Weighed(site.candidates[each.number], each.verdict) for each in ranked if each.verdict.hope]
        if not hopeful:
            return decision
        first = next((each for each in hopeful if each.verdict.is_harmless), None)
        later = max(hopeful, key=lambda each: each.verdict.hope)
        return replace(decision, hope=Hope(first, later, self._judge))

    def _ranked(self, site: Site) -> list[_Judged]:
        """The legal candidates, best first."""
        key, scope = _identity(site), site.scope
        known = self._rankings.get(key)
        if known and known.holds(scope):
            return known.ranked
        ranked: list[_Judged] = []
        whole: dict[int, Change] = {}
        touched = dict.fromkeys(node for candidate in site.candidates for node in candidate.nodes)
        foreseen = [
            self._judge.rules_out(scope, each.nodes, traits_of(site.proposer, each)) for each in site.candidates
        ]
        for number, candidate in enumerate(site.candidates):
            if hopeless := foreseen[number]:
                ranked.append(_Judged(number, hopeless, frozenset(), frozenset()))
                continue
            change = site.outline(candidate, sketch=len(site.candidates) > 1 or len(candidate.nodes) < _REGION)
            if change and change.is_sketch and self._judge.needs_weights(change):
                change = site.outline(candidate, sketch=False)
            if change is None:
                continue
            verdict = self._judge(change)
            touched.update(dict.fromkeys([*change.removed, *verdict.context]))
            ranked.append(_Judged(number, verdict, change.gone, _closed(change)))
            ranked.sort(key=lambda each: each.merit, reverse=True)
            if ranked[0].number == number:  # changes are large, so only one is kept
                whole = {} if change.is_sketch else {number: change}
        if self._judge.is_local and ranked and not any(foreseen):  # those verdicts rest on the whole scope
            self._rankings[key] = _Ranking(ranked, touched, _surroundings(scope, touched), scope.model.revision)
        if whole:
            self._written = {site: whole}
        return ranked

    def _better_rival(self, site: Site, own: _Judged) -> str | None:
        """A rewrite that a later pass offers for the same nodes, if that pass's would together save more.

        They must also save nearly as much as all the rewrites of this pass that they displace.
        The better goes first. The other is offered again in the next round, and is applied then if it still pays.
        """
        if not own.closed or own.verdict.gain_us <= 0 or own.verdict.code in UNJUDGED:
            return None
        for rivals in site.rivals(own.closed):
            together = self._best_against(rivals, own.closed)
            if not _save_more(together, own):
                continue
            lost = {node for offer, _ in together for node in offer.removed}
            displaced = sum(_gain(self._best_against(peers, lost)) for peers in site.peers(lost))
            if _gain(together) > _NEARLY * displaced:
                offer, rival = together[0]
                if self._can_be_applied(rival, offer.number):
                    return rival.pass_name
        return None

    def _best_against(self, sites: Sequence[Site], nodes: Set[Node]) -> list[tuple[_Judged, Site]]:
        """The paying offers that would remove some of the nodes and do not exclude each other, best first."""
        offers = [(ranked[0], site) for site in sites if (ranked := self._ranked(site))]
        offers.sort(key=lambda offer: -offer[0].verdict.gain_us)
        taken: set[Node] = set()
        together = []
        for offer, site in offers:
            if offer.verdict.pays and not offer.removed.isdisjoint(nodes) and offer.removed.isdisjoint(taken):
                taken |= offer.removed
                together.append((offer, site))
        return together

    def _can_be_applied(self, rival: Site, number: int) -> bool:
        """It was judged as a sketch, which the guards do not see. One rival often stands against many sites."""
        key = rival, number, rival.scope.model.revision
        if key not in self._is_fit:
            self._is_fit[key] = rival.draft(rival.candidates[number]) is not None
        return self._is_fit[key]


def _gain(offers: Sequence[tuple[_Judged, Site]]) -> float:
    return sum(offer.verdict.gain_us for offer, _ in offers)


def _save_more(offers: Sequence[tuple[_Judged, Site]], own: _Judged) -> bool:
    """By timings if all have some. One is never held against an estimate, which may be for a much faster GPU."""
    timed = [offer.verdict.timed_us for offer, _ in offers if offer.verdict.timed_us is not None]
    if own.verdict.timed_us is not None and len(timed) == len(offers):
        return sum(timed) > own.verdict.timed_us
    return _gain(offers) > own.verdict.gain_us


def _decision(verdict: Verdict, candidate: Candidate, change: Change | None = None) -> Decision:
    return Decision(verdict.code, verdict.message, candidate, change)


def by_cost(judge: Judge) -> Chooser:
    return _ByCost(judge)


def tidied(site: Site) -> Decision | None:
    """What every chooser makes of a site that only tidies: its first legal candidate."""
    for candidate, change in site.drafts():
        if removes_a_blocker(change, site.target):
            needed = replace(change, traits=replace(change.traits, required=True))
            return Decision("required", "TensorRT cannot build the model without it", candidate, needed)
        return Decision(CLEANUP, "", candidate, change)
    return None


def by_force(site: Site) -> Decision | None:
    if site.tidies:
        return tidied(site)
    for candidate, change in site.drafts():
        return Decision("forced", "forced", candidate, change)
    return None
