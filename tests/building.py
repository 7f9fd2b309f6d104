"""What TensorRT's real parser and builder say of a model, and a feed for it."""

import atexit
import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest

from rewriter.measure.makers import LocalMaker
from rewriter.measure.network import parse_summary
from rewriter.measure.orders import Order, Recipe
from rewriter.measure.process import installed_engines

needs_parser = pytest.mark.skipif("tensorrt-rtx" not in installed_engines(), reason="needs TensorRT for RTX")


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


@functools.cache
def _maker():
    maker = LocalMaker("tensorrt-rtx")
    atexit.register(maker.close)
    return maker


def build_error(model, *feeds):
    """Empty if TensorRT for RTX builds the model for the shapes of the feeds."""
    shapes = [{name: value.shape for name, value in feed.items()} for feed in feeds]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        return _maker().make(Order(path, Path(folder, "engine"), Recipe(), shapes, feeds, runs=False)).error
