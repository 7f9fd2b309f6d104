"""Time the benchmark set under TensorRT in FP16: the original, onnxslim's output, and ours for both GPU targets.

    python benchmarks/speed.py OUT.json [--models A,B] [--columns static,batch-1,dynamic] [--no-verify | --no-timing]

Within a column, a model's four variants are timed in one job, in interleaved rounds. The baseline is the faster of the
original and onnxslim's output. benchmarks/chart.py turns the result into the table and the chart of docs/.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import models
import onnx

import rewriter
from rewriter.measure.backends import open_backend
from rewriter.measure.jobs import Backend, Job
from rewriter.measure.statistics import ratio

COLUMNS = ("static", "batch-1", "dynamic")
PEERS, TARGETS = ("original", "onnxslim"), ("tensorrt-rtx", "tensorrt")


def shape_sets(name: str, column: str) -> list[dict[str, models.Shape]]:
    """The shapes to time at and, for a dynamic engine, the small end of its profile."""
    shapes = models.shapes(name, 1 if column == "batch-1" else None)
    if column != "dynamic":
        return [shapes]
    declared = {i.name: i.type.tensor_type.shape.dim for i in onnx.load(models.fetch(name)).graph.input}
    small = {
        n: (1, *(d.dim_value or size // 2 for d, size in zip(declared[n][1:], s[1:], strict=True)))
        for n, s in shapes.items()
    }
    return [shapes, small]


def prepare(name: str, column: str, variant: str, folder: Path, verify: bool) -> dict[str, Any]:
    """Writes one variant of a model."""
    shapes, path = shape_sets(name, column)[0], folder / f"{name}.{column}.{variant}.onnx"
    model, found = onnx.load(models.fetch(name)), {"path": str(path)}
    for value in model.graph.input if column != "dynamic" else ():
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            dim.dim_value = size
    if variant in TARGETS:
        result = rewriter.optimize(model, target=variant, shapes=shapes, verify=verify)
        report, model = result.report.to_dict(), result.model
        found["rewrites"] = dict(Counter(step["pass"] for step in report["rewrites"]))
        found["verification"] = report["verification"] and report["verification"]["outcome"]
    elif variant == "onnxslim":
        import onnxslim

        model = onnxslim.slim(model)
    onnx.save(model, path)
    return found | {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def measure(
    backend: Backend, name: str, column: str, variants: dict[str, dict[str, Any]], profile: bool
) -> dict[str, Any]:
    files: dict[str, Path] = {}  # by hash, so that equal files are built once
    for found in variants.values():
        files.setdefault(found["sha256"], Path(found.pop("path")))
    paths = list(files.values())
    places = {variant: list(files).index(found["sha256"]) for variant, found in variants.items()}
    sets = tuple(shape_sets(name, column))
    data = models.inputs(name, sets[0], paths[0].with_suffix(".npz"))
    timings = backend.run(Job(tuple(paths), sets, inputs=data, profile=profile, rounds=15, round_us=8000))
    base = min(
        (timings[places[p]] for p in PEERS if not timings[places[p]].error), key=lambda t: t.median(), default=None
    )
    for variant, found in variants.items():
        timing = timings[places[variant]]
        mismatch = timing.mismatch if math.isfinite(timing.mismatch or 0) else "not finite"
        found |= {
            "us": None if timing.error else round(timing.median(), 1),
            "error": timing.error,
            "mismatch": mismatch,
        }
        if base and not timing.error:
            found["speedup"] = {
                k: round(v, 3) for k, v in asdict(ratio(base.samples_us[0], timing.samples_us[0])).items()
            }
        if profile:
            found["layers"] = [
                (t.name, round(t.microseconds, 1), t.info.get("TacticName"), t.info.get("Metadata"))
                for t in timing.layers
            ]
    return {"model": name, "column": column, "notes": timings[0].notes, "variants": variants}


def verify_only(cells: list[tuple[str, str]], output: Path) -> None:
    """The hashes tie each verdict to the file that another run timed."""
    rows = []
    for name, column in cells:
        with tempfile.TemporaryDirectory() as folder:
            variants = {target: prepare(name, column, target, Path(folder), True) for target in TARGETS}
        rows.append({"model": name, "column": column, "variants": variants})
        output.write_text(json.dumps({"rows": rows}))
        print(name, column, *(found["verification"] for found in variants.values()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", default=",".join(models.BENCHMARK_SET))
    parser.add_argument("--columns", default=",".join(COLUMNS))
    parser.add_argument("--profile", action="store_true", help="also record each layer's time")
    parser.add_argument("--no-verify", action="store_true", help="leave that to a run with --no-timing")
    parser.add_argument("--no-timing", action="store_true", help="only verify, which needs no GPU")
    args = parser.parse_args()
    for name in args.models.split(","):
        models.fetch(name)
    cells = [(name, column) for column in args.columns.split(",") for name in args.models.split(",")]
    if args.no_timing:
        return verify_only(cells, args.output)
    started = time.monotonic()
    rows, versions = [], {name: version(name) for name in ("onnx", "onnxruntime", "onnxslim", "polygraphy")}
    with (
        tempfile.TemporaryDirectory() as folder,
        open_backend() as backend,
        ProcessPoolExecutor(max((os.cpu_count() or 2) // 2, 1), multiprocessing.get_context("spawn")) as writers,
        ThreadPoolExecutor(backend.workers) as timers,
    ):
        made = {
            cell: {v: writers.submit(prepare, *cell, v, Path(folder), not args.no_verify) for v in (*PEERS, *TARGETS)}
            for cell in cells
        }

        def run(cell: tuple[str, str]) -> dict[str, Any]:
            try:
                return measure(backend, *cell, {v: future.result() for v, future in made[cell].items()}, args.profile)
            except rewriter.RewriterError as error:
                return {"model": cell[0], "column": cell[1], "notes": [str(error)], "variants": {}}

        for done in as_completed([timers.submit(run, cell) for cell in cells]):
            rows.append(row := done.result())
            rows.sort(key=lambda each: cells.index((each["model"], each["column"])))
            args.output.write_text(json.dumps({"backend": backend.identity, "versions": versions, "rows": rows}))
            figures = (f"{v} {f['us']} ({f.get('speedup', {}).get('value')})" for v, f in row["variants"].items())
            print(
                f"{time.monotonic() - started:.0f} s",
                row["model"],
                row["column"],
                ", ".join(figures) or row["notes"],
                flush=True,
            )


if __name__ == "__main__":
    main()
