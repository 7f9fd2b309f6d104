"""Has a run choose its rewrites by timings: new ones with `--tune`, or those of a given cache."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rewriter.api.keeping import Keeping
from rewriter.api.run import Run, rewrite
from rewriter.api.settings import Settings
from rewriter.engine.driver import Outcome
from rewriter.engine.site import Chooser
from rewriter.graph.load import reload
from rewriter.graph.model import Model
from rewriter.graph.sampling import assume

_LEAST_BUDGET = 0.001


def goes_by_timings(run: Run) -> bool:
    settings = run.settings
    if settings.tune_cache is not None and (settings.force or run.plan):
        run.facts.notes.append(f"{'--force' if settings.force else 'the plan'} decides; the tuning cache was not used")
        return False
    return settings.tune or settings.tune_cache is not None


def _rewritten_copy(run: Run, choose: Chooser) -> tuple[Model, Outcome]:
    """What the run would make of its model with this chooser."""
    model = reload(run.model)
    assume(model, run.settings.shapes, run.settings.static)
    copy = replace(run, model=model, choose=choose, keeping=Keeping(run.settings.keep_fp32, model), calibration=None)
    rewrite(copy, keep_cutouts=False)
    return model, copy.outcome


def choose_by_timings(run: Run, asked: Settings) -> Settings:
    """Set the run's chooser. Returns the settings to begin anew with, which have what is left of the budget."""
    from rewriter.tune.contenders import Subject
    from rewriter.tune.reuse import reused
    from rewriter.tune.tuner import Tuning, tuned

    settings, subject = run.settings, Subject(partial(_rewritten_copy, run), run.judge, run.test_shapes)
    if settings.tune_cache is not None and not settings.tune:
        reuse = reused(subject, settings.tune_cache, settings.trtexec, settings.tensorrt_version)
        run.choose, run.facts.sections["tuning"] = reuse.chooser or run.choose, reuse.section
        run.facts.notes += reuse.notes
        return asked
    tuning = Tuning(
        budget=settings.tune_budget,
        cache=settings.tune_cache,
        progress=settings.progress,
        inputs=settings.inputs,
        plugins=settings.plugins,
        trtexec=settings.trtexec,
    )
    run.choose, section = tuned(subject, tuning)
    run.facts.sections["tuning"] = section
    return replace(asked, tune_budget=max(settings.tune_budget - section["seconds"], _LEAST_BUDGET))
