"""Small networks for the INT8 benchmark, in floating point."""

from __future__ import annotations

from blocks.net import OUTSIDE, Net, layer, weights


def residual_1d(net: Net, channels: int = 128) -> str:
    """Six residual blocks of two 1D convolutions."""
    x = net.enter(net.input(16, OUTSIDE, 4000), channels, axes=1)
    for block in range(6):
        inner = net.op("Relu", net.conv(x, *layer(f"a{block}", channels, channels, 3)))
        x = net.op("Relu", net.op("Add", net.conv(inner, *layer(f"b{block}", channels, channels, 3)), x))
    return net.leave(x, channels, axes=1)


def inverted_residuals(net: Net, channels: int = 32, wide: int = 192) -> str:
    """Three blocks of MobileNetV2."""
    x = net.enter(net.input(32, OUTSIDE, 56, 56), channels)
    for block in range(3):
        inner = net.op("Clip", net.conv(x, *layer(f"a{block}", wide, channels, 1, 1)), 0.0, 6.0)
        inner = net.op("Clip", net.conv(inner, *layer(f"b{block}", wide, 1, 3, 3), group=wide), 0.0, 6.0)
        x = net.op("Add", net.conv(inner, *layer(f"c{block}", channels, wide, 1, 1)), x)
    return net.leave(x, channels)


def c2f(net: Net, channels: int = 128) -> str:
    """Two C2f blocks of YOLOv8, each with two bottlenecks."""
    x, half = net.enter(net.input(8, OUTSIDE, 80, 80), channels), channels // 2
    for block in range(2):
        parts = net.split(net.silu(net.conv(x, *layer(f"a{block}", channels, channels, 1, 1))), [half, half])
        for step in range(2):
            inner = net.silu(net.conv(parts[-1], *layer(f"b{block}{step}", half, half, 3, 3)))
            inner = net.silu(net.conv(inner, *layer(f"c{block}{step}", half, half, 3, 3)))
            parts.append(net.op("Add", parts[-1], inner))
        x = net.silu(net.conv(net.concat(parts), *layer(f"d{block}", channels, 4 * half, 1, 1)))
    return net.leave(x, channels)


def causal_1d(net: Net, channels: int = 64) -> str:
    """Four residual blocks whose 1D convolutions are padded on the left."""

    def causal(x: str, name: str) -> str:
        return net.conv(net.op("Pad", x, [0, 0, 2, 0, 0, 0]), *layer(name, channels, channels, 3), pads=[0, 0])

    x = net.enter(net.input(8, OUTSIDE, 16384), channels, axes=1)
    for block in range(4):
        x = net.op("Relu", net.op("Add", causal(net.op("Relu", causal(x, f"a{block}")), f"b{block}"), x))
    return net.leave(x, channels, axes=1)


def ragged(net: Net, channels: int = 45) -> str:
    """Four 3x3 convolutions of unaligned channels. The weights are as small as PyTorch draws them."""
    x = net.input(8, 64, 112, 112)
    for step, (inputs, taps) in enumerate([(64, 1), *[(channels, 3)] * 4]):
        kernel, bias = layer(f"a{step}", channels, inputs, taps, taps)
        x = net.op("Relu", net.conv(x, kernel / 2, bias / 2))
    return net.conv(x, layer("last", 64, channels, 1, 1)[0] / 2)


def assorted(net: Net) -> str:
    """Layers of the kinds that the other networks lack, for fitting the rates of INT8."""
    x, channels = net.input(16, 1, 112, 112), 1
    steps = [(16, 3, 1), (16, 3, 1), (8, 1, 1), (32, 3, 1), (4, 1, 1), (64, 9, 1), (64, 3, 16), (64, 3, 8), (96, 1, 1)]
    steps += [(96, 3, 2), (96, 3, 96), (96, 5, 96), (96, 7, 96), (96, 9, 96), (64, 1, 1)]
    for step, (outputs, taps, groups) in enumerate(steps):
        x = net.op("Relu", net.conv(x, *layer(f"a{step}", outputs, channels // groups, taps, taps), group=groups))
        channels = outputs
    for taps in (2, 4):
        x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        kernel = weights(f"up{taps}", channels, channels, taps, taps)
        x = net.op("Relu", net.op("ConvTranspose", x, kernel, strides=[2, 2], pads=[taps // 2 - 1] * 4))
    return net.leave(x, channels)
