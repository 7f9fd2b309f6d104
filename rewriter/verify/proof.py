"""Decides whether a run's result may be released: every rewrite needs evidence, and none may be contradicted."""

from __future__ import annotations

import io
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from rewriter.engine.arithmetic import rounds_otherwise
from rewriter.engine.driver import Outcome
from rewriter.errors import NotEquivalentError, UnverifiedCleanupError, UnverifiedError
from rewriter.files import PathLike, replacing
from rewriter.graph.inputs import shape_sets
from rewriter.graph.model import Model
from rewriter.runtime.half import Rehearsal
from rewriter.runtime.runner import RunError, quiet
from rewriter.verify.local import Local, Regions
from rewriter.verify.models import DIFFERENT, EQUIVALENT, Comparison, compare_models, progress_bar
from rewriter.verify.pair import Terms
from rewriter.verify.request import Request

WHOLE_MODEL, REGION = "whole-model", "region"
_HARMLESS = 0.02  # the relative error of a whole model in FP16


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
        return Comparison(EQUIVALENT, "the model is unchanged"), []
    given = shape_sets(original, request.shapes) if request.shapes else []
    steps = list(zip(outcome.steps, outcome.regions, strict=True))
    with progress_bar("verifying the model", "inputs", request.progress) as bar:
        terms = Terms(request.tolerances, tick=bar.update)
        if request.original:
            users = replace(terms, brief=True, original=request.original)
            if (found := compare_models(original, original, given, request.feeds, users)).outcome == DIFFERENT:
                raise NotEquivalentError(f"the new interface or opset changed the result: {found.message}")
        whole = compare_models(original, rewritten, given, request.feeds, terms)
    regions = Regions(original, [each[0] for each in outcome.regions], given, whole, request.tolerances)
    evidence, gaps = [], []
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
            bar.update()
    if whole.outcome == DIFFERENT:
        raise NotEquivalentError(f"the models differ: {whole.message}; no single rewrite is at fault, so try --skip")
    if gaps or not (whole or evidence):
        cause = gaps[0] if gaps else f"the result could not be verified: {whole.message}"
        message = f"{cause}; give real data with --inputs or sizes with --shape, or use --skip or --no-verify"
        lacking = [number for number, kinds in enumerate(evidence) if not kinds]
        if lacking and set(lacking) <= set(outcome.tidying):
            raise UnverifiedCleanupError(message, (outcome.steps[number].pass_name for number in lacking))
        raise UnverifiedError(message)
    if request.feeds and (request.precision != "tf32" or request.is_converted):
        _require_accuracy(original, rewritten, outcome, request)
    return _conclusion(whole, len(evidence)), evidence


def _require_accuracy(original: Model, rewritten: Model, outcome: Outcome, request: Request) -> None:
    """The engine has tried each rewrite in FP16 on made-up data. The user's may show more."""
    steps = zip(outcome.steps, outcome.regions, strict=True)
    regions = [(step, cutouts[0]) for step, cutouts in steps if not cutouts[0].prunes]
    suspects = {step.pass_name: cutout.traits for step, cutout in regions if rounds_otherwise(cutout)}
    if not suspects or any(traits.required or traits.neutral for traits in suspects.values()):
        return  # no engine computes such a node as ONNX Runtime does, so the original is no yardstick
    with quiet(), ExitStack() as cleanup, suppress(RunError):
        rehearsal = Rehearsal(original, rewritten, cleanup, _HARMLESS)
        for number, feed in enumerate(request.feeds, 1):
            if harm := rehearsal.harm(feed):
                raise NotEquivalentError(
                    f"in FP16, the rewrites spoil the result on feed {number} of --inputs: {harm}; "
                    f"leave out those that round otherwise with --skip {','.join(suspects)}"
                )


def _conclusion(whole: Comparison, rewrites: int) -> Comparison:
    message = whole.message
    if not whole:
        message = f"each of the {rewrites} rewrites agrees alone; the whole model proves nothing, as {message}"
    elif whole.notes:
        message += "; a given shape or feed could not be run"
    return Comparison(EQUIVALENT, message, whole.errors, notes=whole.notes)
