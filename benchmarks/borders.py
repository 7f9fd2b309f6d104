"""Time image models whose borders the tool has changed, against the same steps as plain nodes.

    python benchmarks/borders.py prepare WORK MODEL ...     # needs no GPU
    python benchmarks/borders.py build WORK MODEL           # one process for each model
    python benchmarks/borders.py time WORK MODEL ... --results FILE

All variants have the default rewrites and share a timing cache. Each is compared with ONNX Runtime on the export.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from speed import ROUND_US, ROUNDS

import rewriter
from rewriter.graph.tensors import Array
from rewriter.measure.cuda import Cuda
from rewriter.measure.engine import Engine
from rewriter.measure.orders import Recipe
from rewriter.measure.rounds import interleaved
from rewriter.measure.statistics import ratio
from rewriter.verify.accuracy import overall_error

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
CAMERA = {"input_type": "input:uint8", "input_layout": "input:nhwc", "bgr": ["input"]}
CAMERA |= {"mean": {"input": MEAN}, "std": {"input": STD}}
BASELINES = {"plain": "plain", "camera": "plain", "fp32": "fp32", "fp16": "fp32"}  # of each variant
_LEVEL = 2


def with_plain_nodes(model: onnx.ModelProto) -> onnx.ModelProto:
    """As PyTorch exports (frame.float().permute(0, 3, 1, 2)[:, [2, 1, 0]] - mean) / std."""
    graph = model.graph
    for node in graph.node:
        node.input[:] = ["prepared" if name == "input" else name for name in node.input]
    nodes = [
        helper.make_node("Cast", ["input"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Gather", ["planes", "order"], ["rgb"], axis=1),
        helper.make_node("Sub", ["rgb", "mean"], ["centred"]),
        helper.make_node("Div", ["centred", "std"], ["prepared"]),
    ]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    graph.initializer.append(numpy_helper.from_array(np.array([2, 1, 0]), "order"))
    for name, numbers in (("mean", MEAN), ("std", STD)):
        graph.initializer.append(numpy_helper.from_array(np.array(numbers, np.float32).reshape(3, 1, 1), name))
    batch, channels, height, width = (size.dim_value for size in graph.input[0].type.tensor_type.shape.dim)
    graph.input[0].CopyFrom(helper.make_tensor_value_info("input", TensorProto.UINT8, [batch, height, width, channels]))
    return model


def _feeds(name: str) -> dict[str, Array]:
    batch, channels, height, width = models.shapes(name)["input"]
    frames = np.random.default_rng(0).integers(0, 256, (batch, height, width, channels), np.uint8)
    prepared = ((frames[..., ::-1] - np.array(MEAN)) / np.array(STD)).transpose(0, 3, 1, 2).astype(np.float32)
    return {"plain": frames, "camera": frames, "fp32": prepared, "fp16": prepared}


def prepare(folder: Path) -> None:
    path = models.fetch(folder.name)
    folder.mkdir(parents=True, exist_ok=True)
    common: dict[str, Any] = {"shapes": models.shapes(folder.name), "static": True, "verify": False}
    for variant, asked in (("fp32", {}), ("fp16", {"input_type": "input:fp16"}), ("camera", CAMERA)):
        rewriter.optimize(path, output=folder / f"{variant}.onnx", **common, **asked)
    onnx.save(with_plain_nodes(onnx.load(folder / "fp32.onnx")), folder / "plain.onnx")
    [expected] = onnxruntime.InferenceSession(path).run(None, {"input": _feeds(folder.name)["fp32"]})
    np.save(folder / "expected.npy", expected)


def build(folder: Path) -> None:
    from rewriter.measure.builder import Builder

    builder = Builder("tensorrt", f"any GPU, {folder.name}", _LEVEL)
    for variant in BASELINES:
        serialized = builder.compile(folder / f"{variant}.onnx", Recipe(fp16=True), [{}], [{}], is_profiled=True)
        (folder / f"{variant}.engine").write_bytes(serialized)


def _timed(folder: Path, builder: Any, cuda: Cuda) -> dict[str, Any]:
    engines, found, feeds = {}, {}, _feeds(folder.name)
    for variant in (each for each in BASELINES if (folder / f"{each}.engine").exists()):
        engine = engines[variant] = Engine(builder, cuda, (folder / f"{variant}.engine").read_bytes())
        engine.feed({}, {"input": feeds[variant]}, {})
        engine.bind()
        [actual] = engine.results().values()
        engine.capture()
        found[variant] = {
            "sha256": hashlib.sha256((folder / f"{variant}.onnx").read_bytes()).hexdigest(),
            "error": overall_error(np.load(folder / "expected.npy"), actual),
        }
    launches = [engine.replay for engine in engines.values()]
    samples = dict(zip(engines, interleaved(launches, cuda.time, ROUNDS, ROUND_US), strict=True))
    for variant, engine in engines.items():
        found[variant] |= {
            "us": round(statistics.median(samples[variant]), 1),
            "speedup": asdict(ratio(samples[BASELINES[variant]], samples[variant])),
            "first_layers": [[layer.name[:40], round(layer.microseconds, 1)] for layer in engine.profile()[:7]],
        }
        engine.close()
    return found


def measure(folders: list[Path], results: Path) -> None:
    cuda = Cuda()
    from rewriter.measure.builder import Builder

    builder = Builder("tensorrt")
    timed = {folder.name: _timed(folder, builder, cuda) for folder in folders}
    results.write_text(json.dumps({"gpu": cuda.name(), "tensorrt": builder.version, "models": timed}) + "\n")
    for name, variants in timed.items():
        print(name, {variant: (facts["us"], f"{facts['error']:.2g}") for variant, facts in variants.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "build", "time"])
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--results", type=Path, default=Path("borders.json"))
    args = parser.parse_args()
    folders = [args.work / name for name in args.models]
    if args.step == "time":
        measure(folders, args.results)
    else:
        for folder in folders:
            (prepare if args.step == "prepare" else build)(folder)


if __name__ == "__main__":
    main()
