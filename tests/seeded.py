"""What the seeded property tests of the passes share."""

import random

import oracle
import pytest
from nets import Net

each_seed = pytest.mark.parametrize("seed", range(40))


def start(seed, opsets=(11, 13, 17, 18, 21)):
    """A source of choices, and a net of any opset that stores its weights in either way."""
    rng = random.Random(seed)
    return rng, Net(rng.choice(opsets), storage=rng.choice(["initializer", "constant"]), seed=seed)


def size(rng, least, most):
    """Fixed, or dynamic."""
    first = rng.randint(least, most)
    return rng.choice([first, (first, first + rng.randint(1, 3))])


def each_is_exact(net, outputs, name):
    """Every candidate alone, and then all that can be forced, which it returns. Dynamic sizes are tried twice."""
    before = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    for _, after in oracle.every_candidate(before, name):
        oracle.assert_equivalent(before, after, net.feeds())
    after = oracle.checked(net, outputs, name)
    assert oracle.forced(after, name) == after
    return after


def is_refused(net, output, name, code):
    model = net.model(output)
    return oracle.forced(model, name) == model and code in oracle.refusals(model, name)
