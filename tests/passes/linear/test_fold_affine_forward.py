"""fold-affine-forward."""

import numpy as np
import pytest
from nets import Net
from oracle import checked, counts, forced, nodes, stored
from seeded import each_is_exact, each_seed, is_refused, size, start

PASS = "fold-affine-forward"


def scaled(rng, net, x):
    """By positive factors, so that a MaxPool can be passed."""
    channels, unit = net.shape(x)[1], [1] * (len(net.shape(x)) - 2)
    gain, shift = net.weight(channels, *unit, positive=True), net.weight(channels, *unit)
    if rng.random() < 0.5:
        return net.op("BatchNormalization", x, *(net.weight(channels, positive=True) for _ in range(4)))
    x = net.op(rng.choice(["Mul", "Div"]), x, gain)
    return net.op(rng.choice(["Add", "Sub"]), x, shift)


def passed(rng, net, x):
    axes, channels = len(net.shape(x)) - 2, net.shape(x)[1]
    kind = rng.choice(["pad", "join", "split", "slice", "pool", "resize"])
    if kind == "pad":
        return net.op("Pad", x, net.ints([0, 0, *[1] * axes] * 2), mode=rng.choice(["reflect", "edge"]))
    if kind == "join":
        other = net.input(*(pair[0] if pair[0] == pair[1] else pair for pair in zip(*net.shapes[x], strict=True)))
        return net.op("Concat", *rng.sample([x, other], 2), axis=1)
    if kind == "split" and channels > 2:
        return net.op("Concat", *net.listed("Split", x, {"split": [1, channels - 1]}, axis=1, outputs=2)[::-1], axis=1)
    if kind == "slice" and channels > 2:
        return net.listed("Slice", x, {"starts": [1], "ends": [channels], "axes": [1]})
    if kind == "resize" and axes < 3:
        roi = net.constant([]) if net.opset < 13 else ""
        return net.op("Resize", x, roi, net.constant([1, 1, *[2] * axes]), mode=rng.choice(["nearest", "linear"]))
    return net.op(rng.choice(["MaxPool", "AveragePool"]), x, kernel_shape=[2] * axes, pads=[1] * axes + [0] * axes)


@each_seed
def test_a_scale_and_a_shift_move_into_the_next_convolution(seed):
    rng, net = start(seed)
    axes = rng.randint(1, 2)
    x = scaled(rng, net, net.op("Relu", net.input(size(rng, 1, 2), 4, *(size(rng, 5, 7) for _ in range(axes)))))
    for _ in range(rng.randint(0, 3)):
        x = passed(rng, net, x)
    groups = rng.choice([1, net.shape(x)[1]])
    y = net.conv(x, 2 * groups, rng.randint(1, 3), rng.random() < 0.5, group=groups, strides=[rng.randint(1, 2)] * axes)
    assert not {"BatchNormalization", "Mul", "Div", "Add", "Sub"} & set(counts(each_is_exact(net, y, PASS)))


@each_seed
def test_zero_padding_is_not_shifted(seed):
    rng, net = start(seed)
    axes = rng.randint(1, 2)
    x = scaled(rng, net, net.op("Relu", net.input(size(rng, 1, 2), 4, *(rng.randint(5, 8) for _ in range(axes)))))
    geometry = {name: [rng.randint(1, 2) for _ in range(axes)] for name in ("strides", "dilations")}
    pads = [rng.randint(1, 3), *(rng.randint(0, 2) for _ in range(2 * axes - 1))]
    y = net.conv(x, 6, [rng.randint(2, 3) for _ in range(axes)], group=rng.choice([1, 2]), pads=pads, **geometry)
    assert [node.op_type for node in nodes(each_is_exact(net, y, PASS), "Conv", "Add", "BatchNormalization")] == [
        "Conv",
        "Add",
    ]


@each_seed
def test_they_pass_a_mean_and_a_flatten_into_a_product(seed):
    rng, net = start(seed)
    x = scaled(rng, net, net.op("Relu", net.input(size(rng, 1, 3), 4, size(rng, 3, 5), 3)))
    if rng.random() < 0.5:
        x = net.op("Flatten", net.op(rng.choice(["GlobalAveragePool", "GlobalMaxPool"]), x))
    else:
        x = net.listed("ReduceMean", x, {"axes": [2, 3]}, keepdims=0)
    turned = rng.randint(0, 1)
    if rng.random() < 0.5:
        y = net.op("Gemm", x, net.weight(*(4, 6)[:: 1 - 2 * turned]), net.weight(6), transB=turned, alpha=0.5, beta=2.0)
    else:
        y = net.op("Add", net.op("MatMul", x, net.weight(4, 6)), net.weight(6))
    after = counts(each_is_exact(net, y, PASS))
    assert not {"BatchNormalization", "Mul", "Div", "Sub"} & set(after) and after["Add"] == after["MatMul"]


def test_a_norms_gain_goes_into_all_the_layers_behind_it():
    net = Net()
    x = net.op("LayerNormalization", net.input((1, 2), (3, 5), 6), net.weight(6), net.weight(6))
    after = each_is_exact(net, [net.op("MatMul", x, net.weight(6, 4)) for _ in "qkv"], PASS)
    gain, bias = (stored(after)[name] for name in nodes(after, "LayerNormalization")[0].input[1:])
    assert (gain == 1).all() and not bias.any()


def test_a_reader_that_cannot_absorb_them_keeps_the_norm():
    net = Net()
    x = net.batch_norm(net.op("Relu", net.input(1, 4, 6)))
    after = checked(net, [net.conv(x, 4), net.op("Tanh", x)], PASS)
    assert nodes(after, "Conv")[0].input[0] == nodes(after, "BatchNormalization")[0].input[0]


def test_a_scale_alone_passes_zero_padding_of_any_length():
    net = Net()
    x = net.op("Mul", net.op("Relu", net.input(1, 4, (6, 9))), net.weight(4, 1))
    y = net.same(net.op("Pad", x, net.ints([0, 0, 2] * 2)), 4)
    assert counts(checked(net, y, PASS)) == {"Relu": 1, "Pad": 1, "Conv": 1}


def negative_ahead_of_a_maximum(net, x):
    return net.conv(net.op("MaxPool", net.op("Mul", x, net.constant(np.full((4, 1), -2.0))), kernel_shape=[2]), 4)


REFUSED = {
    "border-would-change": lambda net, x: net.same(net.batch_norm(x), 4),
    "quantization-would-change": lambda net, x: net.conv(net.qdq(net.batch_norm(x)), 4),
    "negative-scale": negative_ahead_of_a_maximum,
}


@pytest.mark.parametrize("code", REFUSED)
def test_what_would_not_be_exact_is_refused(code):
    net = Net()
    assert is_refused(net, REFUSED[code](net, net.op("Relu", net.input(1, 4, (6, 9)))), PASS, code)


def test_a_shift_does_not_pass_a_pad_of_zeros():
    net = Net()
    x = net.op("Pad", net.batch_norm(net.op("Relu", net.input(1, 4, 6))), net.ints([0, 0, 1] * 2))
    model = net.model(net.conv(x, 4))
    assert forced(model, PASS) == model
