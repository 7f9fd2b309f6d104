"""Lets the user's TensorRT choose: times the candidates, then confirms on the whole model."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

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
from rewriter.measure.bench import TOLERANCES, make_job
from rewriter.measure.jobs import Backend, Job, Timing
from rewriter.measure.statistics import ratio
from rewriter.pass_api.contract import Context, Pass
from rewriter.targets.base import Judge
from rewriter.targets.catalog import judge_for
from rewriter.tune.cache import Cache, Trial
from rewriter.tune.sites import NOISE, Batch, SiteChooser

_SITES_SHARE = 0.6  # of the budget; the rest is for the whole models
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


def _time_sites(
    backend: Backend, cache: Cache, rules: Judge, rewrite: _Rewrite, folder: Path, deadline: float, progress: bool
) -> tuple[int, int]:
    """Returns how many candidates were timed and how many were left. A new choice can reveal new sites, so it loops."""

    def measure(batch: Batch) -> dict[str, Trial]:
        return batch.measure(backend, folder, rules.target.precision) if time.monotonic() < deadline else {}

    timed = left = 0
    pool = ThreadPoolExecutor(backend.workers)
    try:
        with tqdm(desc="tuning", unit=" candidates", disable=not progress, leave=False) as bar:
            while True:
                chooser = SiteChooser(cache, rules)
                rewrite(chooser)
                batches = chooser.batches()
                left = sum(len(batch.cutouts) for batch in batches)
                if not left or time.monotonic() >= deadline:
                    return timed, left
                bar.total = timed + left
                for future in as_completed([pool.submit(measure, batch) for batch in batches]):
                    cache.update(trials := future.result())
                    timed += len(trials)
                    bar.update(len(trials))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _assess(name: str, base: Timing, timing: Timing, precision: str) -> dict[str, Any]:
    """A contender is usable if it is right, wins by more than the noise at some shape, and loses at none."""
    if timing.error or (timing.mismatch or 0) > TOLERANCES[precision]:
        return {"name": name, "usable": False, "problem": timing.error or f"its engine is off by {timing.mismatch:.2g}"}
    ratios = [ratio(a, b) for a, b in zip(base.samples_us, timing.samples_us, strict=True)]
    return {
        "name": name,
        "usable": any(r.low > 1 + NOISE for r in ratios) and all(r.high >= 1 and r.value >= 1 - NOISE for r in ratios),
        "median_us": [timing.median(i) for i in range(len(ratios))],
        "speedup": math.prod(r.value for r in ratios) ** (1 / len(ratios)),
    }


def _confirm(
    backend: Backend, job: Job, contenders: Mapping[str, Chooser], rewrite: _Rewrite, folder: Path
) -> list[dict[str, Any]]:
    """Times the original, which is the job's model, against every distinct result of the contenders."""
    paths, places, known = list(job.models), {}, {"[]": 0}
    for name, choose in contenders.items():
        model, outcome = rewrite(choose)
        steps = repr([(step.pass_name, step.site, step.params) for step in outcome.steps])
        if steps not in known:
            known[steps] = len(paths)
            paths.append(folder / f"contender{len(paths)}.onnx")
            save(model, paths[-1])
        places[name] = known[steps]
    timings = backend.run(replace(job, models=tuple(paths)))
    if timings[0].error:
        raise MeasureError(
            f"the original model cannot be timed, so nothing can be compared with it: {timings[0].error}"
        )
    return [
        _assess(name, timings[0], timings[place], job.precision) for name, place in {"original": 0, **places}.items()
    ]


def _overruled(choose: Chooser) -> Chooser:
    """Applies nothing, and keeps the reasons that `choose` gives against a site."""

    def decline(site: Site) -> Decision | None:
        decision = choose(site)
        if decision is None or decision.change is None or decision.change.traits.required:
            return decision
        return Decision(
            "no-gain-in-model", f"{decision.message}, but the whole model gains nothing", decision.candidate
        )

    return decline


def tuned(
    model: Model,
    passes: Mapping[str, Pass],
    context: Context,
    judge: Judge,
    tuning: Tuning,
) -> tuple[Chooser, dict[str, Any]]:
    """The chooser that gives the fastest model, and the report's section on how it was found."""
    budget, shapes, static, trtexec = tuning.budget, tuning.shapes, tuning.static, tuning.trtexec
    if not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InputError(f"--tune-budget must be a positive number of seconds, not {budget!r}")
    started, target = time.monotonic(), context.target

    def rewrite(choose: Chooser) -> tuple[Model, driver.Outcome]:
        copy = reload(model)
        assume(copy, shapes, static)
        if static:
            fold_shape_arithmetic(copy)
        return copy, driver.run(copy, passes, context, choose)

    with tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        job = make_job(
            [rewrite(lambda site: None)[0]], folder, shapes, target.precision, tuning.inputs, tuning.plugins, trtexec
        )[0]
        with open_backend(trtexec) as backend:
            setting = {key: backend.identity[key] for key in ("gpu", "engine", "version")}
            cache = Cache(tuning.cache, {**setting, "precision": target.precision, "command": " ".join(trtexec or ())})
            own_rules = backend.identity["engine"] == "tensorrt-rtx" and target.name == "tensorrt"
            rules = judge_for("tensorrt-rtx", target.precision) if own_rules else judge
            timed, left = _time_sites(
                backend, cache, rules, rewrite, folder, started + budget * _SITES_SHARE, tuning.progress
            )
            contenders: dict[str, Chooser] = {
                f"{each.target.name} rules": choosers.by_cost(each) for each in (judge, rules)
            }
            contenders["tuned"] = SiteChooser(cache, rules)
            results = _confirm(backend, job, contenders, rewrite, folder)
    best = max(reversed([r for r in results if r["usable"]]), key=lambda r: r["speedup"], default=results[0])
    figures = ", ".join(f"{r['name']} " + (r.get("problem") or f"{r['speedup']:.2f}x") for r in results[1:])
    seconds = time.monotonic() - started
    message = f"kept: {best['name']} ({figures}); timed {timed} candidates in {seconds:.0f} s"
    message += f"; the budget left {left} to the rules" * bool(left)
    section = {"backend": backend.identity, "kept": best["name"], "contenders": results, "seconds": seconds}
    return contenders.get(best["name"]) or _overruled(contenders["tuned"]), {
        **section,
        "timed": timed,
        "message": message,
    }
