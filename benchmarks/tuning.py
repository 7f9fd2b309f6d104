"""Tune from the default target with an empty cache, and compare with the rules of the installed engine.

    python benchmarks/tuning.py OUT.json [--models A,B] [--budget SECONDS]

The comparison is a fresh timing, apart from the one that the tuner chose by. The last rows are layers on which a
rewrite is known to lose. The result holds each plan and its model's SHA-256, so a replay elsewhere can be checked.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import models
from layers import Case

import rewriter
from rewriter.measure.backends import open_backend
from rewriter.measure.jobs import Backend, Job
from rewriter.measure.statistics import ratio

LOSERS = {
    "20 channels": (Case(20, 20, (3, 3), (8, 112, 112)), "pad-channels"),
    "3x3 stem": (Case(3, 16, (3, 3), (4, 640, 640), (2, 2), first=True), "fold-stride"),
    "Conv3d": (Case(64, 64, (3, 3, 3), (1, 64, 64, 64)), "conv3d-to-conv2d"),
}


def tune_model(name: str, engine: str, budget: float, folder: Path) -> dict[str, Any]:
    source, shapes = models.fetch(name), models.shapes(name)
    rules = rewriter.optimize(source, target=engine, shapes=shapes, static=True, verify=False)
    rules.save(folder / f"{name}.rules.onnx")
    started = time.monotonic()
    tuned = rewriter.optimize(
        source, shapes=shapes, static=True, tune=True, tune_budget=budget, tune_cache=folder / name
    )
    seconds = time.monotonic() - started
    tuned.save(output := folder / f"{name}.tuned.onnx")
    tuned.plan.save(folder / "plan.json")
    return {
        "model": name,
        "seconds": round(seconds),
        "tuning": tuned.report.to_dict()["tuning"]["message"],
        "sha256": hashlib.sha256(output.read_bytes()).hexdigest(),
        "remarks": [remark.to_dict() for remark in tuned.report.remarks if remark.kind != "refused"],
        "plan": json.loads((folder / "plan.json").read_text()),
    }


def compare(backend: Backend, name: str, folder: Path) -> dict[str, Any]:
    paths = tuple(folder / f"{name}.{variant}.onnx" for variant in ("rules", "tuned"))
    rules, own = backend.run(Job(paths, (models.shapes(name),), round_us=20000))
    return {
        "median_us": {"rules": rules.median(), "tuned": own.median()},
        "over_rules": asdict(ratio(rules.samples_us[0], own.samples_us[0])),
    }


def tune_layer(name: str, folder: Path) -> dict[str, Any]:
    case, rewrite = LOSERS[name]
    tuned = rewriter.optimize(case.model(), passes=[rewrite], tune=True, tune_cache=folder / name, verify=False)
    return {
        "model": name,
        "changed": tuned.changed,
        "tuning": [r.message for r in tuned.report.remarks if r.kind != "refused"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", default=",".join(["resnet18,resnet50,resnext50,resnet50-pruned,dnsmos", *LOSERS]))
    parser.add_argument("--budget", type=float, default=180)
    args, rows = parser.parse_args(), []
    with open_backend() as backend, tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)

        def record(row: dict[str, Any]) -> None:
            args.output.write_text(json.dumps({"backend": backend.identity, "budget": args.budget, "rows": rows}))
            print({key: value for key, value in row.items() if key not in ("plan", "remarks", "sha256")}, flush=True)

        for model in args.models.split(","):
            if model in LOSERS:
                rows.append(tune_layer(model, folder))
            else:
                rows.append(tune_model(model, backend.identity["engine"], args.budget, folder))
            record(rows[-1])
        whole = [row for row in rows if row["model"] not in LOSERS]
        for row, figures in zip(
            whole, pool.map(lambda row: compare(backend, row["model"], folder), whole), strict=True
        ):
            row.update(figures)
            record(row)


if __name__ == "__main__":
    main()
