"""Read-only findings: what `optimize` would change, and what is predicted to fall back from a DLA."""

from __future__ import annotations

import fnmatch
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewriter.api import demands, tracking
from rewriter.api.optimize import optimized
from rewriter.api.run import Run, rewrite, sample, start
from rewriter.api.settings import Settings
from rewriter.config.choices import is_dla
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

FIXED = "fixed"
_OWN_CODES = ("assumed-shape", "lfs-pointer", "outputs", "static", tracking.CODE, *demands.CODES)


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
    min_dla_share: float | str | None = None,
    max_dla_subgraphs: int | None = None,
    fix: bool = False,
    inputs: Any = None,
) -> Findings:
    """List what could be improved in a model, given as a path, a ModelProto or a GraphSurgeon graph.

    What `optimize` would fix with the same arguments is an error; the rest are notes, unless their codes are in
    `errors`. Findings whose codes are in `ignore` are left out. The result is false if there is an error.

    Nothing is written and no model is run, unless `fix` is set: a file with errors that can be fixed is then rewritten
    in place, verified with `inputs` if given, and the result is that of the new file.
    """
    return checked(model, Settings.of(locals()))


def checked(source: Any, settings: Settings) -> Findings:
    if settings.fix and (settings.trtexec_log is not None or not isinstance(source, str | os.PathLike)):
        raise InputError("--fix rewrites a file in place: give the model's path, and no --trtexec-log")
    found = _examined(source, settings)
    if settings.fix and any(finding.fixable and finding.severity == "error" for finding in found.findings):
        return _fixed(source, settings)
    return found


def _fixed(path: PathLike, settings: Settings) -> Findings:
    """Rewrite a model in place, and say what is left."""
    report = optimized(path, replace(without_ignored(settings), output=path))[0].report.to_dict()
    applied = dict.fromkeys(step["pass"] for step in report["rewrites"])
    message = f"rewritten in place and verified: {', '.join(applied) or 'its inputs or outputs'}"
    if data := report["written"]["data"]:
        message += f"; its weights are now in {', '.join(data)}"
    left = _examined(path, settings)
    return replace(left, findings=[Finding(FIXED, "note", "", message), *left.findings])


def _examined(source: Any, settings: Settings) -> Findings:
    if settings.trtexec_log is not None and not is_dla(settings.target):
        raise InputError("--trtexec-log explains DLA fallbacks; give --target orin-dla or xavier-dla")
    log = None if settings.trtexec_log is None else _read_log(settings.trtexec_log)
    ignored, raised = (matching_codes(codes, settings.passes) for codes in (settings.ignore, settings.errors))
    run = start(source, without_ignored(settings))
    dla = run.judge.hardware if isinstance(run.judge, DlaJudge) else None
    found = _shape_findings(run.model, sample(run), dla is not None)
    found += tracking.untracked_data(run.loaded, settings.fix)
    if run.model.graph.outputs != run.loaded.graph.outputs:
        cut = f"cut it at {', '.join(run.model.graph.outputs)}"
        found.append(Finding("outputs", "error", "", "the model has other outputs than --outputs names", cut, True))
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
        found += demands.unmet(settings, explain.totals(before), explain.totals(after))
        summary = _dla_summary(run, dla, before, after)
    for remarks in rewrites.values():
        found += [Finding(each.pass_name, "error", each.node, each.message, fixable=True) for each in remarks]
    kept = [replace(f, severity="error") if f.code in raised else f for f in found if f.code not in ignored]
    kept.sort(key=lambda finding: finding.severity)
    return Findings(run.source or "model", settings.target, run.facts.precision, kept, summary)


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
