"""Read-only findings: what `optimize` would change, and what is predicted to fall back from a DLA."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewriter.api import advice, examination, int8, parsing, precisions
from rewriter.api.faults import blaming_invalid_nodes
from rewriter.api.optimize import optimized
from rewriter.api.run import Run, estimate, rewrite, sample, start, with_a_later_opset
from rewriter.api.settings import Settings
from rewriter.config.tolerances import Tolerance
from rewriter.engine import discovery
from rewriter.engine.discovery import Selection
from rewriter.engine.driver import rare_collections
from rewriter.engine.phases import CLEANUP, phase_of, phases
from rewriter.engine.site import Decision, Site
from rewriter.errors import InputError, unknown
from rewriter.files import PathLike
from rewriter.graph.inputs import Shapes
from rewriter.report import outcome
from rewriter.report.findings import Findings
from rewriter.report.records import Finding

FIXED = "fixed"


def matching_codes(patterns: Sequence[str], passes: Selection | None = None) -> set[str]:
    """The codes that patterns such as "dla-*" stand for. A phase's whole name stands for its passes."""
    if not patterns:
        return set()
    known = [*examination.CODES, *discovery.installed(), *discovery.objects(passes)]
    codes: set[str] = set()
    for pattern in patterns.split(",") if isinstance(patterns, str) else patterns:
        if pattern in phases():
            codes.update(discovery.select([pattern]))
            codes.update(name for name, each in discovery.objects(passes).items() if phase_of(name, each) == pattern)
        elif found := fnmatch.filter(known, pattern):
            codes.update(found)
        else:
            raise unknown("code", pattern, [*known, *phases()])
    return codes


def without_ignored(settings: Settings) -> Settings:
    """To ignore a pass's code is to skip the pass, so that no finding builds on its rewrites."""
    ignored = matching_codes(settings.ignore, settings.passes).difference(examination.CODES)
    return replace(settings, skip=[*discovery.listed(settings.skip), *sorted(ignored)])


def check(
    model: Any,
    *,
    target: str = "tensorrt",
    precision: str | None = None,
    passes: Selection | None = None,
    skip: Selection = (),
    shapes: Shapes | str | None = None,
    static: bool = False,
    multiple: int | None = None,
    tensorrt_version: str | None = None,
    dla_limits: Mapping[str, int] | None = None,
    ignore: Sequence[str] = (),
    errors: Sequence[str] = (),
    trtexec_log: PathLike | None = None,
    outputs: Sequence[str] | None = None,
    constant_weights: bool = False,
    calibration_cache: PathLike | None = None,
    fit_int8: bool = False,
    parse: bool = False,
    min_dla_share: float | str | None = None,
    max_dla_subgraphs: int | None = None,
    fix: bool = False,
    inputs: Any = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | None = None,
) -> Findings:
    """List what could be improved in a model, given as a path, a ModelProto or a GraphSurgeon graph.

    What `optimize` would repair with the same arguments is an error, and so are its rewrites for speed from an
    estimated 1.1x on the whole model. The rest are notes, unless their codes are in `errors`. Findings whose codes
    are in `ignore` are left out. The result is false if there is an error.

    Nothing is written, unless `fix` is set: a file with errors that can be fixed is then rewritten in place, verified
    with `inputs` and tolerances if given, and the result is that of the new file. A file that would lose INT8 is left
    as it is.
    """
    return checked(model, Settings.of(locals()))


@rare_collections()
def checked(source: Any, settings: Settings) -> Findings:
    if settings.fix and (settings.trtexec_log is not None or not isinstance(source, str | os.PathLike)):
        raise InputError("--fix rewrites a file in place: give the model's path, and no --trtexec-log")
    with blaming_invalid_nodes(source):
        found = _examined(source, settings)
    if settings.fix and _needs_fixing(found.findings):
        return _fixed(source, settings)
    return found


def _needs_fixing(findings: Sequence[Finding]) -> bool:
    return any(finding.fixable and finding.severity == "error" for finding in findings)


def _fixed(path: PathLike, settings: Settings) -> Findings:
    """Rewrite a model in place, and say what is left."""
    report = optimized(path, replace(without_ignored(settings), output=path))[0].report.to_dict()
    steps = (CLEANUP if step["tidies"] else step["pass"] for step in report["rewrites"])
    applied = dict.fromkeys([*report["conversions"], *steps])
    message = f"rewritten in place and verified: {', '.join(applied)}"
    if data := report["written"]["data"]:
        message += f"; its weights are now in {', '.join(data)}"
    message = "; ".join(filter(None, [message, outcome.growth_line(report), outcome.unused_line(report)]))
    left = _examined(path, settings)
    return replace(left, findings=[Finding(FIXED, "note", "", message), *left.findings])


def _as_asked(findings: Sequence[Finding], ignored: set[str], raised: set[str]) -> list[Finding]:
    return [replace(f, severity="error") if f.code in raised else f for f in findings if f.code not in ignored]


def _rewrite_and_time(run: Run) -> float | None:
    """Rewrite the model. Gives its estimated time ahead of the first real rewrite, so that cleanup counts for none."""
    choose, times = run.choose, list[float | None]()

    def timing(site: Site) -> Decision | None:
        decision = choose(site)
        if not times and decision and decision.change and decision.code != CLEANUP:
            times.append(run.judge.estimate_us(run.model))
        return decision

    run.choose = timing
    rewrite(run, keep_cutouts=False)
    return times[0] if times else run.judge.estimate_us(run.model)


def _examined(source: Any, settings: Settings) -> Findings:
    log = examination.read_log(settings)
    ignored, raised = (matching_codes(codes, settings.passes) for codes in (settings.ignore, settings.errors))
    if settings.parse:
        parsing.start_parser(settings.target)
    run = start(source, without_ignored(settings))
    sample(run)
    found = examination.of_the_file(run)
    before, typed = examination.placed(run), int8.predicted(run)
    before_us = _rewrite_and_time(run)
    if later := with_a_later_opset(run, settings):
        return _examined(source, later)
    run.facts.precision, times = precisions.of_the_engine(run), estimate(run, before_us)
    of_rewrites, dla = examination.of_the_rewrites(run, before, log, outcome.whole_speedup(times))
    of_int8, layers = int8.of_a_check(run, typed)
    found = _as_asked([*found, *of_rewrites, *of_int8, *examination.of_the_result(run)], ignored, raised)
    commands = advice.after_check(run, found)
    if run.int8_losses:
        loss = precisions.int8_would_be_lost(run, "error" if _needs_fixing(found) else "note")
        found[:0] = _as_asked([loss], ignored, raised)
        if run.source is not None:
            found = [replace(finding, fixable=False) for finding in found]
    found.sort(key=lambda finding: (finding.severity, bool(finding.node)))
    return Findings(run.source or "model", settings.target, run.facts.precision, found, dla, times, commands, layers)
