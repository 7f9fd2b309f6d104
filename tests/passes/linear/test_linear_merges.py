"""merge-branches and merge-chains."""

import functools

import numpy as np
import pytest
from nets import FP16, Net
from oracle import (
    assert_equivalent,
    attribute,
    checked,
    counts,
    every_candidate,
    forced,
    nodes,
    refusals,
    rewrite,
    weight_shapes,
)

import rewriter


def total(net, *terms):
    return functools.reduce(lambda a, b: net.op("Add", a, b), terms)


def mean(net, x, kernel, stride=1, pad=0, **attributes):
    rank = len(net.shape(x)) - 2
    window = {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return net.op("AveragePool", x, **window, **attributes)


def repvgg(net, x, stride=1, group=1):
    settings = {"strides": [stride] * (len(net.shape(x)) - 2), "group": group, "bias": False}
    terms = [net.same(x, net.shape(x)[1], kernel, **settings) for kernel in (3, 1)]
    if stride == 1:
        terms.append(x)
    return net.op("Relu", total(net, *map(net.batch_norm, terms)))


@pytest.mark.parametrize("lengths", [[(9, 12)], [7, (6, 9)], [4, 5, 6]])
@pytest.mark.parametrize("group", [1, 2, 8])
def test_repvgg_blocks_become_plain_convolutions(lengths, group):
    net = Net()
    y = repvgg(net, repvgg(net, net.input((1, 2), 8, *lengths), 2, group), 1, group)
    after = checked(net, y, "merge-branches")
    assert counts(after) == {"Conv": 2, "Relu": 2}
    assert weight_shapes(after) == [(8, 8 // group, *[3] * len(lengths))] * 2


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx"])
def test_merging_repvgg_blocks_is_profitable(target):
    net = Net()
    model = net.model(repvgg(net, repvgg(net, net.input(4, 64, 56, 56), 2)))
    assert counts(rewriter.optimize(model, target=target, verify=False).model) == {"Conv": 2, "Relu": 2}


@pytest.mark.parametrize("stride", [1, 2])
def test_a_diverse_branch_block_becomes_one_convolution(stride):
    net = Net(11)
    x, strides = net.input(1, 6, (8, 11), 9), [stride] * 2

    def expanded():
        return net.batch_norm(net.conv(x, 8, 1, pads=[1] * 4))

    terms = [
        net.same(x, 8, 3, strides=strides),
        net.conv(x, 8, [1, 3], pads=[0, 1, 0, 1], strides=strides),
        net.conv(x, 8, [3, 1], pads=[1, 0, 1, 0], strides=strides),
        net.conv(expanded(), 8, 3, strides=strides),
        mean(net, expanded(), 3, stride),
    ]
    assert weight_shapes(checked(net, net.op("Sum", *map(net.batch_norm, terms)), "merge-branches")) == [(8, 6, 3, 3)]


def test_dilated_branches_keep_their_common_dilation():
    net = Net()
    x = net.input(1, 4, 20, 20)
    y = total(net, *(net.conv(x, 4, dilations=[rate] * 2, pads=[rate] * 4) for rate in (2, 4)), x)
    [conv] = nodes(checked(net, y, "merge-branches"))
    assert (attribute(conv, "kernel_shape"), attribute(conv, "dilations")) == ([5, 5], [2, 2])


def test_terms_that_are_not_linear_or_are_read_elsewhere_stay_in_the_sum():
    net = Net()
    x = net.input(1, 4, 6, 6)
    seen, squeezed = net.same(x, 4), net.conv(x, 4, 6)
    y = net.op("Sub", total(net, net.op("Relu", x), net.same(x, 4), squeezed), total(net, seen, net.same(x, 4, 1)))
    assert counts(checked(net, [y, seen], "merge-branches")) == {"Conv": 3, "Relu": 1, "Add": 2, "Sub": 1}


def test_a_pool_that_leaves_out_its_padding_is_not_a_convolution():
    net = Net()
    x = net.input(1, 4, 6, 6)
    model = net.model(net.op("Add", net.same(x, 4), mean(net, x, 3, pad=1)))
    assert forced(model, "merge-branches") == model


def test_a_merge_does_not_undo_a_split_for_the_dla():
    net = Net()
    x = net.input(1, 4, 4, 50)
    y = total(net, net.conv(x, 4, [1, 41], pads=[0, 20, 0, 20]), x)
    steps = rewrite(net.model(y), "merge-branches", "merge-chains", "split-kernel", target="orin-dla")[1].steps
    assert [step.pass_name for step in steps] == ["merge-branches", "split-kernel"]


def test_an_expanded_layer_becomes_one_convolution():
    net = Net()
    x = net.batch_norm(net.conv(net.input(1, 4, (9, 12), 9), 16, 1, pads=[1] * 4))
    y = net.conv(net.conv(x, 16, 3, strides=[2, 2]), 8, 1)
    assert weight_shapes(checked(net, y, "merge-chains")) == [(8, 4, 3, 3)]


@pytest.mark.parametrize(("kernel", "bias"), [(1, True), (3, False)])
def test_zeros_that_a_merged_layer_would_not_give_are_refused(kernel, bias):
    net = Net()
    y = net.same(net.same(net.input(1, 4, 8, 8), 4, kernel, bias=bias), 4)
    assert refusals(net.model(y), "merge-chains") == {"border-would-change"}


def test_kernels_along_different_axes_merge_despite_their_padding():
    net = Net()
    rows = net.conv(net.input(1, 4, 8, 8), 4, [3, 1], bias=False, pads=[1, 0, 1, 0])
    assert weight_shapes(checked(net, net.conv(rows, 4, [1, 3], pads=[0, 1, 0, 1]), "merge-chains")) == [(4, 4, 3, 3)]


def test_quantized_weights_are_refused():
    net = Net()
    x = net.qdq(net.input(1, 4, 6, 6))
    first, second = (net.op("Conv", x, net.quantized_weight((4, 4, 1, 1))) for _ in range(2))
    assert refusals(net.model(total(net, first, second)), "merge-branches") == {"quantization-would-change"}


def test_weights_that_would_overflow_their_type_are_refused():
    net = Net(dtype=FP16)
    large = net.constant(np.full((4, 4, 1, 1), 300))
    y = net.op("Conv", net.op("Conv", net.input(1, 4, 6, 6), large), large)
    assert refusals(net.model(y), "merge-chains") == {"out-of-range"}


def random_layer(net, x, kind):
    random, rank = net.random, len(net.shape(x)) - 2

    def draw(*choices, count=rank):
        return [int(each) for each in random.choice(choices, count)]

    if kind == 0:
        return net.batch_norm(x)
    if kind == 1:
        return net.op(str(random.choice(["Mul", "Sub"])), net.weight(4, *[1] * rank), x)
    if kind == 2:
        return net.listed("Pad", x, {"pads": [0, 0, *draw(0, 1), 0, 0, *draw(0, 2)]})
    if kind == 3:
        return mean(net, x, 2, *draw(1, 2, count=1), *draw(0, 1, count=1), count_include_pad=1)
    geometry = {"strides": draw(1, 1, 2), "dilations": draw(1, 1, 2), "pads": draw(0, 0, 0, 1, 2, count=2 * rank)}
    return net.conv(x, 4, draw(1, 1, 2, 3), random.random() < 0.3, group=draw(1, 2, 4, count=1)[0], **geometry)


def random_net(seed):
    return Net((9, 13, 22)[seed % 3], storage=("initializer", "constant")[seed % 2], seed=seed)


def test_every_candidate_of_random_chains_is_exact():
    merged = 0
    for seed in range(150):
        net = random_net(seed)
        y = net.input(1, 4, *[(40, 43)] * (1 + seed % 4 // 3))
        for kind in (4, net.random.integers(6), net.random.integers(3, 6)):
            y = random_layer(net, y, kind)
        for _, after in every_candidate(net.model(y), "merge-chains"):
            assert_equivalent(net.model(y), after, net.feeds())
            merged += 1
    assert merged > 80


def random_branch(net, x, stride):
    """Its result has the lengths that a 1x1 kernel would give."""
    random, rank = net.random, len(net.shape(x)) - 2
    kernel, dilations = random.integers(1, 4, rank), random.integers(1, 4, rank)
    reach = (kernel - 1) * dilations
    begin = random.integers(0, reach + 1)
    geometry = {"strides": [stride] * rank, "dilations": dilations.tolist(), "pads": [*begin, *(reach - begin)]}
    if random.random() < 0.3:
        x = net.conv(x, 4, 1, bias=False, group=2)
    y = net.conv(x, 4, kernel.tolist(), random.random() < 0.5, group=int(random.choice([1, 2, 4])), **geometry)
    return random_layer(net, y, random.integers(2)) if random.random() < 0.5 else y


@pytest.mark.parametrize("seed", range(40))
def test_random_branches_become_one_convolution(seed):
    net, stride = random_net(seed), 1 + seed % 5 // 3
    x = net.input(2, 4, *[(7, 10) if seed % 4 else 8] * int(net.random.integers(1, 4)))
    y = x if stride == 1 else random_branch(net, x, stride)
    for _ in range(net.random.integers(1, 4)):
        operands = net.random.permutation([y, random_branch(net, x, stride)]).tolist()
        y = net.op(str(net.random.choice(["Add", "Sub", "Sum"])), *operands)
    assert [node.op_type for node in nodes(checked(net, y, "merge-branches")) if node.op_type != "Constant"] == ["Conv"]
