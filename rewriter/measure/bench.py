"""The latency of one model, or of two side by side."""

from __future__ import annotations

import math
import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rewriter.config.choices import PRECISIONS
from rewriter.errors import InputError, MeasureError, unknown
from rewriter.files import PathLike
from rewriter.graph.feeds import checked_inputs
from rewriter.graph.inputs import Shapes, given_sets, real_inputs, sample_shapes, shape_sets, show, usual_precision
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.outputs import outputs_behind, ranks_its_input
from rewriter.graph.precisions import computes_in_fp32
from rewriter.graph.sampling import assume
from rewriter.graph.save import on_disk
from rewriter.graph.tensors import Array, Shape
from rewriter.measure.backends import open_backend
from rewriter.measure.exports import read_profile, read_times
from rewriter.measure.feeds import matching
from rewriter.measure.jobs import Job
from rewriter.measure.profile import Profile, explain
from rewriter.measure.statistics import Ratio, ratio
from rewriter.text import first_few

# The relative L2 distance between two engines' outputs that rounding can explain.
TOLERANCES = {"fp16": 0.05, "tf32": 0.02, "int8": 0.15}
_ROUNDS, _ROUND_US = 31, 20_000.0
_CONVERTED = (
    "these are the times after a conversion to FP16: this engine runs an FP32 file in FP32, "
    "which --precision tf32 times; optimize --to-fp16 converts it"
)


@dataclass(frozen=True)
class Run:
    """The result at one set of shapes: each model's median, and the speedup of the second over the first."""

    shapes: dict[str, Shape]
    median_us: list[float]
    speedup: Ratio | None


@dataclass(frozen=True)
class Benchmark:
    """`mismatch` is the relative L2 distance between the two engines' outputs, or None if they were not compared."""

    backend: dict[str, str]
    precision: str
    notes: list[str]
    runs: list[Run]
    mismatch: float | None
    profiles: list[Profile]

    @property
    def speedup(self) -> Ratio | None:
        """Of the second model over the first, at the first set of shapes."""
        return self.runs[0].speedup if self.runs else None

    @property
    def outputs_agree(self) -> bool | None:
        return None if self.mismatch is None else self.mismatch <= TOLERANCES[self.precision]

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity: such a mismatch is null, and `outputs_agree` is false."""
        return {
            "format": "trt-rewriter-bench",
            "version": 1,
            "backend": dict(self.backend),
            "precision": self.precision,
            "notes": list(self.notes),
            "runs": [asdict(run) | {"shapes": {name: list(s) for name, s in run.shapes.items()}} for run in self.runs],
            "mismatch": None if self.mismatch == math.inf else self.mismatch,
            "outputs_agree": self.outputs_agree,
            "profiles": [asdict(profile) for profile in self.profiles],
        }


def _run(shapes: dict[str, Shape], samples: Sequence[Sequence[float]]) -> Run:
    return Run(shapes, [statistics.median(each) for each in samples], ratio(*samples) if len(samples) == 2 else None)


def _require_precision(precision: str | None) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise unknown("precision", str(precision), PRECISIONS)


def _require_same_inputs(models: Sequence[Model]) -> None:
    first, last = ({name: info.dtype for name, info in real_inputs(m).items()} for m in (models[0], models[-1]))
    for name in sorted(first.keys() | last.keys()):
        if first.get(name) != last.get(name):
            how = "has different types" if name in first and name in last else "is in only one of them"
            raise InputError(f"the models must have the same inputs, but '{name}' {how}")


def _shapes(
    models: Sequence[Model], shapes: Shapes | str | None, feeds: Sequence[Mapping[str, Array]]
) -> tuple[list[dict[str, Shape]], list[str]]:
    """The sets to time at, and notes. A size comes from `shapes`, the user's data, either model, or a guess."""
    for feed in feeds:
        shape_sets(models[0], {name: array.shape for name, array in feed.items()})
    shape_sets(models[0], given_sets(shapes))
    fixed = {name: i.static for m in models for name, i in real_inputs(m).items() if i.static is not None and i.size}
    sets, notes = [], []
    for given in given_sets(shapes):
        feed = matching(feeds, {name: tuple(shape) for name, shape in given.items()})
        chosen, assumed = sample_shapes(models[0], {**fixed, **{n: a.shape for n, a in feed.items()}, **given}, False)
        shape_sets(models[-1], chosen)
        if unsized := [name for name in real_inputs(models[0]) if name not in chosen]:
            raise InputError(f"the model does not say what shape '{unsized[0]}' has; give it with --shape")
        if feeds and not feed:
            sizes = " ".join(f"{name}:{show(shape)}" for name, shape in chosen.items())
            notes.append(f"none of the given inputs has the shapes {sizes}, so random data was used there")
        sets.append(chosen)
        notes += assumed
    return sets, notes


def _sampled(source: Any, shapes: Shapes | None) -> Model:
    model = load(source)
    assume(model, shapes)
    return model


