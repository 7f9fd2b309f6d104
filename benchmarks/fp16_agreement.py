"""Build the --to-fp16 files of real models, and compare the engines with ONNX Runtime on the original models.

    python benchmarks/fp16_agreement.py prepare WORK    # needs the `benchmarks` extra, and no GPU
    python benchmarks/fp16_agreement.py run WORK --engine tensorrt-rtx --results FILE

Each engine is built and run in a process of its own, four at a time. The status is 1 if one fails or disagrees.
"""

from __future__ import annotations

import argparse
import importlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import rewriter
from rewriter.graph.tensors import Array, numpy_type
from rewriter.measure.cuda import Cuda
from rewriter.measure.process import ENGINES
from rewriter.verify.accuracy import overall_error
from rewriter.verify.halving import TOLERANCES

_SECONDS = 520  # for one build


def prepare(work: Path) -> None:
    """Write each model's FP16 file, and its feeds with the original's outputs. The conversion sees no feed."""
    import fp16_inputs
    import models

    work.mkdir(parents=True, exist_ok=True)
    for name, make in fp16_inputs.FEEDS.items():
        path, arrays = models.fetch(name), {}
        session = onnxruntime.InferenceSession(path)
        inputs, outputs = onnx.load(path).graph.input, [each.name for each in session.get_outputs()]
        for case, values in make().items():
            feed = {
                i.name: v.astype(numpy_type(i.type.tensor_type.elem_type)) for i, v in zip(inputs, values, strict=True)
            }
            results = dict(zip(outputs, session.run(outputs, feed), strict=True))
            arrays |= {f"{case}|{tensor}": value for tensor, value in (feed | results).items()}
        np.savez_compressed(work / f"{name}.npz", **arrays)
        shapes = {tensor: value.shape for tensor, value in feed.items()}
        print(rewriter.optimize(path, shapes=shapes, to_fp16=True, output=work / f"{name}.onnx").report, flush=True)


def _built(trt: Any, logger: Any, path: Path, feed: dict[str, Array]) -> Any:
    trt.init_libnvinfer_plugins(logger, "")
    builder, flags = trt.Builder(logger), trt.NetworkDefinitionCreationFlag
    is_strong = hasattr(flags, "STRONGLY_TYPED")
    network = builder.create_network(1 << int(flags.STRONGLY_TYPED if is_strong else flags.EXPLICIT_BATCH))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse(path.read_bytes()):
        sys.exit(parser.get_error(0).desc())
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        profile.set_shape(tensor.name, *[feed[tensor.name].shape] * 3)
    config.add_optimization_profile(profile)
    if not is_strong:
        config.set_flag(trt.BuilderFlag.FP16)
        config.builder_optimization_level = 2
        sources = trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS
        config.set_tactic_sources(sum(1 << int(source) for source in sources))
    if (serialized := builder.build_serialized_network(network, config)) is None:
        sys.exit("it does not build")
    return serialized


def _errors(trt: Any, cuda: Cuda, engine: Any, arrays: dict[str, Array]) -> dict[str, float | None]:
    """The relative L2 error of each output; None if it is not finite."""
    context, addresses, outputs = engine.create_execution_context(), {}, {}
    for name, expected in arrays.items():
        array = np.ascontiguousarray(expected, trt.nptype(engine.get_tensor_dtype(name)))
        addresses[name] = cuda.allocate(array.nbytes)
        context.set_tensor_address(name, addresses[name])
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            context.set_input_shape(name, array.shape)
            cuda.upload(addresses[name], array)
        else:
            outputs[name] = np.empty_like(array)
    if not context.execute_async_v3(cuda.stream):
        sys.exit("it does not run")
    cuda.synchronize()
    for name, array in outputs.items():
        cuda.download(array, addresses[name])
    return {name: overall_error(arrays[name], a) if np.isfinite(a).all() else None for name, a in outputs.items()}


def one(path: Path, engine_name: str) -> dict[str, Any]:
    trt, cases = importlib.import_module(ENGINES[engine_name]), dict[str, dict[str, Array]]()
    for key, value in np.load(path.with_suffix(".npz")).items():
        case, _, tensor = key.partition("|")
        cases.setdefault(case, {})[tensor] = value
    cuda, logger = Cuda(), trt.Logger(trt.Logger.ERROR)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(_built(trt, logger, path, next(iter(cases.values()))))
    errors = {case: _errors(trt, cuda, engine, arrays) for case, arrays in cases.items()}
    return {"gpu": cuda.name(), "driver": cuda.driver(), "tensorrt": trt.__version__, "errors": errors}


def _in_a_process(path: Path, engine_name: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "one", str(path), "--engine", engine_name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return {"failure": f"not done in {_SECONDS} s"}
    if done.returncode:
        return {"failure": (done.stdout + done.stderr)[-600:]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "run", "one"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--engine", choices=ENGINES, default="tensorrt-rtx")
    parser.add_argument("--results", type=Path, default=Path("fp16-agreement.json"))
    args = parser.parse_args()
    if args.step == "prepare":
        prepare(args.path)
        return 0
    if args.step == "one":
        print(json.dumps(one(args.path, args.engine)))
        return 0
    paths = sorted(args.path.glob("*.onnx"))
    with ThreadPoolExecutor(4) as pool:
        results = dict(
            zip((path.stem for path in paths), pool.map(lambda p: _in_a_process(p, args.engine), paths), strict=True)
        )
    args.results.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results))
    errors = [e for each in results.values() for case in each.get("errors", {}).values() for e in case.values()]
    limit = TOLERANCES[onnx.TensorProto.FLOAT16]
    return int(any("failure" in each for each in results.values()) or any(e is None or e > limit for e in errors))


if __name__ == "__main__":
    sys.exit(main())
