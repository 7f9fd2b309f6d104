"""The main job: load, propose, choose, apply, verify, measure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rewriter.api import advice, conversion, destinations, parsing, planning, precisions, stages, tuning
from rewriter.api.faults import blaming_invalid_nodes
from rewriter.api.result import Result
from rewriter.api.run import Run, estimate, rewrite, sample, start, with_a_later_opset
from rewriter.api.settings import Settings
from rewriter.config.tolerances import Tolerance
from rewriter.engine.discovery import Selection, listed
from rewriter.engine.driver import rare_collections
from rewriter.engine.fingerprint import fingerprint
from rewriter.engine.phases import CLEANUP
from rewriter.engine.plan import Plan, Recording
from rewriter.errors import MeasureError, UnverifiedCleanupError
from rewriter.files import PathLike, is_linked, require_apart
from rewriter.graph.borders import TO_NCHW
from rewriter.graph.inputs import Shapes
from rewriter.graph.load import as_given
from rewriter.measure.orders import Maker
from rewriter.report.report import Report

T = TypeVar("T")
ByName = Mapping[str, T] | Sequence[str]  # or as the flag is typed, once or several times
_Optimized = tuple[Result, MeasureError | None]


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
    to_bf16: bool = False,
    keep_fp32: Sequence[str] = (),
    input_type: ByName[str] = (),
    output_type: ByName[str] = (),
    input_layout: ByName[str] = (),
    bgr: Sequence[str] = (),
    mean: ByName[Sequence[float]] = (),
    std: ByName[Sequence[float]] = (),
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
    fit_int8: bool = False,
    min_dla_share: float | str | None = None,
    max_dla_subgraphs: int | None = None,
    output: PathLike | None = None,
    report: PathLike | None = None,
    save_plan: PathLike | None = None,
    save_engine: PathLike | None = None,
) -> Result:
    """Rewrite a model, given as a path, a ModelProto or a GraphSurgeon graph, and leave the original as it was.

    The arguments are the flags of `trt-rewriter optimize`. Raises NotEquivalentError or UnverifiedError unless the
    result was shown to be equivalent, or `verify` is off. A result that TensorRT cannot build, as it could not build
    the input, is returned with errors among its report's `findings`. So is one whose engine fails or differs.
    """
    result, bench_failure = optimized(model, Settings.of(locals()))
    if bench_failure:
        raise bench_failure
    return result


@rare_collections()
def optimized(source: Any, asked: Settings) -> _Optimized:
    """The result, and why it could not be timed if that was asked for."""
    destinations.require_distinct(source, asked)
    with ExitStack() as cleanup:
        maker = None
        if asked.save_engine is not None:
            from rewriter.api.building import for_the_maker
            from rewriter.measure.makers import open_maker

            maker = cleanup.enter_context(closing(open_maker(asked.target, asked.trtexec)))
            asked = for_the_maker(asked, maker)
        parsing.start_parser(asked.target)
        with blaming_invalid_nodes(source):
            run, result = _optimized(source, asked, [])
        _write(run, result, maker)
    return result, run.bench_failure


def _without(source: Any, asked: Settings, passes: Sequence[str], notes: list[str]) -> tuple[Run, Result]:
    """Begin anew, as no cleanup is worth a failure or another opset."""
    return _optimized(source, replace(asked, skip=[*listed(asked.skip), *passes]), notes)


def _raises_the_opset_to_tidy(run: Run) -> bool:
    settings = run.settings
    is_converted = settings.static or settings.narrowing or run.made_constant or run.model is not run.loaded
    return run.model.unconverted is not None and run.outcome.is_only_tidied and not is_converted and not run.plan


def _begun(source: Any, asked: Settings, notes: list[str]) -> tuple[Run, dict[str, Any], float | None]:
    """A run that is ready to rewrite, with its model's fingerprint and estimated time."""
    run = start(source, asked)
    architecture = fingerprint(run.model)
    run.facts.notes[:0] = [*sample(run), *notes]
    stages.read_inputs(run)
    stages.survey_input(run)
    return run, architecture, run.judge.estimate_us(run.model)


def _optimized(source: Any, asked: Settings, notes: list[str]) -> tuple[Run, Result]:
    run, architecture, before_us = _begun(source, asked, notes)
    settings, goes_by_timings = run.settings, tuning.goes_by_timings(run)
    rewrite(run, keep_cutouts=settings.verify and not goes_by_timings)
    if later := with_a_later_opset(run, asked):
        return _optimized(source, later, notes)
    if _raises_the_opset_to_tidy(run):
        return _without(source, asked, [CLEANUP, *(step.pass_name for step in run.outcome.steps)], notes)
    if goes_by_timings:  # only now is it known what the model is to be tuned as
        run, _, _ = _begun(source, asked, notes)
        asked = tuning.choose_by_timings(run, asked)
        rewrite(run, keep_cutouts=settings.verify)
    run.keeping.require_matches()
    kept = destinations.data_files(run.loaded) | precisions.irreplaceable(run)
    if settings.output is not None:
        require_apart(settings.output, kept)
    run.facts.sections["estimate"] = estimate(run, before_us)
    stages.list_steps(run)
    try:
        if settings.verify:
            stages.verify(run)
    except UnverifiedCleanupError as error:
        if run.plan:
            raise
        note = f"the cleanup goes without {', '.join(error.passes)}, which could not be verified; --inputs may help"
        return _without(source, asked, error.passes, [*notes, note])
    cache = None
    if run.calibration:
        cache = run.calibration.finish(run.model, run.facts, run.feeds, run.test_shapes, settings.verify)
    if run.fitting:
        run.fitting.finish(run.facts, run.original.borders.shapes_for(run.loaded, run.test_shapes, TO_NCHW))
    if settings.narrowing:
        conversion.convert(run, settings.narrowing)
    parsing.require_parsing(run)
    stages.survey_output(run)
    stages.list_conversions(run)
    stages.review(run)
    if settings.bench:
        stages.benchmark(run)
    run.facts.advice = advice.after_optimize(run)
    recording = Recording(architecture, planning.recorded(settings, run.model), tuple(run.outcome.steps))
    report, plan = Report(run.outcome.remarks, run.facts), Plan(recording, run.facts.inputs)
    return run, Result(as_given(run.output), report, plan, kept, cache)


def _write(run: Run, result: Result, maker: Maker | None) -> None:
    settings = run.settings
    if settings.output is not None:
        is_shared = is_linked(Path(settings.output))  # then the old model lives on, and may need its data
        data = result.save(settings.output)
        run.facts.written = {"model": os.fspath(settings.output), "data": [file.name for file in data]}
        if not is_shared:
            run.facts.unused_data = [file.name for file in destinations.unused_data(settings.output, run.loaded)]
    if settings.save_plan is not None:
        result.plan.save(settings.save_plan)
    if maker is not None:
        from rewriter.api.building import build

        build(run, maker, result)
    if settings.report is not None:
        result.report.save(settings.report)
