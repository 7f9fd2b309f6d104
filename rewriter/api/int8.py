"""What `check` and `optimize` say of a Q/DQ model on a GPU: which layers run in INT8, and why the rest do not."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rewriter.api.run import Run
from rewriter.config.choices import is_dla
from rewriter.report.records import Finding
from rewriter.targets.gpu.int8_findings import RULES, Prediction, is_quantized, predict

CODES = tuple(RULES)


def predicted(run: Run) -> Prediction | None:
    """For the model as it is now."""
    return predict(run.model) if not is_dla(run.settings.target) and is_quantized(run.model) else None


def of_a_check(run: Run, before: Prediction | None) -> tuple[list[Finding], dict[str, Any] | None]:
    """The findings and the summary, once the model is rewritten. `before` is the prediction for the file."""
    if before is None:
        return [], None
    after = predict(run.model) if run.outcome.steps else before
    summary = before.to_dict() | {"optimized": after.to_dict() if run.outcome.steps else None}
    if run.int8_losses:  # what such a repair leaves is no news, and what it removes is not mended
        return before.findings, summary
    left = {(each.code, each.node) for each in after.findings}
    mended = [_mended(each) for each in before.findings if (each.code, each.node) not in left]
    return mended + after.findings, summary


def _mended(finding: Finding) -> Finding:
    return replace(finding, fix="optimize repairs that exactly", fixable=True)


def review(run: Run) -> None:
    """For `optimize`."""
    if after := predicted(run):
        run.facts.sections["int8"] = after.to_dict()
        run.facts.findings += after.findings
