"""Small models from ONNX's text form."""

import numpy as np
import onnx


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


def parsed(text, opset=17, floats=np.float32, **constants):
    """FP64 constants get the type `floats`."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')
    for name, given in constants.items():
        value = np.asarray(given)
        value = value.astype(floats) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model
