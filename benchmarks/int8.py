"""Time Q/DQ models on classic TensorRT: as they were quantized, rewritten, and with --fit-int8.

    python benchmarks/int8.py prepare WORK [NETWORK ...]     # needs no GPU
    python benchmarks/int8.py build WORK [NETWORK ...]       # or one process for each network
    python benchmarks/int8.py time WORK [NETWORK ...] --results FILE

Each rewritten file is verified. A network's variants share a timing cache, and are timed in interleaved rounds. Each
engine's output is compared with ONNX Runtime's on the same file, and with the float model's. int8_table.py sums it up.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from int8_networks import FLOAT, STYLES_OF, float_model, rewritings
from quantizing import STYLES, literally
from speed import ROUND_US, ROUNDS, layer_facts

import rewriter
from rewriter.errors import brief
from rewriter.graph.load import load
from rewriter.graph.tensors import Array
from rewriter.measure.cuda import Cuda
from rewriter.measure.engine import Engine
from rewriter.measure.kernels import named_nodes
from rewriter.measure.orders import Recipe
from rewriter.measure.rounds import interleaved
from rewriter.targets.gpu.int8_findings import predict
from rewriter.verify.accuracy import overall_error

_LEVEL = 2


def store(folder: Path, variant: str, model: onnx.ModelProto, data: Array, **facts: Any) -> None:
    """The model, its output on ONNX Runtime, and the convolutions' predicted precisions."""
    np.save(folder / f"{variant}.npy", literally(model, data)[0])
    layers = predict(load(model)).layers
    predicted = {node.name: is_int8 for node, is_int8, _ in layers if node.op.startswith("Conv")}
    (folder / f"{variant}.json").write_text(json.dumps({"predicted": predicted, **facts}))
    onnx.save(model, folder / f"{variant}.onnx")


def prepare(folder: Path, styles: list[str], release: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, calibration, test = float_model(folder.name)
    for style in styles or [FLOAT, *STYLES_OF[folder.name]]:
        if style == FLOAT:
            np.save(folder / "input.npy", test)
            store(folder, FLOAT, model, test)
            continue
        store(folder, style, STYLES[style](model, calibration), test)
        for suffix, asked in rewritings(folder.name, style, calibration).items():
            result = rewriter.optimize(folder / f"{style}.onnx", tensorrt_version=release, **asked)
            report = result.report.to_dict()
            passes = sorted({step["pass"] for step in report["rewrites"]})
            store(
                folder,
                style + suffix,
                result.model,
                test,
                verification=report["verification"]["outcome"],
                passes=passes,
            )


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _engine_path(path: Path) -> Path:
    return path.with_name(f"{_digest(path)}.engine")


def build(folder: Path, variants: list[str]) -> None:
    from rewriter.measure.builder import Builder

    builder = Builder("tensorrt", f"any GPU, {folder.name}", _LEVEL)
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
    engines, found, outputs, reference = {}, {}, {}, np.load(folder / f"{FLOAT}.npy")
    for path in sorted(folder.glob("*.onnx"), key=lambda path: path.stem):
        expected, variant = np.load(path.with_suffix(".npy")), path.stem
        compared = {"file to float": (reference, expected)}
        if _engine_path(path).exists():
            engine = engines[variant] = Engine(builder, cuda, _engine_path(path).read_bytes())
            engine.feed({}, {"input": np.load(folder / "input.npy")}, {})
            engine.bind()
            [actual] = engine.results().values()
            engine.capture()
            outputs[variant] = actual
            compared |= {"engine to file": (expected, actual), "engine to float": (reference, actual)}
            if (unchanged := variant.partition("+")[0]) in outputs:
                compared["engine to unchanged engine"] = outputs[unchanged], actual
        errors = {key: round(overall_error(*pair), 4) for key, pair in compared.items()}
        found[variant] = {
            "sha256": _digest(path),
            "errors": errors,
            **json.loads(path.with_suffix(".json").read_text()),
        }
    samples = interleaved([engine.replay for engine in engines.values()], cuda.time, ROUNDS, ROUND_US)
    for (variant, engine), times in zip(engines.items(), samples, strict=True):
        layers = [layer_facts(each) | {"nodes": named_nodes(each)} for each in engine.profile() if each.microseconds]
        found[variant] |= {"us": round(statistics.median(times), 1), "layers": layers}
        engine.close()
    return found


def measure(folders: list[Path], results: Path) -> None:
    cuda = Cuda()
    from rewriter.measure.builder import Builder

    builder = Builder("tensorrt")
    rows = [{"model": folder.name, "variants": _timed(folder, builder, cuda)} for folder in folders]
    results.write_text(json.dumps({"gpu": cuda.name(), "tensorrt": builder.version, "rows": rows}) + "\n")
    for row in rows:
        print(row["model"], {variant: facts.get("us") for variant, facts in row["variants"].items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "build", "time"])
    parser.add_argument("work", type=Path)
    parser.add_argument("networks", nargs="*", default=STYLES_OF)
    parser.add_argument("--only", nargs="+", default=[], help="the styles to prepare, or the variants to build")
    parser.add_argument("--tensorrt-version", default="8.6", help="the release to rewrite for")
    parser.add_argument("--results", type=Path, default=Path("profiles.json"))
    args = parser.parse_args()
    folders = [args.work / name for name in args.networks]
    if args.step == "time":
        measure(folders, args.results)
        return
    for folder in folders:
        if args.step == "prepare":
            prepare(folder, args.only, args.tensorrt_version)
        else:
            build(folder, args.only)


if __name__ == "__main__":
    main()
