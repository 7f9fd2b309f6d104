"""Compare --to-fp16 and --to-bf16 with NVIDIA's AutoCast on five real models.

    python benchmarks/autocast.py results.json --python PYTHON

PYTHON has `nvidia-modelopt[onnx]`. Both tools convert the file as it is, keep its inputs and outputs, and see a
model's first feed. The errors are those on each of its feeds, with each 16-bit tensor really rounded.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import models
import numpy as np
from fp16_inputs import FEEDS

import rewriter
from rewriter.errors import without_folders
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.precisions import casts_between_floats, share_in_halves
from rewriter.graph.sampling import assume
from rewriter.graph.tensors import numpy_type
from rewriter.runtime.rounding import as_typed
from rewriter.runtime.runner import RunError, Runner, quiet
from rewriter.verify.accuracy import overall_error

_MODELS = ("basic-pitch", "minilm", "whisper-encoder", "ppocr-det", "magika")


def _feeds(name: str) -> list[Feed]:
    inputs = real_inputs(load(models.fetch(name)))
    return [
        {key: np.array(value, numpy_type(inputs[key].dtype)) for key, value in zip(inputs, values, strict=True)}
        for values in FEEDS[name]().values()
    ]


def _measured(original: Path, converted: Path, feeds: list[Feed]) -> dict[str, object]:
    """A feed's error is the largest of any output, and None if one is not finite."""
    model = load(converted)
    assume(model, {name: value.shape for name, value in feeds[0].items()})
    with quiet(), ExitStack() as cleanup:
        exact, rounded = Runner(load(original), cleanup), Runner(model, cleanup, rounding=as_typed)
        pairs = [(exact(feed), rounded(feed)) for feed in feeds]
    errors = [
        max(overall_error(expected[name], actual[name]) for name in expected)
        if all(np.isfinite(value).all() for value in actual.values())
        else None
        for expected, actual in pairs
    ]
    return {"errors": errors, "share": share_in_halves(model), "casts": casts_between_floats(model)}


def _by_autocast(path: Path, output: Path, half: str, data: Path, python: str) -> None:
    flags = ["--onnx_path", path, "--output_path", output, "--low_precision_type", half, "--calibration_data", data]
    done = subprocess.run([python, "-m", "modelopt.onnx.autocast", "--keep_io_types", *flags], capture_output=True)
    if done.returncode:
        raise RunError(done.stderr.decode().strip().splitlines()[-1])


def _compared(name: str, half: str, python: str, folder: Path) -> dict[str, object]:
    path, feeds, data, found = models.fetch(name), _feeds(name), folder / "feed.npz", dict[str, object]()
    np.savez(data, **feeds[0])
    for tool in ("trt-rewriter", "autocast"):
        output = folder / f"{tool}.onnx"
        try:
            if tool == "autocast":
                _by_autocast(path, output, half, data, python)
            else:
                rewriter.optimize(path, output=output, passes=[], inputs=data, **{f"to_{half}": True})
            found[tool] = _measured(path, output, feeds)
        except (rewriter.RewriterError, RunError) as error:
            found[tool] = {"failure": without_folders(str(error))[:300]}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", default=_MODELS)
    parser.add_argument("--python", required=True)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name in args.names:
        for half in ("fp16", "bf16"):
            with tempfile.TemporaryDirectory() as folder:
                results[f"{name} {half}"] = _compared(name, half, args.python, Path(folder))
            print(name, half, results[f"{name} {half}"], flush=True)
            args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
