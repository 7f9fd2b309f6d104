"""Writes the small model that `make demo` rewrites: python examples/demo.py OUT.onnx

It is an audio network with three common faults: 1D convolutions behind explicit pads, channel counts left unaligned
by pruning, and a 3x3 convolution over more data than the DLA's convolution buffer holds.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_FRAMES = 2560
_LAYERS = {"stem": (45, 80, 5), "block1": (90, 45, 7), "block2": (179, 90, 3), "expand": (512, 179, 1)}


def build(seed: int = 0) -> onnx.ModelProto:
    random = np.random.default_rng(seed)
    nodes, constants = [], {"grid": np.array([1, 512, 16, _FRAMES // 16], np.int64)}

    def convolution(name: str, source: str, shape: tuple[int, ...]) -> str:
        scale = np.sqrt(2 / np.prod(shape[1:]))
        constants[f"{name}.weight"] = random.normal(0, scale, shape).astype(np.float32)
        constants[f"{name}.bias"] = random.normal(0, 0.1, shape[0]).astype(np.float32)
        pads = [size // 2 for size in shape[2:]] * 2
        if len(shape) == 3 and shape[2] > 1:  # causal, as PyTorch exports it
            constants[f"{name}.pads"] = np.array([0, 0, shape[2] - 1, 0, 0, 0], np.int64)
            nodes.append(helper.make_node("Pad", [source, f"{name}.pads"], [f"{name}.padded"], f"{name}.pad"))
            source, pads = f"{name}.padded", [0, 0]
        inputs = [source, f"{name}.weight", f"{name}.bias"]
        nodes.append(helper.make_node("Conv", inputs, [f"{name}.sum"], name, pads=pads))
        nodes.append(helper.make_node("LeakyRelu", [f"{name}.sum"], [f"{name}.out"], f"{name}.activation"))
        return f"{name}.out"

    current = "features"
    for name, shape in _LAYERS.items():
        current = convolution(name, current, shape)
    nodes.append(helper.make_node("Reshape", [current, "grid"], ["folded"], "fold"))
    result = convolution("head", "folded", (32, 512, 3, 3))
    graph = helper.make_graph(
        nodes,
        "demo",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, 80, _FRAMES])],
        [helper.make_tensor_value_info(result, TensorProto.FLOAT, [1, 32, 16, _FRAMES // 16])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "demo.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(build(), path)
    print(f"wrote {path}")
