"""Small models in ONNX's text form, and what TensorRT's real parser says of them."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from rewriter.measure.network import parse_summary
from rewriter.measure.process import installed_engines

needs_parser = pytest.mark.skipif("tensorrt-rtx" not in installed_engines(), reason="needs TensorRT for RTX")


def written(text, opset=17, ir=8, floats=np.float32, **constants):
    """A tuple is the shape of random weights; anything else is the constant itself."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["" : {opset}]> g {text}')
    random = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = random.standard_normal(value) / np.sqrt(np.prod(value[1:]))
        value = np.asarray(value)
        value = value.astype(floats) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def parser_error(model):
    """None if the parser takes the model."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        return parse_summary([path])[0].error


def noise(model, scale=1.0, **sizes):
    """One feed. Dynamic dimensions are given by name."""
    stored, random = {tensor.name for tensor in model.graph.initializer}, np.random.default_rng(1)
    shapes = {
        value.name: [sizes.get(size.dim_param, size.dim_value) for size in value.type.tensor_type.shape.dim]
        for value in model.graph.input
        if value.name not in stored
    }
    return [{name: (random.standard_normal(shape) * scale).astype(np.float32) for name, shape in shapes.items()}]
