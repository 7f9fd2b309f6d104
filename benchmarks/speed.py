"""Time a set of models in FP16, before and after rewriting, with whichever TensorRT is installed.

    python benchmarks/speed.py prepare WORK [--models A,B] [--variant NAME=FLAGS] [--file NAME=PATTERN]
    python benchmarks/speed.py verify WORK VERIFIED.json
    python benchmarks/speed.py time WORK TIMED.json [--profile]

Classic builds take minutes, so they can also be made apart from the timing, by several processes with one queue:

    python benchmarks/speed.py build WORK --queue static/MODEL dynamic/MODEL:VARIANT,VARIANT ...
    python benchmarks/speed.py time WORK TIMED.json --stored --builders PROCESSES      # once no build is running

`prepare` writes each variant of each model into WORK, and may be run again to add more. It needs no GPU, nor does
`verify`. Both results hold each file's SHA-256, so the steps may run on different machines; benchmarks/chart.py joins
them. A model's variants are timed in one job, in interleaved rounds.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import signal
import sys
import time
from concurrent import futures
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import models
import variants
from variants import COLUMNS, DYNAMIC, ONNXSLIM, ORIGINAL, STATIC, Cell, Recipe

import rewriter

if TYPE_CHECKING:
    from rewriter.measure.jobs import Backend, LayerTime, Timing

ROUNDS, ROUND_US = 15, 8000


def _pool(jobs: int) -> futures.ProcessPoolExecutor:
    return futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))


def _cells(args: argparse.Namespace) -> list[Cell]:
    return [Cell(args.work, name, column) for column in args.columns for name in models.named(args.models)]


def _prepared_cells(args: argparse.Namespace) -> list[Cell]:
    cells = _cells(args)
    for cell in cells:
        if not cell.source.exists():
            print(f"{cell.model} {cell.column}: left out, as it was not prepared")
    return [cell for cell in cells if cell.source.exists()]


def _save(path: Path, rows: dict[Cell, dict[str, Any]], cells: list[Cell], **header: Any) -> None:
    """One row to a line. The file is replaced in one step, since the run may be cut off at any moment."""
    versions = {name: version(name) for name in ("numpy", "onnx", "onnxruntime", "polygraphy")}
    opening = json.dumps({**header, "versions": versions | {"trt-rewriter": rewriter.__version__}})[:-1]
    lines = [json.dumps({"model": c.model, "column": c.column, **rows[c]}) for c in cells if c in rows]
    draft = path.with_suffix(".part")
    draft.write_text(opening + ', "rows": [\n' + ",\n".join(lines) + "\n]}\n")
    draft.replace(path)


def prepare(args: argparse.Namespace) -> None:
    recipes = [Recipe(name, flags=flags) for name, flags in args.variant]
    recipes += [Recipe(name, file=pattern) for name, pattern in args.file]
    recipes = [Recipe(ORIGINAL), *(recipes or [Recipe("tensorrt", flags="")])]
    if args.onnxslim:
        recipes.append(Recipe(ONNXSLIM))
    with _pool(args.jobs) as pool:
        sources = {pool.submit(variants.write_source, cell): cell for cell in _cells(args)}
        writes = {}
        for source in futures.as_completed(sources):
            cell = sources[source]
            if source.exception():
                print(f"{cell.model} {cell.column}: cannot be made: {source.exception()!r}")
                continue
            for recipe in (*recipes, *variants.twins_of(cell)):
                writes[pool.submit(variants.write_variant, cell, recipe, args.spell_out_norms)] = cell, recipe
        for write in futures.as_completed(writes):
            cell, recipe = writes[write]
            if facts := write.exception() or write.result():
                print(f"{cell.model} {cell.column} {recipe.name}: {facts}")


def _verified(cell: Cell) -> dict[str, Any]:
    found, outcomes, original = cell.variants(), {}, cell.path(ORIGINAL)
    shapes = cell.shape_sets() if cell.column == DYNAMIC else None
    for name, facts in found.items():
        if "error" in facts:
            continue
        if cell.path(name).read_bytes() == original.read_bytes():
            outcomes[facts["sha256"]] = {"verification": "equivalent", "message": "the same file"}
        elif facts["sha256"] not in outcomes:
            result = rewriter.verify(original, cell.path(name), shapes=shapes)
            outcomes[facts["sha256"]] = {"verification": result.outcome, "message": result.message}
        facts |= outcomes[facts["sha256"]]
    return {"variants": found}


def verify(args: argparse.Namespace) -> None:
    cells, rows = _prepared_cells(args), {}
    with _pool(args.jobs) as pool:
        pending = {pool.submit(_verified, cell): cell for cell in cells}
        for done in futures.as_completed(pending):
            cell = pending[done]
            if done.exception():
                print(f"{cell.model} {cell.column}: {done.exception()!r}")
                continue
            rows[cell] = done.result()
            _save(args.output, rows, cells)
            outcomes = (f"{name} {facts.get('verification')}" for name, facts in rows[cell]["variants"].items())
            print(f"{cell.model} {cell.column}: {', '.join(outcomes)}")


def layer_facts(layer: LayerTime) -> dict[str, Any]:
    def tensors(key: str) -> list[Any]:
        return [[tensor.get("Dimensions"), tensor.get("Format/Datatype")] for tensor in layer.info.get(key, [])]

    facts = {"type": layer.info.get("LayerType"), "kernel": layer.info.get("TacticName")}
    facts |= {"window": layer.info.get("Kernel"), "groups": layer.info.get("Groups")}
    facts |= {"inputs": tensors("Inputs"), "outputs": tensors("Outputs")}
    return {"name": layer.name, "us": round(layer.microseconds, 1), **facts}


def _figures(timing: Timing, baseline: Timing | None) -> dict[str, Any]:
    from rewriter.measure.statistics import ratio

    if timing.error:
        return {"error": timing.error}
    figures: dict[str, Any] = {
        "us": round(timing.median(), 1),
        "samples_us": [[round(sample, 2) for sample in samples] for samples in timing.samples_us],
        "mismatch": timing.mismatch if math.isfinite(timing.mismatch or 0) else "not finite",
    }
    if baseline:
        speedups = [asdict(ratio(*pair)) for pair in zip(baseline.samples_us, timing.samples_us, strict=True)]
        figures["speedup"], *others = [{key: round(value, 3) for key, value in each.items()} for each in speedups]
        if others:
            figures["speedup_at_min"], figures["speedup_at_max"] = others
    if timing.layers:
        figures["layers"] = [layer_facts(layer) for layer in timing.layers if layer.microseconds]
    return figures


def _timed(backend: Backend, cell: Cell, args: argparse.Namespace) -> dict[str, Any] | None:
    """None if the original's engine should be stored, and is not."""
    from stored_engines import engine_path

    from rewriter.measure.jobs import Job

    found = {name: facts for name, facts in cell.variants().items() if not args.only or name in (ORIGINAL, *args.only)}
    made = {name: facts for name, facts in found.items() if "error" not in facts}
    sets = cell.shape_sets()
    if args.skip_unchanged and len({facts["sha256"] for facts in made.values()}) == 1:
        return {"shapes": sets, "notes": ["not timed, as all variants are the same file"], "variants": found}
    if args.stored:
        found = made = {name: facts for name, facts in made.items() if engine_path(cell.work, facts["sha256"]).exists()}
        if ORIGINAL not in made:
            return None
    files: dict[str, Path] = {}  # by hash, so that equal files are built once
    for name, facts in made.items():
        files.setdefault(facts["sha256"], cell.path(name))
    data = models.inputs(cell.model, sets[0], cell.source.with_name("inputs.npz"))
    job = Job(tuple(files.values()), tuple(sets), "fp16", data, args.profile, ROUNDS, (), ROUND_US, args.build_limit)
    timings = dict(zip(files, backend.run(job), strict=True))
    peers = [timings[made[name]["sha256"]] for name in (ORIGINAL, ONNXSLIM) if name in made]
    baseline = min((peer for peer in peers if not peer.error), key=lambda peer: peer.median(), default=None)
    for facts in made.values():
        facts |= _figures(timings[facts["sha256"]], baseline)
    notes = dict.fromkeys(note for timing in timings.values() for note in timing.notes)
    return {"shapes": sets, "notes": list(notes), "variants": found}


