"""Residual blocks whose shortcut keeps a tensor out of a fusion."""

from __future__ import annotations

import numpy as np

from blocks.net import OUTSIDE, Net, layer

_STEP = 0.05  # of a quantized activation


def _in_int8(net: Net, x: str, name: str, outputs: int, inputs: int, taps: int, is_restored: bool = True) -> str:
    """`x` comes from a Q/DQ pair. Weights that have none are on its grid all the same."""
    kernel, bias = layer(name, outputs, inputs, taps, taps)
    scales = np.abs(kernel).max(axis=(1, 2, 3)).astype(np.float32) / 127
    steps = scales[:, None, None, None]
    rounded = np.rint(kernel / steps).astype(np.float32) * steps
    stored = net.pair(rounded, scales) if is_restored else rounded
    return net.op("Conv", x, stored, bias, kernel_shape=[taps] * 2, pads=[taps // 2] * 4)


def float_shortcut(net: Net, form: str) -> str:
    """Three bottlenecks in INT8 whose shortcuts have no Q/DQ pairs, so that each Q node behind a sum is a copy.

    relu: the Q node follows a Relu of its own. twice: it follows a sum of its own too, apart from the layer.
    recomputed: and a layer of its own. half: the layer ahead of the sum runs in FP16.
    """
    x = net.op("Relu", _in_int8(net, net.pair(net.input(32, OUTSIDE, 56, 56), _STEP), "first", 256, OUTSIDE, 1))
    to_quantize = x
    for name in "abc":
        hidden = net.op("Relu", _in_int8(net, net.pair(to_quantize, _STEP), f"{name} in", 64, 256, 1))
        hidden = net.pair(net.op("Relu", _in_int8(net, net.pair(hidden, _STEP), name, 64, 64, 3)), _STEP)
        shortcut, result = x, _in_int8(net, hidden, f"{name} out", 256, 64, 1, form != "half")
        x = to_quantize = net.op("Relu", net.op("Add", result, shortcut))
        if name == "c":
            break
        if form == "relu":
            to_quantize = net.op("Relu", x)
        elif form in ("twice", "recomputed"):
            again = _in_int8(net, hidden, f"{name} out", 256, 64, 1) if form == "recomputed" else result
            to_quantize = net.op("Relu", net.op("Add", shortcut, again))
    return _in_int8(net, net.pair(to_quantize, _STEP), "last", OUTSIDE, 256, 1)
