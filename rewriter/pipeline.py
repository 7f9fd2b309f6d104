"""The main job: load, analyse, propose, choose, apply, verify, measure."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto

from rewriter import choosers, discovery, driver
from rewriter.contract import Context
from rewriter.errors import InputError
from rewriter.files import PathLike
from rewriter.graph.freeze import fold_shape_arithmetic
from rewriter.graph.inputs import Shapes, shape_sets
from rewriter.graph.load import load, reload
from rewriter.graph.model import Model
from rewriter.graph.save import save, to_proto
from rewriter.plan import Plan, Replay, fingerprint
from rewriter.report.records import Report
from rewriter.targets import get_target

_MAX_MULTIPLE = 1024
_DEFAULTS = {"target": "tensorrt", "precision": "fp16", "static": False}


class Result:
    """A rewritten model, with the `report` of its run and the `plan` that repeats it."""

    def __init__(self, rewritten: Model, report: Report, plan: Plan) -> None:
        self._rewritten, self.report, self.plan = rewritten, report, plan

    @functools.cached_property
    def model(self) -> ModelProto:
        """The rewritten model, with all its weights in memory."""
        return to_proto(self._rewritten)

    @property
    def changed(self) -> bool:
        return self._rewritten.changed

    def save(self, path: PathLike) -> None:
        """Write the rewritten model. A failure leaves an existing file whole."""
        save(self._rewritten, path)


def make_context(settings: Mapping[str, Any]) -> Context:
    """From the keys target, precision, multiple, tensorrt_version and dla_limits."""
    multiple = settings.get("multiple")
    if multiple is not None and not (isinstance(multiple, int) and 1 <= multiple <= _MAX_MULTIPLE):
        raise InputError(f"the channel multiple must be a whole number from 1 to {_MAX_MULTIPLE}, not {multiple!r}")
    name, precision = settings.get("target", "tensorrt"), settings.get("precision", "fp16")
    return Context(get_target(name, precision, settings.get("tensorrt_version"), settings.get("dla_limits")), multiple)


def _counts(model: Model) -> dict[str, int]:
    ranks = [graph.info(node.input(1)).rank for graph in model.scopes() for node in graph.nodes if node._origins]
    return {"nodes": model.node_count(), "convolutions": len(ranks), "1D_convolutions": ranks.count(3)}


def _layers(model: Model) -> dict[str, dict[str, str]]:
    return {
        node._id: {"node": node.name, "op": node.op, "geometry": str(graph.convolution(node) or "unknown")}
        for graph in model.scopes()
        for node in graph.nodes
        if node._origins
    }


def optimize(
    model: Any,
    *,
    target: str = "tensorrt",
    precision: str = "fp16",
    passes: Sequence[str] | None = None,
    skip: Sequence[str] = (),
    force: bool = False,
    shapes: Shapes | None = None,
    static: bool = False,
    multiple: int | None = None,
    tensorrt_version: str | None = None,
    dla_limits: Mapping[str, int] | None = None,
    verify: bool = True,
    inputs: Any = None,
    reproducer: PathLike | None = None,
    to_fp16: bool = False,
    plan: Plan | PathLike | None = None,
    tune: bool = False,
    tune_budget: float = 180,
    tune_cache: PathLike | None = None,
    progress: bool = False,
    bench: bool = False,
    plugins: Sequence[str] = (),
    trtexec: Sequence[str] | None = None,
) -> Result:
    """Rewrite a model, given as a path, a ModelProto or a GraphSurgeon graph, and leave the original as it was.

    The arguments are the flags of `trt-rewriter optimize`. Raises NotEquivalentError or UnverifiedError unless the
    result was shown to be equivalent, or `verify` is off.
    """
    if sum((force, tune, plan is not None)) > 1:
        raise InputError("--force, --tune and --plan each decide what is applied; give only one")
    given = {"target": target, "precision": precision, "multiple": multiple, "tensorrt_version": tensorrt_version}
    settings: dict[str, Any] = {k: v for k, v in {**given, "dla_limits": dla_limits or None}.items() if v is not None}
    sampled, overridden = shapes, []
    if plan is not None:
        plan = plan if isinstance(plan, Plan) else Plan.load(plan)
        asked = {**settings, "static": static}
        settings, passes, skip = dict(plan._settings), [step.pass_name for step in plan._steps], ()
        overridden = [key for key, value in asked.items() if value not in (_DEFAULTS.get(key), settings.get(key))]
        sampled, static = settings.get("shapes"), settings.get("static", False)  # candidates depend on the sizes
        shapes, to_fp16 = sampled if static else shapes or sampled, to_fp16 or settings.get("to_fp16", False)
    context, selected = make_context(settings), discovery.select(passes, skip)
    work = load(model)
    if plan is not None:
        plan._require_fit(work)
    architecture, notes = fingerprint(work), work.assume(sampled, static)
    notes += [f"the plan decides '{key}'; the value given was not used" for key in overridden]
    if sampled:
        settings["shapes"] = {name: list(shape) for name, shape in shape_sets(work, sampled)[0].items() if shape}
    if shapes is not sampled:
        shape_sets(work, shapes)
    settings |= {key: True for key, value in (("static", static), ("to_fp16", to_fp16)) if value}
    feeds = None
    if inputs is not None:
        from rewriter.verify.data import checked_inputs

        feeds = checked_inputs(work, inputs)
    layers, before, placed = _layers(work), _counts(work), context.target._placement(work)
    measuring: dict[str, Any] = {"shapes": shapes, "plugins": plugins, "trtexec": trtexec}
    sections: dict[str, Any] = {}
    choose: driver.Chooser = choosers.by_force if force else choosers.by_cost(context.target)
    if plan is not None:
        choose = Replay(plan._steps)
    elif tune:
        from rewriter.measure.tune import tuned

        choose, sections["tuning"] = tuned(
            work, selected, context, tune_budget, tune_cache, progress, inputs=inputs, static=static, **measuring
        )
    if static:
        fold_shape_arithmetic(work)
    outcome = driver.run(work, selected, context, choose, keep_cutouts=verify)
    if isinstance(choose, Replay):
        choose.require_complete()

    if placed is not None:
        now = context.target._placement(work) or placed
        sections["dla"] = {key: [placed[key], now[key]] for key in placed}
    notes += context.target._notes(work, {step.pass_name for step in outcome.steps})
    head = {"model": work.path and work.path.name, "target": context.target.name, "precision": context.target.precision}
    counts = {key: [before[key], after] for key, after in _counts(work).items()}
    report = Report(outcome.remarks, head, layers, outcome.steps, counts, notes, [], sections)
    if verify:
        from rewriter.verify.proof import prove

        verification, report._evidence = prove(reload(work), work, outcome, shapes, feeds, reproducer)
        sections["verification"] = verification.to_dict()
    rewritten = work
    if to_fp16:
        from rewriter.verify.precision import halved

        rewritten, note = halved(work, shapes, feeds, verify)
        notes.append(note)
    result = Result(rewritten, report, Plan(architecture, settings, tuple(outcome.steps)))
    if bench:
        add_benchmark(result, reload(work), {**measuring, "inputs": inputs})
    return result


def add_benchmark(result: Result, original: Model, options: Mapping[str, Any]) -> None:
    """Time the original against the result, and put the figures in the report."""
    from rewriter.measure.bench import bench

    chosen = {key: options[key] for key in ("shapes", "inputs", "plugins", "trtexec") if options.get(key) is not None}
    timed = bench(original, result._rewritten, precision=result.report._head["precision"], profile=True, **chosen)
    result.report._sections["benchmark"] = timed.to_dict()
