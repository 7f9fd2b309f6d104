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


def res2(net: Net, form: str, dilation: int) -> str:
    """The inner chain of an SE-Res2 block: seven times Add, reflect Pad, Conv1d, Relu and BatchNorm.

    lifted: in 2D. rows, reversed: also each Pad as a Concat of single rows, or of two reversed Slices.
    """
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
