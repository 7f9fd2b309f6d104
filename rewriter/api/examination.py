"""The findings of `check`: about the file as it is, about the rewrites, and about what they would leave."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any

from rewriter.api import (
    calibration,
    demands,
    fitting,
    int8,
    parsing,
    precisions,
    tracking,
    unlocking,
    without_quantizers,
)
from rewriter.api.run import Run, failed_repairs
from rewriter.api.settings import Settings
from rewriter.config.choices import is_dla
from rewriter.engine import discovery
from rewriter.engine.phases import CLEANUP
from rewriter.errors import InputError
from rewriter.files import read_text
from rewriter.graph.inputs import show
from rewriter.graph.opsets import conversion_note
from rewriter.report.records import Finding, Remark
from rewriter.support.table import newer_than_the_table
from rewriter.targets import blockers, fixed_sizes
from rewriter.targets.dla import build_log, explain
from rewriter.targets.dla.build_log import BuildLog
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.placement import Placement, freezing_advice, place
from rewriter.targets.dla.rules import RULES, Obstacle
from rewriter.targets.dla.target import DlaJudge
from rewriter.text import counted

_OWN_CODES = ("assumed-shape", "lfs-pointer", "newer-release", "opset", "outputs", "static", "worth-tuning")
_DLA_CODES = (*demands.CODES, *explain.LOG_CODES, *(f"dla-{code}" for code in RULES))
CODES = (
    *_OWN_CODES,
    *precisions.CODES,
    *int8.CODES,
    fixed_sizes.CODE,
    *_DLA_CODES,
    *blockers.CODES,
    *without_quantizers.CODES,
    calibration.CODE,
    fitting.CODE,
    parsing.CODE,
    tracking.CODE,
    unlocking.CODE,
)
_FOR_SPEED = ("pays", "neutral")  # the judge's reasons for a rewrite that repairs nothing
_LEAST_SPEEDUP = 1.1  # of the whole model, for such rewrites to be errors; a smaller one is within the estimate's error


def read_log(settings: Settings) -> BuildLog | None:
    if (path := settings.trtexec_log) is None:
        return None
    if not is_dla(settings.target):
        raise InputError("--trtexec-log explains DLA fallbacks; give --target orin-dla or xavier-dla")
    log = build_log.parse(read_text(path, "replace"))
    if not log.says_anything:
        raise InputError(
            f"{path} says nothing of layers on a DLA; build with --useDLACore=0 --allowGPUFallback --verbose"
        )
    return log


def placed(run: Run) -> Placement | None:
    """For a DLA: the prediction for the model as it is now."""
    return place(run.model, run.judge.hardware) if isinstance(run.judge, DlaJudge) else None


def of_the_file(run: Run) -> list[Finding]:
    model = run.model
    found = [Finding("assumed-shape", "note", "", note) for note in run.assumed]
    found += tracking.untracked_data(run.loaded, run.settings.fix)
    for name, shape in model.frozen.items():
        found.append(Finding("static", "error", name, "the input is dynamic", f"freeze it at {show(shape)}", True))
    if model.graph.outputs != run.loaded.graph.outputs:
        cut = f"cut it at {', '.join(model.graph.outputs)}"
        found.append(Finding("outputs", "error", "", "the model has other outputs than --outputs names", cut, True))
    if run.made_constant:
        message = f"the model lists {counted(len(run.made_constant), 'weight')} as inputs"
        found.append(Finding(unlocking.CODE, "error", "", message, "make them constants", True))
    if isinstance(run.judge, DlaJudge) and (advice := freezing_advice(model)):
        why = Obstacle("dynamic-shape", "every layer with a dynamic dimension is predicted to fall back to the GPU")
        found.append(replace(explain.noted("", why), fix=advice))
    return found


def _dla_summary(run: Run, dla: Hardware, before: Placement, after: Placement) -> dict[str, Any]:
    is_dynamic = bool(freezing_advice(run.model))
    is_idle = run.outcome.is_only_tidied and explain.totals(after) == explain.totals(before)
    return {
        "prediction": True,
        "tensorrt_version": dla.release,
        **explain.totals(before),
        "subgraph_limit": dla.limits["subgraphs"],
        "optimized": explain.totals(after) if run.outcome.steps and not is_idle else None,
        "optimized_static": explain.totals(place(run.model, dla, frozen=True)) if is_dynamic else None,
        "nodes": explain.nodes(before),
    }


def of_the_rewrites(
    run: Run, before: Placement | None, log: BuildLog | None, speedup: float | None
) -> tuple[list[Finding], dict[str, Any] | None]:
    """A finding for each rewrite, and for a DLA the summary. There, a rewrite goes with the fallback that it repairs.

    One that is only for speed is a note, unless the whole model is estimated to gain enough. Cleanup gives none.
    """
    rewrites: dict[str, list[Remark]] = defaultdict(list)
    for remark in run.outcome.remarks:
        if remark.kind == "applied" and remark.code != CLEANUP:
            rewrites[remark.node].append(remark)
    found: list[Finding] = []
    summary = None
    if before is not None and isinstance(run.judge, DlaJudge):
        after = place(run.model, run.judge.hardware) if run.outcome.steps else before
        found += [*explain.fallbacks(before, after, rewrites), *explain.overall(before, after)]
        found += demands.unmet(run.settings, explain.totals(before), explain.totals(after))
        if log is not None:
            found += explain.against_log(before, log, discovery.repairers(run.passes))
        summary = _dla_summary(run, run.judge.hardware, before, after)
    is_worth_it = speedup is not None and speedup >= _LEAST_SPEEDUP
    for remark in chain.from_iterable(rewrites.values()):
        severity = "note" if remark.code in _FOR_SPEED and not is_worth_it else "error"
        found.append(Finding(remark.pass_name, severity, remark.node, remark.message, fixable=True))
    return found, summary


def of_the_result(run: Run) -> list[Finding]:
    found = parsing.parser_findings(run) if run.settings.parse else []
    found += blockers.findings(run.model, run.judge.target, failed_repairs(run))
    found += fixed_sizes.findings(run.model, "error")
    if note := newer_than_the_table(run.judge.target):
        found.append(Finding("newer-release", "note", "", note))
    if run.calibration:
        found += run.calibration.findings(run.settings.inputs is not None)
    if run.fitting:
        found += run.fitting.findings()
    found += precisions.fp32_note(run)
    found += unlocking.constant_weights_hint(run)
    if run.model.unconverted is not None and run.model.changed and not run.outcome.is_only_tidied:
        found.append(Finding("opset", "note", "", f"in the output of optimize, {conversion_note(run.model)}"))
    places = Counter(remark.pass_name for remark in run.outcome.remarks if remark.code == "worth-tuning")
    for name, count in places.items():
        message = f"{name} may be faster at {counted(count, 'place')}"
        found.append(Finding("worth-tuning", "note", "", message, "optimize --tune"))
    return found
