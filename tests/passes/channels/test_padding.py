"""pad-channels: what the extra channels pass through, and where they must stop."""

import oracle
import pytest
from nets import Net

PASS = "pad-channels"


def between_convolutions(middle, opset=17, channels=6):
    """The outer channels are aligned, so only those in the middle can be padded."""
    net = Net(opset)
    return net, net.same(middle(net, net.same(net.input(2, 8, 6, (7, 10)), channels)), 8)


def added(net, output, after):
    return oracle.counts(after) - oracle.counts(net.model(output))


def squeeze_excite(n, x):
    squeezed = n.op("Relu", n.conv(n.op("GlobalAveragePool", x), 3, 1))
    return n.op("Mul", x, n.op("Sigmoid", n.conv(squeezed, 6, 1)))


def squeeze_excite_by_gemm(n, x):
    flat = n.op("Gemm", n.op("Flatten", n.op("GlobalAveragePool", x)), n.weight(3, 6), n.weight(3), transB=1)
    gate = n.op("Sigmoid", n.op("MatMul", n.op("Relu", flat), n.weight(3, 6)))
    return n.op("Mul", x, n.op("Reshape", gate, n.ints([2, 6, 1, 1])))


def channels_last_product(n, x):
    y = n.op("MatMul", n.op("Transpose", x, perm=[0, 2, 3, 1]), n.weight(6, 5))
    return n.op("Transpose", n.op("Add", y, n.weight(5)), perm=[0, 3, 1, 2])


def gated(n, x):
    first, second = n.listed("Split", x, {"split": [3, 3]}, outputs=2, axis=1)
    return n.op("Mul", n.op("Tanh", first), n.op("Sigmoid", second))


