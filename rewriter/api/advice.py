"""The commands to run next, ready to paste into a shell."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from rewriter.api import unlocking
from rewriter.api.recipes import profile_of, recipe_for
from rewriter.api.run import Run, needed_repairs
from rewriter.api.settings import Settings
from rewriter.config import borders
from rewriter.config.choices import is_dla
from rewriter.config.shapes import typed
from rewriter.engine import discovery
from rewriter.files import is_same_file
from rewriter.graph.inputs import given_sets, real_inputs, shape_sets
from rewriter.measure import trtexec_flags
from rewriter.measure.trtexec_flags import dynamic
from rewriter.pass_api.target import has_strong_types
from rewriter.report.outcome import RUNS_IN_FP32
from rewriter.report.records import Advice, Finding

_DEFAULTS = Settings()
# The settings that a suggested command repeats.
_OF_THE_TARGET = ("target", "precision", "tensorrt_version", "dla_limits")
_OF_A_MEASUREMENT = ("precision", "shapes", "inputs", "plugins", "trtexec")
_OF_THE_MODEL = ("shapes", "static", "outputs", "constant_weights", "calibration_cache", "fit_int8")
_OF_THE_TYPES = ("to_fp16", "to_bf16", "keep_fp32", *borders.KEYS)
_OF_THE_CHOICE = ("passes", "skip", "multiple", "force", "tune", "tune_cache", "plugins", "trtexec")
_OF_A_REWRITING = (
    *_OF_THE_TARGET,
    *_OF_THE_MODEL,
    *_OF_THE_TYPES,
    "inputs",
    "rtol",
    "atol",
    *_OF_THE_CHOICE,
    "save_engine",
)
_OF_A_CONVERSION = (*_OF_THE_TARGET, "shapes", "inputs", "plugins", "passes", "to_fp16", "save_engine")
_FLAGS = {"shapes": "--shape", "dla_limits": "--dla-limit"}


def _texts(key: str, settings: Settings) -> list[str]:
    """What follows a setting's flag, for each time that it is given. Nothing, for what only Python can express."""
    value = getattr(settings, key)
    if key == "shapes":
        return [",".join(typed(*entry) for entry in each.items()) for each in given_sets(value) if each]
    if key in ("passes", "skip"):
        names = [each for each in discovery.listed(value) if isinstance(each, str)]
        return [",".join(names)] if names or key == "passes" else []
    if key == "outputs":
        return [",".join(value)]
    if key in borders.KEYS:
        return borders.typed(key, value)
    if key in ("plugins", "keep_fp32"):
        return list(map(str, value))
    if key == "trtexec":
        return [shlex.join(value)]
    if key in ("rtol", "atol") and isinstance(value, Mapping):
        return [f"{name}:{size}" if name else str(size) for name, size in value.items()]
    if key == "dla_limits" and isinstance(value, Mapping):
        return [f"{name}={limit}" for name, limit in value.items()]
    return [str(value)] if isinstance(value, str | int | float | os.PathLike) else []


