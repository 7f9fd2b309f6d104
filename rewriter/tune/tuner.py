"""Lets the user's TensorRT choose: times the candidates, then confirms on the whole model."""

from __future__ import annotations

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rewriter.engine import choosers, driver
from rewriter.engine.site import Chooser, Decision, Site
from rewriter.errors import InputError, MeasureError
from rewriter.files import PathLike
from rewriter.graph.freeze import fold_shape_arithmetic
from rewriter.graph.inputs import Shapes
from rewriter.graph.load import reload
from rewriter.graph.model import Model
from rewriter.graph.sampling import assume
from rewriter.graph.save import save
from rewriter.measure.backends import open_backend
from rewriter.measure.bench import make_job
from rewriter.measure.jobs import Backend, Job
from rewriter.measure.progress import counting
from rewriter.pass_api.contract import Context, Pass
from rewriter.targets.base import Judge
from rewriter.targets.catalog import judge_for
from rewriter.text import counted
from rewriter.tune.batches import Batch
from rewriter.tune.cache import Cache, Trial
from rewriter.tune.contest import Score, score, winner
from rewriter.tune.sites import Place, SiteChooser, unconditional

_SITES_SHARE = 0.6  # of the budget; the rest is for the whole models
_LEAST_BUILD_SECONDS = 60.0  # a site's build is given the whole budget, and at least this long
_Rewrite = Callable[[Chooser], tuple[Model, driver.Outcome]]


@dataclass(frozen=True)
class Tuning:
    """How long to tune for, and how to build and feed the engines."""

    budget: float
    cache: PathLike | None
    progress: bool
    shapes: Shapes | None
    static: bool
    inputs: Any
    plugins: Sequence[str]
    trtexec: Sequence[str] | None


class _Search:
    """Times candidates until none is left, or the next job would end after the deadline."""

    def __init__(self, backend: Backend, cache: Cache, rules: Judge, tuning: Tuning, started: float) -> None:
        self._backend, self._cache, self._rules, self._tuning = backend, cache, rules, tuning
        self._deadline = started + tuning.budget * _SITES_SHARE
        self._seconds_per_build: list[float] = []
        self._refuted: set[Place] = set()
        self.timed = self.left = 0

    def chooser(self) -> SiteChooser:
        return SiteChooser(self._cache, self._rules, self._refuted)

    def run(self, rewrite: _Rewrite) -> None:
        """A new choice can reveal new sites, so the model is rewritten again after each series of jobs."""
        pool = ThreadPoolExecutor(self._backend.workers)
        try:
            with counting("timing candidates", 0, self._tuning.progress) as bar:
                while True:
                    chooser = self.chooser()
                    rewrite(chooser)
                    self.left = len(chooser.queue)
                    bar.total, timed_before = self.timed + self.left, self.timed
                    for job in as_completed([pool.submit(self._measure, batch) for batch in chooser.queue.batches()]):
                        self._cache.update(job.result())
                        self.timed += len(job.result())
                        bar.update(len(job.result()))
                    if self.timed == timed_before and chooser.losers <= self._refuted:
                        return
                    self._refuted |= chooser.losers
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _measure(self, batch: Batch) -> dict[str, Trial]:
        """Nothing, if there is no time for it."""
        builds, started = len(batch.cutouts) + 1, time.monotonic()
        usual = statistics.median_low(self._seconds_per_build or [0.0])
        if started + builds * usual >= self._deadline:
            return {}
        limit = max(self._tuning.budget, _LEAST_BUILD_SECONDS)
        trials = batch.measure(self._backend, self._rules.target.precision, limit)
        self._seconds_per_build.append((time.monotonic() - started) / builds)
        return trials


def _only_unconditional(judge: Judge) -> Chooser:
    """Gives the model that all others must beat: the original, repaired if TensorRT would refuse it."""
    by_cost = choosers.by_cost(judge)
    return lambda site: by_cost(replace(site, candidates=kept)) if (kept := unconditional(site)) else None


