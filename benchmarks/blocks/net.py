"""Writes the small ONNX models of the blocks. A weight depends on its name alone, so a block's twins share it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OUTSIDE = 32  # channels of a block's input and output


def weights(name: str, *shape: int) -> np.ndarray:
    """For a convolution, or for a bias if there is one size."""
    bound = 2 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.1
    return np.random.default_rng(zlib.crc32(name.encode())).uniform(-bound, bound, shape)


def layer(name: str, outputs: int, *rest: int) -> tuple[np.ndarray, np.ndarray]:
    return weights(name, outputs, *rest), weights(f"{name} bias", outputs)


def gain_and_shift(name: str, channels: int) -> tuple[np.ndarray, np.ndarray]:
    return 1 + weights(f"{name} gain", channels), weights(f"{name} shift", channels)


class Net:
    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="block")

    def input(self, *shape: int) -> str:
        self._graph.input.append(helper.make_tensor_value_info("input", TensorProto.FLOAT, shape))
        return "input"

    def _tensor(self, value: Any) -> str:
        """A list is taken as integers, and an array or a number as FP32."""
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.int64 if isinstance(value, list) else np.float32)
        self._graph.initializer.append(numpy_helper.from_array(array, f"constant_{len(self._graph.initializer)}"))
        return self._graph.initializer[-1].name

    def op(self, op: str, *inputs: Any, **attributes: Any) -> str:
        name = f"{op}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, list(map(self._tensor, inputs)), [name], name, **attributes))
        return name

    def conv(self, x: str, kernel: np.ndarray, *bias: np.ndarray, dilation: int = 1, **attributes: Any) -> str:
        """It keeps the size, unless `pads` are given."""
        window = kernel.shape[2:]
        attributes.setdefault("pads", [dilation * (taps // 2) for taps in window] * 2)
        dilations = [dilation if taps > 1 else 1 for taps in window]
        return self.op("Conv", x, kernel, *bias, dilations=dilations, **attributes)

    def linear(self, x: str, matrix: np.ndarray, bias: np.ndarray) -> str:
        return self.op("Add", self.op("MatMul", x, matrix.T), bias)

    def gelu(self, x: str) -> str:
        gate = self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0)
        return self.op("Mul", self.op("Mul", x, gate), 0.5)

    def pair(self, x: str | np.ndarray, scale: float | np.ndarray) -> str:
        """A Q and a DQ node in INT8. An array of scales goes along the first axis."""
        zero = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.zeros(np.shape(scale), np.int8), zero))
        arguments, axis = (self._tensor(scale), zero), {"axis": 0} if np.ndim(scale) else {}
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *arguments, **axis), *arguments, **axis)

    def silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, list(shape))

    def transpose(self, x: str, *order: int) -> str:
        return self.op("Transpose", x, perm=order)

    def slice(self, x: str, axis: int, start: int, end: int, step: int = 1) -> str:
        return self.op("Slice", x, [start], [end], [axis], [step])

    def split(self, x: str, sizes: list[int]) -> list[str]:
        """Along the channels."""
        name = self.op("Split", x, sizes, axis=1)
        parts = self._graph.node[-1].output
        parts.extend(f"{name}_{index}" for index in range(1, len(sizes)))
        return list(parts)

    def concat(self, parts: Sequence[str], axis: int = 1) -> str:
        return self.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def enter(self, x: str, channels: int, axes: int = 2) -> str:
        """A block lies between two 1x1 convolutions, so that it meets the layout that it has in a model."""
        return self.op("Relu", self.conv(x, *layer("first", channels, OUTSIDE, *[1] * axes)))

    def leave(self, x: str, channels: int, axes: int = 2) -> str:
        return self.conv(x, *layer("last", OUTSIDE, channels, *[1] * axes))

    def model(self, result: str) -> onnx.ModelProto:
        (source,) = (node for node in self._graph.node if node.output[0] == result)
        source.output[0] = "output"
        self._graph.output.add(name="output")
        model = helper.make_model(self._graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)
