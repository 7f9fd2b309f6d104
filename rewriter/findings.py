"""Read-only findings: what `optimize` would change, and what is predicted to fall back from a DLA."""

from __future__ import annotations

import fnmatch
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewriter import choosers, discovery, driver
from rewriter.errors import InputError, unknown
from rewriter.files import PathLike, read_text
from rewriter.graph.freeze import fold_shape_arithmetic
from rewriter.graph.inputs import Shapes, show
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.pipeline import make_context
from rewriter.report.findings import Finding, Findings
from rewriter.report.records import Remark
from rewriter.targets.dla import DlaTarget, build_log, explain
from rewriter.targets.dla.placement import freezing_advice, place
from rewriter.targets.dla.rules import RULES, Obstacle

_OWN_CODES = ("assumed-shape", "lfs-pointer", "static")


def matching_codes(patterns: Sequence[str]) -> set[str]:
    """The codes that patterns such as "dla-*" stand for."""
    known = [*_OWN_CODES, *explain.LOG_CODES, *discovery.installed(), *(f"dla-{code}" for code in RULES)]
    codes: set[str] = set()
    for pattern in patterns.split(",") if isinstance(patterns, str) else patterns:
        if not (found := fnmatch.filter(known, pattern)):
            raise unknown("code", pattern, known)
        codes.update(found)
    return codes


def skipped_passes(skip: Sequence[str], ignore: Sequence[str]) -> list[str]:
    """To ignore a pass's code is to skip the pass, so that no finding builds on its rewrites."""
    return [
        *(skip.split(",") if isinstance(skip, str) else skip),
        *matching_codes(ignore) & discovery.installed().keys(),
    ]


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
    passes: Sequence[str] | None = None,
    skip: Sequence[str] = (),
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
    settings = {"target": target, "precision": precision, "multiple": multiple, "tensorrt_version": tensorrt_version}
    context = make_context({**settings, "dla_limits": dla_limits})
    dla = context.target._hardware if isinstance(context.target, DlaTarget) else None
    if trtexec_log is not None and dla is None:
        raise InputError("--trtexec-log explains DLA fallbacks; give --target orin-dla or xavier-dla")
    log = None if trtexec_log is None else _read_log(trtexec_log)
    ignored, raised = matching_codes(ignore), matching_codes(errors)
    selected, work = discovery.select(passes, skipped_passes(skip, ignore)), load(model)
    found = _shape_findings(work, work.assume(shapes, static), dla is not None)
    before = dla and place(work, dla)
    if static:
        fold_shape_arithmetic(work)
    outcome = driver.run(work, selected, context, choosers.by_cost(context.target))
    rewrites: dict[str, list[Remark]] = defaultdict(list)
    for remark in outcome.remarks:
        if remark.kind == "applied":
            rewrites[remark.node].append(remark)
    summary = None
    if dla and before:
        after = place(work, dla) if outcome.steps else before
        found += explain.fallbacks(before, after, rewrites)
        found += explain.against_log(before, log) if log else ()
        summary = {
            "prediction": True,
            "tensorrt_version": dla.release,
            **explain.totals(before),
            "subgraph_limit": dla.limits["subgraphs"],
            "optimized": explain.totals(after) if outcome.steps else None,
            "optimized_static": explain.totals(place(work, dla, frozen=True)) if freezing_advice(work) else None,
            "nodes": explain.nodes(before),
        }
    found += [Finding(r.pass_name, "error", r.node, r.message, fixable=True) for rs in rewrites.values() for r in rs]
    kept = [replace(f, severity="error") if f.code in raised else f for f in found if f.code not in ignored]
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "model"
    return Findings(name, target, precision, sorted(kept, key=lambda finding: finding.severity), summary)
