"""Blocks whose Pads and Concats copy much."""

from __future__ import annotations

import numpy as np

from blocks.net import OUTSIDE, Net, gain_and_shift, layer


def _reflected(net: Net, form: str, x: str, rank: int, axes: list[int], size: int, reach: int) -> str:
    if form not in ("rows", "reversed"):
        return net.op("Pad", x, [reach * (axis in axes) for axis in range(rank)] * 2, mode="reflect")
    for axis in axes:
        if form == "rows":
            before = [net.slice(x, axis, row, row + 1) for row in range(reach, 0, -1)]
            after = [net.slice(x, axis, row, row + 1) for row in range(size - 2, size - 2 - reach, -1)]
        else:
            before, after = [net.slice(x, axis, reach, 0, -1)], [net.slice(x, axis, size - 2, size - 2 - reach, -1)]
        x = net.concat([*before, x, *after], axis)
    return x


def _res2_steps() -> list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Each step's kernel and bias, and the gain and shift of its norm."""
    names = [f"step {index}" for index in range(1, 8)]
    norms = (gain_and_shift(name, 64) for name in names)
    return [
        (*layer(name, 64, 64, 3), gain / np.sqrt(1 + 1e-5), shift)
        for name, (gain, shift) in zip(names, norms, strict=True)
    ]


def _res2_of_tokens(net: Net, dilation: int) -> str:
    places = np.abs(np.arange(400)[:, None] + dilation * np.arange(-1, 2))
    rows = np.minimum(places, 2 * 399 - places).reshape(-1).tolist()
    first, last = layer("first", 512, OUTSIDE), layer("last", OUTSIDE, 512)
    x = net.op("Relu", net.linear(net.transpose(net.input(16, OUTSIDE, 400), 0, 2, 1), *first))
    parts = [net.slice(x, 2, start, start + 64) for start in range(0, 512, 64)]
    for index, (kernel, bias, gain, shift) in enumerate(_res2_steps(), 1):
        hidden = net.op("Add", parts[index], parts[index - 1]) if index > 1 else parts[index]
        taps = net.reshape(net.op("Gather", hidden, rows, axis=1), 16, 400, 3 * 64)
        hidden = net.op("Relu", net.linear(taps, kernel.transpose(0, 2, 1).reshape(64, -1), bias))
        parts[index] = net.op("Add", net.op("Mul", hidden, gain), shift)
    return net.transpose(net.linear(net.concat(parts, 2), *last), 0, 2, 1)


def _res2_without_norms(net: Net, form: str, dilation: int) -> str:
    x = net.enter(net.op("Unsqueeze", net.input(16, OUTSIDE, 400), [3]), 512)
    steps, parts = _res2_steps(), [net.slice(x, 1, 0, 64)]

    def padded(tensor: str) -> str:
        return _reflected(net, "lifted", tensor, 4, [2], 400, dilation)

    def conv(tensor: str, kernel: np.ndarray, *bias: np.ndarray, group: int = 1) -> str:
        return net.conv(tensor, kernel[..., None], *bias, dilation=dilation, pads=[0] * 4, group=group)

    biases = [bias for _, bias, _, _ in steps]
    for index in range(1, 7):
        biases[index] = biases[index] + steps[index][0].sum(axis=2) @ steps[index - 1][3]
    if form == "grouped":
        kernels = np.concatenate([kernel for kernel, *_ in steps])
        ahead = conv(padded(net.slice(x, 1, 64, 512)), kernels, np.concatenate(biases), group=7)
    for index, (kernel, *_) in enumerate(steps):
        gain = steps[index - 1][2][:, None]
        if form == "grouped":
            hidden = net.slice(ahead, 1, 64 * index, 64 * index + 64)
            hidden = net.op("Add", conv(padded(parts[-1]), kernel * gain), hidden) if index else hidden
        else:
            hidden = net.slice(x, 1, 64 * index + 64, 64 * index + 128)
            if index:
                hidden, kernel = net.concat([hidden, parts[-1]]), np.concatenate([kernel, kernel * gain], axis=1)
            hidden = conv(padded(hidden), kernel, biases[index])
        parts.append(net.op("Relu", hidden))
    kernel, bias = layer("last", OUTSIDE, 512)
    gains = np.concatenate([np.ones(64), *(gain for _, _, gain, _ in steps)])
    shifts = np.concatenate([np.zeros(64), *(shift for *_, shift in steps)])
    return net.op(
        "Squeeze", net.conv(net.concat(parts), (kernel * gains)[..., None, None], bias + kernel @ shifts), [3]
    )


