"""The stage of `optimize` that converts the rewritten model to FP16."""

from __future__ import annotations

from rewriter.api.run import Run, request_of
from rewriter.graph.sampling import assume


def convert_to_fp16(run: Run) -> None:
    from rewriter.verify.halving import halved

    run.output, notes = halved(run.model, request_of(run), run.settings.verify)
    if run.output is not run.model:
        run.output.unconverted = run.model.unconverted
        assume(run.output, run.settings.shapes)
    run.facts.notes += notes
