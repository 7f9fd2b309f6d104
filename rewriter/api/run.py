"""The state of one run, and the stages that `optimize` and `check` share."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from rewriter.api import destinations, interface, planning
from rewriter.api.calibration import Calibration
from rewriter.api.fitting import Fitting
from rewriter.api.front_ends import keeps_the_files_types, sparing_front_ends
from rewriter.api.keeping import Keeping
from rewriter.api.settings import Settings
from rewriter.config.tolerances import Tolerances
from rewriter.engine import choosers, discovery, driver
from rewriter.engine.plan import Recording, Replay, recording_of
from rewriter.engine.site import Chooser, Decision, Site
from rewriter.errors import MeasureError
from rewriter.graph.borders import TO_NHWC
from rewriter.graph.feeds import Feed
from rewriter.graph.freeze import fold_shape_arithmetic, make_weights_constant
from rewriter.graph.inputs import Shapes, shape_sets, usual_precision
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.opsets import FOR_REPAIRS
from rewriter.graph.outputs import cut_at
from rewriter.graph.precisions import drops_int8
from rewriter.graph.sampling import assume
from rewriter.pass_api.contract import Pass
from rewriter.report.records import Remark
from rewriter.report.report import Facts
from rewriter.targets.base import Judge
from rewriter.verify.original import Original
from rewriter.verify.request import Request


@dataclass
class Run:
    """`model` is edited in place. `output` is what will be written: that model, or a conversion of it.

    `test_shapes` are those to verify and time at. They differ from the settings' only when a plan is replayed.
    `source` is the model's path as it was given, and `loaded` is the model before any cut. `original` is the part of
    it that the result stands for, in its own opset and with its own interface.
    """

    source: str | None
    loaded: Model
    settings: Settings
    judge: Judge
    passes: dict[str, Pass]
    model: Model
    output: Model
    choose: Chooser
    test_shapes: Shapes | None
    plan: Recording | None
    facts: Facts
    original: Original
    keeping: Keeping
    tolerances: Tolerances = field(default_factory=Tolerances)
    given_precision: str | None = None
    assumed: list[str] = field(default_factory=list)  # a sentence for each input whose size was not given
    made_constant: list[str] = field(default_factory=list)  # the weights that were inputs
    nodes_before: int = 0  # when the passes began
    builds: bool = True  # as far as is known
    calibration: Calibration | None = None
    fitting: Fitting | None = None
    feeds: list[Feed] | None = None
    outcome: driver.Outcome = field(default_factory=driver.Outcome)
    int8_losses: list[str] = field(default_factory=list)  # the rewrites that drop INT8, each with its place
    unknown_before: list[str] = field(default_factory=list)  # the input's operators that the estimate leaves out
    bench_failure: MeasureError | None = None


def start(source: Any, asked: Settings) -> Run:
    """Check the settings, and load the passes and the model."""
    plan = None if asked.plan is None else recording_of(asked.plan)
    settings = asked if plan is None else planning.replaying(asked, plan)
    passes = discovery.select(settings.passes, settings.skip)
    loaded = load(source)
    destinations.require_data_kept(loaded, settings)
    raised = interface.at_opset(loaded, settings.opset)
    fitting = Fitting.asked_for(raised, settings)
    calibration = Calibration.asked_for(raised, settings)
    conversion = fitting or calibration
    whole = conversion.model if conversion else raised
    part = cut_at(whole, settings.outputs) if settings.outputs else whole
    part.unconverted = raised.unconverted if settings.opset else part.unconverted
    model, borders = interface.bordered(part, settings)
    if raised is not loaded and not conversion:
        part = cut_at(loaded, settings.outputs) if settings.outputs else loaded
    asked, settings = (replace(s, shapes=borders.shapes_for(model, s.shapes, TO_NHWC)) for s in (asked, settings))
    made_constant = make_weights_constant(model) if settings.constant_weights else []
    judge = settings.judge("int8" if calibration else usual_precision(model))
    interface.require_types(settings, judge.target)
    precision = judge.target.precision
    facts = Facts(
        loaded.path.name if loaded.path else None, settings.target, precision, destinations.input_files(loaded)
    )
    choose = choosers.by_force if settings.force else choosers.by_cost(judge)
    test_shapes = settings.shapes if settings.static else asked.shapes or settings.shapes
    if plan is not None:
        choose = Replay(plan.steps_for(model))
        unused = planning.overridden(asked, plan)
        facts.notes += [f"the plan decides '{key}'; the value given was not used" for key in unused]
    return Run(
        source=os.fspath(source) if isinstance(source, str | os.PathLike) else None,
        loaded=loaded,
        settings=replace(settings, precision=precision),
        judge=judge,
        passes=passes,
        model=model,
        output=model,
        choose=choose,
        test_shapes=test_shapes,
        plan=plan,
        facts=facts,
        original=Original(part, borders),
        keeping=Keeping(settings.keep_fp32, model),
        made_constant=made_constant,
        calibration=calibration,
        fitting=fitting,
        given_precision=settings.precision,
    )


def sample(run: Run) -> list[str]:
    """Set the shapes to judge at. Returns what had to be assumed."""
    run.assumed = assume(run.model, run.settings.shapes, run.settings.static)
    shape_sets(run.model, run.test_shapes)
    return run.assumed


def request_of(run: Run) -> Request:
    """What the run asks of a verification."""
    settings = run.settings
    return Request(
        shapes=run.test_shapes,
        feeds=run.feeds or (),
        tolerances=run.tolerances,
        precision=run.judge.target.precision,
        is_converted=bool(settings.narrowing),
        reproducer=settings.reproducer,
        progress=settings.progress,
        original=None if run.original.model is run.model else run.original,
    )


def failed_repairs(run: Run) -> list[Remark]:
    """Why the passes that repair left the nodes that they did."""
    needed = {name for name, each in run.passes.items() if each.traits.required or each.traits.prevents_overflow}
    return [remark for remark in run.outcome.remarks if remark.kind == "refused" and remark.pass_name in needed]


def with_a_later_opset(run: Run, asked: Settings) -> Settings | None:
    """The settings to begin anew with, if a repair needs operators that the model's opset lacks."""
    if run.plan is not None or run.model.graph.opset >= FOR_REPAIRS:
        return None
    is_needed = any(remark.code in ("invalid-result", "opset-too-old") for remark in failed_repairs(run))
    return replace(asked, opset=FOR_REPAIRS) if is_needed else None


