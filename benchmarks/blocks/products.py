"""Blocks of matrix products."""

from __future__ import annotations

import math

import numpy as np

from blocks.net import OUTSIDE, Net, gain_and_shift, layer, weights


def _tiled_depthwise(net: Net, x: str, kernel: np.ndarray, bias: np.ndarray, size: int, tile: int) -> str:
    """Channels-last in and out. Each tile's positions become channels, in groups of 32 for the Tensor Cores."""
    channels, reach, places = len(kernel), kernel.shape[2] // 2, tile * tile
    around, members, tiles = -(-reach // tile), 32 // places, size // tile
    dense = np.zeros((channels, tile, tile, members, tile, tile, 2 * around + 1, 2 * around + 1))
    every = np.arange(channels)
    for row, column, down, right in np.ndindex(tile, tile, *kernel.shape[2:]):
        (far_row, in_row), (far_column, in_column) = (
            divmod(row + down - reach, tile),
            divmod(column + right - reach, tile),
        )
        taps = kernel[:, 0, down, right]
        dense[every, row, column, every % members, in_row, in_column, far_row + around, far_column + around] = taps
    x = net.transpose(net.reshape(x, -1, tiles, tile, tiles, tile, channels), 0, 1, 3, 5, 2, 4)
    x = net.transpose(net.reshape(x, -1, tiles, tiles, channels * places), 0, 3, 1, 2)
    dense = dense.reshape(channels * places, 32, *dense.shape[-2:])
    x = net.transpose(net.conv(x, dense, bias.repeat(places), group=channels // members), 0, 2, 3, 1)
    x = net.transpose(net.reshape(x, -1, tiles, tiles, channels, tile, tile), 0, 1, 4, 2, 5, 3)
    return net.reshape(x, -1, size, size, channels)


def convnext(net: Net, form: str, channels: int, size: int) -> str:
    """Two ConvNeXt blocks behind a norm.

    flat: the products at rank 3. scaled: also the norm's gain and the layer scale in their weights.
    conv: they are 1x1 convolutions. tiled: as scaled, with the depthwise layer on tiles.
    """
    x = net.transpose(net.enter(net.input(32, OUTSIDE, size, size), channels), 0, 2, 3, 1)
    last = net.op("LayerNormalization", x, *gain_and_shift("stem", channels))
    x = net.transpose(last, 0, 3, 1, 2)
    for name in "ab":
        depthwise, (gain, shift) = layer(name, channels, 1, 7, 7), gain_and_shift(name, channels)
        (up, up_bias), (down, down_bias) = (
            layer(f"{name} up", 4 * channels, channels),
            layer(f"{name} down", channels, 4 * channels),
        )
        scale, is_scaled = weights(f"{name} scale", channels), form in ("scaled", "conv", "tiled")
        if is_scaled:
            up, up_bias, down, down_bias = up * gain, up_bias + up @ shift, down * scale[:, None], down_bias * scale
            gain, shift = np.ones(channels), np.zeros(channels)
        if form == "tiled":
            hidden = _tiled_depthwise(net, last, *depthwise, size, 2 if size % 4 else 4)
        else:
            hidden = net.transpose(net.conv(x, *depthwise, group=channels), 0, 2, 3, 1)
        if form not in ("original", "conv"):
            hidden = (
                net.reshape(hidden, -1, size * size, channels)
                if form == "flat"
                else net.reshape(hidden, 1, -1, channels)
            )
        hidden = net.op("LayerNormalization", hidden, gain, shift)
        if form == "conv":
            hidden = net.gelu(net.conv(net.transpose(hidden, 0, 3, 1, 2), up[..., None, None], up_bias))
            x = net.op("Add", net.conv(hidden, down[..., None, None], down_bias), x)
            continue
        hidden = net.linear(net.gelu(net.linear(hidden, up, up_bias)), down, down_bias)
        if form != "original":
            hidden = net.reshape(hidden, -1, size, size, channels)
        if form == "tiled":
            last = net.op("Add", hidden, last)
            continue
        hidden = net.transpose(hidden, 0, 3, 1, 2)
        x = net.op("Add", hidden if is_scaled else net.op("Mul", hidden, scale[:, None, None]), x)
    return net.leave(net.transpose(last, 0, 3, 1, 2) if form == "tiled" else x, channels)


def mix_ffn(net: Net, form: str, channels: int, size: int) -> str:
    """Two of SegFormer's feed-forward blocks, which have a depthwise layer between their products.

    maps: tokens get their rows ahead of the Transpose. conv: both products are 1x1 convolutions.
    first: only the first one is.
    """

    def to_map(tokens: str, width: int) -> str:
        if form == "original":
            return net.reshape(net.transpose(tokens, 0, 2, 1), 4, width, size, size)
        return net.transpose(net.reshape(tokens, 4, size, size, width), 0, 3, 1, 2)

    def to_tokens(image: str, width: int) -> str:
        if form == "original":
            return net.transpose(net.reshape(image, 4, width, -1), 0, 2, 1)
        return net.reshape(net.transpose(image, 0, 2, 3, 1), 4, -1, width)

    wide = 4 * channels
    x = to_tokens(net.enter(net.input(4, OUTSIDE, size, size), channels), channels)
    for name in "ab":
        (up, up_bias), (down, down_bias) = layer(f"{name} up", wide, channels), layer(f"{name} down", channels, wide)
        hidden = net.op("LayerNormalization", x, *gain_and_shift(name, channels))
        if form in ("conv", "first"):
            hidden = net.conv(to_map(hidden, channels), up[..., None, None], up_bias)
        else:
            hidden = to_map(net.linear(hidden, up, up_bias), wide)
        hidden = net.conv(hidden, *layer(name, wide, 1, 3, 3), group=wide)
        if form == "conv":
            hidden = to_tokens(net.conv(net.gelu(hidden), down[..., None, None], down_bias), channels)
        else:
            hidden = net.linear(net.gelu(to_tokens(hidden, wide)), down, down_bias)
        x = net.op("Add", hidden, x)
    x = net.op("LayerNormalization", x, *gain_and_shift("end", channels))
    return net.leave(to_map(x, channels), channels)


def attention(net: Net, form: str, head: int, is_guarded: bool = False) -> str:
    """Two blocks of attention with four heads.

    unguarded: no IsNaN and Where behind the Softmax. A number: the heads are padded to that size.
    """
    heads, channels = 4, 4 * head
    padded = int(form) if form.isdigit() else head

    def widened(rows: np.ndarray) -> np.ndarray:
        by_head = rows.reshape(heads, head, -1)
        return np.pad(by_head, ((0, 0), (0, padded - head), (0, 0))).reshape(heads * padded, *rows.shape[1:])

    def projected(tokens: str, name: str, *order: int) -> str:
        product = net.linear(tokens, *map(widened, layer(name, channels, channels)))
        return net.transpose(net.reshape(product, 0, 0, heads, padded), *order)

    x = net.input(32, 256, channels)
    for name in "ab":
        tokens = net.op("LayerNormalization", x, *gain_and_shift(name, channels))
        scores = net.op(
            "MatMul", projected(tokens, f"{name} q", 0, 2, 1, 3), projected(tokens, f"{name} k", 0, 2, 3, 1)
        )
        shares = net.op("Softmax", net.op("Div", scores, math.sqrt(head)), axis=-1)
        if is_guarded and form != "unguarded":
            shares = net.op("Where", net.op("IsNaN", shares), 0.0, shares)
        mixed = net.transpose(net.op("MatMul", shares, projected(tokens, f"{name} v", 0, 2, 1, 3)), 0, 2, 1, 3)
        out, bias = layer(f"{name} out", channels, channels)
        x = net.op("Add", net.linear(net.reshape(mixed, 0, 0, -1), widened(out.T).T, bias), x)
    return x


def odd_width(net: Net, form: str) -> str:
    """Two feed-forward blocks whose inner width is 601. A number: it is padded to that."""
    extra = int(form) - 601 if form.isdigit() else 0
    x = net.input(32, 256, 256)
    for name in "ab":
        (up, up_bias), (down, down_bias) = layer(f"{name} up", 601, 256), layer(f"{name} down", 256, 601)
        hidden = net.op("LayerNormalization", x, *gain_and_shift(name, 256))
        hidden = net.gelu(net.linear(hidden, np.pad(up, ((0, extra), (0, 0))), np.pad(up_bias, (0, extra))))
        x = net.op("Add", net.linear(hidden, np.pad(down, ((0, 0), (0, extra))), down_bias), x)
    return x
