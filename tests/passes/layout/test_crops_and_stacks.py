"""fold-crop and stack-to-gather: the Slices and Pads that they remove, and those that they must leave."""

import random

import oracle
import pytest
from nets import FP16, FP32, Net

CROP, STACK = "fold-crop", "stack-to-gather"
END = 2**63 - 1


def cut(net, x, axis, start, end):
    return net.listed("Slice", x, {"starts": [start], "ends": [end], "axes": [axis]})


def padded(net, x, axis, before, after, **attributes):
    rank = len(net.shape(x))
    pads = [0] * 2 * rank
    pads[axis], pads[axis + rank] = before, after
    return net.listed("Pad", x, {"pads": pads}, **attributes)


@pytest.mark.parametrize("opset", [9, 13, 22])
def test_a_trimmed_convolution_becomes_a_causal_one(opset):
    net = Net(opset)
    y = net.conv(net.input(2, 3, (10, 13)), 4, dilations=[2], pads=[4, 4])
    after = oracle.checked(net, cut(net, y, 2, 0, -4), CROP)
    assert [(node.op_type, oracle.attribute(node, "pads")) for node in after.graph.node] == [("Conv", [4, 0])]


def test_random_crops_are_folded_exactly_or_refused():
    folded = 0
    for seed in range(150):
        rng, net = random.Random(seed), Net()
        x = net.input(1, 2, *(rng.choice([17, 18, (17, 22)]) for _ in range(2)))
        strides, pads = [rng.randint(1, 3) for _ in range(2)], [rng.randint(0, 4) for _ in range(4)]
        y = net.conv(x, 2, 5, strides=strides, pads=pads)
        before = net.model(cut(net, y, rng.choice([2, 3, -1]), rng.choice([0, 1, -4]), rng.choice([-1, -2, 16, END])))
        if 0 not in net.shape(before.graph.output[0].name) + net.shapes[before.graph.output[0].name][1]:
            after = oracle.forced(before, CROP)
            oracle.assert_equivalent(before, after, net.feeds())
            folded += after != before
    assert folded > 20


def test_a_crop_of_more_than_the_padding_is_refused():
    net = Net()
    model = net.model(cut(net, net.same(net.input(1, 2, 9), 2), 2, 2, END))
    assert oracle.refusals(model, CROP) == {"crop-exceeds-padding"}


def test_a_result_that_is_also_read_whole_is_left():
    net = Net()
    y = net.same(net.input(1, 2, 9), 2)
    model = net.model(y, cut(net, y, 2, 1, END))
    assert oracle.forced(model, CROP) == model


def stacked(net, x, along, axis, shifts=(-2, 0, 1, 3), **attributes):
    def shifted(by):
        part = cut(net, x, along, max(by, 0), by if by < 0 else END)
        return padded(net, part, along, max(-by, 0), max(by, 0), **attributes)

    return net.op("Concat", *(shifted(by) if by else x for by in shifts), axis=axis)


@pytest.mark.parametrize(("opset", "dtype"), [(9, FP32), (13, FP16), (22, FP32)])
def test_harmonic_stacking_becomes_one_pad_and_one_gather(opset, dtype):
    net = Net(opset, dtype)
    y = cut(net, stacked(net, net.input((2, 3), 1, 4, 9), 3, 1), 3, 0, 7)
    assert [node.op_type for node in oracle.checked(net, y, STACK).graph.node] == ["Reshape", "Pad", "Gather"]


@pytest.mark.parametrize("seed", range(30))
def test_random_stacks_are_gathered_exactly(seed):
    rng, net = random.Random(seed), Net()
    x = net.input((2, 3), rng.randint(6, 8), 7, 6, rng.choice([1, 2, (2, 4)]))
    along, axis = rng.randint(1, 3), rng.choice([1, 2, 3, -2])
    if seed % 2:
        y = stacked(net, x, along, axis, rng.sample(range(-4, 5), 4))
    else:
        windows = [{"starts": [i], "ends": [i + 3], "axes": [along], "steps": [2]} for i in range(4)]
        y = net.op("Concat", *(net.listed("Slice", x, window) for window in windows), axis=axis)
    counts = oracle.counts(oracle.checked(net, y, STACK))
    assert (counts["Slice"], counts["Pad"]) == (0, seed % 2)


@pytest.mark.parametrize(
    ("code", "source"),
    [
        ("unknown-shape", lambda n: n.input(2, 1, (4, 5), 9)),
        ("too-large", lambda n: n.input(2, 1, 1024, 1024)),
        ("quantization-would-change", lambda n: n.qdq(n.input(2, 1, 4, 9))),
    ],
)
def test_a_stack_is_refused(code, source):
    net = Net()
    assert oracle.refusals(net.model(stacked(net, source(net), 3, 1)), STACK) == {code}


def test_pads_that_are_not_zeros_are_left():
    net = Net()
    model = net.model(stacked(net, net.input(2, 1, 9), 2, 1, mode="edge"))
    assert oracle.forced(model, STACK) == model
