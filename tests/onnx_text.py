"""Small models from ONNX's text form."""

import numpy as np
import onnx


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


def parsed(text, opset=17, floats=np.float32, ir=8, **constants):
    """A tuple is the shape of random weights; anything else is the constant itself. FP64 gets the type `floats`."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["" : {opset}]> g {text}')
    random = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = random.standard_normal(value) / np.sqrt(np.prod(value[1:]))
        value = np.asarray(value)
        value = value.astype(floats) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model
