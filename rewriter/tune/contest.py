"""Whole models, one against the other. The original leads at first, and each challenger must beat the leader."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rewriter.engine.site import Chooser
from rewriter.errors import MeasureError
from rewriter.tune.cache import Timings, digest
from rewriter.tune.contenders import Contender, overruled
from rewriter.tune.trials import (
    FIRST_FAILED,
    FIRST_IS_WRONG,
    FOR_A_MODEL,
    UNFINISHED,
    Standing,
    Trial,
)

Duel = Callable[[str, Contender, Contender, bool], None]  # stores a trial under the key; the flag asks for new builds


@dataclass(frozen=True)
class Score:
    """`speedup` is over the original, as a geometric mean over the sets of shapes."""

    name: str
    usable: bool = False
    problem: str | None = None
    median_us: Sequence[float] = ()
    speedup: float = 1.0
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}" if self.problem else f"{self.name} {self.speedup:.2f}x{self.remark}"

    def to_dict(self) -> dict[str, Any]:
        if self.problem:
            return {"name": self.name, "usable": self.usable, "problem": self.problem}
        return {"name": self.name, "usable": self.usable, "median_us": list(self.median_us), "speedup": self.speedup}


class Contest:
    """`originals` are the forms of the original to begin with; the second stands in if the first does not build."""

    def __init__(self, timings: Timings, originals: Sequence[Contender]) -> None:
        self._timings, self._originals = timings, list(originals)
        self.leader = self._originals.pop(0)
        self.scores = [Score(self.leader.name)]
        self._leading = self.scores[0]
        self.is_confirmed = True
        self.is_timed = True  # whether the leader has been timed, if it was challenged
        self.build_seconds = 0.0  # of the last challenger

    def challenge(self, challenger: Contender, duel: Duel | None, is_presumed: bool) -> None:
        """A challenger that `is_presumed` to be good takes the lead unless a timing speaks against it."""
        if challenger.key == self.leader.key:
            self._score(challenger, replace(self._leading, name=challenger.name), not challenger.is_unchanged)
            return
        trials = self._trials(challenger, duel)
        failure = next((trial for trial in trials if trial.problem), None)
        timed = [trial for trial in trials if trial.times]
        if failure and failure.problem == FIRST_FAILED:
            self._replace_the_original(failure)
            self.challenge(challenger, duel, is_presumed)
        elif failure and failure.problem == FIRST_IS_WRONG:
            problem = f"the engine of the {self.leader.name} model gives wrong outputs, and this one's right ones"
            self._score(challenger, Score(challenger.name, problem=problem), leads=True)
        elif failure:
            self._score(challenger, Score(challenger.name, problem=failure.detail), leads=False)
        elif timed:
            self._decide(challenger, timed, is_presumed)
        else:
            self.is_confirmed, self.is_timed = False, self.is_timed and not is_presumed
            self._score(challenger, Score(challenger.name, problem="not timed"), leads=is_presumed)

    def chooser(self, tuned: Chooser) -> Chooser:
        """The leader's. If that is the original, the `tuned` one tells what became of each rewrite."""
        kept = self.leader.chooser()
        return overruled(kept, tuned) if self.leader.is_original else kept

    def to_dict(self) -> dict[str, Any]:
        contenders = [score.to_dict() for score in self.scores]
        return {"kept": self.leader.name, "contenders": contenders, "confirmed": self.is_confirmed}

    def __str__(self) -> str:
        return f"kept: {self.leader.name} ({'; '.join(map(str, self.scores[1:]))})"

    def _trials(self, challenger: Contender, duel: Duel | None) -> list[Trial]:
        key = digest((self.leader.key, challenger.key))
        if duel and not self._finished(key):
            duel(key, self.leader, challenger, False)
        trials = self._finished(key)
        if (
            duel
            and len(trials) == 1
            and trials[0].times
            and self._is_in_doubt(challenger, FOR_A_MODEL.standing(trials))
        ):
            duel(key, self.leader, challenger, True)
        return self._finished(key)

    def _finished(self, key: str) -> list[Trial]:
        return [trial for trial in self._timings.get(key) if trial.problem != UNFINISHED]

    def _need_not_gain(self, challenger: Contender) -> bool:
        return challenger.is_free and self.leader.is_original

    def _is_in_doubt(self, challenger: Contender, standing: Standing) -> bool:
        """Whether second builds could change who leads."""
        return standing is (Standing.SEEMS_SLOWER if self._need_not_gain(challenger) else Standing.SEEMS_FASTER)

    def _replace_the_original(self, failure: Trial) -> None:
        if not self._originals or not self.leader.is_original:
            what = f"the {self.leader.name} model cannot be timed, so nothing can be compared with it"
            raise MeasureError(f"{what}: {failure.detail}")
        self.leader = self._originals.pop(0)

    def _decide(self, challenger: Contender, trials: list[Trial], is_presumed: bool) -> None:
        standing = FOR_A_MODEL.standing(trials)
        gain = statistics.geometric_mean(times.speedup for trial in trials for times in trial.times)
        leads, remark = standing is Standing.FASTER, ""
        if self._need_not_gain(challenger):
            leads = standing not in (Standing.SLOWER, Standing.SEEMS_SLOWER)
        elif standing is Standing.SEEMS_FASTER:
            leads, remark, self.is_confirmed = is_presumed, ", which another build could undo", False
        elif gain > 1 and standing is Standing.EVEN:
            remark = f", which is not surely faster than the {self.leader.name} model"
        elif gain > 1 and not leads:
            remark = ", but slower at one set of shapes"
        if self.leader.is_original:
            self.scores[0] = replace(self.scores[0], median_us=[times.before_us for times in trials[0].times])
        self.build_seconds = trials[0].seconds
        median_us, speedup = [times.after_us for times in trials[0].times], self._leading.speedup * gain
        self._score(challenger, Score(challenger.name, median_us=median_us, speedup=speedup, remark=remark), leads)

    def _score(self, challenger: Contender, score: Score, leads: bool) -> None:
        self.scores.append(replace(score, usable=leads))
        if leads:
            self.leader, self._leading = challenger, score
