"""group-stacks."""

import functools

from nets import Net
from oracle import counts, forced
from seeded import each_is_exact, each_seed, size, start

PASS = "group-stacks"


def stack(net, x, steps, kernel=3, dilation=1, group=1, activation="LeakyRelu"):
    axes = len(net.shape(x)) - 2
    for _ in range(steps):
        settings = {"pads": [dilation * (kernel // 2)] * 2 * axes, "dilations": [dilation] * axes, "group": group}
        x = net.op("Add", net.conv(net.op(activation, x), 4, kernel, **settings), x)
    return x


@each_seed
def test_parallel_stacks_become_one(seed):
    rng, net = start(seed)
    x = net.input(size(rng, 1, 2), 4, *(size(rng, 5, 9) for _ in range(rng.randint(1, 2))))
    steps, group = rng.randint(2, 3), rng.choice([1, 1, 2])
    ends = [stack(net, x, steps, rng.choice([1, 3, 5]), rng.randint(1, 2), group) for _ in range(rng.randint(2, 3))]
    if rng.random() < 0.5:
        y = net.op("Concat", *ends, axis=1)
    else:
        y = functools.reduce(lambda a, b: net.op("Add", a, b), ends)
    before, model = net.model(y), each_is_exact(net, y, PASS)
    assert counts(model)["Conv"] in (steps, 2 * steps) and counts(model)["Conv"] < counts(before)["Conv"]


def test_stacks_with_other_activations_stay_apart():
    net = Net()
    x = net.input(1, 4, 8)
    model = net.model(net.op("Concat", stack(net, x, 2), stack(net, x, 2, activation="Relu"), axis=1))
    assert forced(model, PASS) == model


def test_quantized_stacks_stay_apart():
    net = Net()
    x = net.input(1, 4, 8)

    def layer(data):
        return net.op("Conv", net.qdq(data), net.quantized_weight((4, 4, 1)))

    model = net.model(net.op("Add", layer(layer(x)), layer(layer(x))))
    assert forced(model, PASS) == model
