"""Tune models from empty caches, and time each result against the original and the default rewrite.

    python benchmarks/tuning.py time WORK OUT.json [--models A,B] [--budget SECONDS] [--spell-out-norms]
    python benchmarks/tuning.py verify WORK OUT.json [--spell-out-norms]

`time` needs a GPU. After tuning it builds the three anew, with the timing cache that tuning left, and times them in a
job of their own. WORK keeps each model's caches, so a second run with it goes on where the first stopped.
`verify` needs only the plans in WORK. It replays them, adds to OUT.json that the timed files are equivalent, and prints
the table.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import models
import variants
from chart import as_table
from speed import ROUND_US, ROUNDS
from variants import ORIGINAL, Cell

import rewriter
from rewriter.measure.backends import open_backend
from rewriter.measure.jobs import Job
from rewriter.measure.statistics import ratio
from rewriter.tune.stopwatch import LEVEL

DEFAULT, TUNED = "default", "tuned"
MODELS = "upsampler,resnet18,wav2vec2-front"


def _source(work: Path, name: str, spell_out_norms: bool) -> Cell:
    cell = Cell(work, name, "static")
    variants.write_source(cell)
    if spell_out_norms:
        variants.spell_out_instance_norms(cell.source)
    return cell


def _plan(cell: Cell, variant: str) -> Path:
    return cell.folder / f"{variant}.plan"


def _written(cell: Cell, variant: str, **options: Any) -> dict[str, Any]:
    files = {"output": cell.path(variant), "save_plan": _plan(cell, variant)}
    return rewriter.optimize(cell.source, verify=False, **files, **options).report.to_dict()


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _steps(report: dict[str, Any]) -> list[str]:
    return [f"{step['pass']}: {step['summary']}" for step in report["rewrites"] if not step["tidies"]]


def _timed(cell: Cell) -> dict[str, Any]:
    paths = {ORIGINAL: cell.source, DEFAULT: cell.path(DEFAULT), TUNED: cell.path(TUNED)}
    hashes = {name: _hash(path) for name, path in paths.items()}
    files = {hashes[name]: path for name, path in paths.items()}  # equal ones are built once
    job = Job(tuple(files.values()), tuple(cell.shape_sets()), rounds=ROUNDS, round_us=ROUND_US, level=LEVEL)
    with open_backend() as backend:
        by_hash = dict(zip(files, backend.run(job), strict=True))
    timings = {name: by_hash[hashes[name]] for name in paths}
    found = {
        name: {"sha256": hashes[name], "us": round(timing.median(), 1), "mismatch": timing.mismatch}
        for name, timing in timings.items()
    }
    gain = ratio(timings[DEFAULT].samples_us[0], timings[TUNED].samples_us[0])
    return {"variants": found, "over_default": {key: round(value, 3) for key, value in asdict(gain).items()}}


def tuned(cell: Cell, budget: float) -> dict[str, Any]:
    os.environ["XDG_CACHE_HOME"] = str(cell.folder.absolute() / "cache")
    default, report = _written(cell, DEFAULT), _written(cell, TUNED, tune=True, tune_budget=budget)
    timed = [each for each in report["remarks"] if "timed" in each["message"] and "not timed" not in each["message"]]
    return {
        "model": cell.model,
        "budget": budget,
        "tuning": report["tuning"],
        "rewrites": {DEFAULT: _steps(default), TUNED: _steps(report)},
        "timed": list(dict.fromkeys(f"{each['pass']} [{each['code']}] {each['message']}" for each in timed)),
    }


def verify(cell: Cell, row: dict[str, Any]) -> None:
    row["verification"] = {}
    for variant in (DEFAULT, TUNED):
        result = rewriter.optimize(cell.source, plan=_plan(cell, variant), output=cell.path(variant))
        is_other = "variants" in row and _hash(cell.path(variant)) != row["variants"][variant]["sha256"]
        row["verification"][variant] = (
            "another file" if is_other else result.report.to_dict()["verification"]["outcome"]
        )


def _save(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def _times(row: dict[str, Any]) -> list[float]:
    """Of the three. If the job of their own was cut off, those that the tuner took."""
    if "variants" in row:
        return [row["variants"][name]["us"] for name in (ORIGINAL, DEFAULT, TUNED)]
    original, default, _ = contenders = row["tuning"]["contenders"]
    kept = next(each for each in contenders if each["name"] == row["tuning"]["kept"])
    return [each["median_us"][0] for each in (original, default, kept)]


def table(rows: list[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        tuning, times = row["tuning"], _times(row)
        spent = [str(tuning["timed"]), str(tuning["builds"]), f"{tuning['seconds'] / 60:.1f}"]
        lines.append([row["model"], *(f"{us:.0f}" for us in times), f"{times[1] / times[2]:.2f}", *spent])
    return as_table(["Model", "Original", "Default", "Tuned", "Gain", "Blocks", "Builds", "Minutes"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("time", "verify"))
    parser.add_argument("work", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--budget", type=float, default=240)
    parser.add_argument("--spell-out-norms", action="store_true", help="for TensorRT 8 without cuDNN")
    args, rows = parser.parse_args(), []
    if args.step == "verify":
        rows = json.loads(args.output.read_text())
        for row in rows:
            verify(_source(args.work, row["model"], args.spell_out_norms), row)
        _save(args.output, rows)
    else:
        for name in models.named(args.models):
            cell = _source(args.work, name, args.spell_out_norms)
            rows.append(tuned(cell, args.budget))
            _save(args.output, rows)
            print(f"{name}: {rows[-1]['tuning']['message']}", flush=True)
            rows[-1] |= _timed(cell)
            _save(args.output, rows)
    print(table(rows))


if __name__ == "__main__":
    main()
