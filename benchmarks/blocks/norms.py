"""Blocks in which statistics are taken between convolutions."""

from __future__ import annotations

import numpy as np

from blocks.net import OUTSIDE, Net, gain_and_shift, layer

_GROUPS, _CHANNELS, _SIZE = 32, 128, 256
_MEMBERS = _CHANNELS // _GROUPS


def _normed(net: Net, x: str, axes: list[int], gain: np.ndarray, shift: np.ndarray) -> str:
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=axes))
    variance = net.op("ReduceMean", net.op("Mul", centred, centred), axes=axes)
    scaled = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-5)))
    return net.op("Add", net.op("Mul", scaled, gain), shift)


def _pooled_mean(net: Net, x: str) -> str:
    """Each channel gets its group's mean."""
    tiles = net.op("AveragePool", x, kernel_shape=[16, 16], strides=[16, 16])
    means = np.kron(np.eye(_GROUPS), np.full((_MEMBERS, _MEMBERS), 1 / _MEMBERS))
    return net.conv(net.op("GlobalAveragePool", tiles), means[..., None, None])


def _activated(net: Net, form: str, x: str, gain: np.ndarray, shift: np.ndarray) -> str:
    ones, zeros = np.ones((_GROUPS, 1)), np.zeros((_GROUPS, 1))
    if form == "original":
        x = _normed(net, net.reshape(x, 1, _GROUPS, -1), [2], ones, zeros)
        x = net.op("Mul", net.reshape(x, 1, _CHANNELS, _SIZE, _SIZE), gain[:, None, None])
        return net.silu(net.op("Add", x, shift[:, None, None]))
    if form == "pools":
        mean = _pooled_mean(net, x)
        centred = net.op("Sub", x, mean)
        variance = _pooled_mean(net, net.op("Mul", centred, centred))
        factor = net.op("Div", gain[:, None, None], net.op("Sqrt", net.op("Add", variance, 1e-5)))
        offset = net.op("Sub", shift[:, None, None], net.op("Mul", mean, factor))
        return net.silu(net.op("Add", net.op("Mul", x, factor), offset))
    if form == "rank-5":
        sizes = (_GROUPS, _MEMBERS, 1, 1)
        x = net.reshape(x, 1, _GROUPS, _MEMBERS, _SIZE, _SIZE)
        x = _normed(net, x, [2, 3, 4], gain.reshape(sizes), shift.reshape(sizes))
        return net.reshape(net.silu(x), 1, _CHANNELS, _SIZE, _SIZE)
    x = net.reshape(net.transpose(x, 0, 2, 3, 1), 1, -1, _GROUPS, _MEMBERS)
    if form == "last":
        x = _normed(net, x, [1, 3], gain.reshape(_GROUPS, -1), shift.reshape(_GROUPS, -1))
    else:
        x = _normed(net, net.reshape(net.transpose(x, 0, 2, 1, 3), 1, _GROUPS, -1), [2], ones, zeros)
        x = net.transpose(net.reshape(x, 1, _GROUPS, -1, _MEMBERS), 0, 2, 1, 3)
        x = net.op("Add", net.op("Mul", x, gain.reshape(_GROUPS, -1)), shift.reshape(_GROUPS, -1))
    return net.transpose(net.reshape(net.silu(x), 1, _SIZE, _SIZE, _CHANNELS), 0, 3, 1, 2)


def group_norm(net: Net, form: str) -> str:
    """Twice a group norm, SiLU and a 3x3 convolution. The twins try to spare the reformats around the norm.

    pools: statistics by AveragePool. rank-5: the groups get an axis, and no other axes are merged.
    last: channels-last. wrapped: the norm lies between Transposes to channels-last and back.
    """
    x = net.enter(net.input(1, OUTSIDE, _SIZE, _SIZE), _CHANNELS)
    for name in "ab":
        x = _activated(net, form, x, *gain_and_shift(name, _CHANNELS))
        x = net.conv(x, *layer(name, _CHANNELS, _CHANNELS, 3, 3))
    return net.leave(x, _CHANNELS)


