"""Every candidate of every pass, over random convolution geometries, against ONNX Runtime."""

import random
from unittest import mock

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nets import Net
from random_graphs import random_input, random_net, random_window

SEEDS = st.integers(0, 2**32).map(random.Random)


def layer(rng, ranks=(1, 2, 3), transposed=False, groups=(1, 1, 2, 3), strided=False, activation=True, **window):
    """A net of one convolution, and its output."""
    net, rank, group = random_net(rng), rng.choice(ranks), rng.choice(groups)
    kernel, attributes, least = random_window(rng, rank, transposed, **window)
    while strided and max(attributes.get("strides", [1])) == 1:
        kernel, attributes, least = random_window(rng, rank, transposed, **window)
    x = random_input(rng, net, group * rng.choice([1, 2, 3, 5]), least)
    y = net.conv(x, group * rng.choice([1, 2, 3, 7]), kernel, rng.random() < 0.7, transposed, group=group, **attributes)
    return net, net.op("Sigmoid", y) if activation and rng.random() < 0.4 else y


def results(net, output, name):
    """Each candidate's model, shown to be equivalent. If there is none, the pass must have said why."""
    before, feeds, found = net.model(output), net.feeds(), []
    references = oracle.run(before, feeds)
    for params, after in oracle.every_candidate(before, name):
        oracle.assert_well_formed(before, after)
        for expected, actual in zip(references, oracle.run(after, feeds), strict=True):
            assert oracle.difference(expected, actual) <= oracle.TOLERANCE, params
        assert after != before
        found.append(after)
    assert found or oracle.refusals(before, name)
    return found


def convolutions(model):
    return oracle.nodes(model, "Conv", "ConvTranspose")


@given(SEEDS)
def test_conv1d_to_conv2d(rng):
    (after,) = results(*layer(rng, [1], rng.random() < 0.4), "conv1d-to-conv2d")
    assert [shape[3:] for shape in oracle.weight_shapes(after)] == [(1,)]


@given(SEEDS)
def test_pad_channels(rng):
    net, output = layer(rng, transposed=rng.random() < 0.4)
    for after in results(net, output, "pad-channels"):
        assert any(channels % 8 == 0 for channels in oracle.weight_shapes(after)[0][:2])


@given(SEEDS)
def test_fold_stride(rng):
    for after in results(*layer(rng, strided=True, strides=(1, 2, 2, 3, 4)), "fold-stride"):
        assert [max(oracle.attribute(node, "strides")) for node in convolutions(after)] == [1]


@given(SEEDS)
def test_fold_stride_on_filter_banks(rng):
    net, output = layer(rng, [1], groups=[1], strides=(5, 8, 16), kernels=(10, 16, 33, 40))
    for after in results(net, output, "fold-stride"):
        assert oracle.weight_shapes(after)[0][1] % 8 == 0


@given(SEEDS)
def test_fold_width(rng):
    net, output = layer(rng, strides=[1])
    x = net.inputs[0].name
    if any(shape[2:] != (1,) * len(shape[2:]) for shape in net.shapes[x]):
        for after in results(net, output, "fold-width"):
            assert oracle.weight_shapes(after)[0][0] >= 2 * net.shape(output)[1]


@given(SEEDS)
def test_fold_width_on_long_kernels(rng):
    net, output = layer(rng, [1], groups=(1, 2), strides=[1], kernels=(33, 40, 64, 65))
    if any(shape[2] > 1 for shape in net.shapes[net.inputs[0].name]):
        with mock.patch("rewriter.engine.site.require_accuracy"):  # it may refuse a split sum of random taps
            found = results(net, output, "fold-width")
        assert not found or max(len(convolutions(after)) for after in found) >= 3


