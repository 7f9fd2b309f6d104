"""conv1d-to-conv2d: what joins a region, and what is left at its border."""

import oracle
import pytest
from nets import FP32, Net
from onnx import TensorProto, helper
from onnx_text import parsed

import rewriter
from rewriter.graph.load import load

PASS = "conv1d-to-conv2d"


def between_convolutions(opset, middle, length=(12, 15)):
    net = Net(opset)
    return net, net.same(middle(net, net.same(net.input(2, 4, length), 6)), 5)


def group_norm_as_exported(n, x):
    grouped = n.op("Reshape", x, n.ints([0, 2, -1]))
    normal = n.op("InstanceNormalization", grouped, n.constant([1, 1]), n.constant([0, 0]))
    return n.op("Mul", n.op("Reshape", normal, n.op("Shape", x), shapes=n.shapes[x]), n.weight(6, 1))


def layer_norm_as_exported(n, x):
    x = n.op("Transpose", x, perm=[0, 2, 1])
    centred = n.op("Sub", x, n.listed("ReduceMean", x, {"axes": [-1]}))
    variance = n.listed("ReduceMean", n.op("Pow", centred, n.constant(2)), {"axes": [-1]})
    normal = n.op("Div", centred, n.op("Sqrt", n.op("Add", variance, n.constant(1e-5))))
    return n.op("Transpose", n.op("Add", n.op("Mul", normal, n.weight(6)), n.weight(6)), perm=[0, 2, 1])


def layer_norm(n, x):
    normal = n.op("LayerNormalization", n.op("Transpose", x, perm=[0, 2, 1]), n.weight(6), n.weight(6))
    return n.op("Transpose", normal, perm=[0, 2, 1])


def resize_like(n, x):
    halved = n.op("MaxPool", x, kernel_shape=[2], strides=[2])
    return n.op("Add", x, n.op("Resize", halved, "", "", n.op("Shape", x), shapes=n.shapes[x]))


def filled(n, x):
    half = helper.make_tensor("", FP32, [1], [0.5])
    return n.op("Add", x, n.op("ConstantOfShape", n.op("Shape", x), value=half, shapes=n.shapes[x]))


# For each: the oldest opset, and how to add it.
HANDLED = {
    "activation": (9, lambda n, x: n.op("LeakyRelu", x)),
    "cast": (9, lambda n, x: n.op("Cast", n.op("Cast", x, to=TensorProto.DOUBLE), to=FP32)),
    "clip": (11, lambda n, x: n.op("Clip", x, "", n.constant(0.5))),
    "per-channel constant": (9, lambda n, x: n.op("Mul", n.weight(6, 1), x)),
    "prelu": (9, lambda n, x: n.op("PRelu", x, n.weight(6, 1))),
    "residual": (9, lambda n, x: n.op("Add", x, n.same(x, 6))),
    "where": (9, lambda n, x: n.op("Where", n.op("Less", x, n.constant(0)), n.op("Tanh", x), x)),
    "max pool": (10, lambda n, x: n.op("MaxPool", x, kernel_shape=[3], strides=[2], pads=[1, 0], ceil_mode=1)),
    "average pool": (9, lambda n, x: n.op("AveragePool", x, kernel_shape=[2], auto_pad="SAME_LOWER")),
    "global pool": (9, lambda n, x: n.op("Mul", x, n.op("GlobalAveragePool", x))),
    "transposed convolution": (9, lambda n, x: n.conv(x, 3, 4, transposed=True, strides=[2], output_padding=[1])),
    "batch norm": (9, lambda n, x: n.batch_norm(x)),
    "instance norm": (9, lambda n, x: n.op("InstanceNormalization", x, n.weight(6), n.weight(6))),
    "group norm": (
        21,
        lambda n, x: n.op("GroupNormalization", x, n.weight(6), n.weight(6), num_groups=3, shapes=n.shapes[x]),
    ),
    "group norm as exported": (9, group_norm_as_exported),
    "layer norm": (17, layer_norm),
    "layer norm as exported": (11, layer_norm_as_exported),
    "slice": (9, lambda n, x: n.listed("Slice", x, {"starts": [1], "ends": [-2], "axes": [2]})),
    "flip": (11, lambda n, x: n.listed("Slice", x, {"starts": [-1], "ends": [-99], "axes": [-2], "steps": [-1]})),
    "split": (11, lambda n, x: n.op("Mul", *n.listed("Split", x, {"split": [3, 3]}, outputs=2, axis=-2))),
    "concat": (11, lambda n, x: n.op("Concat", x, n.op("Neg", x), axis=-1)),
    "pad": (9, lambda n, x: n.listed("Pad", x, {"pads": [0, 0, 2, 0, 0, 1]}, mode="reflect")),
    "pad by axes": (18, lambda n, x: n.op("Pad", x, n.ints([2, 1]), n.constant(3), n.ints([-1]))),
    "reduction": (11, lambda n, x: n.op("Sub", x, n.listed("ReduceMax", x, {"axes": [-1]}))),
    "softmax": (9, lambda n, x: n.op("Softmax", x)),
    "upsample": (9, lambda n, x: n.op("Resize" if n.opset > 9 else "Upsample", x, *scales(n), mode="linear")),
    "resize by axes": (18, lambda n, x: n.op("Resize", x, "", n.constant([2.0]), axes=[2])),
    "resize to another tensor's shape": (13, resize_like),
    "tile": (9, lambda n, x: n.op("Tile", x, n.ints([1, 2, 2]))),
    "expand": (9, lambda n, x: n.op("Expand", n.op("GlobalMaxPool", x), n.ints([1, 1, 7]))),
    "fill": (9, filled),
    "quantizers": (10, lambda n, x: n.qdq(x)),
}


