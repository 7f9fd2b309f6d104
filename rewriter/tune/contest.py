"""The last step of tuning: whole models against the original."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any

from rewriter.measure.bench import TOLERANCES
from rewriter.measure.jobs import Timing
from rewriter.measure.statistics import ratio
from rewriter.tune.sites import NOISE


@dataclass(frozen=True)
class Score:
    """A whole model is usable if it is right, wins by more than the noise at some shape, and loses at none."""

    name: str
    usable: bool = False
    problem: str | None = None
    median_us: list[float] = field(default_factory=list)
    speedup: float = 0.0  # the geometric mean over the sets of shapes

    def __str__(self) -> str:
        return f"{self.name} {self.problem}" if self.problem else f"{self.name} {self.speedup:.2f}x"

    def to_dict(self) -> dict[str, Any]:
        if self.problem:
            return {"name": self.name, "usable": False, "problem": self.problem}
        return {"name": self.name, "usable": self.usable, "median_us": self.median_us, "speedup": self.speedup}


def score(name: str, original: Timing, timing: Timing, precision: str) -> Score:
    if timing.error:
        return Score(name, problem=timing.error)
    if (timing.mismatch or 0) > TOLERANCES[precision]:
        return Score(name, problem=f"its engine is off by {timing.mismatch:.2g}")
    ratios = [ratio(before, after) for before, after in zip(original.samples_us, timing.samples_us, strict=True)]
    wins = any(each.low > 1 + NOISE for each in ratios)
    loses = any(each.high < 1 or each.value < 1 - NOISE for each in ratios)
    return Score(
        name,
        usable=wins and not loses,
        median_us=[statistics.median(samples) for samples in timing.samples_us],
        speedup=statistics.geometric_mean(each.value for each in ratios),
    )


def winner(scores: list[Score]) -> Score:
    """The fastest usable model, and of equal ones the last. Without one, the first, which is the original."""
    usable = [each for each in scores if each.usable]
    return max(reversed(usable), key=lambda each: each.speedup, default=scores[0])
