"""Chooses among a site's candidates by their times, and by the rules where there are none."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

from rewriter.engine import choosers
from rewriter.engine.site import Decision, Site
from rewriter.graph.change import Change
from rewriter.graph.cutout import Cutout
from rewriter.graph.neighbours import adjoining_layers
from rewriter.graph.node import Node
from rewriter.pass_api.contract import Candidate, traits_of
from rewriter.targets.base import Judge
from rewriter.tune.batches import NOT_TIMED, Queue, cache_key
from rewriter.tune.cache import Cache, Trial

NOISE = 0.01  # a change must win by this share, with 95% confidence
Place = tuple[str, str, str]  # a site's pass, scope and first node


def _place(site: Site) -> Place:
    return site.pass_name, site.scope.path, site.id


def unconditional(site: Site) -> list[Candidate]:
    """The candidates that are applied whatever the times say: repairs of a build or an overflow, and what is free."""
    traits = [traits_of(site.proposer, candidate) for candidate in site.candidates]
    is_half = site.target.precision != "tf32"
    are_settled = (own.required or own.neutral or own.tidies or (own.prevents_overflow and is_half) for own in traits)
    return list(compress(site.candidates, are_settled))


@dataclass(frozen=True)
class _Timed:
    candidate: Candidate
    change: Change
    trial: Trial

    @property
    def wins(self) -> bool:
        return self.trial.low > 1 + NOISE

    @property
    def saving_us(self) -> float:
        return self.trial.before_us - self.trial.after_us

    def decision(self) -> Decision:
        message = f"timed {self.trial.before_us:.1f} us before and {self.trial.after_us:.1f} us after"
        if self.wins:
            return Decision("timed-faster", message, self.candidate, self.change)
        return Decision("timed-no-faster", message, self.candidate)


@dataclass
class _Evidence:
    """A site's legal candidates, by what is known of them."""

    timed: list[_Timed] = field(default_factory=list)
    failed: list[tuple[Candidate, Trial]] = field(default_factory=list)
    untimed: list[Candidate] = field(default_factory=list)
    why_untimed: str = "not timed"


class SiteChooser:
    """Chooses by the cache's times. Where it has none, `rules` decides, and the candidates join `queue`.

    As without tuning, a site gives way to a later pass's rewrite of the same nodes that is estimated to save more,
    unless that rewrite is among the `refuted`. `losers` collects the sites that this chooser's times refute.
    """

    def __init__(self, cache: Cache, rules: Judge, refuted: Collection[Place] = ()) -> None:
        self._cache, self._rules, self._refuted = cache, rules, frozenset(refuted)
        self._by_rules = choosers.by_cost(rules)
        self.queue = Queue()
        self.losers: set[Place] = set()

    def __call__(self, site: Site) -> Decision | None:
        """Sites are timed one by one, so none is left with a hope of being judged together with others."""
        decision = self._chosen(site)
        return decision and replace(decision, hope=None)

    def _chosen(self, site: Site) -> Decision | None:
        if unconditional(site):
            return self._by_rules(site)
        ruled = self._ruled(site, site.candidates)
        if ruled is not None and ruled.code == "better-alternative":
            return ruled
        evidence = self._evidence(site)
        decision = self._decide(site, evidence, ruled)
        if decision is None:
            return None
        if decision.change is None and (evidence.timed or evidence.failed):
            self.losers.add(_place(site))
        dropped = [f"dropped {dict(each.params)} [{trial.problem}]: {trial.detail}" for each, trial in evidence.failed]
        return replace(decision, message="; ".join([decision.message, *dropped]))

    def _ruled(self, site: Site, candidates: list[Candidate]) -> Decision | None:
        def rivals(nodes: Collection[Node]) -> Iterator[list[Site]]:
            for sites in site.rivals(nodes):
                yield [rival for rival in sites if _place(rival) not in self._refuted]

        return self._by_rules(replace(site, candidates=candidates, rivals=rivals)) if candidates else None

    def _evidence(self, site: Site) -> _Evidence:
        evidence = _Evidence()
        for candidate, change in site.drafts():
            cutout = Cutout(change, adjoining_layers(site.scope, change.removed))
            key = cache_key(self._cache, cutout)
            trial = self._cache.get(key)
            if trial is None:
                evidence.untimed.append(candidate)
                if all(info.dtype and info.size for info in cutout.samples.values()):
                    self.queue.add(_place(site), key, cutout, self._rules(change))
            elif trial.problem == NOT_TIMED:
                evidence.untimed.append(candidate)
                evidence.why_untimed = trial.detail
            elif trial.problem:
                evidence.failed.append((candidate, trial))
            else:
                evidence.timed.append(_Timed(candidate, change, trial))
        return evidence

    def _decide(self, site: Site, evidence: _Evidence, ruled: Decision | None) -> Decision | None:
        """A measured win, or else an estimated one. Without either, the best-founded reason to do nothing."""
        if winners := [each for each in evidence.timed if each.wins]:
            return max(winners, key=lambda each: each.saving_us).decision()
        if evidence.timed or evidence.failed:
            ruled = self._ruled(site, evidence.untimed)
        if ruled is not None and (ruled.change is not None or not evidence.timed):
            return replace(ruled, message=f"{evidence.why_untimed}; {ruled.message}")
        if evidence.timed:
            return max(evidence.timed, key=lambda each: each.saving_us).decision()
        if evidence.failed:
            candidate, trial = evidence.failed[0]
            return Decision(trial.problem, "no candidate is usable", candidate)
        return None