def _summary(row: dict[str, Any]) -> str:
    parts = []
    for name, facts in row["variants"].items():
        if "speedup" in facts:
            gains = ", ".join(f"{key} {facts[key]['value']:.2f}" for key in facts if key.startswith("speedup"))
            parts.append(f"{name} {facts['us']} us ({gains}, off by {facts['mismatch']})")
        else:
            parts.append(f"{name}: {facts.get('error') or facts.get('us', 'not timed')}")
    return "; ".join([*parts, *row["notes"]])


def measure(args: argparse.Namespace) -> None:
    from rewriter.measure.local import LocalBackend

    cells, rows, started = _prepared_cells(args), {}, time.monotonic()
    os.environ["XDG_CACHE_HOME"] = str(args.work / "cache")  # parallel builds must not write the user's timing cache
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # a build left running would disturb the next run
    backend = LocalBackend("stored_engines", workers=1) if args.stored else LocalBackend(workers=args.builders)
    method = {"builders": args.builders or backend.workers, "rounds": ROUNDS, "round_us": ROUND_US}
    with futures.ThreadPoolExecutor(backend.workers) as timers, backend:  # the backend closes first, ending all jobs
        pending = {timers.submit(_timed, backend, cell, args): cell for cell in cells}
        try:
            for done in futures.as_completed(pending, args.deadline):
                cell = pending[done]
                failure = done.exception()
                row = {"notes": [repr(failure)], "variants": {}} if failure else done.result()
                if row is None:
                    print(f"{cell.model} {cell.column}: left out, as the original has no stored engine")
                    continue
                rows[cell] = row
                _save(args.output, rows, cells, backend=backend.identity, method=method)
                print(f"{time.monotonic() - started:.0f} s, {cell.model} {cell.column}: {_summary(rows[cell])}")
        except futures.TimeoutError:
            print("not finished by the deadline:", ", ".join(cell.model for cell in cells if cell not in rows))