def _normed_as_tokens(net: Net, form: str, x: str, gain: np.ndarray, shift: np.ndarray) -> str:
    """On channels-last data, with statistics for each channel first, which are then joined by groups."""
    groups = np.kron(np.eye(_GROUPS), np.full((_MEMBERS, _MEMBERS), 1 / _MEMBERS))

    def mean_of(tokens: str) -> str:
        if form == "products":
            rows = net.op("MatMul", np.full((1, _SIZE), 1 / _SIZE), tokens)
        else:
            rows = net.op("ReduceMean", tokens, axes=[1])
        return net.op("MatMul", net.op("ReduceMean", rows, axes=[0]), groups)

    x = net.reshape(net.transpose(x, 0, 2, 3, 1), _SIZE, _SIZE, _CHANNELS)
    if form == "joined":
        x = net.reshape(x, _SIZE, _SIZE, _GROUPS, _MEMBERS)
        gain, shift = gain.reshape(_GROUPS, -1), shift.reshape(_GROUPS, -1)

        def mean_of(tokens: str) -> str:
            return net.op("ReduceMean", net.op("ReduceMean", tokens, axes=[1]), axes=[0, 3])

    centred = net.op("Sub", x, mean_of(x))
    deviation = net.op("Sqrt", net.op("Add", mean_of(net.op("Pow", centred, 2.0)), 1e-5))
    x = net.silu(net.op("Add", net.op("Mul", net.op("Div", centred, deviation), gain), shift))
    return net.transpose(net.reshape(x, 1, _SIZE, _SIZE, _CHANNELS), 0, 3, 1, 2)


def residual_norm(net: Net, form: str) -> str:
    """Two residual steps of a group norm, SiLU and a 3x3 convolution, and a last norm.

    fenced: a LeakyRelu of slope 1 keeps each sum out of Myelin. rows: statistics on channels-last data, by rows.
    products: the rows' means are products. joined: the groups' means are reductions.
    """

    def activated(x: str, name: str) -> str:
        if form in ("original", "fenced"):
            return _activated(net, "original", x, *gain_and_shift(name, _CHANNELS))
        return _normed_as_tokens(net, form, x, *gain_and_shift(name, _CHANNELS))

    def fenced(x: str) -> str:
        return net.op("LeakyRelu", x, alpha=1.0) if form == "fenced" else x

    x = fenced(net.enter(net.input(1, OUTSIDE, _SIZE, _SIZE), _CHANNELS))
    for name in "ab":
        x = fenced(net.op("Add", net.conv(activated(x, name), *layer(name, _CHANNELS, _CHANNELS, 3, 3)), x))
    return net.leave(activated(x, "c"), _CHANNELS)


def attentive_pooling(net: Net, form: str) -> str:
    """ECAPA-TDNN's head, whose attention reads each frame beside the mean and the deviation of all.

    split: the statistics are convolved before they are spread. lifted: also in 2D throughout.
    pools: also with pools for the sums and the Softmax.
    """
    channels, frames, axes = 1536, 400, 1 if form in ("original", "split") else 2
    unit = [1] * axes

    def mean_of(x: str) -> str:
        return net.op("GlobalAveragePool", x) if form == "pools" else net.op("ReduceMean", x, axes=[2])

    def root_of(x: str) -> str:
        return net.op("Sqrt", net.op("Max", x, 1e-4))

    def weighted(x: str) -> str:
        if form == "pools":
            return net.op("Div", mean_of(net.op("Mul", shares, x)), total)
        return net.op("ReduceSum", net.op("Mul", shares, x), [2])

    x = net.input(16, OUTSIDE, frames)
    x = net.enter(net.op("Unsqueeze", x, [3]) if axes == 2 else x, channels, axes)
    x = net.op("BatchNormalization", x, *gain_and_shift("norm", channels), np.zeros(channels), np.ones(channels))
    mean = mean_of(x)
    statistics = [mean, root_of(mean_of(net.op("Pow", net.op("Sub", x, mean), 2.0)))]
    kernel, bias = layer("attention", 128, 3 * channels, *unit)
    if form == "original":
        spread = [net.op("Expand", each, [16, channels, frames]) for each in statistics]
        hidden = net.conv(net.concat([x, *spread]), kernel, bias)
    else:
        hidden = net.op(
            "Add", net.conv(x, kernel[:, :channels]), net.conv(net.concat(statistics), kernel[:, channels:], bias)
        )
    scores = net.conv(net.op("Tanh", net.op("Relu", hidden)), *layer("scores", channels, 128, *unit))
    if form == "pools":
        shares = net.op("Exp", net.op("Sub", scores, net.op("GlobalMaxPool", scores)))
        total = mean_of(shares)
    else:
        shares = net.op("Softmax", scores, axis=2)
    mean = weighted(x)
    deviation = root_of(weighted(net.op("Pow", net.op("Sub", x, mean), 2.0)))
    return net.reshape(net.concat([mean, deviation]), 16, -1)
