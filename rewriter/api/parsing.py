"""Asks TensorRT's parser, if one is installed: a model that it takes is never turned into one that it refuses."""

from __future__ import annotations

import bisect
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rewriter.api.run import Run, rewrite, sample
from rewriter.engine.plan import Replay
from rewriter.engine.site import Chooser, Decision, Site
from rewriter.errors import MeasureError, PassError
from rewriter.graph.load import as_read, load, reload
from rewriter.graph.model import Model
from rewriter.graph.opsets import FIRST_IR_WITH_FUNCTIONS
from rewriter.graph.save import on_disk, to_proto
from rewriter.measure.network import Objection, ParseSummary, parse_summary, start_parser
from rewriter.measure.process import installed_engines
from rewriter.measure.progress import waiting
from rewriter.report.records import Finding, Step
from rewriter.text import counted

CODE = "parser"

__all__ = ["CODE", "parser_findings", "require_parsing", "start_parser"]


def _summary(run: Run, model: Model) -> ParseSummary | None:
    if not installed_engines():
        return None
    label = f"TensorRT is parsing {counted(model.node_count(), 'node')}"
    with tempfile.TemporaryDirectory(prefix="trt-rewriter-") as folder, waiting(label, run.settings.progress):
        found = parse_summary([on_disk(model, Path(folder, "model.onnx"))], run.settings.plugins, run.settings.target)
    return found[0] if found else None


def _is_chosen(run: Run, parser: ParseSummary) -> bool:
    """Whether the parser is that of the TensorRT that will build the engine. Another's refusal says nothing of it."""
    target = run.judge.target
    engine = "tensorrt-rtx" if target.name == "tensorrt-rtx" else "tensorrt"
    return parser.engine == engine and target.tensorrt_version in (None, parser.release)


def _caveat(run: Run, parser: ParseSummary) -> str:
    if _is_chosen(run, parser):
        return ""
    major, minor = parser.release
    return f"; that says nothing of the chosen TensorRT, which is not {parser.engine} {major}.{minor}"


def _is_changed(run: Run) -> bool:
    return run.output.changed or run.output is not run.loaded


def _with_stand_ins(model: Model, source: Model) -> Model:
    """With the functions that say what the passes' custom operators compute, in place of their plugins."""
    proto = to_proto(model)
    proto.functions.extend(source.references.values())
    proto.ir_version = max(proto.ir_version, FIRST_IR_WITH_FUNCTIONS)
    return load(proto)


def _of_result(run: Run) -> ParseSummary | None:
    """A plugin that a pass brings in need not be installed here, so the rest of the model is parsed without it."""
    found = _summary(run, run.output)
    if found is None or found.parses or not run.model.references:
        return found
    without_plugins = _summary(run, _with_stand_ins(run.output, run.model))
    if without_plugins is not None and without_plugins.parses:
        operators = ", ".join(name for _, name in run.model.references)
        run.facts.notes.append(f"the result needs a plugin for {operators}; the parser was asked about the rest")
    return without_plugins


def _first(steps: Sequence[Step], count: int) -> Chooser:
    """Takes so many of the steps. A replay alone would go on tidying."""
    replay, taken = Replay(steps[:count]), 0

    def choose(site: Site) -> Decision | None:
        nonlocal taken
        decision = replay(site) if taken < count else None
        if decision and decision.change:
            taken += 1
        return decision

    return choose


def _breaks(run: Run, count: int) -> bool:
    """Whether the parser refuses the model after the run's first `count` rewrites."""
    model = reload(run.model)
    choose = _first(run.outcome.steps, count)
    trial = replace(run, model=model, output=model, choose=choose, calibration=None, facts=replace(run.facts, notes=[]))
    sample(trial)
    rewrite(trial, keep_cutouts=False)
    found = _of_result(trial)
    return found is not None and not found.parses


def _culprit(run: Run) -> tuple[str, str]:
    """What made the model unparsable, and how to leave it out."""
    steps = run.outcome.steps
    count = bisect.bisect_left(range(len(steps) + 1), True, key=lambda count: _breaks(run, count))
    if count > len(steps):
        return f"the conversion to {str(run.settings.narrowing).upper()}", f"leave out --to-{run.settings.narrowing}"
    if count == 0:
        return (
            "preparing its inputs and outputs",
            "leave out --static, --outputs, --constant-weights or what changes a border",
        )
    step = steps[count - 1]
    return f"{step.pass_name} at '{step.node}'", f"leave it out with --skip {step.pass_name}"


def require_parsing(run: Run) -> None:
    """Raise if the input parses and the result does not.

    A verified run reports on both. Any other parses only a changed result, and the input only if that is refused.
    """
    is_reported, is_changed = run.settings.verify, _is_changed(run)
    if not is_reported and not is_changed:
        return
    after = _of_result(run)
    if after is None or (after.parses and not is_reported):
        return
    before = (_summary(run, as_read(run.loaded)) if is_changed else None) or after
    if before.parses and not after.parses:
        cause, advice = _culprit(run)
        raise PassError(
            f"{after.engine} parses the model, but not after {cause}: {after.error}; nothing was written; {advice}"
        )
    run.facts.sections["parser"] = {
        "engine": before.engine,
        "is_chosen": _is_chosen(run, before),
        "parses": [before.parses, after.parses],
        "reshapes": [before.reshapes, after.reshapes],
        "errors": [before.error, after.error],
    }
    if after.error:
        run.facts.notes.append(f"{after.engine} cannot parse the result: {after.error}{_caveat(run, after)}")


def _node_name(model: Model, objection: Objection) -> str:
    """The parser has no name for an unnamed node, which we call after its first output."""
    nodes = model.proto.graph.node
    if objection.node or not 0 <= objection.index < len(nodes):
        return objection.node
    node = nodes[objection.index]
    return str(next(iter(node.output), "")) if node.op_type == objection.op and not node.name else ""


def _finding(run: Run, model: Model, parser: ParseSummary, objection: Objection, fixable: bool) -> Finding:
    what = f"this {objection.op}" if objection.op else "the model"
    message = f"the parser of {parser.engine} refuses {what}: {objection.reason}{_caveat(run, parser)}"
    severity = "error" if _is_chosen(run, parser) else "note"
    return Finding(CODE, severity, _node_name(model, objection), message, fixable=fixable)


def parser_findings(run: Run) -> list[Finding]:
    """For `check --parse`, once the model is rewritten in memory: what the real parser says of the file.

    If it refuses the rewritten model too, the findings are about that, since they are what `optimize` would leave.
    """
    original = as_read(run.loaded)
    before = _summary(run, original)
    if before is None:
        raise MeasureError("--parse needs a TensorRT that starts here; trt-rewriter[tensorrt-rtx] needs no GPU")
    if before.parses:
        return []
    after = (_of_result(run) if _is_changed(run) else None) or before
    if after.parses or after is before:
        return [_finding(run, original, before, each, after.parses) for each in before.objections]
    rewritten = load(to_proto(run.output))
    return [_finding(run, rewritten, after, each, fixable=False) for each in after.objections]
