"""Blocks whose activations and scales run as kernels of their own."""

from __future__ import annotations

import numpy as np

from blocks.net import OUTSIDE, Net, gain_and_shift, layer


def _folded(kernel: np.ndarray, bias: np.ndarray, dilation: int, factor: int) -> tuple[np.ndarray, np.ndarray]:
    """The same layer on data that has `factor` neighbouring positions in its channels."""
    outputs, inputs, taps = kernel.shape[:3]
    reach = dilation * (taps // 2)
    around = -(-reach // factor)
    wide = np.zeros((factor, outputs, factor, inputs, 2 * around + 1))
    for phase, tap in np.ndindex(factor, taps):
        far, source = divmod(phase + tap * dilation - reach, factor)
        wide[phase, :, source, :, far + around] = kernel.reshape(outputs, inputs, taps)[..., tap]
    return wide.reshape(factor * outputs, factor * inputs, -1, 1), np.tile(bias, factor)


def vocoder_stack(net: Net, form: str, channels: int, length: int) -> str:
    """Three residual steps of HiFi-GAN, lifted to 2D.

    inverted: only activated values are stored, and each sum undoes its LeakyRelu. wide: time is the last axis.
    A number: so many neighbouring positions are folded into the channels.
    """
    factor, axis = int(form) if form.isdigit() else 1, 2 if form == "wide" else 3

    def conv(x: str, name: str, dilation: int = 1, taps: int = 7) -> str:
        kernel, bias = layer(name, channels, channels, taps)
        if factor > 1:
            return net.conv(x, *_folded(kernel, bias, dilation, factor))
        return net.conv(x, np.expand_dims(kernel, axis), bias, dilation=dilation)

    x = net.op("Unsqueeze", net.input(1, channels, length), [axis])
    if factor > 1:
        x = net.reshape(net.transpose(net.reshape(x, 1, channels, -1, factor), 0, 3, 1, 2), 1, factor * channels, -1, 1)
    x = conv(x, "first")
    for name in "abc":
        active = net.op("LeakyRelu", x, alpha=0.125)
        hidden = conv(net.op("LeakyRelu", conv(active, f"{name} wide", 3), alpha=0.125), name)
        x = net.op("Add", hidden, net.op("LeakyRelu", active, alpha=8.0) if form == "inverted" else x)
    x = conv(x, "last")
    if factor > 1:
        x = net.transpose(net.reshape(x, 1, factor, channels, -1), 0, 2, 3, 1)
    return net.reshape(x, 1, channels, length)


def late_norm(net: Net, form: str) -> str:
    """Three times a 1x1 convolution, Relu and BatchNorm.

    forward: each norm is in the next convolution. clamped: it is in its own, with a Max for the Relu.
    """
    x = net.enter(net.input(16, OUTSIDE, 400, 1), 512)
    gain, shift = np.ones(512), np.zeros(512)
    for name in "abcd":
        kernel, bias = layer(name, 512, 512)
        if form == "forward":
            kernel, bias = kernel * gain, bias + kernel @ shift
        gain, shift = gain_and_shift(name, 512)
        if form == "clamped" and name != "d":
            x = net.conv(x, (kernel * gain[:, None])[..., None, None], bias * gain + shift)
            x = net.op("Max", x, shift[:, None, None])
            continue
        x = net.op("Relu", net.conv(x, kernel[..., None, None], bias))
        if form == "original" and name != "d":
            x = net.op("BatchNormalization", x, gain, shift, np.zeros(512), np.ones(512), epsilon=0.0)
    return net.leave(x, 512)


def gated(net: Net, form: str) -> str:
    """Three times a 1x1 convolution and a GLU, in 1D.

    lifted: in 2D. apart: the values and the gates have a convolution each.
    """
    axes = 1 if form == "original" else 2
    x = net.input(4, OUTSIDE, 16384)
    x = net.enter(net.op("Unsqueeze", x, [3]) if axes == 2 else x, 96, axes)
    for name in "abc":
        kernel, bias = layer(name, 192, 96, *[1] * axes)
        if form == "apart":
            values, gates = net.conv(x, kernel[:96], bias[:96]), net.conv(x, kernel[96:], bias[96:])
        else:
            both = net.conv(x, kernel, bias)
            values, gates = net.slice(both, 1, 0, 96), net.slice(both, 1, 96, 192)
        x = net.op("Mul", values, net.op("Sigmoid", gates))
    x = net.leave(x, 96, axes)
    return net.op("Squeeze", x, [3]) if axes == 2 else x
