"""Decides whether a run's result may be released: every rewrite needs evidence, and none may be contradicted."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np

from rewriter.engine.driver import Outcome
from rewriter.errors import NotEquivalentError, UnverifiedError
from rewriter.files import PathLike, replacing
from rewriter.graph.inputs import shape_sets
from rewriter.graph.model import Model
from rewriter.verify.local import Local, Regions
from rewriter.verify.models import DIFFERENT, EQUIVALENT, Comparison, compare_models, progress_bar
from rewriter.verify.pair import Terms
from rewriter.verify.partial_sums import overflow_warnings, summands
from rewriter.verify.request import Request

WHOLE_MODEL, REGION = "whole-model", "region"


def _save_reproducer(local: Local, folder: PathLike | None) -> str:
    if folder is None or local.models is None:
        return ""
    Path(folder).mkdir(exist_ok=True)
    arrays = io.BytesIO()
    feed = {
        name: v if v.dtype.kind in "biuf" else v.astype(np.float32)
        for name, v in (local.verification.feed or {}).items()
    }
    np.savez_compressed(arrays, **feed)  # type: ignore[arg-type]
    contents = [model.SerializeToString() for model in local.models] + [arrays.getvalue()]
    for name, content in zip(("before.onnx", "after.onnx", "inputs.npz"), contents, strict=True):
        with replacing(Path(folder) / name) as stream:
            stream.write(content)
    return f"; a reproducer is in {folder}"


def prove(original: Model, rewritten: Model, outcome: Outcome, request: Request) -> tuple[Comparison, list[list[str]]]:
    """The overall result, and the kinds of evidence for each step. Raises unless the result is "equivalent"."""
    if not rewritten.changed:
        message = "no rewrite came before the conversion to FP16" if request.to_fp16 else "the model is unchanged"
        return Comparison(EQUIVALENT, message), []
    given = shape_sets(original, request.shapes) if request.shapes else []
    steps = list(zip(outcome.steps, outcome.regions, strict=True))
    splitting = {step.pass_name for step, cutouts in steps if cutouts[0].traits.partial_sums}
    with progress_bar("verifying the model", "inputs", request.progress) as bar:
        terms = Terms(request.tolerances, watched=summands(rewritten.graph, splitting), tick=bar.update)
        whole = compare_models(original, rewritten, given, request.feeds, terms)
    regions = Regions(original, [each[0] for each in outcome.regions], given, whole, request.tolerances)
    evidence, gaps, peaks = [], [], dict(whole.peaks)
    with progress_bar("verifying each rewrite", "rewrites", request.progress, len(steps)) as bar:
        for step, cutouts in steps:
            covered = bool(whole) and cutouts[0].scopes == [""]  # a subgraph or function may never have run
            local = regions.compare_in_context(cutouts, thorough=not covered)
            found, where = local.verification, f"{step.pass_name} at '{step.node}'"
            if found.outcome == DIFFERENT:
                advice = f"leave it out with --skip {step.pass_name}{_save_reproducer(local, request.reproducer)}"
                raise NotEquivalentError(f"{where} changed the result: {found.message}; {advice}")
            evidence.append([kind for kind, holds in ((WHOLE_MODEL, covered), (REGION, found)) if holds])
            if not evidence[-1]:
                gaps.append(f"{where} could not be verified: {found.message}")
            peaks = found.peaks | peaks
            bar.update()
    if whole.outcome == DIFFERENT:
        raise NotEquivalentError(f"the models differ: {whole.message}; no single rewrite is at fault, so try --skip")
    if gaps or not (whole or evidence):
        cause = gaps[0] if gaps else f"the result could not be verified: {whole.message}"
        raise UnverifiedError(
            f"{cause}; give real data with --inputs or sizes with --shape, or use --skip or --no-verify"
        )
    return _conclusion(whole, len(evidence), peaks, request), evidence


def _conclusion(whole: Comparison, rewrites: int, peaks: dict[str, float], request: Request) -> Comparison:
    message = whole.message
    if not whole:
        message = f"each of the {rewrites} rewrites agrees alone; the whole model proves nothing, as {message}"
    elif whole.notes:
        message += "; a given shape or feed could not be run"
    if request.to_fp16:
        message = f"before the conversion to FP16, {message}"
    notes = list(whole.notes)
    if request.precision != "tf32" or request.to_fp16:
        notes += overflow_warnings(peaks)
    return Comparison(EQUIVALENT, message, whole.errors, notes=tuple(notes))
