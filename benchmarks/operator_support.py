"""Hold the table of releases, and the repairs, against a real TensorRT.

    python benchmarks/operator_support.py prepare CASES
    python benchmarks/operator_support.py repair CASES REPAIRED --tensorrt-version 8.6
    python benchmarks/operator_support.py run REPAIRED --results results.json

`run` builds each model with the installed TensorRT. With a GPU it also compares the engine with ONNX's expected values.
"""

from __future__ import annotations

import argparse
import json
import queue
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from operator_cases import Arrays, Case, cases
from refused_models import REFUSED

import rewriter
from rewriter.graph.load import load
from rewriter.measure.makers import LocalMaker
from rewriter.measure.network import parse_summary
from rewriter.measure.orders import Order, Recipe
from rewriter.measure.process import installed_engines
from rewriter.runtime.runner import Runner

_BUILD_SECONDS = 60


def prepare(args: argparse.Namespace) -> None:
    args.cases.mkdir(parents=True, exist_ok=True)
    for case in cases():
        case.save(args.cases)
    for name, refused in REFUSED.items():
        model, feed = refused.model(), refused.feed()
        with ExitStack() as cleanup:
            Case(f"own_{name}", model, feed, Runner(load(model), cleanup)(feed)).save(args.cases)


def repair(args: argparse.Namespace) -> None:
    """Beside the models, `findings.json` says of each whether it was repaired, or what was named."""
    args.repaired.mkdir(parents=True, exist_ok=True)
    found = {}
    for path in sorted(args.cases.glob(f"{args.only}.onnx")):
        case = Case.load(path)
        settings = {"target": args.target, "tensorrt_version": args.tensorrt_version, "precision": "tf32"}
        try:
            result = rewriter.optimize(path, passes=["cleanup", "repairs"], inputs=case.feed or None, **settings)
        except rewriter.RewriterError as error:
            found[case.name] = f"failed: {error}"
            continue
        errors = [each.message for each in result.report.findings if each.code.startswith("build-")]
        found[case.name] = f"named: {errors[0]}" if errors else "repaired" if result.changed else "unchanged"
        replace(case, model=result.model).save(args.repaired)
    (args.repaired / "findings.json").write_text(json.dumps(found, indent=0))
    print(Counter(outcome.split(":")[0] for outcome in found.values()))


def _difference(expected: Arrays, actual: Arrays) -> str:
    """The tolerance leaves room for TF32."""
    for name, value in expected.items():
        if actual[name].shape != value.shape:
            return f"wrong: '{name}' has the shape {actual[name].shape}, not {value.shape}"
        wide = value.astype(np.float64)
        scale = np.abs(wide[np.isfinite(wide)]).max(initial=0) if value.dtype.kind == "f" else 0
        if not np.allclose(actual[name].astype(np.float64), wide, 0, 5e-3 * scale + 1e-7, equal_nan=True):
            return f"wrong: '{name}' has other values"
    return "right"


def _parsed(path: Path) -> str:
    [summary] = parse_summary([path])
    return "parsed" if summary.parses else f"refused: {summary.error[:400]}"


def _outcome(maker: LocalMaker, path: Path) -> str:
    case = Case.load(path)
    shapes = {name: value.shape for name, value in case.feed.items()}
    with tempfile.TemporaryDirectory() as folder:
        delivery = maker.make(Order(path.absolute(), Path(folder, "engine"), Recipe(), [shapes], [case.feed]))
    if delivery.error or delivery.crash:
        return f"refused: {' | '.join(delivery.log.splitlines()[-3:])[-400:] or delivery.error or delivery.crash}"
    return _difference(case.expected, dict(delivery.outputs[0])) if delivery.outputs else "built"


def run(args: argparse.Namespace) -> None:
    makers: queue.Queue[LocalMaker] = queue.Queue()
    found, end = {}, time.monotonic() + args.seconds

    def one(path: Path) -> None:
        if time.monotonic() < end:
            maker = makers.get()
            found[path.stem] = _parsed(path) if args.parse else _outcome(maker, path)
            makers.put(maker)

    with ThreadPoolExecutor(args.jobs) as pool:  # each thread only waits for its process
        for maker in pool.map(lambda _: LocalMaker(installed_engines()[0], seconds=_BUILD_SECONDS), range(args.jobs)):
            makers.put(maker)
        list(pool.map(one, sorted(args.cases.glob(f"{args.only}.onnx"))))
    record = {"engine": maker.engine, "version": maker.version, "gpu": maker.gpu, "cases": dict(sorted(found.items()))}
    args.results.write_text(json.dumps(record, indent=0))
    print(maker.version, Counter(outcome.split(":")[0] for outcome in found.values()))
    while not makers.empty():
        makers.get().close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands, own = parser.add_subparsers(required=True), {}
    for function in (prepare, repair, run):
        own[function] = commands.add_parser(function.__name__)
        own[function].set_defaults(function=function)
        own[function].add_argument("cases", type=Path)
    own[repair].add_argument("repaired", type=Path)
    own[repair].add_argument("--target", default="tensorrt")
    own[repair].add_argument("--tensorrt-version")
    own[run].add_argument("--results", type=Path, required=True)
    own[run].add_argument("--jobs", type=int, default=2)
    own[run].add_argument("--seconds", type=float, default=3600, help="begin no build after this time")
    own[run].add_argument("--parse", action="store_true", help="ask only the parser, which is far quicker")
    for function in (repair, run):
        own[function].add_argument("--only", default="*", help="a wildcard for the names of the cases")
    args = parser.parse_args()
    args.function(args)


if __name__ == "__main__":
    main()