def scales(n):
    return [n.constant([])] * (n.opset > 10) + [n.constant([1, 1, 2])]


@pytest.mark.parametrize("newest", [False, True], ids=["oldest opset", "opset 23"])
@pytest.mark.parametrize("name", HANDLED)
def test_a_region_is_lifted_once_around(name, newest):
    oldest, middle = HANDLED[name]
    after = oracle.checked(*between_convolutions(23 if newest else oldest, middle), PASS)
    assert {len(shape) for shape in oracle.weight_shapes(after)} == {4}
    assert (oracle.counts(after)["Unsqueeze"], oracle.counts(after)["Squeeze"]) == (1, 1)


@pytest.mark.parametrize(
    "middle",
    [
        lambda n, x: n.op("CumSum", x, n.ints(-1)),
        lambda n, x: n.op("MaxPool", x, outputs=2, kernel_shape=[2])[0],
        lambda n, x: n.op("MatMul", n.weight(7, 6), x),
    ],
)
def test_an_operator_without_a_handler_is_a_border(middle):
    after = oracle.checked(*between_convolutions(17, middle), PASS)
    assert (oracle.counts(after)["Unsqueeze"], oracle.counts(after)["Squeeze"]) == (2, 2)


def test_attention_is_left_alone():
    def attention(n, x):
        scores = n.op("Mul", n.op("MatMul", n.op("Transpose", x, perm=[0, 2, 1]), x), n.constant(0.4))
        return n.op("MatMul", x, n.op("Softmax", scores))

    net, y = between_convolutions(17, attention)
    block = ("MatMul", "Mul", "Softmax")
    assert oracle.nodes(oracle.checked(net, y, PASS), *block) == oracle.nodes(net.model(y), *block)


@pytest.mark.parametrize("opset", [11, 13])
def test_a_reshape_that_is_there_takes_over_the_border(opset):
    net = Net(opset)
    y = net.same(net.listed("Unsqueeze", net.input(2, (20, 23)), {"axes": [1]}), 4)
    after = oracle.checked(net, net.op("Flatten", y), PASS)
    assert [node.op_type for node in after.graph.node] == ["Unsqueeze", "Conv", "Flatten"]


def test_a_reduction_that_drops_its_axis_ends_the_region_without_a_reshape():
    net = Net(17)
    after = oracle.checked(net, net.op("ReduceMean", net.same(net.input(2, 3, 9), 4), axes=[-1], keepdims=0), PASS)
    assert [node.op_type for node in after.graph.node] == ["Unsqueeze", "Conv", "ReduceMean"]


def test_the_length_goes_on_the_height():
    net = Net()
    assert oracle.weight_shapes(oracle.checked(net, net.conv(net.input(2, 3, 9), 4, 5), PASS)) == [(4, 3, 5, 1)]


def ranks_read(model, *ops):
    graph = load(model).graph
    return [graph.info(node.inputs[0]).rank for node in graph.nodes if node.op in ops]


@pytest.mark.parametrize("opset", [17, 20])
def test_alternatives_stop_short_of_reductions_and_transposes(opset):
    net, y = between_convolutions(opset, layer_norm)
    before = net.model(net.op("Flatten", net.op("GlobalAveragePool", net.op("Relu", y))))
    found = {}
    for params, after in oracle.every_candidate(before, PASS):
        oracle.assert_equivalent(before, after, net.feeds())
        assert ranks_read(after, "Conv", "Relu") == [4, 4, 4]
        found[params.get("without")] = ranks_read(after, "Transpose", "LayerNormalization", "GlobalAveragePool")
    assert list(found.items()) == [
        (None, [4, 4, 4, 4]),
        ("reductions", [4, 4, 4, 3]),
        ("transposes", [3, 3, 3, 4]),
        ("reductions and transposes", [3, 3, 3, 3]),
    ]


@pytest.mark.parametrize("name", HANDLED)
def test_every_alternative_is_equivalent(name):
    def middle(n, x):
        gated = n.op("Mul", x, n.op("GlobalAveragePool", x))
        return HANDLED[name][1](n, n.op("Add", layer_norm(n, gated), x))

    net, y = between_convolutions(21, middle)
    results = list(oracle.every_candidate(net.model(y), PASS))
    assert len(results) > 1
    for _, after in results:
        oracle.assert_equivalent(net.model(y), after, net.feeds())


def test_a_region_with_nothing_that_it_slows_has_one_candidate():
    net, y = between_convolutions(17, lambda n, x: n.op("Relu", x))
    assert [params for params, _ in oracle.every_candidate(net.model(y), PASS)] == [{}]


def test_weights_that_are_listed_as_inputs_are_reshaped_only_on_request():
    text = """(float[8,64,4096] x, float[64,64,3] w) => (float[8,64,4092] y) {
        a = Conv(x, w)  s = Sigmoid(a)  b = Mul(a, s)  y = Conv(b, w)
    }"""
    model = parsed(text, w=(64, 64, 3))

    def codes(**settings):
        return {remark.code for remark in rewriter.optimize(model, passes=[PASS], **settings).report.remarks}

    assert codes() == {"worth-tuning"}
    assert codes(constant_weights=True) == {"pays"}
    assert codes(force=True) == {"forced"}
    assert codes(force=True, tensorrt_version="8.5") == codes(target="orin-dla") == {"weights-not-constant"}
