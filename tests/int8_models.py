"""Small Q/DQ models from text, and what their nodes read."""

import re

import numpy as np
from onnx import numpy_helper
from onnx_text import noise, parsed

C = 64
IO = f"(float[8,{C},56,56] x) => (float[?,?,?,?] y)"
SMALL = f"(float[1,{C},6,6] x) => (float[?,?,?,?] y)"


def quantized(body, io=IO, opset=17, floats=np.float32, **constants):
    """`{a}` is the tensor `a` behind a Q/DQ pair, and `{a:2}` behind one with twice the scale. Equal ones are shared.

    `$w` is the weights `w` in INT8, and `$w:1` has their scales on axis 1. Weights are 1x1 unless they are given.
    """
    lines = []

    def pair(match):
        name, factor = match[1], match[2] or "1"
        stem = f"{name}_{factor}"
        if f"{stem}s" not in constants:
            constants[f"{stem}s"] = int(factor) * 0.03
            lines.append(f"[{stem}q] {stem}q = QuantizeLinear({name}, {stem}s, zero)")
            lines.append(f"[{stem}] {stem} = DequantizeLinear({stem}q, {stem}s, zero)")
        return stem

    def weights(match):
        name, axis = match[1], int(match[2] or 0)
        shape = constants.get(name, (C, C, 1, 1))
        values = noise(*shape, seed=len(constants)) / np.sqrt(np.prod(shape[1:]))
        scales = np.abs(values).max(tuple(set(range(len(shape))) - {axis}), keepdims=True) / 127
        constants[name], constants[f"{name}s"] = np.rint(values / scales).astype(np.int8), scales.ravel()
        constants[f"{name}z"] = np.zeros(scales.size, np.int8)
        lines.append(f"[{name}d] {name}d = DequantizeLinear<axis={axis}>({name}, {name}s, {name}z)")
        return f"{name}d"

    for line in body.split(";"):
        line = re.sub(r"\$(\w+)(?::(\d))?", weights, re.sub(r"\{(\w+)(?::(\d+))?\}", pair, line))
        lines.append(_named(line))
    return parsed(f"{io} {{ {' '.join(lines)} }}", opset, floats, zero=np.int8(0), **constants)


def _named(line):
    return f"[{line.split()[0].strip(',')}] {line}"


def on_a_grid(*shape, axis=0, steps=127):
    """Float weights as an exporter leaves them when it has folded their Q/DQ pair."""
    values = noise(*shape).astype(np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
    others = tuple(each for each in range(len(shape)) if each != axis)
    scales = np.abs(values).max(others, keepdims=True) / np.float32(steps)
    return np.clip(np.rint(values / scales), -128, 127) * scales


def feeds(model, count=2):
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    return [{"x": noise(*shape, seed=seed).astype(np.float32)} for seed in range(count)]


def scales_read(model, op):
    """For each node of a type, the scale of each of its inputs that a DQ node with one scale makes, and else None."""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    scales = {node.output[0]: stored[node.input[1]] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    found = {name: round(scale.item(), 5) if scale.size == 1 else "per channel" for name, scale in scales.items()}
    return [[found.get(name) for name in node.input] for node in model.graph.node if node.op_type == op]
