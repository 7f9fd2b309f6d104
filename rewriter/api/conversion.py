"""The stage of `optimize` that converts the rewritten model to FP16 or BF16, and what it reports."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rewriter.api.run import Run, request_of
from rewriter.errors import NotEquivalentError, UnverifiedError
from rewriter.graph.borders import TYPES
from rewriter.graph.node import Node
from rewriter.graph.precisions import casts_between_floats, share_in_halves
from rewriter.graph.sampling import assume
from rewriter.text import counted, first_few

if TYPE_CHECKING:
    from rewriter.convert.full_precision import Kept, Reason
    from rewriter.verify.models import Comparison

_MOST_NAMED = 12  # of the nodes that were asked for or searched for


def _by_reason(kept: Kept) -> dict[Reason, list[Node]]:
    return {
        reason: list(dict.fromkeys(step.node for step in kept if kept[step] is reason))
        for reason in dict.fromkeys(kept.values())
    }


def _kept_notes(kept: Kept, half: str) -> Iterable[str]:
    from rewriter.convert.full_precision import Reason

    for reason, nodes in _by_reason(kept).items():
        names = [f"'{node.name}'" for node in nodes]
        listed = first_few(names, _MOST_NAMED) if reason in (Reason.ASKED, Reason.ERROR) else first_few(names)
        yield f"--to-{half} kept {counted(len(nodes), 'node')} in FP32, as {reason.of(half)}: {listed}"


def _section(run: Run, kept: Kept, half: str) -> dict[str, Any]:
    nodes = [
        {"node": node.name, "op": node.op, "reason": reason.of(half)}
        for reason, listed in _by_reason(kept).items()
        for node in listed
    ]
    return {
        "type": half,
        "share": share_in_halves(run.output),
        "casts": casts_between_floats(run.output),
        "kept": nodes,
    }


def _record(run: Run, check: Comparison, half: str) -> None:
    """Put the error of the converted model in the place of the rewrites' own, which is far smaller."""
    from rewriter.verify.halving import TOLERANCES
    from rewriter.verify.models import DIFFERENT

    if not check:
        kind = NotEquivalentError if check.outcome == DIFFERENT else UnverifiedError
        advice = "allow more with --rtol and --atol" if run.feeds else "check on real data with --inputs"
        raise kind(f"--to-{half} failed its check: {check.message}; drop the flag, or {advice}")
    if run.tolerances:
        cost = "each output is within its tolerance"
    else:
        error = max(error for error, _ in check.errors.values())
        cost = f"the relative L2 error is {error:.2g} (at most {TOLERANCES[TYPES[half]]} allowed)"
    message = f"in {half.upper()}, {check.message}"
    run.facts.sections["verification"] = check.summary().to_dict() | {"message": message}
    run.facts.notes += [f"converted to {half.upper()}, which is lossy: {cost}", *check.notes]


def convert(run: Run, half: str) -> None:
    """`half` is "fp16" or "bf16"."""
    from rewriter.verify.halving import halved

    result = halved(run.model, TYPES[half], request_of(run), run.keeping.test(), run.settings.verify)
    if result.model is None:
        run.facts.notes.append(f"--to-{half} changed nothing: every layer is in half precision already, or needs FP32")
    else:
        if result.check is None:
            run.facts.notes.append(f"converted to {half.upper()}, which is lossy; the error was not checked")
        else:
            _record(run, result.check, half)
        run.output, run.output.external = result.model, run.model.external
        if run.output.graph.opset != run.loaded.graph.opset or run.loaded.unconverted:
            run.output.unconverted = run.loaded.unconverted or run.loaded
        assume(run.output, run.settings.shapes)
    run.facts.sections["conversion"] = _section(run, result.kept, half)
    run.facts.notes += _kept_notes(result.kept, half)
