"""The main job: load, propose, choose, apply, verify, measure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rewriter.api import advice, conversion, destinations, parsing, planning, precisions, stages
from rewriter.api.result import Result
from rewriter.api.run import Run, estimate, rewrite, sample, start
from rewriter.api.settings import Settings
from rewriter.config.tolerances import Tolerance
from rewriter.engine.discovery import Selection
from rewriter.engine.driver import rare_collections
from rewriter.engine.fingerprint import fingerprint
from rewriter.engine.plan import Plan, Recording
from rewriter.errors import MeasureError
from rewriter.files import PathLike, is_linked, require_apart
from rewriter.graph.inputs import Shapes
from rewriter.graph.load import as_given
from rewriter.report.report import Report


def optimize(
    model: Any,
    *,
    target: str = "tensorrt",
    precision: str | None = None,
    passes: Selection | None = None,
    skip: Selection = (),
    force: bool = False,
    shapes: Shapes | str | None = None,
    static: bool = False,
    multiple: int | None = None,
    tensorrt_version: str | None = None,
    dla_limits: Mapping[str, int] | None = None,
    verify: bool = True,
    inputs: Any = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | None = None,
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
    outputs: Sequence[str] | None = None,
    constant_weights: bool = False,
    calibration_cache: PathLike | None = None,
    min_dla_share: float | str | None = None,
    max_dla_subgraphs: int | None = None,
    output: PathLike | None = None,
    report: PathLike | None = None,
    save_plan: PathLike | None = None,
) -> Result:
    """Rewrite a model, given as a path, a ModelProto or a GraphSurgeon graph, and leave the original as it was.

    The arguments are the flags of `trt-rewriter optimize`. Raises NotEquivalentError or UnverifiedError unless the
    result was shown to be equivalent, or `verify` is off. A result that TensorRT cannot build, as it could not build
    the input, is returned with errors among its report's `findings`.
    """
    result, bench_failure = optimized(model, Settings.of(locals()))
    if bench_failure:
        raise bench_failure
    return result


@rare_collections()
def optimized(source: Any, asked: Settings) -> tuple[Result, MeasureError | None]:
    """The result, and why it could not be timed if that was asked for."""
    destinations.require_distinct(source, asked)
    parsing.start_parser(asked.target)
    run = start(source, asked)
    settings, architecture = run.settings, fingerprint(run.model)
    run.facts.notes[:0] = sample(run)
    stages.read_inputs(run)
    stages.survey_input(run)
    before_us = run.judge.estimate_us(run.model)
    if settings.tune:
        stages.tune(run)
    rewrite(run, keep_cutouts=settings.verify)
    kept = destinations.data_files(run.loaded) | precisions.irreplaceable(run)
    if settings.output is not None:
        require_apart(settings.output, kept)
    run.facts.sections["estimate"] = estimate(run, before_us)
    run.facts.steps = run.outcome.steps
    if settings.verify:
        stages.verify(run)
    cache = None
    if run.calibration:
        cache = run.calibration.finish(run.model, run.facts, run.feeds, run.test_shapes, settings.verify)
    if settings.to_fp16:
        conversion.convert_to_fp16(run)
    parsing.require_parsing(run)
    stages.survey_output(run)
    stages.list_conversions(run)
    stages.review(run)
    if settings.bench:
        stages.benchmark(run)
    run.facts.advice = advice.after_optimize(run)
    recording = Recording(architecture, planning.recorded(settings, run.model), tuple(run.outcome.steps))
    report, plan = Report(run.outcome.remarks, run.facts), Plan(recording, run.facts.inputs)
    result = Result(as_given(run.output), report, plan, kept, cache)
    _write(run, result)
    return result, run.bench_failure


def _write(run: Run, result: Result) -> None:
    settings = run.settings
    if settings.output is not None:
        is_shared = is_linked(Path(settings.output))  # then the old model lives on, and may need its data
        data = result.save(settings.output)
        run.facts.written = {"model": os.fspath(settings.output), "data": [file.name for file in data]}
        if not is_shared:
            run.facts.unused_data = [file.name for file in destinations.unused_data(settings.output, run.loaded)]
    if settings.save_plan is not None:
        result.plan.save(settings.save_plan)
    if settings.report is not None:
        result.report.save(settings.report)
