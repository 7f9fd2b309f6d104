"""Small networks for the INT8 benchmark, in floating point."""

from __future__ import annotations

from blocks.net import OUTSIDE, Net, layer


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
