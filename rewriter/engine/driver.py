"""Propose, choose, apply: runs the passes until none has anything left to change."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from rewriter.engine.phases import leading
from rewriter.engine.proposals import Proposals, Rivals
from rewriter.engine.site import Chooser, Site, blame
from rewriter.engine.together import Together
from rewriter.errors import InputError, PassError
from rewriter.graph.change import Change
from rewriter.graph.commit import commit, validate
from rewriter.graph.cutout import Cutout
from rewriter.graph.inference import infer_again
from rewriter.graph.model import Model
from rewriter.graph.neighbours import wider_contexts
from rewriter.graph.node import Node, id_of, origins_of
from rewriter.graph.traits import Traits
from rewriter.pass_api.contract import WOULD_UNDO, Context, Pass
from rewriter.pass_api.graph import followed_in
from rewriter.report.records import Remark, Step

MAX_ROUNDS = 24
_MOST_TIDYING_TURNS = 200  # what one turn folds can show the next layer's shapes, and so on through the model


@dataclass
class Outcome:
    """`traits` has an entry for each step. So has `regions`, if asked for: its cut-outs, narrowest first."""

    steps: list[Step] = field(default_factory=list)
    traits: list[Traits] = field(default_factory=list)
    regions: list[list[Cutout]] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    tidied_away: int = 0  # nodes

    @property
    def tidying(self) -> list[int]:
        """The numbers of the steps that did no more than tidy."""
        return [number for number, traits in enumerate(self.traits) if traits.tidies and not traits.required]

    @property
    def is_only_tidied(self) -> bool:
        return 0 < len(self.tidying) == len(self.steps)


class _Run:
    def __init__(
        self, model: Model, passes: Mapping[str, Pass], context: Context, choose: Chooser, keep_cutouts: bool
    ) -> None:
        self.passes = passes
        self.model, self.choose, self.keep_cutouts = model, choose, keep_cutouts
        self.outcome = Outcome()
        self.proposals = Proposals(passes, context)
        self.layers = {id_of(node): node.name for graph in model.scopes() for node in graph.nodes if origins_of(node)}
        self.seen: dict[str, int] = {}  # how many steps there were when each pass last began
        self.inferred_at = 0  # how many there were when the shapes were last inferred
        self.applied: list[Remark] = []
        self.declined: dict[str, list[Remark]] = {}
        tidying = leading(passes)  # a plan does not replay their steps one by one
        self.together = Together(model, {name: each for name, each in passes.items() if name not in tidying}, context)

    def remark(self, kind: str, name: str, code: str, message: str, nodes: list[Node]) -> Remark:
        origins = tuple(dict.fromkeys(origin for node in nodes for origin in origins_of(node)))
        label = self.layers[origins[0]] if origins else nodes[0].name
        return Remark(kind, name, code, message, label, origins)

    def take_turns(self, names: Sequence[str], number: int) -> None:
        """A turn for each of the passes that has not seen the model as it is now."""
        for name in names:
            if self.seen.get(name) != len(self.outcome.steps):
                self.seen[name] = len(self.outcome.steps)
                self.sweep(name, number)

    def exhaust(self, names: Sequence[str], number: int) -> None:
        """Turns for the passes until they change nothing, also with the shapes that the tidied graph shows."""
        for _ in range(_MOST_TIDYING_TURNS):
            before = len(self.outcome.steps)
            self.take_turns(names, number)
            if len(self.outcome.steps) == before and not self.learn_shapes(names):
                return
        raise self.endless(_MOST_TIDYING_TURNS)

    def learn_shapes(self, names: Sequence[str]) -> bool:
        """Infer the shapes anew, if that can tell the passes more. Other rewrites declare shapes that it would lose."""
        steps, infos = self.outcome.steps, (info for scope in self.model.scopes() for info in scope.infos.values())
        if self.inferred_at == len(steps) or not all(traits.tidies for traits in self.outcome.traits):
            return False
        if all(info.static is not None for info in infos):
            return False
        infer_again(self.model)
        self.inferred_at = len(steps)
        self.proposals.forget()
        self.seen.update(dict.fromkeys(names, -1))
        return True

    def endless(self, rounds: int) -> PassError:
        return PassError(f"pass '{self.outcome.steps[-1].pass_name}' still changes the model after {rounds} rounds")

    def sweep(self, name: str, number: int) -> None:
        declined = self.declined[name] = []
        self.together.declined[name] = []
        names = list(self.passes)
        later = names[names.index(name) + 1 :]
        for scope in reversed(self.model.scopes()):  # inner scopes first: an outer change may remove them
            proposal = self.proposals.take(name, number, scope)
            for refusal in proposal.refusals:
                if refusal.code != WOULD_UNDO or name not in refusal.node.made_by:  # its own results are no news
                    declined.append(self.remark("refused", name, refusal.code, refusal.message, [refusal.node]))
            if proposal.has_late:
                self.seen[name] = -1
            rivals, peers = (Rivals(self.proposals, each, number, scope) for each in (later, [name]))
            for site in proposal.sites:
                if site.is_current:  # one that an earlier change has touched is proposed afresh in the next round
                    site.rivals, site.peers = rivals, peers
                    self.settle(site)
            try:
                scope.nodes  # noqa: B018
            except InputError as error:
                raise PassError(f"pass '{name}' broke the graph: {error}") from error

    def settle(self, site: Site) -> None:
        name, decision = site.pass_name, self.choose(site)
        candidate = (decision and decision.candidate) or site.candidates[0]
        nodes = list(candidate.nodes)
        if decision is None:
            if site.refusal:
                self.declined[name].append(self.remark("refused", name, site.refusal.code, str(site.refusal), nodes))
            return
        message = f"{candidate.summary}: {decision.message}" if decision.message else candidate.summary
        remark = self.remark("applied" if decision.change else "missed", name, decision.code, message, nodes)
        if decision.change and decision.change.prunes:  # it is about the whole scope, and not about the listed layers
            remark = replace(remark, node=nodes[0].name, layers=())
        if decision.change is None:
            self.declined[name].append(remark)
            self.together.declined[name].append((site, decision.hope))
            return
        self.apply(site, decision.change)
        self.applied.append(remark)
        step = Step(name, site.round, site.id, remark.node, dict(candidate.params), candidate.summary)
        self.outcome.steps.append(step)

    def apply(self, site: Site, change: Change) -> None:
        with blame(site.pass_name):
            validate(change)
        if self.keep_cutouts:
            contexts = [[]] if change.prunes else [[], *wider_contexts(change, followed_in(site.graph))]
            self.outcome.regions.append([Cutout(change, nodes) for nodes in contexts])
        before = self.model.node_count() if change.traits.tidies else 0
        commit(change, site.pass_name)
        if change.traits.tidies:
            self.outcome.tidied_away += before - self.model.node_count()
        self.proposals.forget()
        self.outcome.traits.append(change.traits)

    def finish(self) -> Outcome:
        done = {(remark.pass_name, layer) for remark in self.applied for layer in remark.layers}
        declined = (remark for remarks in self.declined.values() for remark in remarks)
        kept = [r for r in declined if not r.layers or any((r.pass_name, layer) not in done for layer in r.layers)]
        self.outcome.remarks = self.applied + list(dict.fromkeys(kept))
        return self.outcome


@contextmanager
def rare_collections() -> Iterator[None]:
    """Drafts make many objects and few cycles; at the usual rate, collecting takes a fifth of a large graph's time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 50_000), max(usual[1], 1000), *usual[2:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@rare_collections()
