"""What timing two models against each other gave, and how much that proves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

BUILD_FAILED, WRONG_NUMBERS = "build-failed", "wrong-numbers"  # of the second model
FIRST_FAILED, FIRST_IS_WRONG = "first-failed", "first-is-wrong"
UNFINISHED = "unfinished"
MAY_PASS = (BUILD_FAILED, FIRST_FAILED)  # as when the GPU was full, so a later run tries again
_LEAST_LOSS = 0.01  # at one of several sets of shapes


class Times(NamedTuple):
    """The medians at one set of shapes, and the 95% interval of their ratio."""

    before_us: float
    after_us: float
    low: float
    high: float

    @property
    def speedup(self) -> float:
        return self.before_us / self.after_us


@dataclass(frozen=True)
class Trial:
    """One build of each model. `seconds` is what the second one's took, or how long one ran before it was stopped."""

    times: tuple[Times, ...] = ()
    seconds: float = 0
    problem: str = ""
    detail: str = ""


class Standing(Enum):
    FASTER = auto()
    SLOWER = auto()
    EVEN = auto()
    SEEMS_FASTER = auto()  # by no more than two builds of one file can differ
    SEEMS_SLOWER = auto()

    @property
    def is_settled(self) -> bool:
        return self not in (Standing.SEEMS_FASTER, Standing.SEEMS_SLOWER)


class Bar(NamedTuple):
    """A difference below `least` never counts, and one below `sure` only if second builds show it too."""

    least: float
    sure: float

    def standing(self, trials: Sequence[Trial]) -> Standing:
        """Of the second model, from trials that have times."""
        by_shape = [self._at_one_shape(times) for times in zip(*(trial.times for trial in trials), strict=False)]
        if any(_loses_beside_a_gain(trial) for trial in trials):
            return Standing.SLOWER
        order = Standing.SLOWER, Standing.SEEMS_SLOWER, Standing.FASTER, Standing.SEEMS_FASTER, Standing.EVEN
        return min(by_shape, key=order.index)

    def _at_one_shape(self, builds: Sequence[Times]) -> Standing:
        """Each build of one model must beat each of the other, by `least` more than its own builds differ."""
        before, after = [times.before_us for times in builds], [times.after_us for times in builds]
        spread = max(max(before) / min(before), max(after) / min(after))
        needed = min(spread + self.least, 1 + self.sure)
        gain = min(min(before) / max(after), *(times.low for times in builds))
        loss = min(min(after) / max(before), *(1 / times.high for times in builds))
        is_proven = len(builds) > 1 or max(gain, loss) > 1 + self.sure
        if gain > needed:
            return Standing.FASTER if is_proven else Standing.SEEMS_FASTER
        if loss > needed:
            return Standing.SLOWER if is_proven else Standing.SEEMS_SLOWER
        return Standing.EVEN


def _loses_beside_a_gain(trial: Trial) -> bool:
    """No gain at one set of shapes makes up for even a small loss at another."""
    speedups = [times.speedup for times in trial.times]
    return min(speedups) < 1 - _LEAST_LOSS and max(speedups) > 1


# Two builds of one file have differed by 10% for a model, and by 30% for one layer.
FOR_A_MODEL, FOR_A_BLOCK = Bar(least=0.02, sure=0.1), Bar(least=0.03, sure=0.3)
