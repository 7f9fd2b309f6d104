"""conv1d-to-matmul."""

import pytest
from nets import Net
from oracle import counts, every_candidate, forced
from seeded import each_is_exact, each_seed, is_refused, size, start

NAME = "conv1d-to-matmul"


def padded(net, x, before=1, after=1, mode="reflect"):
    return net.listed("Pad", x, {"pads": [0, 0, before, 0, 0, after]}, mode=mode)


@each_seed
def test_a_chain_of_padded_layers_becomes_gathers_and_products(seed):
    rng, net = start(seed, (10, 11, 13, 18, 19, 21))
    x, outputs = net.input(size(rng, 1, 2), 4, rng.randint(14, 18)), []
    x = net.op("Relu", net.conv(x, 4, 1)) if rng.random() < 0.5 else x
    for _ in range(steps := rng.randint(1, 3)):
        mode = rng.choice(["reflect", "edge", "wrap"][: 3 if net.opset >= 19 else 2])
        geometry = {"dilations": [rng.randint(1, 2)], "strides": [rng.choice([1, 1, 2])]}
        x = padded(net, x, rng.randint(1, 3), rng.randint(1, 3), mode)
        x = net.op("Relu", net.conv(x, 4, rng.randint(1, 3), bias=rng.random() < 0.7, **geometry))
        x = rng.choice([net.batch_norm, lambda x: net.op("Add", x, net.op("Tanh", x)), lambda x: x])(x)
        outputs += [x] if rng.random() < 0.3 else []
    found = counts(each_is_exact(net, list(dict.fromkeys([*outputs, x])), NAME))
    assert (found["Pad"], found["Gather"]) == (0, steps) and found["MatMul"] >= steps


def test_the_pointwise_layers_around_it_may_stay_or_join():
    net = Net()
    x = net.op("Relu", net.conv(net.input(2, 8, 16), 8, 1))
    model = net.model(net.conv(net.op("Relu", net.conv(padded(net, x), 8, 3)), 8, 1))
    found = {params["reach"]: counts(after) for params, after in every_candidate(model, NAME)}
    assert {reach: (each["Conv"], each["Transpose"]) for reach, each in found.items()} == {
        "near": (2, 2),
        "far": (0, 2),
    }


@pytest.mark.parametrize(
    ("length", "taps", "code"), [((16, 20), 3, "dynamic-shape"), (16, 9, "too-large"), (100_000, 3, "too-large")]
)
def test_a_gather_that_cannot_be_stored_is_refused(length, taps, code):
    net = Net()
    assert is_refused(net, net.conv(padded(net, net.input(1, 2, length)), 2, taps), NAME, code)


def test_a_quantized_layer_is_refused():
    net = Net()
    x = padded(net, net.qdq(net.input(1, 4, 16)))
    assert is_refused(net, net.op("Conv", x, net.quantized_weight((4, 4, 3))), NAME, "quantization-would-change")


@pytest.mark.parametrize(("mode", "attributes"), [("constant", {}), ("edge", {"group": 2}), ("edge", {"pads": [1, 1]})])
def test_other_layers_are_left(mode, attributes):
    net = Net()
    model = net.model(net.conv(padded(net, net.input(1, 4, 16), mode=mode), 4, 3, **attributes))
    assert forced(model, NAME) == model
