"""Lets the user's TensorRT choose: times the default rewrite, then single blocks, and confirms on the whole model."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewriter.config.tolerances import Tolerances
from rewriter.engine import choosers
from rewriter.engine.site import Chooser
from rewriter.files import PathLike
from rewriter.graph.inputs import real_inputs
from rewriter.graph.model import Model
from rewriter.graph.save import save
from rewriter.graph.tensors import numpy_type
from rewriter.measure.backends import open_backend
from rewriter.measure.bench import TOLERANCES, make_job
from rewriter.measure.jobs import Backend, Job, Timing
from rewriter.measure.progress import counting
from rewriter.text import counted
from rewriter.tune import stopwatch
from rewriter.tune.agenda import Item
from rewriter.tune.cache import Cache, Setting, Timings
from rewriter.tune.contenders import TUNED, Contender, Subject, rules_for
from rewriter.tune.contest import Contest
from rewriter.tune.search import Search
from rewriter.tune.stopwatch import Stopwatch
from rewriter.tune.timed_judge import TimedJudge
from rewriter.tune.trials import MAY_PASS

if TYPE_CHECKING:
    from tqdm import tqdm

# Shares of the budget.
_MOST_FOR_THE_DEFAULT = 0.75  # if the original and the default rewrite take longer, blocks get the rest
_LEAST_TO_CONFIRM, _MOST_TO_CONFIRM = 0.1, 0.4
_TO_FINISH = 0.02  # for ending the workers and removing the engines
# In builds as long as the default rewrite's. There are up to three, but of layers that were built before.
_BUILDS_TO_CONFIRM = 1.5
_GRACE = 0.25  # the share of the time to confirm in, which a block that is late may take


@dataclass(frozen=True)
class Tuning:
    """How long to tune for, and how to build and feed the engines."""

    budget: float
    cache: PathLike | None
    progress: bool
    inputs: Any
    plugins: Sequence[str]
    trtexec: Sequence[str] | None


def _is_right(model: Model, precision: str, timing: Timing) -> bool:
    """Whether an engine gave what ONNX Runtime gives for the model as it was read."""
    from rewriter.verify.engine_outputs import compare_engine
    from rewriter.verify.models import EQUIVALENT
    from rewriter.verify.original import Original

    types = {name: numpy_type(info.dtype) for name, info in real_inputs(model).items()}
    feed = {name: array.astype(types[name]) for name, array in timing.inputs.items()}
    comparison = compare_engine(Original(model), [feed], [timing.outputs], TOLERANCES[precision], Tolerances())
    return comparison.outcome == EQUIVALENT


class _Tuner:
    def __init__(self, subject: Subject, backend: Backend, timings: Timings, job: Job, folder: Path, bar: tqdm) -> None:
        self._subject, self._backend, self._timings, self._job = subject, backend, timings, job
        self._folder, self._bar = folder, bar
        self._rules = rules_for(backend.identity["engine"], subject.judge)
        self._watch = Stopwatch(backend, timings)
        self._search = Search(self._watch, timings, self._survey, job, folder)

    def _chooser(self) -> Chooser:
        return choosers.by_cost(TimedJudge(self._rules, self._timings))

    def _survey(self) -> list[Item]:
        judge = TimedJudge(self._rules, self._timings)
        model, _ = self._subject.rewrite(choosers.by_cost(judge))
        return judge.agenda.worth_timing(self._rules.estimate_us(model))

    def _show(self, doing: str) -> None:
        self._bar.n = len(self._search.timed)
        self._bar.total = len(self._search.timed.union(item.block.key for item in self._search.waiting))
        self._bar.set_description_str(f"tuning, now {doing}; blocks")

    def _path(self, contender: Contender) -> Path:
        return self._folder / f"{contender.key}.onnx"

    def _file(self, contender: Contender) -> Path:
        path = self._path(contender)
        if not path.exists():
            save(contender.model, path)
        return path

    def _duel(self, deadline: float, key: str, leader: Contender, challenger: Contender, is_second: bool) -> None:
        if not self._watch.could_finish(key, deadline):
            return
        self._show(f"the whole model ({challenger.name})")
        paths = self._file(leader), self._file(challenger)
        job = replace(self._job, models=tuple(map(self._watch.copy_of, paths)) if is_second else paths)
        self._watch.compare(key, replace(job, deadline=deadline), partial(_is_right, leader.model, job.precision))

    def _seconds_to_confirm(self, contest: Contest, budget: float) -> float:
        if not contest.is_timed:
            return 0
        builds = _BUILDS_TO_CONFIRM + (not self._watch.has_built(self._path(contest.leader)))
        seconds = builds * contest.build_seconds if contest.build_seconds else budget
        return min(max(seconds, _LEAST_TO_CONFIRM * budget), _MOST_TO_CONFIRM * budget)

    def run(self, contest: Contest, started: float, budget: float) -> Chooser:
        end = started + (1 - _TO_FINISH) * budget
        for rules in dict.fromkeys((self._subject.judge, self._rules)):
            duel = partial(self._duel, started + _MOST_FOR_THE_DEFAULT * budget)
            contest.challenge(self._subject.by_rules(rules), duel, is_presumed=rules is self._subject.judge)
        reserve = self._seconds_to_confirm(contest, budget)
        until = end - reserve
        self._search.run(self._backend.workers, until, until + _GRACE * reserve, partial(self._show, "single rewrites"))
        duel = partial(self._duel, end)
        contest.challenge(self._subject.contender(TUNED, self._chooser), duel if contest.is_timed else None, False)
        return contest.chooser(self._chooser())

    def section(self, contest: Contest, seconds: float) -> dict[str, Any]:
        timed, left, builds = len(self._search.timed), len(self._search.waiting), self._watch.builds
        spent = f"{counted(timed, 'block')} timed, with {counted(builds, 'build')} in {seconds:.0f} s"
        clauses = [str(contest), spent]
        if not contest.is_timed:
            clauses.append("the whole models need a larger --tune-budget, so the result is not confirmed")
        elif not contest.is_confirmed:
            clauses.append("the budget ended before all gains were confirmed")
        if left:
            clauses.append(f"the budget left {counted(left, 'block')} to the cost model")
        if left or not contest.is_confirmed:
            clauses.append("another run goes on from here")
        return {
            "backend": self._backend.identity,
            **contest.to_dict(),
            "seconds": seconds,
            "builds": builds,
            "timed": timed,
            "left": left,
            "message": "; ".join(clauses),
        }


def tuned(subject: Subject, tuning: Tuning) -> tuple[Chooser, dict[str, Any]]:
    """The chooser that gives the fastest model, and the report's section on how it was found."""
    started, target, cache = stopwatch.now(), subject.judge.target, Cache(tuning.cache)
    with tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True) as name:
        folder, originals = Path(name), subject.originals()
        models = [originals[0].model]
        job, _ = make_job(
            models, folder, subject.shapes, target.precision, tuning.inputs, tuning.plugins, tuning.trtexec
        )
        with open_backend(tuning.trtexec) as backend, counting("tuning; blocks", 0, tuning.progress) as bar:
            cache.open_to_add()
            setting = Setting.of(backend.identity, target.name, target.precision, tuning.trtexec)
            timings = Timings(cache, setting, tuning.trtexec)
            timings.forget(*MAY_PASS)
            tuner, contest = _Tuner(subject, backend, timings, job, folder, bar), Contest(timings, originals)
            chooser = tuner.run(contest, started, tuning.budget)
    return chooser, tuner.section(contest, stopwatch.now() - started)