def _overruled(choose: Chooser) -> Chooser:
    """Applies only what is unconditional, and keeps the reasons that `choose` gives against a site."""

    def decline(site: Site) -> Decision | None:
        decision = choose(site)
        if decision is None or decision.change is None or decision.candidate in unconditional(site):
            return decision
        message = f"{decision.message}, but the whole model gains nothing"
        return Decision("no-gain-in-model", message, decision.candidate)

    return decline


def _choices(outcome: driver.Outcome) -> str:
    return repr([(step.pass_name, step.site, step.params) for step in outcome.steps])


def _confirm(
    backend: Backend,
    job: Job,
    original: driver.Outcome,
    contenders: Mapping[str, Chooser],
    rewrite: _Rewrite,
    folder: Path,
) -> list[Score]:
    """Times the original, which is the job's model, against every distinct result of the contenders."""
    files = {_choices(original): job.models[0]}
    results = {"original": _choices(original)}
    for name, choose in contenders.items():
        model, outcome = rewrite(choose)
        choices = results[name] = _choices(outcome)
        if choices not in files:
            files[choices] = folder / f"contender{len(files)}.onnx"
            save(model, files[choices])
    timings = dict(zip(files, backend.run(replace(job, models=tuple(files.values()))), strict=True))
    baseline = timings[results["original"]]
    if baseline.error:
        raise MeasureError(f"the original model cannot be timed, so nothing can be compared with it: {baseline.error}")
    return [score(name, baseline, timings[choices], job.precision) for name, choices in results.items()]


def _open_cache(backend: Backend, precision: str, tuning: Tuning) -> Cache:
    setting = {key: backend.identity[key] for key in ("gpu", "engine", "version")}
    return Cache(tuning.cache, {**setting, "precision": precision, "command": " ".join(tuning.trtexec or ())})


def _rules_for(backend: Backend, judge: Judge) -> Judge:
    """The rules of the engine that does the timing, if the target was left at its default."""
    if backend.identity["engine"] == "tensorrt-rtx" and judge.target.name == "tensorrt":
        return judge_for("tensorrt-rtx", judge.target.precision)
    return judge


def _section(backend: Backend, scores: list[Score], search: _Search, seconds: float) -> dict[str, Any]:
    kept, figures = winner(scores).name, ", ".join(map(str, scores[1:]))
    message = f"kept: {kept} ({figures}); timed {counted(search.timed, 'candidate')} in {seconds:.0f} s"
    if search.left:
        message += f"; the budget left {search.left} to the rules, and another run goes on with them"
    return {
        "backend": backend.identity,
        "kept": kept,
        "contenders": [each.to_dict() for each in scores],
        "seconds": seconds,
        "timed": search.timed,
        "message": message,
    }


def tuned(
    model: Model, passes: Mapping[str, Pass], context: Context, judge: Judge, tuning: Tuning
) -> tuple[Chooser, dict[str, Any]]:
    """The chooser that gives the fastest model, and the report's section on how it was found."""
    if not (isinstance(tuning.budget, int | float) and 0 < tuning.budget < math.inf):
        raise InputError(f"--tune-budget must be a positive number of seconds, not {tuning.budget!r}")
    started, precision = time.monotonic(), context.target.precision

    def rewrite(choose: Chooser) -> tuple[Model, driver.Outcome]:
        copy = reload(model)
        assume(copy, tuning.shapes, tuning.static)
        if tuning.static:
            fold_shape_arithmetic(copy)
        return copy, driver.run(copy, passes, context, choose)

    with tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        original, repairs = rewrite(_only_unconditional(judge))
        job, _ = make_job([original], folder, tuning.shapes, precision, tuning.inputs, tuning.plugins, tuning.trtexec)
        with open_backend(tuning.trtexec) as backend:
            rules = _rules_for(backend, judge)
            search = _Search(backend, _open_cache(backend, precision, tuning), rules, tuning, started)
            search.run(rewrite)
            contenders = {f"{each.target.name} rules": choosers.by_cost(each) for each in (judge, rules)}
            contenders["tuned"] = search.chooser()
            scores = _confirm(backend, replace(job, progress=tuning.progress), repairs, contenders, rewrite, folder)
    section = _section(backend, scores, search, time.monotonic() - started)
    return contenders.get(section["kept"]) or _overruled(contenders["tuned"]), section
