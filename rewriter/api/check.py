"""Read-only findings: what `optimize` would change, and what is predicted to fall back from a DLA."""

from __future__ import annotations

import fnmatch
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewriter.api.run import Run, rewrite, sample, start
from rewriter.api.settings import Settings
from rewriter.engine import discovery
from rewriter.engine.discovery import Selection
from rewriter.errors import InputError, unknown
from rewriter.files import PathLike, read_text
from rewriter.graph.inputs import Shapes, show
from rewriter.graph.model import Model
from rewriter.report.findings import Findings
from rewriter.report.records import Finding, Remark
from rewriter.targets.dla import build_log, explain
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.placement import Placement, freezing_advice, place
from rewriter.targets.dla.rules import RULES, Obstacle
from rewriter.targets.dla.target import DlaJudge

_OWN_CODES = ("assumed-shape", "lfs-pointer", "static")


def _pass_names(passes: Selection | None) -> set[str]:
    return {*discovery.installed(), *discovery.objects(passes)}


def matching_codes(patterns: Sequence[str], passes: Selection | None = None) -> set[str]:
    """The codes that patterns such as "dla-*" stand for."""
    known = [*_OWN_CODES, *explain.LOG_CODES, *_pass_names(passes), *(f"dla-{code}" for code in RULES)]
    codes: set[str] = set()
    for pattern in patterns.split(",") if isinstance(patterns, str) else patterns:
        if not (found := fnmatch.filter(known, pattern)):
            raise unknown("code", pattern, known)
        codes.update(found)
    return codes


def without_ignored(settings: Settings) -> Settings:
    """To ignore a pass's code is to skip the pass, so that no finding builds on its rewrites."""
    ignored = matching_codes(settings.ignore, settings.passes) & _pass_names(settings.passes)
    return replace(settings, skip=[*discovery.listed(settings.skip), *sorted(ignored)])


def _read_log(path: PathLike) -> build_log.BuildLog:
    log = build_log.parse(read_text(path, "replace"))
    if not log.has_sections and not log.refused:
        raise InputError(
            f"{path} says nothing of layers on a DLA; build with --useDLACore=0 --allowGPUFallback --verbose"
        )
    return log


def _shape_findings(model: Model, assumed: list[str], dla: bool) -> list[Finding]:
    found = [Finding("assumed-shape", "note", "", note) for note in assumed]
    for name, shape in model.frozen.items():
        found.append(Finding("static", "error", name, "the input is dynamic", f"freeze it at {show(shape)}", True))
    if dla and (advice := freezing_advice(model)):
        why = Obstacle("dynamic-shape", "every layer with a dynamic dimension is predicted to fall back to the GPU")
        found.append(replace(explain.noted("", why), fix=advice))
    return found


def check(
    model: Any,
    *,
    target: str = "tensorrt",
    precision: str = "fp16",
    passes: Selection | None = None,
    skip: Selection = (),
    shapes: Shapes | None = None,
    static: bool = False,
    multiple: int | None = None,
    tensorrt_version: str | None = None,
    dla_limits: Mapping[str, int] | None = None,
    ignore: Sequence[str] = (),
    errors: Sequence[str] = (),
    trtexec_log: PathLike | None = None,
) -> Findings:
    """List what could be improved in a model, given as a path, a ModelProto or a GraphSurgeon graph.

    What `optimize` would fix with the same arguments is an error; the rest are notes, unless their codes are in
    `errors`. Findings whose codes are in `ignore` are left out. Nothing is written, and no model is run.
    """
    return checked(model, Settings.of(locals()))


def checked(source: Any, settings: Settings) -> Findings:
    if settings.trtexec_log is not None and not isinstance(settings.judge(), DlaJudge):
        raise InputError("--trtexec-log explains DLA fallbacks; give --target orin-dla or xavier-dla")
    log = None if settings.trtexec_log is None else _read_log(settings.trtexec_log)
    ignored, raised = (matching_codes(codes, settings.passes) for codes in (settings.ignore, settings.errors))
    run = start(source, without_ignored(settings))
    dla = run.judge.hardware if isinstance(run.judge, DlaJudge) else None
    found = _shape_findings(run.model, sample(run), dla is not None)
    before = dla and place(run.model, dla)
    rewrite(run, keep_cutouts=False)
    rewrites: dict[str, list[Remark]] = defaultdict(list)
    for remark in run.outcome.remarks:
        if remark.kind == "applied":
            rewrites[remark.node].append(remark)
    summary = None
    if dla and before:
        after = place(run.model, dla) if run.outcome.steps else before
        found += explain.fallbacks(before, after, rewrites)
        if log:
            found += explain.against_log(before, log, discovery.repairers(run.passes))
        summary = _dla_summary(run, dla, before, after)
    for remarks in rewrites.values():
        found += [Finding(each.pass_name, "error", each.node, each.message, fixable=True) for each in remarks]
    kept = [replace(f, severity="error") if f.code in raised else f for f in found if f.code not in ignored]
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "model"
    return Findings(name, settings.target, settings.precision, sorted(kept, key=lambda f: f.severity), summary)


def _dla_summary(run: Run, dla: Hardware, before: Placement, after: Placement) -> dict[str, Any]:
    is_dynamic = bool(freezing_advice(run.model))
    return {
        "prediction": True,
        "tensorrt_version": dla.release,
        **explain.totals(before),
        "subgraph_limit": dla.limits["subgraphs"],
        "optimized": explain.totals(after) if run.outcome.steps else None,
        "optimized_static": explain.totals(place(run.model, dla, frozen=True)) if is_dynamic else None,
        "nodes": explain.nodes(before),
    }
