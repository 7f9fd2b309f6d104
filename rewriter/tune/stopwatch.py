"""Builds and times pairs of models until a deadline, and has each trial stored as soon as it is made."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rewriter.measure.bench import TOLERANCES
from rewriter.measure.jobs import Backend, Job, Timing
from rewriter.measure.statistics import ratio
from rewriter.tune.cache import Timings
from rewriter.tune.trials import BUILD_FAILED, FIRST_FAILED, FIRST_IS_WRONG, UNFINISHED, WRONG_NUMBERS, Times, Trial

LEVEL = 2  # of classic TensorRT's builder; its default of 3 takes about four times as long
_MORE_TIME = 1.25  # the factor that a build needs before it is tried again, once it has run out of time


def now() -> float:
    return time.monotonic()


def _trial(before: Timing, after: Timing, precision: str, seconds: float) -> Trial:
    if before.timed_out or after.timed_out:
        return Trial(seconds=seconds, problem=UNFINISHED)
    if before.error:
        return Trial(problem=FIRST_FAILED, detail=before.error)
    if after.error:
        return Trial(problem=BUILD_FAILED, detail=after.error)
    if (after.mismatch or 0) > TOLERANCES[precision]:
        return Trial(problem=WRONG_NUMBERS, detail=f"its engine is off by {after.mismatch:.2g}")
    times = []
    for index, samples in enumerate(zip(before.samples_us, after.samples_us, strict=True)):
        interval = ratio(*samples)
        figures = before.median(index), after.median(index), interval.low, interval.high
        times.append(Times(*(float(f"{figure:.5g}") for figure in figures)))
    return Trial(tuple(times), round(seconds, 1))


class Stopwatch:
    """Each file is built once: its engine stays beside it for later pairs."""

    def __init__(self, backend: Backend, timings: Timings) -> None:
        self._backend, self._timings = backend, timings
        self._built: set[Path] = set()
        self._stopped: set[str] = set()
        self._copies = 0

    @property
    def builds(self) -> int:
        return len(self._built)

    def has_built(self, path: Path) -> bool:
        return path in self._built

    def could_finish(self, key: str, deadline: float) -> bool:
        stopped = [trial.seconds for trial in self._timings.get(key) if trial.problem == UNFINISHED]
        return key not in self._stopped and deadline - now() > _MORE_TIME * max(stopped, default=0)

    def copy_of(self, path: Path) -> Path:
        """The same model, to be built again."""
        self._copies += 1
        return Path(shutil.copyfile(path, path.with_name(f"{path.stem}-{self._copies}.onnx")))

    def compare(self, key: str, job: Job, is_right: Callable[[Timing], bool] | None = None) -> Trial:
        """The job's two models. If their outputs differ, `is_right` is asked about each engine."""
        job = replace(job, level=LEVEL, keeps_engines=True)
        started = now()
        before = Timing() if job.models[0] in self._built else self._run(replace(job, models=job.models[:1]))[0]
        after = Timing()
        if not before.error:
            started = now()
            before, after = self._run(job)
        trial = _trial(before, after, job.precision, now() - started)
        if trial.problem == WRONG_NUMBERS and is_right:
            before, after = self._run(replace(job, rounds=1, returns_data=True))
            if not after.error and is_right(after) and not is_right(before):
                trial = replace(trial, problem=FIRST_IS_WRONG)
        if trial.problem == UNFINISHED:
            self._stopped.add(key)
        self._timings.add(key, trial)
        return trial

    def _run(self, job: Job) -> list[Timing]:
        timings = self._backend.run(job)
        self._built.update(path for path, timing in zip(job.models, timings, strict=True) if not timing.error)
        return timings
