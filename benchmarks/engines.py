"""Take the twenty real exports to an engine of TensorRT for RTX, each with one command.

    python benchmarks/engines.py results.json [NAME ...]

With `--earlier PROGRAM`, that trt-rewriter only rewrites, and its result is then built. The exports are also built as
they are.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from exports import EXPORTS, fetch

from rewriter.graph.inputs import shape_sets
from rewriter.graph.load import load
from rewriter.measure.makers import LocalMaker
from rewriter.measure.orders import Order, Recipe


def _built(path: Path, shapes: str, folder: Path) -> str:
    with closing(LocalMaker("tensorrt-rtx", seconds=600)) as maker:
        order = Order(path, folder / "plain.engine", Recipe(), shape_sets(load(path), shapes or None), [{}], runs=False)
        return maker.make(order).error or "built"


def _outcome(name: str, earlier: str | None, folder: Path) -> dict[str, object]:
    path, shapes, output, engine = fetch(name), EXPORTS[name].shapes, folder / "half.onnx", folder / "model.engine"
    program = earlier or Path(sys.executable).with_name("trt-rewriter")
    flags = ["--target", "tensorrt-rtx"] if earlier else ["--save-engine", engine]
    flags += ["--to-fp16", *(["--shape", shapes] if shapes else [])]
    start = time.monotonic()
    done = subprocess.run([program, "optimize", path, "-o", output, *flags], capture_output=True, text=True)
    errors = [line.strip() for line in (done.stdout + done.stderr).splitlines() if "error: " in line]
    found = {"status": done.returncode, "seconds": round(time.monotonic() - start), "errors": errors}
    if earlier:
        result = _built(output, shapes, folder) if output.exists() else "not written"
        return found | {"builds": result == "built", "builder": result, "as_exported": _built(path, shapes, folder)}
    return found | {"builds": engine.exists()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", default=list(EXPORTS))
    parser.add_argument("--earlier")
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = _outcome(name, args.earlier, Path(folder))
        print(name, results[name], flush=True)
        args.results.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{sum(each['builds'] for each in results.values())} of {len(results)} build")


if __name__ == "__main__":
    main()