CARRIED = {
    "relu": lambda n, x: n.op("Relu", x),
    "sigmoid": lambda n, x: n.op("Sigmoid", x),
    "exponential": lambda n, x: n.op("Exp", n.op("Tanh", x)),
    "prelu": lambda n, x: n.op("PRelu", x, n.weight(6, 1, 1)),
    "division by a constant": lambda n, x: n.op("Div", x, n.weight(1, 6, 1, 1, positive=True)),
    "batch norm": lambda n, x: n.batch_norm(x),
    "instance norm": lambda n, x: n.op("InstanceNormalization", x, n.weight(6), n.weight(6)),
    "pool": lambda n, x: n.op("MaxPool", x, kernel_shape=[2, 2]),
    "residual": lambda n, x: n.op("Add", x, n.same(n.op("Relu", x), 6)),
    "concat": lambda n, x: n.op("Concat", x, n.same(x, 5), x, axis=1),
    "concat along the height": lambda n, x: n.op("Concat", x, n.same(x, 6), axis=-2),
    "split": gated,
    "split along the height": lambda n, x: n.op("Add", *n.listed("Split", x, {"split": [3, 3]}, outputs=2, axis=2)),
    "squeeze-excite": squeeze_excite,
    "squeeze-excite by Gemm": squeeze_excite_by_gemm,
    "channels-last product": channels_last_product,
    "depthwise": lambda n, x: n.same(x, 6, group=6),
    "depthwise with a multiplier": lambda n, x: n.same(x, 12, group=6),
    "grouped": lambda n, x: n.same(x, 10, group=2),
    "transposed": lambda n, x: n.conv(x, 9, 2, transposed=True, strides=[2, 2], group=3),
    "slice": lambda n, x: n.listed("Slice", x, {"starts": [1], "ends": [5], "axes": [2]}),
    "pad": lambda n, x: n.listed("Pad", x, {"pads": [0, 0, 1, 0, 0, 0, 0, 2]}),
    "spatial mean": lambda n, x: n.op("Sub", x, n.listed("ReduceMean", x, {"axes": [2, 3]})),
    "spatial softmax": lambda n, x: n.op("Softmax", x, axis=3),
    "resize by scales": lambda n, x: n.op("Resize", x, n.constant([]), n.constant([1, 1, 2, 2])),
    "resize by sizes": lambda n, x: n.op("Resize", x, n.constant([]), n.constant([]), n.ints([2, 6, 9, 9])),
    "quantizers": lambda n, x: n.qdq(x),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", CARRIED)
def test_padding_adds_no_node_around(name, opset):
    net, y = between_convolutions(CARRIED[name], opset)
    after = oracle.checked(net, y, PASS)
    assert added(net, y, after) == {}
    assert all(n == 1 or n % 8 == 0 for shape in oracle.weight_shapes(after) for n in shape[:2])


STOPPED = {
    "channel softmax": lambda n, x: n.op("Softmax", x, axis=1),
    "channel mean": lambda n, x: n.op("Sub", x, n.op("ReduceMean", x, axes=[1])),
    "channel maximum": lambda n, x: n.op("Sub", x, n.op("ReduceMax", x, axes=[-3])),
    "local response norm": lambda n, x: n.op("LRN", x, size=3, alpha=1.0),
    "channel slice": lambda n, x: n.listed("Slice", x, {"starts": [-4], "ends": [99], "axes": [1]}),
    "channel shuffle": lambda n, x: n.op("Reshape", x, n.ints([2, 2, 18, -1])),
    "logarithm": lambda n, x: n.op("Log", n.op("Abs", x)),
    "division by itself": lambda n, x: n.op("Div", x, x),
    "reciprocal": lambda n, x: n.op("Reciprocal", n.op("Add", n.op("Abs", x), n.weight(6, 1, 1, positive=True))),
}


@pytest.mark.parametrize("name", STOPPED)
def test_padding_is_cut_off_ahead_of(name):
    net, y = between_convolutions(STOPPED[name])
    assert added(net, y, oracle.checked(net, y, PASS))["Slice"] == 1


def test_a_shape_still_reports_the_real_channels():
    net = Net()
    x = net.same(net.input(2, 8, 6, (7, 10)), 6)
    outputs = [net.same(x, 8), net.op("Shape", x)]
    assert oracle.counts(oracle.checked(net, outputs, PASS))["Slice"] == 0


def test_a_flattened_head_grows_its_weights():
    net = Net()
    flat = net.op("Flatten", net.conv(net.input(2, 8, 5, 5), 6))
    y = net.op("Gemm", flat, net.weight(54, 8), net.weight(8))
    after = oracle.checked(net, y, PASS)
    assert added(net, y, after) == {}
    assert oracle.stored(after)[oracle.nodes(after, "Gemm")[0].input[1]].shape == (72, 8)


@pytest.mark.parametrize("multiple", [4, 16, 32])
def test_the_multiple_can_be_fixed(multiple):
    net = Net()
    after = oracle.checked(net, net.conv(net.input(1, 3, 5, 5), 3), PASS, multiple=multiple)
    assert oracle.weight_shapes(after) == [(multiple, multiple, 3, 3)]


def test_a_tensor_that_two_layers_read_along_different_axes():
    net = Net()
    x = net.input(2, 5, 6, 7)
    outputs = [net.same(x, 3), net.op("MatMul", x, net.weight(7, 3))]
    for _, after in oracle.every_candidate(net.model(*outputs), PASS):
        oracle.assert_equivalent(net.model(*outputs), after, net.feeds())
    assert oracle.weight_shapes(oracle.checked(net, outputs, PASS)) == [(8, 8, 3, 3)]


def test_groups_that_cannot_follow_a_concat_keep_their_inputs():
    net, y = between_convolutions(lambda n, x: n.same(n.op("Concat", x, n.same(x, 3), axis=1), 6, group=3))
    found = [after for _, after in oracle.every_candidate(net.model(y), PASS)]
    assert found
    for after in found:
        oracle.assert_equivalent(net.model(y), after, net.feeds())
        assert oracle.weight_shapes(after)[2][1] == 3


def test_layers_that_lead_nowhere_are_not_padded():
    net = Net()
    x = net.input(1, 8, 6, 6)
    net.op("Relu", net.conv(x, 5))
    model = net.model(net.conv(x, 8))
    assert oracle.forced(model, PASS) == model
