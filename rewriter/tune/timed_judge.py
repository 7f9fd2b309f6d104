"""The judge that goes by timings where there are some, and by the cost model elsewhere."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from rewriter.graph.change import Change
from rewriter.graph.inputs import A_LARGE_BATCH
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.sampling import at_other_shapes
from rewriter.graph.traits import Traits
from rewriter.targets.base import Judge, Verdict
from rewriter.tune.agenda import Agenda, is_hopeless
from rewriter.tune.blocks import Block, with_real_neighbours
from rewriter.tune.cache import Timings
from rewriter.tune.trials import BUILD_FAILED, FIRST_FAILED, FOR_A_BLOCK, WRONG_NUMBERS, Standing, Times, Trial

FASTER, NO_FASTER = "timed-faster", "timed-no-faster"


def is_unconditional(traits: Traits, precision: str) -> bool:
    """Whether a rewrite is applied whatever the times say: it repairs a build or an overflow, or is free."""
    return traits.required or traits.neutral or traits.tidies or (traits.prevents_overflow and precision != "tf32")


@dataclass(frozen=True)
class _Evidence:
    block: Block
    trials: list[Trial]

    @property
    def timed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.times]

    @property
    def standing(self) -> Standing | None:
        return FOR_A_BLOCK.standing(self.timed) if self.timed else None

    @property
    def times(self) -> Times:
        """Of the builds that show the smaller difference."""
        return min((trial.times[0] for trial in self.timed), key=lambda times: abs(times.before_us - times.after_us))

    def problem(self, *codes: str) -> Trial | None:
        return next((trial for trial in self.trials if trial.problem in codes), None)

    @property
    def can_be_timed(self) -> bool:
        return self.block.is_sized and not self.problem(BUILD_FAILED, WRONG_NUMBERS, FIRST_FAILED)

    def __str__(self) -> str:
        twice = ", with two builds of each" if len(self.timed) > 1 else ""
        return f"timed {self.times.before_us:.1f} us before and {self.times.after_us:.1f} us after{twice}"


def _accepted(estimate: Verdict, message: str, timed_us: float) -> Verdict:
    """At its site it outranks all that is only estimated. Against other passes' estimates, its own still stands."""
    gain_us = estimate.gain_us if estimate.pays else timed_us
    figures = replace(estimate, gain_us=gain_us, timed_us=timed_us, rank=(math.inf, timed_us))
    return replace(figures, pays=True, code=FASTER, message=message, hope=0, is_harmless=False)


def _declined(verdict: Verdict, code: str, message: str, gain_us: float = 0) -> Verdict:
    return replace(verdict, pays=False, code=code, message=message, gain_us=gain_us, rank=(gain_us,))


class TimedJudge(Judge):
    """For one rewriting. `agenda` collects what is left to time, and `used` the blocks that timings have decided."""

    def __init__(self, rules: Judge, timings: Timings) -> None:
        super().__init__(rules.target)
        self._rules, self._timings = rules, timings
        self.is_local = rules.is_local
        self.agenda = Agenda()
        self.used: set[str] = set()

    def _is_for_timing(self, change: Change, estimate: Verdict) -> bool:
        return not is_unconditional(change.traits, self.target.precision) and not is_hopeless(change, estimate)

    def needs_weights(self, sketch: Change) -> bool:
        return self._is_for_timing(sketch, self._rules.weigh(sketch))

    def weigh(self, change: Change) -> Verdict:
        estimate = self._rules.weigh(change)
        if change.is_sketch or not self._is_for_timing(change, estimate):
            return estimate
        evidence = self._evidence(change)
        verdict = self._verdict(evidence, estimate)
        if verdict.code == FASTER and not estimate.pays:
            verdict = self._at_other_shapes(change, verdict, estimate)
        if verdict.code != estimate.code:
            self.used.add(evidence.block.key)
        self.agenda.note(change, estimate, verdict)
        self._ask(evidence, change, estimate)
        return verdict

    def _evidence(self, change: Change) -> _Evidence:
        block = Block(change)
        listed = self._timings.listed(*with_real_neighbours(change)) if self._timings.has_lists else []
        trials = self._timings.get(block.key)
        is_enough = listed and FOR_A_BLOCK.standing(listed).is_settled and not trials
        return _Evidence(block, listed if is_enough else trials)

    def _ask(self, evidence: _Evidence, change: Change, estimate: Verdict) -> None:
        """Second builds are spent only where they could overrule the estimate."""
        if not evidence.can_be_timed:
            return
        if evidence.standing is None:
            self.agenda.add(evidence.block, change, estimate)
        elif evidence.standing is (Standing.SEEMS_SLOWER if estimate.pays else Standing.SEEMS_FASTER):
            self.agenda.add(evidence.block, change, estimate, abs(evidence.times.before_us - evidence.times.after_us))

    def _verdict(self, evidence: _Evidence, estimate: Verdict) -> Verdict:
        if failure := evidence.problem(BUILD_FAILED, WRONG_NUMBERS):
            return replace(_declined(estimate, failure.problem, failure.detail), hope=0, is_harmless=False)
        standing = evidence.standing
        if standing is None:
            failure = evidence.problem(FIRST_FAILED)
            why = f"not timed, as its block does not build alone: {failure.detail}" if failure else "not timed"
            return replace(estimate, message=f"{why}; {estimate.message}")
        gain = evidence.times.before_us - evidence.times.after_us
        if standing is Standing.FASTER or (estimate.pays and gain > 0):
            return _accepted(estimate, str(evidence), gain)
        if standing is Standing.SLOWER or standing is Standing.EVEN or (gain < 0 and not estimate.pays):
            return _declined(estimate, NO_FASTER, str(evidence), min(gain, 0))
        return replace(estimate, message=f"{evidence}, which another build could undo; {estimate.message}")

    def _at_other_shapes(self, change: Change, verdict: Verdict, estimate: Verdict) -> Verdict:
        """Where the timings overrule the estimate, they must do so at every set of shapes.

        A batch that the user did not give is timed only if the rewrite is estimated to lose somewhere.
        """
        others = {}
        for words, resampled in at_other_shapes(change):
            if words == A_LARGE_BATCH and estimate.code != "loses-at-a-shape":
                continue
            other = others[words] = self._evidence(resampled)
            if other.standing is None and other.can_be_timed:
                self.agenda.add(other.block, change, estimate, verdict.timed_us)
        for words, other in others.items():
            if other.standing is None:
                return replace(estimate, message=f"{verdict.message}, but not at {words}")
            if other.standing in (Standing.SLOWER, Standing.SEEMS_SLOWER):
                return _declined(estimate, "loses-at-a-shape", f"it loses at {words}: {other}")
        return verdict

    def together(self, end: Change, members: Sequence[Change]) -> Verdict:
        return self._rules.together(end, members)

    def burden(self, model: Model) -> tuple[float, ...]:
        return self._rules.burden(model)

    def rules_out(self, scope: Scope, nodes: Collection[Node], traits: Traits) -> Verdict | None:
        return self._rules.rules_out(scope, nodes, traits)