def _flags(settings: Settings, keys: Collection[str]) -> Iterator[str]:
    for key in keys:
        flag, value = _FLAGS.get(key, f"--{key.replace('_', '-')}"), getattr(settings, key)
        if value is True:
            yield flag
        elif value is not None and value != getattr(_DEFAULTS, key):
            for text in _texts(key, settings):
                yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _operand(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def _command(verb: str, operands: list[str], settings: Settings, keys: Collection[str]) -> str:
    return shlex.join(["trt-rewriter", verb, *operands, *_flags(settings, keys)])


def _optimize(source: str, output: str, settings: Settings) -> str:
    return _command("optimize", [source, "-o", output], settings, _OF_A_REWRITING)


def _improved(run: Run, codes: Collection[str]) -> tuple[Settings, list[str]]:
    """The settings that would mend what the `codes` stand for, and a phrase for each difference."""
    settings, reasons = replace(run.settings, precision=run.given_precision), []
    if run.assumed:
        settings = replace(settings, shapes=shape_sets(run.model, settings.shapes))
        reasons.append("with your real sizes in place of the assumed ones")
    if unlocking.CODE in codes and not settings.constant_weights:
        settings = replace(settings, constant_weights=True)
        reasons.append("with its weights made constant")
    if "dla-strong-types" in codes and not settings.narrowing:
        settings = replace(settings, to_fp16=True)
        reasons.append("converted to FP16, which is lossy")
    if "dla-qdq" in codes and settings.calibration_cache is None and run.source and not settings.to_fp16:
        settings = replace(settings, calibration_cache=f"{Path(run.source).stem}.cache", precision=None)
        reasons.append("with its scales in a calibration cache, which is lossy")
    is_dynamic = any(info.static is None for info in real_inputs(run.model).values())
    if is_dla(run.judge.target.name) and is_dynamic:
        settings = replace(settings, static=True, shapes=shape_sets(run.model, settings.shapes)[:1])
        reasons.append("with static shapes, which the DLA needs")
    return settings, reasons


def _tuning(run: Run, source: str, output: str, settings: Settings) -> list[Advice]:
    if settings.tune or not any(remark.code == "worth-tuning" for remark in run.outcome.remarks):
        return []
    return [Advice("let your GPU choose the rewrites", _optimize(source, output, replace(settings, tune=True)))]


def _fitting(source: str, output: str, settings: Settings, findings: Iterable[Finding]) -> list[Advice]:
    helps = any("--fit-int8" in finding.fix for finding in findings)
    if not helps or settings.fit_int8 or is_dla(settings.target):
        return []
    command = _optimize(source, output, replace(settings, fit_int8=True, precision=None))
    return [Advice("quantize it anew so that more runs in INT8, which is lossy", command)]


def _halving(model: str, stem: str, settings: Settings, keys: Collection[str]) -> Advice:
    operands = [model, "-o", _operand(f"{stem}.fp16.onnx")]
    command = _command("optimize", operands, replace(settings, to_fp16=True), keys)
    return Advice("convert it to FP16, which is lossy; as it is, it will run in FP32", command)


def _build(run: Run, model: str) -> list[str]:
    """The command that builds the engine, as the target's release spells it."""
    target, settings = run.judge.target, run.settings
    profile = [dynamic(real_inputs(run.output), each) for each in profile_of(run)]
    return [
        "tensorrt_rtx" if target.name == "tensorrt-rtx" else "trtexec",
        f"--onnx={model}",
        *trtexec_flags.of_recipe(recipe_for(run, target), has_strong_types(target)),
        *trtexec_flags.profile([{name: each[name] for name in each if "," not in name} for each in profile]),
        *trtexec_flags.plugins(settings.plugins, (target.tensorrt_version or (10, 0))[0]),
        f"--saveEngine={os.path.splitext(model)[0]}.engine",
    ]


def _gpu_build(run: Run, model: str) -> list[Advice]:
    if run.settings.save_engine is not None:
        return []
    command, why = _build(run, model), "build the engine"
    if run.judge.target.name == "tensorrt" and run.judge.target.tensorrt_version is None:
        if "--stronglyTyped" in command:
            why += " with TensorRT 10 or 11; for an older one, give --tensorrt-version"
        elif "--fp16" in command:
            why += " with TensorRT 8 or 10; for 11, give --tensorrt-version 11"
    return [Advice(why, shlex.join(command))]


def _dla_build(run: Run, model: str, settings: Settings) -> list[Advice]:
    build = shlex.join([*_build(run, model), "--verbose"])
    check = _command("check", [model, "--trtexec-log", "build.log"], settings, _OF_THE_TARGET)
    return [Advice("build it on the device", f"{build} > build.log 2>&1"), Advice("compare with the prediction", check)]


def _cut(names: list[str], model: str, settings: Settings) -> list[Advice]:
    if not names or settings.calibration_cache is not None:  # the plain model alone has no scales for a new cache
        return []
    operands = [model, "-o", f"{os.path.splitext(model)[0]}.cut.onnx"]
    command = _command("optimize", operands, replace(settings, outputs=names), (*_OF_THE_TARGET, "outputs"))
    return [Advice("or, to need no GPU, cut off the end and compute that yourself", command)]


def after_optimize(run: Run) -> list[Advice]:
    """Nothing, unless both the model and the output are files."""
    if run.source is None or run.settings.output is None:
        return []
    source, output = _operand(run.source), _operand(run.settings.output)
    dla = run.facts.sections.get("dla")
    codes = {finding.code for finding in run.facts.findings}
    if dla:
        codes.update(why["code"] for node in dla["fallback_nodes"][-1] for why in node["reasons"])
    settings, reasons = _improved(run, codes)
    advice = []
    if reasons and run.plan is None:
        advice.append(Advice(f"rewrite it again, {' and '.join(reasons)}", _optimize(source, output, settings)))
    if not run.builds:
        return advice
    if dla:
        return advice or [
            *_dla_build(run, output, settings),
            *_cut(dla["suggested_outputs"][-1], output, settings),
        ]
    if run.calibration:
        return advice + _gpu_build(run, output)
    advice += _fitting(source, output, settings, run.facts.findings) if run.plan is None else []
    if RUNS_IN_FP32 in codes:
        stem = os.path.splitext(output)[0]
        advice.append(_halving(output, stem, replace(settings, passes=[]), _OF_A_CONVERSION))
    is_other = settings.outputs or run.original.borders
    is_comparable = run.output.changed and not is_other and not is_same_file(source, output)
    if not settings.bench and is_comparable and not needed_repairs(run):
        advice.append(Advice("measure the speedup", _command("bench", [source, output], settings, _OF_A_MEASUREMENT)))
    elif not settings.bench:
        profile = _command("bench", [output, "--profile"], settings, _OF_A_MEASUREMENT)
        advice.append(Advice("measure where the time goes", profile))
    return advice + _gpu_build(run, output) + _tuning(run, source, output, settings)


def after_check(run: Run, findings: Collection[Finding]) -> list[Advice]:
    if run.source is None:
        return []
    source, suffix = _operand(run.source), "dla" if is_dla(run.judge.target.name) else "fast"
    output = _operand(f"{Path(source).stem}.{suffix}.onnx")
    codes = {finding.code for finding in findings}
    settings, reasons = _improved(run, codes)
    advice = []
    if reasons or any(finding.fixable for finding in findings):
        why = f"rewrite it {' and '.join(reasons)}" if reasons else "rewrite and verify it"
        if run.int8_losses and settings.calibration_cache is None:
            why += ", into another file that loses INT8"
        advice.append(Advice(why, _optimize(source, output, settings)))
    advice += _fitting(source, output, settings, findings)
    if RUNS_IN_FP32 in codes:
        advice.append(_halving(source, Path(source).stem, settings, _OF_A_REWRITING))
    if "worth-tuning" in codes:
        advice += _tuning(run, source, output, settings)
    return advice
