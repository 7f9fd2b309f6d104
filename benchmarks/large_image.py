"""Time `optimize` on a small network for large images, in plain runs of the model before and after.

    python benchmarks/large_image.py [--dynamic]

The status is 1 if it takes longer than five such runs. Times are wall-clock, so keep the machine idle.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import onnx

import rewriter

MOST_RUNS = 5
SHAPE = (1, 3, 540, 960)


def upscaler(shape: tuple[int | str, ...]) -> onnx.ModelProto:
    """Three 3x3 convolutions of 3, 64, 64 and 3 channels, with a nearest Resize by 2 after the first."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        upscaler (float[{",".join(map(str, shape))}] x) => (float[n,3,rows,columns] y)
        <float[4] scales = {{1,1,2,2}}> {{
            a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)
            c = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(b, , scales)
            d = Conv<pads=[1,1,1,1]>(c, v)  e = Relu(d)  y = Conv<pads=[1,1,1,1]>(e, w) }}"""
    )
    random = np.random.default_rng(0)
    for name, sizes in {"u": (64, 3, 3, 3), "v": (64, 64, 3, 3), "w": (3, 64, 3, 3)}.items():
        weights = random.standard_normal(sizes, np.float32) / math.sqrt(math.prod(sizes[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def plain_run(model: onnx.ModelProto) -> float:
    """The median time of a run on ONNX Runtime, with its optimizer off as in verification."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {"x": np.random.default_rng(0).standard_normal(SHAPE, np.float32)}
    return statistics.median(seconds(lambda: session.run(None, feed)) for _ in range(3))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamic", action="store_true", help="leave the image's size open, and give it as a shape")
    model, results = upscaler((1, 3, "h", "w") if parser.parse_args().dynamic else SHAPE), []
    whole = seconds(lambda: results.append(rewriter.optimize(model, shapes={"x": SHAPE})))
    both = plain_run(model) + plain_run(results[0].model)
    print(results[0].report)
    print(f"\noptimize took {whole:.1f} s, and a plain run of both models {both:.1f} s: {whole / both:.1f} runs")
    return int(whole > MOST_RUNS * both)


if __name__ == "__main__":
    sys.exit(main())
