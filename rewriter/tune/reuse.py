"""A run without tuning that is given a tuning cache: it goes by the timings that hold for it, and builds nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rewriter.config.choices import release
from rewriter.engine import choosers
from rewriter.engine.site import Chooser
from rewriter.errors import InputError, MeasureError
from rewriter.files import PathLike
from rewriter.measure.backends import open_backend
from rewriter.pass_api.target import Target
from rewriter.text import counted, first_few
from rewriter.tune.cache import Cache, Setting, Timings
from rewriter.tune.contenders import TUNED, Subject, rules_for
from rewriter.tune.contest import Contest
from rewriter.tune.timed_judge import TimedJudge
from rewriter.tune.trials import FIRST_FAILED


@dataclass(frozen=True)
class Reuse:
    """The chooser and the report's section if timings were used, and notes on those that were not."""

    notes: list[str]
    chooser: Chooser | None = None
    section: dict[str, Any] | None = None


def _this_machine(trtexec: Sequence[str] | None) -> Mapping[str, str] | None:
    """None if it has no GPU or no TensorRT."""
    try:
        with open_backend(trtexec) as backend:
            return backend.identity
    except MeasureError:
        if trtexec is not None:
            raise
        return None


def _objection(setting: Setting, here: Setting | None, target: Target, version: str | None) -> str | None:
    """Why timings of this setting do not hold. Without a GPU, the flags alone say what the model is for."""
    if setting.precision != target.precision:
        return f"this run is for {target.precision}"
    if version and setting.target != "tensorrt-rtx":
        asked = release(version)[:2]
        if setting.version.split(" ")[0].split(".")[: len(asked)] != list(map(str, asked)):
            return f"--tensorrt-version is {version}"
    is_the_default = here is not None and target.name == "tensorrt"  # which stands for the installed engine
    if setting.target != target.name and not is_the_default:
        return f"--target is {target.name}"
    if here is None:
        return None
    if str(setting) != str(here):
        return f"this machine has {here.engine} {here.version} on {here.gpu}"
    return None if setting == here else "this run has another --trtexec command or --target"


def _holding(
    cache: Cache, here: Setting | None, target: Target, version: str | None
) -> tuple[Setting | None, list[str]]:
    """The setting whose timings to use, and a note on each other one."""
    objections = {setting: _objection(setting, here, target, version) for setting in cache.trials}
    notes = [f"the tuning cache's timings of {each} were not used, as {why}" for each, why in objections.items() if why]
    fitting = [setting for setting, why in objections.items() if not why]
    if here is not None:
        return None if _objection(here, here, target, version) else here, notes
    if cache.listed:
        number = counted(len(cache.listed), "timing")
        notes.append(f"{number} in the tuning cache were not used, as only the GPU that made them can recognize them")
    if len(fitting) > 1:
        names = first_few(list(map(str, fitting)))
        notes.append(f"the tuning cache's timings of {names} were not used, as there is no GPU here to tell which hold")
    return fitting[0] if len(fitting) == 1 else None, notes


def reused(subject: Subject, path: PathLike, trtexec: Sequence[str] | None, version: str | None) -> Reuse:
    if not os.path.exists(path):
        raise InputError(f"the tuning cache {os.fspath(path)} does not exist; give --tune to make it")
    cache, target, identity = Cache(path), subject.judge.target, _this_machine(trtexec)
    here = Setting.of(identity, target.name, target.precision, trtexec) if identity else None
    setting, notes = _holding(cache, here, target, version)
    if setting is None:
        return Reuse(notes or ["the tuning cache has no timings for this run, so the cost model decided"])
    timings, rules = Timings(cache, setting, trtexec), rules_for(setting.engine, subject.judge)
    timings.forget(FIRST_FAILED)
    judges: list[TimedJudge] = []

    def chooser() -> Chooser:
        judges.append(TimedJudge(rules, timings))
        return choosers.by_cost(judges[-1])

    contest = Contest(timings, subject.originals())
    for each in dict.fromkeys((subject.judge, rules)):
        contest.challenge(subject.by_rules(each), None, is_presumed=True)
    contest.challenge(subject.contender(TUNED, chooser), None, is_presumed=True)
    used, has_whole_times = len(judges[0].used), any(score.median_us for score in contest.scores)
    if not used and not has_whole_times:
        return Reuse([*notes, f"none of the tuning cache's timings of {setting} decides a block of this model"])
    message = f"used the cache's timings of {counted(used, 'block')}, from {setting}, in place of estimates; "
    message += str(contest) if contest.is_timed else "the whole model was not timed"
    backend = {"gpu": setting.gpu, "engine": setting.engine, "version": setting.version, "driver": "unknown"}
    section = {
        "backend": backend,
        **contest.to_dict(),
        "seconds": 0,
        "builds": 0,
        "timed": 0,
        "left": 0,
        "message": message,
    }
    return Reuse(notes, contest.chooser(chooser()), section)
