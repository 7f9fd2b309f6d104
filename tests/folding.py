"""What the tests of the passes that fold with no shuffle share."""

import random

import oracle
from hypothesis import strategies as st

SEEDS = st.integers(0, 2**32).map(random.Random)
COPIES = ("Pad", "Slice", "Transpose", "Where", "Resize", "Upsample", "DepthToSpace", "SpaceToDepth", "Concat")


def candidates(net, output, name, **settings):
    """Each candidate's parameters and model, shown to be equivalent."""
    before, feeds = net.model(output), net.feeds()
    references = oracle.run(before, feeds)
    found = list(oracle.every_candidate(before, name, **settings))
    for params, after in found:
        oracle.assert_well_formed(before, after)
        for expected, actual in zip(references, oracle.run(after, feeds), strict=True):
            assert oracle.difference(expected, actual) <= oracle.TOLERANCE, params
    return found


def chosen(net, output, name, **params):
    return next(after for found, after in candidates(net, output, name) if found == params)


def copies(model):
    """The operators that only move data, other than weights and sizes."""
    data, found = {value.name for value in model.graph.input}, []
    for node in model.graph.node:
        if node.op_type != "Shape" and data.intersection(node.input):
            data.update(node.output)
            if node.op_type in COPIES:
                found.append(node.op_type)
    return found


def activation(rng, net, x):
    kind = rng.choice(["Relu", "Cos", "norm", "silu", "prelu", "none"])
    if kind == "norm":
        return net.batch_norm(x)
    if kind == "silu":
        return net.op("Mul", x, net.op("Sigmoid", x))
    if kind == "prelu":
        return net.op("PRelu", x, net.weight(net.shape(x)[1], *[1] * (len(net.shape(x)) - 2)))
    return x if kind == "none" else net.op(kind, x)
