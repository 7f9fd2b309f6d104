"""The networks of the INT8 benchmark, and the variants of each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import models
import numpy as np
import onnx
import photographs
from blocks import quantizable
from blocks.net import Net

from rewriter.graph.tensors import Array

FLOAT, REWRITTEN, FITTED = "float", "+default", "+fit"
_RESNETS = {"resnet18": "resnet18-trained", "resnet50-pruned": "resnet50-pruned"}
_BLOCKS: dict[str, Callable[[Net], str]] = {
    "residual-1d": quantizable.residual_1d,
    "mobilenet": quantizable.inverted_residuals,
    "c2f": quantizable.c2f,
    "c2f-96": partial(quantizable.c2f, channels=96),
    "causal-1d": quantizable.causal_1d,
    "ragged": quantizable.ragged,
    "assorted": quantizable.assorted,
}
MAIN_SET = ("resnet18", "resnet50-pruned", "residual-1d", "mobilenet", "c2f")
# By network: the styles that it is quantized in. Those outside the main set each show one thing.
STYLES_OF = {
    **dict.fromkeys(MAIN_SET, ("ort-default", "ort-symmetric", "modelopt", "pytorch")),
    **dict.fromkeys(("c2f-96", "causal-1d"), ("modelopt",)),
    "ragged": ("coarse",),
    "assorted": ("pytorch",),
}


def rewritings(name: str, style: str, calibration: Array) -> dict[str, dict[str, Any]]:
    """By the suffix of a variant: the arguments of `optimize` that make it."""
    if name == "ragged":
        return {REWRITTEN: {}, "+padded": {"passes": ["pad-channels"], "multiple": 64, "force": True}}
    if name not in MAIN_SET:
        return {REWRITTEN: {}}
    fitted = {FITTED: {"fit_int8": True, "inputs": [{"input": calibration}]}}
    return fitted if style == "ort-default" else {REWRITTEN: {}, **fitted}  # TensorRT refuses the former as it is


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
        if node.op_type.startswith("Conv"):  # as exporters state it; TensorRT 8 needs it beside quantized weights
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", weights[node.input[1]][2:]))
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    calibration, test = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    return model, calibration, test
