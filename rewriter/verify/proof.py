"""Decides whether a run's result may be released: every rewrite needs evidence, and none may be contradicted."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rewriter.engine.driver import Outcome
from rewriter.errors import NotEquivalentError, UnverifiedError
from rewriter.files import PathLike, replacing
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import Shapes, shape_sets
from rewriter.graph.model import Model
from rewriter.verify.local import Local, Regions
from rewriter.verify.models import DIFFERENT, EQUIVALENT, Comparison, compare_models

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


def prove(
    original: Model,
    rewritten: Model,
    outcome: Outcome,
    shapes: Shapes | None,
    feeds: Sequence[Feed] | None,
    reproducer: PathLike | None,
) -> tuple[Comparison, list[list[str]]]:
    """The overall result, and the kinds of evidence for each step. Raises unless the result is "equivalent"."""
    if not rewritten.changed:
        return Comparison(EQUIVALENT, "the model is unchanged"), []
    given = shape_sets(original, shapes) if shapes else []
    whole = compare_models(original, rewritten, given, feeds or ())
    regions, evidence, gaps = Regions(original, [each[0] for each in outcome.regions], given, whole), [], []
    for step, cutouts in zip(outcome.steps, outcome.regions, strict=True):
        covered = bool(whole) and cutouts[0].scopes == [""]  # a subgraph or function may never have run
        local, where = regions.compare_in_context(cutouts, thorough=not covered), f"{step.pass_name} at '{step.node}'"
        if local.verification.outcome == DIFFERENT:
            advice = f"leave it out with --skip {step.pass_name}{_save_reproducer(local, reproducer)}"
            raise NotEquivalentError(f"{where} changed the result: {local.verification.message}; {advice}")
        evidence.append([WHOLE_MODEL] * covered + [REGION] * bool(local.verification))
        if not evidence[-1]:
            gaps.append(f"{where} could not be verified: {local.verification.message}")
    if whole.outcome == DIFFERENT:
        raise NotEquivalentError(f"the models differ: {whole.message}; no single rewrite is at fault, so try --skip")
    if gaps or not (whole or evidence):
        cause = gaps[0] if gaps else f"the result could not be verified: {whole.message}"
        raise UnverifiedError(
            f"{cause}; give real data with --inputs or sizes with --shape, or use --skip or --no-verify"
        )
    if whole:
        return whole, evidence
    message = f"each of the {len(evidence)} rewrites agrees alone; the whole model proves nothing, as {whole.message}"
    return Comparison(EQUIVALENT, message), evidence