def res2(net: Net, form: str, dilation: int) -> str:
    """The inner chain of an SE-Res2 block: seven times Add, reflect Pad, Conv1d, Relu and BatchNorm.

    lifted: in 2D. rows, reversed: also each Pad as a Concat of single rows, or of two reversed Slices.
    joined: each layer reads both terms of its sum, and has their norm in its weights.
    grouped: the same, but one grouped layer reads all the terms that are there from the start.
    tokens: channels-last, with a Gather of the taps and a MatMul for each Pad and layer.
    """
    if form == "tokens":
        return _res2_of_tokens(net, dilation)
    if form in ("joined", "grouped"):
        return _res2_without_norms(net, form, dilation)
    axes = 1 if form == "original" else 2
    x = net.input(16, OUTSIDE, 400)
    x = net.enter(net.op("Unsqueeze", x, [3]) if axes == 2 else x, 512, axes)
    parts = [net.slice(x, 1, start, start + 64) for start in range(0, 512, 64)]
    for index in range(1, 8):
        hidden = net.op("Add", parts[index], parts[index - 1]) if index > 1 else parts[index]
        hidden = _reflected(net, form, hidden, 2 + axes, [2], 400, dilation)
        step = layer(f"step {index}", 64, 64, 3, *[1] * (axes - 1))
        hidden = net.op("Relu", net.conv(hidden, *step, dilation=dilation, pads=[0, 0] * axes))
        parts[index] = net.op(
            "BatchNormalization", hidden, *gain_and_shift(f"step {index}", 64), np.zeros(64), np.ones(64)
        )
    x = net.leave(net.concat(parts), 512, axes)
    return net.op("Squeeze", x, [3]) if axes == 2 else x


def reflect_1d(net: Net, form: str, channels: int, length: int) -> str:
    """Three times a reflect Pad, a convolution of three taps and Relu. rows: in 2D, with each Pad as a Concat."""
    axes = 1 if form == "original" else 2
    x = net.input(16, OUTSIDE, length)
    x = net.enter(net.op("Unsqueeze", x, [3]) if axes == 2 else x, channels, axes)
    for name in "abc":
        x = _reflected(net, form, x, 2 + axes, [2], length, 1)
        x = net.op("Relu", net.conv(x, *layer(name, channels, channels, 3, *[1] * (axes - 1)), pads=[0, 0] * axes))
    x = net.leave(x, channels, axes)
    return net.op("Squeeze", x, [3]) if axes == 2 else x


def reflect_2d(net: Net, form: str) -> str:
    """Three times a reflect Pad, a 3x3 convolution and Relu. rows: each Pad as two Concats of Slices."""
    x = net.enter(net.input(1, OUTSIDE, 256, 256), 128)
    for name in "abc":
        x = _reflected(net, form, x, 4, [2, 3], 256, 1)
        x = net.op("Relu", net.conv(x, *layer(name, 128, 128, 3, 3), pads=[0] * 4))
    return net.leave(x, 128)


def _pair(net: Net, x: str, first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]) -> str:
    """Two steps of a dense block. The first also sums its input for the second, which hands on the first's result."""
    growth, inputs = first[0].shape[:2]
    ahead = net.conv(x, np.concatenate([first[0], second[0][:, :inputs]]), np.concatenate([first[1], second[1]]))
    slopes = np.repeat([0.2, 1], growth)[:, None, None]
    kernel = np.zeros((2 * growth, 2 * growth, 3, 3))
    kernel[:, :, 1, 1] = np.eye(2 * growth)
    kernel[growth:, :growth] = second[0][:, inputs:]
    return net.op("PRelu", net.conv(net.op("PRelu", ahead, slopes), kernel), slopes[::-1])


def dense(net: Net, form: str) -> str:
    """Two of ESRGAN's residual dense blocks.

    nested: each Concat joins the last one and the new part. paired: two steps at a time, with half the Concats.
    summed: as paired, but the last convolution reads the last pair apart.
    """
    x = net.enter(net.input(1, OUTSIDE, 256, 256), 64)
    for name in "ab":
        steps = [layer(f"{name} {index}", 32, 64 + 32 * index, 3, 3) for index in range(4)]
        parts, (kernel, bias) = [x], layer(name, 64, 192, 3, 3)
        for index in range(0, 4, 1 if form in ("original", "nested") else 2):
            joined = net.concat(parts)
            if form in ("original", "nested"):
                new = net.op("LeakyRelu", net.conv(joined, *steps[index]), alpha=0.2)
            else:
                new = _pair(net, joined, *steps[index : index + 2])
            parts = [*parts, new] if form == "original" else [joined, new]
        if form == "summed":
            x = net.op("Add", net.conv(parts[0], 0.2 * kernel[:, :128], 0.2 * bias), x)
            x = net.op("Add", net.conv(parts[1], 0.2 * kernel[:, 128:]), x)
        else:
            x = net.op("Add", net.op("Mul", net.conv(net.concat(parts), kernel, bias), 0.2), x)
    return net.leave(x, 64)


def pyramid(net: Net, form: str) -> str:
    """Four levels are resized, joined and convolved. commuted: each level is convolved ahead of its Resize."""
    x, (kernel, bias) = net.input(4, OUTSIDE, 128, 128), layer("fuse", 256, 1024, 1, 1)
    levels = [net.enter(x, 256)]
    for index, factor in enumerate((2, 4, 8), 1):
        small = net.op("MaxPool", x, kernel_shape=[factor] * 2, strides=[factor] * 2)
        small = net.op("Relu", net.conv(small, *layer(f"level {index}", 256, OUTSIDE, 1, 1)))
        if form == "commuted":
            small = net.conv(small, kernel[:, 256 * index : 256 * (index + 1)])
        levels.append(net.op("Resize", small, "", "", [4, 256, 128, 128], mode="linear"))
    if form == "commuted":
        x = net.op("Add", net.conv(levels[0], kernel[:, :256], bias), net.op("Sum", *levels[1:]))
    else:
        x = net.conv(net.concat(levels), kernel, bias)
    return net.leave(net.op("Relu", x), 256)
