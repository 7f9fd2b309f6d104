"""The state of one run, and the stages that `optimize` and `check` share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rewriter.api import planning
from rewriter.api.settings import Settings
from rewriter.engine import choosers, discovery, driver
from rewriter.engine.plan import Recording, Replay, recording_of
from rewriter.engine.site import Chooser
from rewriter.errors import MeasureError
from rewriter.graph.feeds import Feed
from rewriter.graph.freeze import fold_shape_arithmetic
from rewriter.graph.inputs import Shapes, shape_sets
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.sampling import assume
from rewriter.pass_api.contract import Pass
from rewriter.report.report import Facts
from rewriter.targets.base import Judge


@dataclass
class Run:
    """`model` is edited in place. `output` is what will be written: that model, or a conversion of it.

    `test_shapes` are those to verify and time at. They differ from the settings' only when a plan is replayed.
    """

    settings: Settings
    judge: Judge
    passes: dict[str, Pass]
    model: Model
    output: Model
    choose: Chooser
    test_shapes: Shapes | None
    plan: Recording | None
    facts: Facts
    feeds: list[Feed] | None = None
    outcome: driver.Outcome = field(default_factory=driver.Outcome)
    bench_failure: MeasureError | None = None


def start(source: Any, asked: Settings) -> Run:
    """Check the settings, and load the passes and the model."""
    plan = None if asked.plan is None else recording_of(asked.plan)
    settings = asked if plan is None else planning.replaying(asked, plan)
    judge, passes = settings.judge(), discovery.select(settings.passes, settings.skip)
    model = load(source)
    facts = Facts(model.path.name if model.path else None, settings.target, settings.precision)
    choose = choosers.by_force if settings.force else choosers.by_cost(judge)
    test_shapes = settings.shapes if settings.static else asked.shapes or settings.shapes
    if plan is not None:
        plan.require_fit(model)
        choose = Replay(plan.steps)
        unused = planning.overridden(asked, plan)
        facts.notes += [f"the plan decides '{key}'; the value given was not used" for key in unused]
    return Run(settings, judge, passes, model, model, choose, test_shapes, plan, facts)


def sample(run: Run) -> list[str]:
    """Set the shapes to judge at. Returns what had to be assumed."""
    assumed = assume(run.model, run.settings.shapes, run.settings.static)
    shape_sets(run.model, run.test_shapes)
    return assumed


def rewrite(run: Run, keep_cutouts: bool) -> None:
    if run.settings.static:
        fold_shape_arithmetic(run.model)
    run.outcome = driver.run(run.model, run.passes, run.settings.context(run.judge), run.choose, keep_cutouts)
    if isinstance(run.choose, Replay):
        run.choose.require_complete()
