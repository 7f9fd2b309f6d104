"""Times blocks, the most promising first, for as long as there is time."""

from __future__ import annotations

import hashlib
import statistics
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from rewriter.measure.jobs import Job
from rewriter.tune import stopwatch
from rewriter.tune.agenda import Item, in_order
from rewriter.tune.cache import Timings
from rewriter.tune.stopwatch import Stopwatch
from rewriter.tune.trials import UNFINISHED, Trial

_ROUNDS = 9


def _bears_out(item: Item, trial: Trial) -> bool:
    return bool(trial.times) and (trial.times[0].speedup > 1) == item.estimate.pays


class Search:
    """`survey` rewrites the model with the timings so far, and gives what is then worth timing.

    `job` has the precision and the plugins of all builds.
    """

    def __init__(
        self, watch: Stopwatch, timings: Timings, survey: Callable[[], list[Item]], job: Job, folder: Path
    ) -> None:
        self._watch, self._timings, self._survey, self._folder = watch, timings, survey, folder
        self._job = Job((), (), job.precision, rounds=_ROUNDS, plugins=job.plugins)
        self._seconds_per_effort: list[float] = []
        self._unsurprising: Counter[Hashable] = Counter()
        self.timed: set[str] = set()
        self.waiting: list[Item] = []
        self._survey_seconds = 0.0
        self._look_again()

    def _look_again(self) -> None:
        started = stopwatch.now()
        self.waiting = self._survey()
        self._survey_seconds = stopwatch.now() - started

    def run(self, workers: int, until: float, deadline: float, show: Callable[[], None]) -> None:
        """No block is begun that is expected to end after `until`, and one that takes up to `deadline` is stopped."""
        pool = ThreadPoolExecutor(workers)
        each = pool.map if workers > 1 else map  # in this thread, an interrupt cannot pass for a failed build
        try:
            while due := self._due(until, deadline)[:workers]:
                show()
                jobs = [self._job_for(item, deadline) for item in due]
                trials = list(each(self._compare, due, jobs))
                self._learn(due, trials)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _due(self, until: float, deadline: float) -> list[Item]:
        usual = statistics.median(self._seconds_per_effort or [0.0])
        left = until - stopwatch.now() - 2 * self._survey_seconds  # the next survey, and writing the tuned model
        fitting = (item for item in self.waiting if usual * item.block.effort < left)
        return in_order(
            [item for item in fitting if self._watch.could_finish(item.block.key, deadline)], self._unsurprising
        )

    def _file(self, model: ModelProto) -> Path:
        """The alternatives of one place get the same file for its original, and so share its engine."""
        content = model.SerializeToString()
        path = self._folder / f"{hashlib.sha256(content).hexdigest()[:20]}.onnx"
        if not path.exists():
            path.write_bytes(content)
        return path

    def _job_for(self, item: Item, deadline: float) -> Job:
        """Second builds start from an empty timing cache, or they would repeat the first ones' luck with kernels."""
        key = item.block.key
        models = [item.block.model(after) for after in (False, True)]
        paths = tuple(map(self._file, models))
        job = replace(self._job, models=paths, shapes=({},), in_fp16=item.block.in_fp16(models[0]), deadline=deadline)
        if not any(trial.times for trial in self._timings.get(key)):
            return job
        return replace(job, models=tuple(map(self._watch.copy_of, paths)), timing_cache=self._folder / f"{key}.cache")

    def _compare(self, item: Item, job: Job) -> Trial:
        started = stopwatch.now()
        trial = self._watch.compare(item.block.key, job)
        self._seconds_per_effort.append((stopwatch.now() - started) / item.block.effort)
        return trial

    def _learn(self, items: list[Item], trials: list[Trial]) -> None:
        """A timing that changes a choice can reveal new places, so the model is then surveyed again."""
        self.timed.update(
            item.block.key for item, trial in zip(items, trials, strict=True) if trial.problem != UNFINISHED
        )
        expected = [item for item, trial in zip(items, trials, strict=True) if _bears_out(item, trial)]
        self._unsurprising.update(item.kind for item in expected)
        if all(item in expected and not item.estimate.pays and item.shown_us is None for item in items):
            self.waiting = [item for item in self.waiting if item not in items]
        else:
            self._look_again()
