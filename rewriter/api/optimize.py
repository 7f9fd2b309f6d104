"""The main job: load, propose, choose, apply, verify, measure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rewriter.api import planning, stages
from rewriter.api.result import Result
from rewriter.api.run import rewrite, sample, start
from rewriter.api.settings import Settings
from rewriter.engine.discovery import Selection
from rewriter.engine.plan import Plan, Recording, fingerprint
from rewriter.errors import MeasureError
from rewriter.files import PathLike
from rewriter.graph.inputs import Shapes
from rewriter.report.report import Report


def optimize(
    model: Any,
    *,
    target: str = "tensorrt",
    precision: str = "fp16",
    passes: Selection | None = None,
    skip: Selection = (),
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
    result, bench_failure = optimized(model, Settings.of(locals()))
    if bench_failure:
        raise bench_failure
    return result


def optimized(source: Any, asked: Settings) -> tuple[Result, MeasureError | None]:
    """The result, and why it could not be timed if that was asked for."""
    run = start(source, asked)
    settings, architecture = run.settings, fingerprint(run.model)
    run.facts.notes[:0] = sample(run)
    stages.read_inputs(run)
    stages.survey(run)
    if settings.tune:
        stages.tune(run)
    rewrite(run, keep_cutouts=settings.verify)
    stages.survey(run)
    run.facts.steps = run.outcome.steps
    run.facts.notes += run.judge.notes(run.model, run.outcome.traits)
    if settings.verify:
        stages.verify(run)
    if settings.to_fp16:
        stages.convert_to_fp16(run)
    if settings.verify:
        stages.parse(run)
    if settings.bench:
        stages.benchmark(run)
    plan = Plan(Recording(architecture, planning.recorded(settings, run.model), tuple(run.outcome.steps)))
    return Result(run.output, Report(run.outcome.remarks, run.facts), plan), run.bench_failure
