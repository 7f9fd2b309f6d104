"""absorb-shuffles."""

import pytest
from nets import FP16, FP32, Net
from onnx import TensorProto
from oracle import (
    assert_equivalent,
    attribute,
    checked,
    counts,
    every_candidate,
    forced,
    nodes,
    refusals,
    weight_shapes,
)

import rewriter

PASS = "absorb-shuffles"
LAYOUT = {"Reshape", "Transpose", "Slice", "Split", "Gather", "Shape"}


def size(net, x, axis):
    return net.op("Gather", net.op("Shape", x), net.ints([axis]))


def shuffle(net, x, groups):
    """With sizes that are computed at run time where the net is dynamic, as PyTorch exports them."""
    channels, rank = net.shape(x)[1], len(net.shape(x))

    def reshape(name, factors):
        shapes = [(shape[0], *factors, *shape[2:]) for shape in net.shapes[x]]
        if net.dynamic:
            lengths = [size(net, x, axis) for axis in range(2, rank)]
            sizes = net.op("Concat", size(net, x, 0), net.ints(factors), *lengths, axis=0)
        else:
            sizes = net.ints(shapes[0])
        return net.op("Reshape", name, sizes, shapes=shapes)

    swapped = net.op("Transpose", reshape(x, [groups, channels // groups]), perm=[0, 2, 1, *range(3, rank + 1)])
    return reshape(swapped, [channels])


def split(net, x, *sizes):
    return net.listed("Split", x, {"split": sizes}, axis=1, outputs=len(sizes))


def chunk(net, x):
    """PyTorch's `chunk(2, dim=1)` of a dynamic tensor."""
    if not net.dynamic or net.opset < 10:
        return split(net, x, *[net.shape(x)[1] // 2] * 2)
    half = net.op("Div", net.op("Add", size(net, x, 1), net.ints([1])), net.ints([2]))
    bounds = [net.ints([0]), half, net.op("Mul", half, net.ints([2]))]
    shapes = [(shape[0], shape[1] // 2, *shape[2:]) for shape in net.shapes[x]]
    return [net.op("Slice", x, *bounds[i : i + 2], net.ints([1]), shapes=shapes) for i in (0, 1)]


def branch(net, x, width, stride=1, activation="Relu"):
    strides = [stride] * (len(net.shape(x)) - 2)
    inner = net.same(net.op(activation, net.conv(x, width, 1)), width, group=width, strides=strides)
    return net.op(activation, net.conv(inner, width, 1))


def shufflenet(net, x, widths=(6, 10), units=3, activation="Relu"):
    x = net.op(activation, net.same(x, 8))
    for width in widths:
        channels, strides = net.shape(x)[1], [2] * (len(net.shape(x)) - 2)
        left = net.op(activation, net.conv(net.same(x, channels, group=channels, strides=strides), width, 1))
        x = shuffle(net, net.op("Concat", left, branch(net, x, width, 2, activation), axis=1), 2)
        for _ in range(units):
            kept, used = chunk(net, x)
            x = shuffle(net, net.op("Concat", kept, branch(net, used, width, 1, activation), axis=1), 2)
    return net.conv(x, 16, 1)


def each_checked(net, *outputs):
    before, feeds = net.model(*outputs), net.feeds()
    for params, after in every_candidate(before, PASS):
        assert_equivalent(before, after, feeds)
        yield params, after


@pytest.mark.parametrize(
    ("opset", "dtype", "shape"),
    [(9, FP32, (2, 3, 12, 12)), (17, FP16, ((2, 3), 3, (9, 12), (12, 7))), (22, FP32, ((1, 2), 3, 20))],
)
def test_every_form_leaves_a_shufflenet_stage_aligned_and_free_of_layout_operators(opset, dtype, shape):
    net = Net(opset, dtype)
    found = list(each_checked(net, shufflenet(net, net.input(*shape), widths=(6,), units=5)))
    assert {params["form"] for params, _ in found} == {"carried", "plain", "joined", "growing"}
    for params, after in found:
        assert not LAYOUT & set(counts(after))
        assert all(shape[0] % params["multiple"] == 0 for shape in weight_shapes(after)[2:-1])


def test_carried_channels_need_no_concat_and_no_further_convolution():
    net = Net()
    y = shufflenet(net, net.input(1, 3, 12, 12))
    before, after = counts(net.model(y)), counts(checked(net, y, PASS))
    assert after == {"Conv": before["Conv"], "Relu": before["Relu"], "Concat": 2}


@pytest.mark.parametrize("batch", [2, (2, 3)])
def test_the_shuffle_of_the_reference_code_is_absorbed_too(batch):
    net = Net()
    x = net.op("Relu", net.conv(net.input(batch, 3, 5, 5), 12, 1))
    for _ in range(3):
        pairs = net.op("Transpose", net.op("Reshape", x, net.ints([-1, 2, 25])), perm=[1, 0, 2])
        halves = net.op("Reshape", pairs, net.ints([2, -1, 6, 5, 5]))
        kept, used = (net.op("Gather", halves, net.ints(index)) for index in (0, 1))
        x = net.op("Concat", kept, branch(net, used, 6), axis=1)
    for _, after in each_checked(net, net.conv(x, 8, 1)):
        assert not LAYOUT & set(counts(after))


def test_channels_that_may_be_negative_are_not_carried_through_a_relu():
    net = Net()
    x = net.op("Concat", *[net.conv(net.input(1, 3, 6, 6), 4, 1) for _ in range(2)], axis=1)
    kept, used = chunk(net, shuffle(net, x, 2))
    y = net.conv(net.op("Concat", kept, branch(net, used, 4), axis=1), 8, 1)
    assert {params["form"] for params, _ in each_checked(net, y)} == {"plain", "growing"}


def test_a_shufflenet_runs_on_the_dla_as_one_subgraph():
    net = Net()
    model = net.model(shufflenet(net, net.input(1, 3, 32, 32), activation="LeakyRelu"))
    after = rewriter.optimize(model, target="orin-dla").model
    assert set(counts(after)) == {"Conv", "LeakyRelu", "Concat"}


def test_a_split_after_an_activation_splits_the_convolution_for_good():
    net = Net()
    c = net.batch_norm(net.conv(net.input(1, 8, 6, 6), 16, 1))
    a, b = split(net, net.op("Mul", c, net.op("Sigmoid", c)), 8, 8)
    y = net.conv(net.op("Concat", a, b, net.op("Add", b, net.same(b, 8)), axis=1), 8, 1)
    after = checked(net, y, PASS, "merge-siblings")
    assert weight_shapes(after) == [(8, 8, 1, 1), (8, 8, 1, 1), (8, 8, 3, 3), (8, 24, 1, 1)]
    assert not LAYOUT & set(counts(after))


def test_of_two_grouped_convolutions_around_a_shuffle_either_can_keep_its_groups():
    net = Net()
    x = net.input(1, 12, 6, 6)
    inner = net.same(shuffle(net, net.op("Relu", net.conv(x, 12, 1, group=3)), 3), 12, group=12)
    y = net.op("Add", x, net.conv(inner, 12, 1, group=3))
    groups = {p["form"]: [attribute(n, "group") for n in nodes(after, "Conv")] for p, after in each_checked(net, y)}
    assert groups == {"plain": [1, 12, 3], "readers": [3, 12, 1]}


@pytest.mark.parametrize("indices", [[2, 1, 0], [0, 0, -1, 0]])
def test_a_gather_of_an_input_goes_into_the_first_layer(indices):
    net = Net()
    y = net.conv(net.op("Gather", net.input(1, 3, 6, 6), net.ints(indices), axis=1), 8)
    assert counts(checked(net, y, PASS)) == {"Conv": 1}


def test_channels_that_were_cut_off_never_reach_an_operator_that_is_undefined_for_them():
    net = Net()
    c = net.conv(net.input(1, 3, 6, 6), 5, 1)
    positive, _ = split(net, net.op("Concat", net.op("Sigmoid", c), c, axis=1), 5, 5)
    y = net.conv(net.op("Log", positive), 4, 1)
    assert not list(each_checked(net, y))
    assert "not-finite" in refusals(net.model(y), PASS)


def test_a_shape_that_serves_more_than_the_shuffle_keeps_its_value():
    net = Net()
    x = net.conv(net.input((1, 2), 3, 6, 6), 6, 1)
    after = checked(net, [net.conv(shuffle(net, x, 2), 4, 1), net.op("Shape", x)], PASS)
    assert counts(after) == {"Conv": 2, "Shape": 1}


def quantized_conv(net, x, outputs):
    return net.op("Conv", net.qdq(x), net.quantized_weight(net.conv_weights(x, outputs, 1), axis=0))


def test_quantized_weights_stay_quantized():
    net = Net()
    y = quantized_conv(net, shuffle(net, quantized_conv(net, net.input(1, 4, 6, 6), 8), 2), 8)
    assert counts(checked(net, y, PASS)) == {"Conv": 2, "QuantizeLinear": 2, "DequantizeLinear": 4}


def test_no_convolution_without_scales_is_added_to_a_quantized_model():
    net = Net()
    y = quantized_conv(net, split(net, net.input(1, 8, 6, 6), 4, 4)[0], 8)
    assert refusals(net.model(y), PASS) == {"quantization-would-change"}


def test_a_cut_with_no_weights_around_it_is_refused():
    net = Net()
    x = net.op("Softmax", net.conv(net.input(1, 3, 6, 6), 8), axis=1)
    assert refusals(net.model(*split(net, x, 4, 4)), PASS) == {"no-weights-to-absorb"}


def test_other_reshapes_and_run_time_indices_are_left():
    net = Net()
    x = net.conv(net.input(2, 3, 4, 4), 4, 1)
    mixed = net.op("Transpose", net.op("Reshape", x, net.ints([2, 2, 2, 4, 4])), perm=[1, 0, 2, 3, 4])
    y = net.conv(net.op("Reshape", mixed, net.ints([2, 4, 4, 4])), 4, 1)
    z = net.conv(net.op("Gather", x, net.input(4, dtype=TensorProto.INT64), axis=1), 4, 1)
    assert forced(net.model(y, z), PASS) == net.model(y, z)


def random_step(net, x, earlier):
    random, channels, rank = net.random, net.shape(x)[1], len(net.shape(x))
    divisors = [n for n in range(2, channels) if channels % n == 0]
    alike = [name for name in earlier if net.shape(name)[1] == channels]
    cut = int(random.integers(channels))
    steps = [
        lambda: net.same(x, int(random.choice([4, 6, 9])), int(random.choice([1, 3])), bias=random.random() < 0.7),
        lambda: net.same(x, 6, transposed=True),
        lambda: net.same(x, channels, group=channels),
        lambda: net.op(str(random.choice(["Relu", "Sigmoid", "Tanh"])), x),
        lambda: net.batch_norm(x),
        lambda: net.op("MaxPool", x, kernel_shape=[3] * (rank - 2), pads=[1] * 2 * (rank - 2)),
        lambda: net.op("Mul", x, net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), channels, 1))),
        lambda: net.op("Mul", net.conv(earlier[-1], 1, 1), x),
        lambda: net.op("Div", x, net.weight(channels, *[1] * (rank - 2), positive=True)),
        lambda: net.op("Add", x, str(random.choice(alike))),
        lambda: net.op("Concat", x, str(random.choice(earlier)), axis=1),
        lambda: net.op("Softmax", x, axis=1),
        lambda: net.op("Gather", x, net.ints(random.permutation(channels)), axis=1),
        lambda: net.op("Gather", x, net.ints(random.integers(-channels, channels, 4)), axis=1 - rank),
        lambda: net.listed("Slice", x, {"starts": [cut], "ends": [99], "axes": [1]}),
    ]
    if net.opset >= 10:
        steps.append(lambda: net.op("Slice", x, *(net.ints([n]) for n in (-1, -99, 1, -2))))
    if cut:
        steps.append(lambda: split(net, x, cut, channels - cut))
    if divisors:
        groups = int(random.choice(divisors))
        steps.append(lambda: net.same(x, 2 * groups, group=groups, transposed=random.random() < 0.3))
        steps += [lambda: shuffle(net, x, groups)] * 2
    result = steps[random.integers(len(steps))]()
    return [result] if isinstance(result, str) else result


@pytest.mark.parametrize("seed", range(60))
def test_every_candidate_of_a_random_network_is_exact(seed):
    net = Net((9, 11, 13, 18, 22)[seed % 5], storage=("initializer", "constant", "subgraph")[seed % 3], seed=seed)
    lengths = [(4, 5) if seed % 2 else 4] * (1 + seed // 2 % 3)
    tensors = [net.conv(net.input(2, 3, *lengths), 12, 1)]
    tensors.append(shuffle(net, tensors[0], 3))
    for _ in range(10):
        tensors += random_step(net, str(net.random.choice(tensors[-3:])), tensors)
    read = {name for node in net.nodes for name in node.input}
    outputs = [net.conv(name, 3, 1) if net.random.random() < 0.8 else name for name in tensors if name not in read]
    assert list(each_checked(net, *outputs))
    after = checked(net, outputs, PASS, "pad-channels", "merge-siblings")
    assert forced(after, PASS) == after
