"""The stage of `optimize` that builds the engine, compares it with the user's model, and writes it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rewriter.api.recipes import profile_of, recipe_for
from rewriter.api.result import Result
from rewriter.api.run import Run
from rewriter.api.settings import Settings
from rewriter.config.choices import is_dla, release
from rewriter.config.shapes import typed
from rewriter.errors import InputError
from rewriter.files import replacing
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.save import save
from rewriter.graph.tensors import Shape
from rewriter.measure.bench import TOLERANCES
from rewriter.measure.culprit import blamed
from rewriter.measure.feeds import matching
from rewriter.measure.orders import Delivery, Maker, Order
from rewriter.measure.progress import waiting
from rewriter.pass_api.target import Target
from rewriter.report.outcome import ENGINE
from rewriter.report.records import Finding
from rewriter.verify.data import generate
from rewriter.verify.engine_outputs import compare_engine
from rewriter.verify.models import DIFFERENT

_RTX = "tensorrt-rtx"
_LIMITS = TOLERANCES | {"fp32": TOLERANCES["tf32"], "bf16": TOLERANCES["int8"]}
_IN_FP16 = "give real data with --inputs, or keep what overflows in FP32 with --to-fp16 and --keep-fp32"


def for_the_maker(asked: Settings, maker: Maker) -> Settings:
    """Unless the user has named another, the TensorRT that builds is the one to rewrite for."""
    if maker.engine == _RTX and is_dla(asked.target):
        raise InputError(f"TensorRT for RTX builds nothing for {asked.target}; build on the board, or with --trtexec")
    if asked.tensorrt_version is not None or asked.plan is not None or asked.target == _RTX:
        return asked
    if maker.engine == _RTX:
        return replace(asked, target=_RTX)
    return replace(asked, tensorrt_version=".".join(maker.version.split(".")[:3]))


def _builder(run: Run, maker: Maker) -> Target:
    target = run.judge.target
    if maker.engine == _RTX:
        return replace(target, name=_RTX, tensorrt_version=None)
    major, minor, *_ = release(".".join(maker.version.split(".")[:2]))
    return replace(target, name=target.name if is_dla(target.name) else maker.engine, tensorrt_version=(major, minor))


def _feeds(run: Run, sets: Sequence[dict[str, Shape]]) -> list[Feed]:
    """The user's data for each set of shapes, or else made-up data."""
    inputs = real_inputs(run.output)
    for name in inputs.keys() - sets[0].keys():
        raise InputError(
            f"--save-engine needs the shape of '{name}', which the model does not say; give it with --shape"
        )
    made_up = (generate(inputs, shapes, "signed", seed, {}) for seed, shapes in enumerate(sets))
    return [dict(matching(run.feeds or (), shapes)) or feed for shapes, feed in zip(sets, made_up, strict=True)]


def _failure(maker: Maker, order: Order, delivery: Delivery) -> Finding:
    def builds(part: Model) -> bool:
        save(part, path := order.engine.with_name("part.onnx"))
        return not maker.make(replace(order, model=path, runs=False)).error

    if "--inputs" in delivery.error:  # the data is at fault, and no node
        return Finding(ENGINE, "error", "", f"the build fails: {delivery.error}")
    place = blamed(load(order.model), delivery.log, builds)
    return Finding(ENGINE, "error", "", f"the build fails at {place}: {delivery.error}", "change that in the export")


def _verdict(run: Run, order: Order, delivery: Delivery, section: dict[str, Any]) -> Finding | None:
    """Note in the section how the engine compares. A finding means that it must not be kept."""
    if delivery.crash:
        return Finding(ENGINE, "error", "", f"the engine builds, but does not run: {delivery.crash}")
    if not delivery.outputs:
        why = delivery.not_run or "verification is off"
        section["message"] = f"the engine was not run, as {why}"
        return None
    feeds = [dict(feed) for feed in order.feeds]
    limit = _LIMITS["fp16" if order.recipe.fp16 and run.facts.precision != "int8" else run.facts.precision]
    found = compare_engine(run.original, feeds, delivery.outputs, limit, run.tolerances)
    section["verification"] = found.summary().to_dict()
    if found.outcome == DIFFERENT:
        message = f"the engine differs from ONNX Runtime on the original: {found.message}"
        return Finding(ENGINE, "error", "", message, _IN_FP16 if run.facts.precision == "fp16" else "")
    verb = "agrees with ONNX Runtime on the original:" if found else "was run, but not compared, as"
    section["message"] = f"the engine {verb} {found.message}"
    return None


def _make(run: Run, maker: Maker, result: Result, folder: Path, section: dict[str, Any]) -> Finding | None:
    settings, sets = run.settings, profile_of(run)
    assert settings.save_engine is not None
    if settings.output is None:
        result.save(folder / "model.onnx")
    order = Order(
        Path(settings.output or folder / "model.onnx").absolute(),
        folder / "model.engine",
        recipe_for(run, _builder(run, maker)),
        sets,
        _feeds(run, sets),
        tuple(map(os.fspath, settings.plugins)),
        runs=settings.verify,
        is_made_up=not run.feeds,
    )
    dynamic = [name for name, info in real_inputs(run.output).items() if info.static is None]
    section["profile"] = [{name: list(each[name]) for name in dynamic} for each in sets if dynamic]
    if len(sets) == 1 and dynamic:
        shapes = ",".join(typed(name, sets[0][name]) for name in dynamic)
        run.facts.notes.append(f"the engine takes only {shapes}; for a range, give --min-shapes and --max-shapes")
    delivery = maker.make(order)
    finding = _failure(maker, order, delivery) if delivery.error else _verdict(run, order, delivery, section)
    if finding is None:
        with order.engine.open("rb") as built, replacing(settings.save_engine) as stream:
            shutil.copyfileobj(built, stream)
        section["file"] = os.fspath(settings.save_engine)
    return finding


def build(run: Run, maker: Maker, result: Result) -> None:
    """Call it once the model is written. An engine that fails leaves an older file of that name as it is."""
    builder, facts = _builder(run, maker), run.facts
    section = facts.sections["engine"] = {
        "file": None,
        "engine": maker.engine,
        "version": maker.version,
        "gpu": maker.gpu or None,
        "message": "no engine was written; see what is left",
        "profile": [],
        "verification": None,
    }
    if builder != run.judge.target:
        facts.notes.append(
            f"the engine is one of {maker.engine} {maker.version}, which the model was not rewritten for"
        )
    elif not run.builds:
        return
    with (
        tempfile.TemporaryDirectory(prefix="trt-rewriter-") as folder,
        waiting("building the engine", run.settings.progress),
    ):
        if finding := _make(run, maker, result, Path(folder), section):
            facts.findings.insert(0, finding)
            run.builds = False
