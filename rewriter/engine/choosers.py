"""The choosers that need no GPU: the target's judge, and `--force`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from rewriter.engine.site import Chooser, Decision, Site
from rewriter.graph.change import Change
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.pass_api.contract import Candidate
from rewriter.targets.base import Judge, Verdict

_REGION = 8  # nodes; the only candidate for a region this large usually pays, so it is written in full at once


@dataclass(frozen=True)
class _Judged:
    candidate: Candidate
    verdict: Verdict
    change: Change | None  # kept only for the best so far, and only if it is whole: changes are large

    @property
    def merit(self) -> tuple[bool, tuple[float, ...]]:
        return self.verdict.pays, self.verdict.rank


@dataclass(frozen=True)
class _Declined:
    """A decision that holds for as long as the surroundings of `nodes` stay as they were."""

    nodes: Collection[Node]
    surroundings: list[object]
    decision: Decision


def _surroundings(scope: Scope, nodes: Collection[Node]) -> list[object]:
    """Compares equal later if no change has touched the nodes' neighbours, or a Q/DQ pair ahead of them."""
    makers = [scope.producer(name) for node in nodes for name in node.inputs]
    earlier = [scope.producer(maker.input(0)) for maker in makers if maker]
    shared = [len(scope.readers.get(name, ())) for node in nodes for name in node.inputs]
    return [makers, earlier, shared, [scope.consumers(name) for node in nodes for name in node.outputs]]


def _identity(site: Site) -> object:
    """Equal for two sites that offer the same rewrites of the same nodes."""
    return id(site.proposer), tuple((tuple(each.nodes), tuple(each.params.items())) for each in site.candidates)


def _ranked(site: Site, judge: Judge) -> tuple[list[_Judged], list[Node]]:
    """The legal candidates, best first, and all the nodes that any of them touches."""
    ranked: list[_Judged] = []
    touched = dict.fromkeys(node for candidate in site.candidates for node in candidate.nodes)
    for candidate in site.candidates:
        change = site.draft(candidate, sketch=len(site.candidates) > 1 or len(candidate.nodes) < _REGION)
        if change is None:
            continue
        touched.update(dict.fromkeys(change.removed))
        ranked.append(_Judged(candidate, judge(change), None if change.is_sketch else change))
        ranked.sort(key=lambda each: each.merit, reverse=True)
        ranked[1:] = [replace(each, change=None) if each.change else each for each in ranked[1:]]
    return ranked, list(touched)


def by_cost(judge: Judge) -> Chooser:
    declined: dict[object, _Declined] = {}

    def choose(site: Site) -> Decision | None:
        key = _identity(site)
        known = declined.get(key)
        if known and known.surroundings == _surroundings(site.scope, known.nodes):
            return known.decision
        ranked, touched = _ranked(site, judge)
        for each in ranked:
            decision = Decision(each.verdict.code, each.verdict.message, each.candidate)
            if not each.verdict.pays:
                if judge.is_local:
                    declined[key] = _Declined(touched, _surroundings(site.scope, touched), decision)
                return decision
            if whole := each.change or site.draft(each.candidate):
                return replace(decision, change=whole)
        return None

    return choose


def by_force(site: Site) -> Decision | None:
    for candidate, change in site.drafts():
        return Decision("forced", "forced", candidate, change)
    return None
