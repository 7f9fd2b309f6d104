"""Where the engine will not run in the precision that its user expects: INT8 that is lost, and an FP32 file."""

from __future__ import annotations

from pathlib import Path

from onnx import TensorProto

from rewriter.api.run import Run
from rewriter.config.choices import is_dla
from rewriter.convert.quantizers import is_static_int8
from rewriter.graph.inputs import usual_precision
from rewriter.graph.precisions import computes_in, computes_in_fp32
from rewriter.pass_api.target import has_strong_types
from rewriter.report.outcome import INT8_LOST, RUNS_IN_FP32
from rewriter.report.records import Finding
from rewriter.text import counted

CODES = (INT8_LOST, RUNS_IN_FP32)
_QUANTIZE_AGAIN = (
    "quantize the float model again, to symmetric INT8 "
    "(in ONNX Runtime: quantize_static with ActivationSymmetric and QInt8)"
)


def of_the_engine(run: Run) -> str:
    """The precision that the result will run in. A strongly typed engine takes it from the file.

    Rewrites are still chosen for the precision that was asked for, which the file has once it is converted.
    """
    target = run.judge.target
    if computes_in(run.output, TensorProto.BFLOAT16):
        return "bf16"
    if not has_strong_types(target) or target.precision == "tf32":
        return target.precision
    if usual_precision(run.output) == "int8":
        return "int8"
    return "fp32" if computes_in_fp32(run.output) else "fp16"


def fp32_note(run: Run) -> list[Finding]:
    """On a DLA, the rule for strong types says it."""
    if run.facts.precision != "fp32" or run.settings.narrowing or is_dla(run.settings.target):
        return []
    message = "this TensorRT takes the precision from the file, so the model will run in FP32"
    return [Finding(RUNS_IN_FP32, "note", "", message, "convert it with --to-fp16, which is lossy")]


def _cure(run: Run) -> str:
    can_be_fitted = not is_dla(run.settings.target) and not run.fitting and is_static_int8(run.loaded)
    return f"give --fit-int8, which is lossy, or {_QUANTIZE_AGAIN}" if can_be_fitted else _QUANTIZE_AGAIN


def _loss(run: Run) -> str:
    first, *others = run.int8_losses
    places = f"{first} and {counted(len(others), 'more rewrite')}" if others else first
    return f"{'some' if usual_precision(run.model) == 'int8' else 'all'} of its INT8, by {places}"


def int8_is_lost(run: Run) -> list[Finding]:
    """For `optimize`."""
    if not run.int8_losses:
        return []
    return [Finding(INT8_LOST, "note", "", f"the model has lost {_loss(run)}", _cure(run))]


def int8_would_be_lost(run: Run, severity: str) -> Finding:
    """For `check`."""
    message = f"the model would lose {_loss(run)}, so it is not rewritten in place"
    return Finding(INT8_LOST, severity, "", message, _cure(run))


def irreplaceable(run: Run) -> dict[Path, str]:
    """The input's file if the result must not take its place, in the form that `require_apart` takes."""
    if not run.int8_losses or run.loaded.path is None:
        return {}
    return {run.loaded.path: f"the input model, which would lose {_loss(run)}; {_cure(run)}, or write another file"}