def needed_repairs(run: Run) -> bool:
    """Whether TensorRT could not have built the input."""
    return any(traits.required for traits in run.outcome.traits)


def estimate(run: Run, before_us: float | None) -> dict[str, Any] | None:
    """For a GPU: the whole model's estimated time before and after the rewriting, and what that time now goes to.

    Both times leave out the layers that the cost model does not know, so they compare only if those are the same.
    """
    after_us = run.judge.estimate_us(run.model) if run.outcome.steps else before_us
    if after_us is None:
        return None
    # A model that cannot be built has no time. Nor is it known for an operator that a neutral change spells out,
    # or for a spelled-out norm, whose nodes TensorRT may have fused itself.
    is_spelled_out = any(traits.neutral for traits in run.outcome.traits) and after_us > (before_us or 0)
    is_fused = any(traits.prevents_overflow for traits in run.outcome.traits)
    unknown = run.judge.unknown_layers(run.model)
    is_comparable = sorted(run.unknown_before) == sorted(node.op for node in unknown)
    if needed_repairs(run) or is_spelled_out or is_fused or not is_comparable:
        before_us = None
    slowest = [{"what": what, "share": share} for what, share in run.judge.slowest(run.model)]
    left_out = [{"node": node.name, "op": node.op} for node in unknown]
    speedup = None
    if before_us and after_us:
        low, high = run.judge.speedup_range(before_us / after_us)
        speedup = {"value": before_us / after_us, "low": low, "high": high}
    return {"us": [before_us, after_us], "speedup": speedup, "slowest": slowest, "unknown": left_out}


def rewrite(run: Run, keep_cutouts: bool) -> None:
    run.unknown_before = [node.op for node in run.judge.unknown_layers(run.model)]
    if run.settings.static:
        fold_shape_arithmetic(run.model)
    run.nodes_before = run.model.node_count()
    choose = run.choose
    if not isinstance(run.choose, Replay) and (run.settings.narrowing or keeps_the_files_types(run.judge.target)):
        choose = sparing_front_ends(run.model, choose)
    if run.settings.keep_fp32:
        choose = run.keeping.watching(choose, isinstance(run.choose, Replay))
    if run.calibration:
        choose = run.calibration.following(run.model, choose)
    drops: list[bool] = []  # for each step

    def watched(site: Site) -> Decision | None:
        decision = choose(site)
        if decision and decision.change:
            drops.append(not decision.change.prunes and drops_int8(decision.change))
        return decision

    planned = run.plan.steps if run.plan else ()
    run.outcome = driver.run(run.model, run.passes, run.settings.context(run.judge), watched, keep_cutouts, planned)
    run.int8_losses = [f"{step.pass_name} at '{step.node}'" for step in compress(run.outcome.steps, drops)]
    if isinstance(run.choose, Replay):
        run.facts.notes += run.choose.left_out(run.outcome.remarks, run.passes)
