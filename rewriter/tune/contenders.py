"""The versions of a model that tuning chooses between."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rewriter.engine import choosers
from rewriter.engine.driver import Outcome
from rewriter.engine.fingerprint import fingerprint
from rewriter.engine.site import Chooser, Decision, Site
from rewriter.graph.inputs import Shapes, shape_sets
from rewriter.graph.model import Model
from rewriter.pass_api.contract import traits_of
from rewriter.targets.base import Judge
from rewriter.targets.catalog import judge_for
from rewriter.tune.cache import digest
from rewriter.tune.timed_judge import is_unconditional

ORIGINAL, TUNED = "original", "tuned"
Rewrite = Callable[[Chooser], tuple[Model, Outcome]]  # of a copy of the model
MakeChooser = Callable[[], Chooser]  # a chooser serves one rewriting


@dataclass(frozen=True)
class Contender:
    """Equal `key`s stand for the same graph at the same shapes, whatever the weights."""

    name: str
    chooser: MakeChooser
    model: Model
    key: str
    is_unchanged: bool
    is_free: bool  # whether it has no rewrite that is for speed
    needs_repairs: bool

    @property
    def is_original(self) -> bool:
        return self.name == ORIGINAL


def _untouched(site: Site) -> Decision | None:
    return None


def _repaired(judge: Judge) -> Chooser:
    by_cost = choosers.by_cost(judge)

    def choose(site: Site) -> Decision | None:
        precision = site.target.precision
        kept = [each for each in site.candidates if is_unconditional(traits_of(site.proposer, each), precision)]
        decision = by_cost(replace(site, candidates=kept)) if kept else None
        return decision and replace(decision, hope=None)

    return choose


def overruled(kept: Chooser, other: Chooser) -> Chooser:
    """Applies what `kept` does. Elsewhere it gives the reasons of `other`, whose rewrites the whole model refuted."""

    def choose(site: Site) -> Decision | None:
        if (decision := kept(site)) or site.tidies:
            return decision
        decision = other(site)
        if decision and decision.change:
            return Decision(
                "no-gain-in-model", f"{decision.message}, but the whole model gains nothing", decision.candidate
            )
        return decision and replace(decision, hope=None)

    return choose


def rules_for(engine: str, judge: Judge) -> Judge:
    """The rules of the engine that does the timing, if the target was left at its default."""
    if engine == "tensorrt-rtx" and judge.target.name == "tensorrt":
        return judge_for("tensorrt-rtx", judge.target.precision)
    return judge


@dataclass(frozen=True)
class Subject:
    """The model to tune: how to rewrite it, the target's judge, and the shapes that it will run at."""

    rewrite: Rewrite
    judge: Judge
    shapes: Shapes | None

    def contender(self, name: str, chooser: MakeChooser) -> Contender:
        model, outcome = self.rewrite(chooser())
        steps = [(step.pass_name, step.site, step.params) for step in outcome.steps]
        key = digest((fingerprint(model), steps, shape_sets(model, self.shapes)))
        precision = self.judge.target.precision
        is_free = all(is_unconditional(traits, precision) for traits in outcome.traits)
        needs_repairs = any(traits.required or traits.prevents_overflow for traits in outcome.traits)
        return Contender(name, chooser, model, key, not steps, is_free, needs_repairs)

    def originals(self) -> list[Contender]:
        """The model as it is, unless it needs repairs; and the model with those and the cleanup."""
        repaired = self.contender(ORIGINAL, lambda: _repaired(self.judge))
        if repaired.needs_repairs or repaired.is_unchanged:
            return [repaired]
        return [self.contender(ORIGINAL, lambda: _untouched), repaired]

    def by_rules(self, rules: Judge) -> Contender:
        return self.contender(f"{rules.target.name} rules", lambda: choosers.by_cost(rules))