@given(SEEDS)
def test_fold_width_on_stacks(rng):
    net, rank = random_net(rng), rng.choice([1, 2])
    y = random_input(rng, net, 3, [26] * rank)
    for _ in range(3):
        kernel = rng.choice([1, 2, 3, 4])
        pads = [rng.randrange(kernel) for _ in range(2 * rank)]
        y = net.conv(y, rng.choice([1, 2, 3]), kernel, pads=pads, dilations=[rng.choice([1, 2])] * rank)
        y = net.batch_norm(y) if rng.random() < 0.3 else net.op(rng.choice(["Sigmoid", "Relu", "Cos"]), y)
    for after in results(net, y, "fold-width"):
        assert len(convolutions(after)) == 3


@given(SEEDS)
def test_fold_dilation(rng):
    net, group, kernel, dilation = random_net(rng), rng.choice([1, 2]), rng.choice([2, 3, 5]), rng.choice([32, 36, 45])
    pads = [rng.choice([0, 1, 6, dilation, (kernel - 1) * dilation]) for _ in range(2)]
    length = max((kernel - 1) * dilation + 1 - sum(pads), 1) + rng.randrange(40)
    unit = rng.choice([[], [1]])
    x = net.input(2, 2 * group, rng.choice([length, (length, length + rng.randrange(1, 9))]), *unit)
    pads = [pads[0], 0, pads[1], 0] if unit else pads
    y = net.conv(x, 3 * group, [kernel, *unit], dilations=[dilation, *unit], pads=pads, group=group)
    for after in results(net, y, "fold-dilation"):
        assert oracle.attribute(convolutions(after)[0], "dilations")[0] < dilation


@given(SEEDS)
def test_deconv_to_conv(rng):
    for after in results(*layer(rng, transposed=True, strides=(1, 2, 2, 3, 4)), "deconv-to-conv"):
        assert [node.op_type for node in convolutions(after)] == ["Conv"]


@given(SEEDS)
def test_merge_groups(rng):
    net, output = layer(rng, transposed=rng.random() < 0.4, groups=(2, 3, 4, 6, 12, 20))
    (original,) = convolutions(net.model(output))
    for after in results(net, output, "merge-groups"):
        assert oracle.attribute(convolutions(after)[0], "group") < oracle.attribute(original, "group")


@given(SEEDS)
def test_conv3d_to_conv2d(rng):
    for after in results(*layer(rng, [3]), "conv3d-to-conv2d"):
        assert [len(shape) for shape in oracle.weight_shapes(after)] == [4]


@pytest.mark.parametrize("name", ["conv1d-to-conv2d", "deconv-to-conv", "merge-groups", "pad-channels"])
@pytest.mark.parametrize("length", [18, 19, 20, 21])
@pytest.mark.parametrize("mode", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_transposed_convolution_with_an_output_shape(name, length, mode):
    net = Net()
    y = net.conv(net.input(2, 4, 9), 6, 5, transposed=True, strides=[2], group=2, output_shape=[length], auto_pad=mode)
    agreed = length % 2 == 1 if mode == "NOTSET" else length == 18  # elsewhere TensorRT crops otherwise than ONNX
    assert bool(results(net, y, name)) == (agreed or name == "conv1d-to-conv2d")


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("fold-stride", {"strides": [4], "pads": [3, 1]}),
        ("fold-stride", {"strides": [3], "auto_pad": "SAME_LOWER"}),
        ("fold-width", {"pads": [1, 4]}),
        ("deconv-to-conv", {"strides": [3], "pads": [2, 1], "output_padding": [2], "transposed": True}),
    ],
)
def test_one_rewritten_model_serves_every_length(name, attributes):
    net = Net()
    before = net.model(net.same(net.op("Sigmoid", net.conv(net.input(1, 2, (8, 9), name="x"), 3, 5, **attributes)), 2))
    feeds = [{"x": net.random.standard_normal((1, 2, length), np.float32)} for length in range(1, 40)]
    found = [after for _, after in oracle.every_candidate(before, name)]
    assert found
    for after in found:
        oracle.assert_equivalent(before, after, feeds)
