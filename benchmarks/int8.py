"""Time Q/DQ models on classic TensorRT: as they were quantized, rewritten, and with --fit-int8.

    python benchmarks/int8.py prepare WORK [NETWORK ...]     # needs no GPU
    python benchmarks/int8.py build WORK NETWORK             # one process for each network
    python benchmarks/int8.py time WORK [NETWORK ...] --results FILE

A network's variants share a timing cache, and are timed in interleaved rounds. Each engine's output is compared with
ONNX Runtime's on the same file, and with the float model's.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx
import photographs
from blocks import quantizable
from blocks.net import Net
from quantizing import STYLES, literally
from speed import ROUND_US, ROUNDS, layer_facts

import rewriter
from rewriter.errors import brief
from rewriter.graph.tensors import Array
from rewriter.measure.cuda import Cuda
from rewriter.measure.engine import Engine
from rewriter.measure.kernels import named_nodes
from rewriter.measure.orders import Recipe
from rewriter.measure.rounds import interleaved
from rewriter.verify.accuracy import overall_error

FLOAT, REWRITTEN, FITTED = "float", "+default", "+fit"
_RESNETS = {"resnet18": "resnet18-trained", "resnet50-pruned": "resnet50-pruned"}
_BLOCKS = {"residual-1d": quantizable.residual_1d, "mobilenet": quantizable.inverted_residuals, "c2f": quantizable.c2f}
NETWORKS = (*_RESNETS, *_BLOCKS)
_LEVEL = 2


def float_model(name: str) -> tuple[onnx.ModelProto, Array, Array]:
    """With the data to calibrate on, and other data to test on."""
    if name in _RESNETS:
        model = onnx.load(models.fetch(_RESNETS[name]))
        calibration, test = photographs.batch("calibration"), photographs.batch("test")
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = len(test)
        return model, calibration, test
    net = Net()
    model = net.model(_BLOCKS[name](net))
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Conv":  # as exporters state it; TensorRT 8 needs it beside quantized weights
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", weights[node.input[1]][2:]))
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    calibration, test = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    return model, calibration, test


def store(folder: Path, variant: str, model: onnx.ModelProto, data: Array) -> None:
    np.save(folder / f"{variant}.npy", literally(model, data)[0])
    onnx.save(model, folder / f"{variant}.onnx")


def prepare(folder: Path, styles: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, calibration, test = float_model(folder.name)
    for style in styles:
        if style == FLOAT:
            np.save(folder / "input.npy", test)
            store(folder, FLOAT, model, test)
            continue
        store(folder, style, STYLES[style](model, calibration), test)
        for suffix, asked in ((REWRITTEN, {}), (FITTED, {"fit_int8": True})):
            result = rewriter.optimize(folder / f"{style}.onnx", tensorrt_version="8.6", **asked)
            store(folder, style + suffix, result.model, test)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _engine_path(path: Path) -> Path:
    return path.with_name(f"{_digest(path)}.engine")


def build(folder: Path, variants: list[str], level: int = _LEVEL) -> None:
    from rewriter.measure.builder import Builder

    builder = Builder("tensorrt", f"any GPU, {folder.name}", level)
    for path in [folder / f"{name}.onnx" for name in variants] or sorted(folder.glob("*.onnx")):
        if _engine_path(path).exists():
            continue
        started = time.monotonic()
        try:
            serialized = builder.compile(path, Recipe(fp16=True), [{}], [{}], is_profiled=True)
        except Exception as error:
            print(f"{folder.name} {path.stem}: refused: {brief(error)}", flush=True)
        else:
            _engine_path(path).write_bytes(serialized)
            print(f"{folder.name} {path.stem}: built in {time.monotonic() - started:.0f} s", flush=True)


def _timed(folder: Path, builder: Any, cuda: Cuda) -> dict[str, Any]:
    engines, found, reference = {}, {}, np.load(folder / f"{FLOAT}.npy")
    for path in sorted(folder.glob("*.onnx")):
        if not _engine_path(path).exists():
            continue
        engine = engines[path.stem] = Engine(builder, cuda, _engine_path(path).read_bytes())
        engine.feed({}, {"input": np.load(folder / "input.npy")}, {})
        engine.bind()
        [actual], expected = engine.results().values(), np.load(path.with_suffix(".npy"))
        engine.capture()
        errors = {
            "engine to file": (expected, actual),
            "engine to float": (reference, actual),
            "file to float": (reference, expected),
        }
        found[path.stem] = {
            "sha256": _digest(path),
            "errors": {key: round(overall_error(*pair), 5) for key, pair in errors.items()},
        }
    samples = interleaved([engine.replay for engine in engines.values()], cuda.time, ROUNDS, ROUND_US)
    for (variant, engine), times in zip(engines.items(), samples, strict=True):
        layers = [
            layer_facts(layer) | {"nodes": named_nodes(layer)} for layer in engine.profile() if layer.microseconds
        ]
        found[variant] |= {"us": round(statistics.median(times), 1), "layers": layers}
        engine.close()
    return found


def measure(folders: list[Path], results: Path) -> None:
    cuda = Cuda()
    from rewriter.measure.builder import Builder

    builder = Builder("tensorrt")
    timed = {folder.name: _timed(folder, builder, cuda) for folder in folders}
    results.write_text(json.dumps({"gpu": cuda.name(), "tensorrt": builder.version, "networks": timed}) + "\n")
    for name, variants in timed.items():
        print(name, {variant: facts["us"] for variant, facts in variants.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "build", "time"])
    parser.add_argument("work", type=Path)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--only", nargs="+", default=[], help="the styles to prepare, or the variants to build")
    parser.add_argument("--results", type=Path, default=Path("profiles.json"))
    args = parser.parse_args()
    folders = [args.work / name for name in args.networks]
    if args.step == "time":
        measure(folders, args.results)
        return
    for folder in folders:
        if args.step == "prepare":
            prepare(folder, args.only or [FLOAT, *STYLES])
        else:
            build(folder, args.only)


if __name__ == "__main__":
    main()