def run(
    model: Model,
    passes: Mapping[str, Pass],
    context: Context,
    choose: Chooser,
    keep_cutouts: bool = False,
    planned: Sequence[Step] = (),
) -> Outcome:
    """Rewrite the model in memory. At the end no pass would change it again.

    In each round, the passes up to the end of the cleanup phase run until they change nothing, and then the others
    have one turn each. Those that go by the weights' values join in only once the rest have finished.

    The passes first take the turns that they took for the `planned` steps, whatever their order is now.
    """
    serving = {name: rewrite for name, rewrite in passes.items() if context.target.name in rewrite.targets}
    state = _Run(model, serving, context, choose, keep_cutouts)
    waiting = {name for name, rewrite in serving.items() if rewrite.traits.by_value}
    ahead = leading(serving)
    behind = list(serving)[len(ahead) :]

    def ready(names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in waiting]

    for number, name in dict.fromkeys((step.round, step.pass_name) for step in planned if step.pass_name in serving):
        if name in waiting:
            waiting.clear()
        if name in ahead:
            state.exhaust(ready(ahead), number)
        else:
            state.sweep(name, number)
    first = max((step.round for step in planned), default=0)
    rounds = itertools.count(first)
    for number in itertools.islice(rounds, MAX_ROUNDS):
        state.exhaust(ready(ahead), number)
        state.take_turns(ready(behind), number)
        is_settled = all(count == len(state.outcome.steps) for count in state.seen.values())
        if is_settled and not state.together.settle(rounds, state.settle):
            if not waiting:
                return state.finish()
            waiting.clear()
    raise state.endless(MAX_ROUNDS)