def make_job(
    models: Sequence[Model],
    folder: Path,
    shapes: Shapes | str | None,
    precision: str,
    inputs: Any,
    plugins: Sequence[PathLike],
    trtexec: Sequence[str] | None,
) -> tuple[Job, list[str]]:
    """A job for whole models, still without their files, and notes on what was assumed. Input data goes to `folder`."""
    feeds: Sequence[Mapping[str, Array]] = []
    data = None
    if inputs is not None:
        feeds = checked_inputs(models[0], inputs)
        data = Path(inputs) if isinstance(inputs, str | os.PathLike) else folder / "inputs.npz"
        if data.parent == folder:
            np.savez(data, **feeds[0])  # type: ignore[arg-type]
    sets, notes = _shapes(models, shapes, feeds)
    libraries = (plugins,) if isinstance(plugins, str) else tuple(os.fspath(library) for library in plugins)
    for library in libraries:
        if trtexec is None and not os.path.isfile(library):
            raise InputError(f"the plugin library {library} does not exist")
    if precision == "int8" and not any(n.op == "DequantizeLinear" for g in models[0].scopes() for n in g.nodes):
        notes.append("the model has no Q/DQ nodes, so nothing ran in INT8")
    ranked = tuple(sorted(outputs_behind(models[0], ranks_its_input)))
    if ranked and len(models) > 1:
        names = first_few([f"'{name}'" for name in ranked])
        notes.append(f"rounding can change what a TopK or a suppression picks, so these were not compared: {names}")
    return Job((), tuple(sets), precision, data, False, _ROUNDS, libraries, _ROUND_US, ranked=ranked), notes


def bench(
    a: Any,
    b: Any = None,
    *,
    precision: str | None = None,
    shapes: Shapes | str | None = None,
    inputs: PathLike | None = None,
    profile: bool = False,
    plugins: Sequence[PathLike] = (),
    trtexec: Sequence[str] | None = None,
    progress: bool = False,
) -> Benchmark:
    """Build and time `a`, and `b` if given; each is a path or a ModelProto.

    `precision` defaults to "int8" if `a` has Q/DQ pairs, and else to "fp16".
    Raises InputError for bad input, before it looks for a GPU, and MeasureError if a model cannot be timed.
    """
    _require_precision(precision)
    models = [load(source) for source in ((a,) if b is None else (a, b))]
    _require_same_inputs(models)
    precision = precision or usual_precision(models[0])
    with tempfile.TemporaryDirectory(prefix="trt-rewriter-") as folder:
        job, notes = make_job(models, Path(folder), shapes, precision, inputs, plugins, trtexec)
        paths = tuple(on_disk(model, Path(folder, f"{i}.onnx")) for i, model in enumerate(models))
        sets = job.shapes
        with open_backend(trtexec) as backend:
            timings = backend.run(replace(job, models=paths, profile=profile, progress=progress))
        for timing, which in zip(timings, ("the model",) if b is None else ("model A", "model B"), strict=True):
            if timing.error is not None:
                raise MeasureError(f"cannot time {which}: {timing.error}")
        profiles = [
            explain(timing.layers, _sampled(path, sets[0]), timing.card, precision)
            for timing, path in zip(timings, paths, strict=True)
            if profile
        ]
    if any(timing.is_halved and computes_in_fp32(model) for timing, model in zip(timings, models, strict=True)):
        notes.append(_CONVERTED)
    notes += [note for timing in timings for note in timing.notes]
    runs = [_run(each, [timing.samples_us[i] for timing in timings]) for i, each in enumerate(sets)]
    mismatch = None if b is None else timings[1].mismatch
    return Benchmark(dict(backend.identity), precision, list(dict.fromkeys(notes)), runs, mismatch, profiles)


def from_exports(
    times: Sequence[PathLike] = (),
    profiles: Sequence[PathLike] = (),
    layer_info: Sequence[PathLike] = (),
    models: Sequence[Any] = (),
    *,
    precision: str | None = None,
    shapes: Shapes | str | None = None,
) -> Benchmark:
    """A benchmark from files that trtexec exported. Each list is empty or has one entry for each model."""
    _require_precision(precision)
    if not profiles and (layer_info or not times):
        raise InputError("layer information holds no times; also give the file from trtexec's --exportProfile")
    if {len(each) for each in (times, profiles, layer_info, models) if each} not in ({1}, {2}):
        raise InputError("give each kind of trtexec file once for each model, for one model or two")
    loaded = [load(source) for source in models]
    precision = precision or (usual_precision(loaded[0]) if loaded else "fp16")
    sets, notes = _shapes(loaded, shapes, []) if loaded else ([{}], [])
    if len(sets) > 1:
        raise InputError("trtexec's files hold one run; give one shape for each input")
    runs = [_run(sets[0], [read_times(path) for path in times])] if times else []
    if len(times) == 2:
        notes.append("the runs were not interleaved, so the interval leaves out any drift between them")
    explained = []
    for i, path in enumerate(profiles):
        layers = read_profile(path, layer_info[i] if layer_info else None)
        explained.append(explain(layers, _sampled(loaded[i], sets[0]) if loaded else None, None, precision))
    identity = {"gpu": "unknown", "engine": "trtexec", "version": "unknown", "driver": "unknown"}
    return Benchmark(identity, precision, notes, runs, None, explained)
