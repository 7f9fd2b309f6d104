"""The stage of `optimize` that converts the rewritten model to FP16, and what it reports."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.api.front_ends import keeps_the_files_types
from rewriter.api.run import Run, request_of
from rewriter.config.choices import is_dla
from rewriter.errors import NotEquivalentError, UnverifiedError
from rewriter.graph.sampling import assume
from rewriter.text import counted, first_few

if TYPE_CHECKING:
    from rewriter.convert.full_precision import Kept
    from rewriter.verify.models import Comparison


def _kept_notes(kept: Kept) -> list[str]:
    notes = []
    for reason in dict.fromkeys(kept.values()):
        nodes = list(dict.fromkeys(step.node for step in kept if kept[step] is reason))
        names = first_few([f"'{node.name}'" for node in nodes])
        notes.append(f"--to-fp16 kept {counted(len(nodes), 'node')} in FP32, as {reason.value}: {names}")
    return notes


def _record(run: Run, check: Comparison) -> None:
    """Put the error of the converted model in the place of the rewrites' own, which is far smaller."""
    from rewriter.verify.halving import TOLERANCE
    from rewriter.verify.models import DIFFERENT

    if not check:
        kind = NotEquivalentError if check.outcome == DIFFERENT else UnverifiedError
        advice = "allow more with --rtol and --atol" if run.feeds else "check on real data with --inputs"
        raise kind(f"--to-fp16 failed its check: {check.message}; drop the flag, or {advice}")
    if run.tolerances:
        cost = "each output is within its tolerance"
    else:
        error = max(error for error, _ in check.errors.values())
        cost = f"the relative L2 error is {error:.2g} (at most {TOLERANCE} allowed)"
    run.facts.sections["verification"] = check.summary().to_dict() | {"message": f"in FP16, {check.message}"}
    run.facts.notes += [f"converted to FP16, which is lossy: {cost}", *check.notes]


def convert_to_fp16(run: Run) -> None:
    from rewriter.verify.halving import halved

    result = halved(run.model, request_of(run), run.settings.verify)
    if result.model is None:
        run.facts.notes.append("--to-fp16 changed nothing: every layer is in half precision already, or needs FP32")
    else:
        if result.check is None:
            run.facts.notes.append("converted to FP16, which is lossy; the error was not checked")
        else:
            _record(run, result.check)
        run.output = result.model
        run.output.external, run.output.unconverted = run.model.external, run.model.unconverted
        assume(run.output, run.settings.shapes)
    run.facts.notes += _kept_notes(result.kept)
    target = run.judge.target
    if result.model and result.kept and not keeps_the_files_types(target) and not is_dla(target.name):
        run.facts.notes.append("build it strongly typed (TensorRT 10 on): the FP16 flag may override the kept nodes")