def build(args: argparse.Namespace) -> None:
    from stored_engines import build_queue

    build_queue(args.work, args.queue, args.level)


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(required=True)
    preparing, verifying, timing = (steps.add_parser(name) for name in ("prepare", "verify", "time"))
    for step, run in ((preparing, prepare), (verifying, verify), (timing, measure)):
        step.set_defaults(run=run)
        step.add_argument("work", type=Path)
        step.add_argument(
            "--models", default="classic", help="models or sets (classic, everyday, rtx, blocks), with commas"
        )
        step.add_argument("--columns", nargs="+", choices=COLUMNS, default=[STATIC])
    for step in (verifying, timing):
        step.add_argument("output", type=Path)
    for step in (preparing, verifying):
        step.add_argument("--jobs", type=int, default=max((os.cpu_count() or 2) // 2, 1), help="processes")
    repeated: dict[str, Any] = {"type": _assignment, "action": "append", "default": []}
    preparing.add_argument("--variant", metavar="NAME=FLAGS", help="optimize with these (tensorrt=)", **repeated)
    preparing.add_argument("--file", metavar="NAME=PATTERN", help="copy a file, such as old/{model}.onnx", **repeated)
    preparing.add_argument("--onnxslim", action="store_true", help="add its output, as the baseline if it is faster")
    preparing.add_argument("--spell-out-norms", action="store_true", help="for TensorRT 8 without cuDNN")
    building = steps.add_parser("build")
    building.set_defaults(run=build)
    building.add_argument("work", type=Path)
    building.add_argument("--queue", nargs="+", required=True, metavar="COLUMN/MODEL[:VARIANT,...]")
    building.add_argument("--level", type=int, help="classic TensorRT's builder optimization level, from 8.6")
    timing.add_argument("--stored", action="store_true", help="time the engines that `build` stored, and no others")
    timing.add_argument("--only", nargs="+", metavar="VARIANT", help="time these against the original")
    timing.add_argument("--profile", action="store_true", help="also record each layer's time")
    timing.add_argument("--skip-unchanged", action="store_true", help="do not time a model that no variant changes")
    timing.add_argument("--builders", type=int, help="processes; above 1, classic builds disturb one another")
    timing.add_argument("--build-limit", type=float, metavar="SECONDS", help="for one engine")
    timing.add_argument("--deadline", type=float, metavar="SECONDS", help="for the whole run")
    return parser


def main() -> None:
    args = _parser().parse_args()
    try:
        args.run(args)
    except rewriter.RewriterError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    main()
