"""Quantizes a float model in the ways that common tools do. Each style takes the model and one batch of data."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from rewriter.graph.tensors import Array

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_POOLS = ("Flatten", "GlobalAveragePool", "MaxPool")
_READERS = ("Add", *_LAYERS, *_POOLS)
_STEPS = 127


def literally(model: onnx.ModelProto, data: Array) -> list[Array]:
    """The outputs, node by node: ONNX Runtime's own fusions of Q/DQ nodes round otherwise."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return list(onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"input": data}))


class _OneBatch:
    def __init__(self, feed: dict[str, Array]) -> None:
        self._feeds: Iterator[dict[str, Array]] = iter([feed])

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def by_onnxruntime(model: onnx.ModelProto, data: Array, **options: Any) -> onnx.ModelProto:
    from onnxruntime.quantization import quantize_static

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        quantize_static(path, path, _OneBatch({model.graph.input[0].name: data}), **options)
        return onnx.load(path)


def _peaks(model: onnx.ModelProto, names: list[str], data: Array) -> dict[str, float]:
    watched = onnx.ModelProto.FromString(model.SerializeToString())
    del watched.graph.output[:]
    for name in names:
        watched.graph.node.append(helper.make_node("Abs", [name], [f"{name}/size"]))
        watched.graph.node.append(helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/peak"], keepdims=0))
        watched.graph.output.append(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, []))
    return dict(zip(names, map(float, literally(watched, data)), strict=True))


class _Writer:
    """A copy of a model, to which Q/DQ nodes are added as its nodes are gone through."""

    def __init__(self, model: onnx.ModelProto, data: Array) -> None:
        self.model = onnx.ModelProto.FromString(model.SerializeToString())
        self.nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        self.weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        read = [name for node in self.nodes if node.op_type in _READERS for name in node.input]
        self.peaks = _peaks(model, [name for name in dict.fromkeys(read) if name not in self.weights], data)
        self._pairs: set[str] = set()
        del self.model.graph.node[:]

    def _pair(self, name: str, result: str, scale: Array) -> str:
        if result not in self._pairs:
            self._pairs.add(result)
            graph, parameters = self.model.graph, [f"{result}/scale", f"{result}/zero"]
            graph.initializer.append(numpy_helper.from_array(scale.astype(np.float32), parameters[0]))
            graph.initializer.append(numpy_helper.from_array(np.zeros(scale.shape, np.int8), parameters[1]))
            axis: dict[str, Any] = {"axis": 0} if scale.ndim else {}
            steps = f"{result}/steps"
            graph.node.append(helper.make_node("QuantizeLinear", [name, *parameters], [steps], f"{result}/Q", **axis))
            graph.node.append(
                helper.make_node("DequantizeLinear", [steps, *parameters], [result], f"{result}/DQ", **axis)
            )
        return result

    def activation(self, name: str, reader: str = "") -> str:
        """All readers share one pair, unless they are named."""
        return self._pair(name, f"{name}/{reader}int8", np.array(self.peaks[name] / _STEPS))

    def has_pair(self, name: str) -> bool:
        return f"{name}/int8" in self._pairs

    def _scales(self, name: str, axis: int = 0) -> tuple[Array, Array]:
        values = numpy_helper.to_array(self.weights[name])
        peaks = np.abs(values).max(axis=tuple(set(range(values.ndim)) - {axis}), keepdims=True)
        return values, np.maximum(peaks, 1e-8) / np.float32(_STEPS)

    def weight(self, name: str) -> str:
        return self._pair(name, f"{name}/int8", self._scales(name)[1].reshape(-1))

    def round_weight(self, name: str, axis: int) -> None:
        values, scales = self._scales(name, axis)
        self.weights[name].CopyFrom(numpy_helper.from_array(np.rint(values / scales) * scales, name))

    def is_dense(self, node: onnx.NodeProto) -> bool:
        return node.op_type in _LAYERS and self.weights[node.input[1]].dims[1] > 1


def like_model_optimizer(model: onnx.ModelProto, data: Array) -> onnx.ModelProto:
    """As its ONNX quantizer 0.49.0 does on these networks.

    Pairs go on the data and weights of all layers but depthwise ones, on pools, and on each input of an Add but the
    layer's that it is fused into. The tensors of a Concat share one scale.
    """
    writer = _Writer(model, data)
    fused = {node.output[0] for node in writer.nodes if writer.is_dense(node)}
    for concat in (node for node in writer.nodes if node.op_type == "Concat"):
        names = [name for name in (*concat.input, *concat.output) if name in writer.peaks]
        writer.peaks |= dict.fromkeys(names, max(map(writer.peaks.__getitem__, names)))
    for node in writer.nodes:
        if writer.is_dense(node):
            node.input[:2] = writer.activation(node.input[0]), writer.weight(node.input[1])
        elif node.op_type in _POOLS:
            node.input[0] = writer.activation(node.input[0])
        elif node.op_type == "Concat":
            node.input[:] = [writer.activation(name) if writer.has_pair(name) else name for name in node.input]
        elif node.op_type == "Add":
            kept = next((name for name in node.input if name in fused), None)
            node.input[:] = [name if name == kept else writer.activation(name) for name in node.input]
        writer.model.graph.node.append(node)
    return writer.model


def like_pytorch(model: onnx.ModelProto, data: Array, scale: float | None = None) -> onnx.ModelProto:
    """Each layer has a pair of its own on its data. The exporter has folded the weights' pairs into their values."""
    writer = _Writer(model, data)
    if scale:
        writer.peaks = dict.fromkeys(writer.peaks, scale * _STEPS)
    for node in writer.nodes:
        if node.op_type in _LAYERS:
            node.input[0] = writer.activation(node.input[0], f"{node.name}/")
            writer.round_weight(node.input[1], axis=int(node.op_type == "ConvTranspose"))
        writer.model.graph.node.append(node)
    return writer.model


_SYMMETRIC = {"ActivationSymmetric": True, "QuantizeBias": False}  # TensorRT refuses an INT32 bias
STYLES: dict[str, Callable[[onnx.ModelProto, Array], onnx.ModelProto]] = {
    "ort-default": by_onnxruntime,
    "ort-symmetric": partial(by_onnxruntime, per_channel=True, extra_options=_SYMMETRIC),
    "modelopt": like_model_optimizer,
    "pytorch": like_pytorch,
    "coarse": partial(like_pytorch, scale=0.02),
}
