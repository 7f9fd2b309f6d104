"""push-transposes and pointwise-to-matmul: what a layout is carried through, and which Transposes are left."""

import math
import random

import oracle
import pytest
from nets import FP16, FP32, Net
from onnx import TensorProto
from onnx_text import parsed

import rewriter
from rewriter.graph.load import load

PUSH, POINTWISE = "push-transposes", "pointwise-to-matmul"
RELAYOUTS = ("Transpose", "Reshape", "Squeeze", "Unsqueeze")


def last(n, x):
    return n.op("Transpose", x, perm=[0, *range(2, len(n.shape(x))), 1])


def first(n, x):
    rank = len(n.shape(x))
    return n.op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])


def ops(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def as_from_tensorflow(opset, middle, **settings):
    net = Net(opset, **settings)
    x = last(net, net.same(net.input((2, 3), 4, (7, 9), 5), 6))
    return net, net.same(first(net, middle(net, x)), 3)


def resize(n, x, **attributes):
    roi = [n.constant([])] if n.opset > 10 else []
    return n.op("Resize" if n.opset > 9 else "Upsample", x, *roi, n.constant([1, 2, 3, 1]), **attributes)


def resize_like(n, x):
    cut = n.listed("Slice", x, {"starts": [2], "ends": [99], "axes": [2]})
    return n.op("Add", x, n.op("Resize", cut, "", "", n.op("Shape", x), shapes=n.shapes[x]))


def arg_max(n, x):
    return n.op("Add", x, n.op("Cast", n.op("ArgMax", x, axis=3), to=FP32))


# For each: the oldest opset, and how to add it to a tensor of [N, H, 5, 6].
HANDLED = {
    "activation": (9, lambda n, x: n.op("LeakyRelu", x)),
    "cast": (9, lambda n, x: n.op("Cast", n.op("Cast", x, to=TensorProto.DOUBLE), to=FP32)),
    "clip": (11, lambda n, x: n.op("Clip", x, "", n.constant(0.5))),
    "bias": (9, lambda n, x: n.op("Add", x, n.weight(6))),
    "constant of two axes": (9, lambda n, x: n.op("Sub", n.weight(5, 6), x)),
    "prelu": (9, lambda n, x: n.op("PRelu", x, n.weight(1, 1, 6))),
    "residual": (9, lambda n, x: n.op("Add", x, last(n, n.same(first(n, x), 6)))),
    "where": (9, lambda n, x: n.op("Where", n.op("Less", x, n.constant(0)), n.op("Tanh", x), x)),
    "batch norm": (9, lambda n, x: last(n, n.batch_norm(first(n, x)))),
    "slice": (9, lambda n, x: n.listed("Slice", x, {"starts": [1], "ends": [-2], "axes": [1]})),
    "slice without axes": (9, lambda n, x: n.listed("Slice", x, {"starts": [0, 1, 2], "ends": [9, 5, 4]})),
    "flip": (11, lambda n, x: n.listed("Slice", x, {"starts": [-1], "ends": [-99], "axes": [-1], "steps": [-1]})),
    "split": (11, lambda n, x: n.op("Mul", *n.listed("Split", x, {"split": [3, 3]}, outputs=2, axis=-1))),
    "concat": (9, lambda n, x: n.op("Concat", x, n.op("Neg", x), axis=3)),
    "gather": (9, lambda n, x: n.op("Gather", x, n.ints([2, 1, 0]), axis=3)),
    "tile": (9, lambda n, x: n.op("Tile", x, n.ints([1, 1, 2, 3]))),
    "pad": (9, lambda n, x: n.listed("Pad", x, {"pads": [0, 1, 2, 0, 0, 3, 1, 0]}, mode="reflect")),
    "pad by axes": (18, lambda n, x: n.op("Pad", x, n.ints([2, 1]), n.constant(3), n.ints([-1]))),
    "reduction": (11, lambda n, x: n.op("Sub", x, n.listed("ReduceMax", x, {"axes": [1, -2]}))),
    "arg max": (9, arg_max),
    "softmax": (13, lambda n, x: n.op("Softmax", x)),
    "flattening softmax": (9, lambda n, x: n.op("Softmax", x, axis=1)),
    "resize": (9, resize),
    "linear resize": (11, lambda n, x: resize(n, x, mode="linear")),
    "resize by axes": (18, lambda n, x: n.op("Resize", x, "", n.constant([2.0]), axes=[1])),
    "resize to another tensor's shape": (13, resize_like),
    "quantizers": (10, lambda n, x: n.qdq(x)),
}


@pytest.mark.parametrize("newest", [False, True], ids=["oldest opset", "opset 22"])
@pytest.mark.parametrize("name", HANDLED)
def test_transposes_cancel_across(name, newest):
    oldest, middle = HANDLED[name]
    after = oracle.checked(*as_from_tensorflow(22 if newest else oldest, middle), PUSH)
    assert not oracle.nodes(after, *RELAYOUTS)


@pytest.mark.parametrize(
    ("opset", "middle"),
    [
        (17, lambda n, x: n.op("LayerNormalization", x, n.weight(6))),
        (17, lambda n, x: n.op("MatMul", x, n.weight(6, 6))),
        (17, lambda n, x: n.op("CumSum", x, n.ints(-1))),
        (11, lambda n, x: n.op("Softmax", x, axis=3)),
        (13, lambda n, x: n.op("Resize", x, "", n.constant([1, 1, 1, 2]))),
    ],
)
def test_an_operator_that_needs_its_layout_keeps_its_transposes(opset, middle):
    net, y = as_from_tensorflow(opset, lambda n, x: middle(n, n.op("Relu", x)))
    assert oracle.forced(net.model(y), PUSH) == net.model(y)


@pytest.mark.parametrize("storage", ["constant", "subgraph"])
def test_half_precision_constants_follow_however_they_are_stored(storage):
    net, y = as_from_tensorflow(13, HANDLED["constant of two axes"][1], dtype=FP16, storage=storage)
    assert ops(oracle.checked(net, y, PUSH)).count("Transpose") == (4 if storage == "subgraph" else 0)


def test_a_reduction_that_drops_its_axes_swallows_the_transpose():
    net = Net(13)
    y = net.op("ReduceMax", last(net, net.input(2, 3, (4, 6), 5)), axes=[1, 2], keepdims=0)
    assert ops(oracle.checked(net, y, PUSH)) == ["ReduceMax"]


def test_batch_norm_between_transposes_becomes_a_scale_and_a_shift():
    net = Net()
    y = last(net, net.batch_norm(first(net, net.input(2, (5, 7), 4))))
    assert ops(oracle.checked(net, y, PUSH)) == ["Mul", "Add"]


def test_conv1d_from_tensorflow_stays_in_four_axes():
    net = Net(13)
    x = net.input((2, 3), (9, 12), 4)
    for _ in range(3):
        y = net.conv(first(net, net.listed("Unsqueeze", x, {"axes": [1]})), 4, [1, 3])
        x = net.op("Relu", net.op("Add", net.listed("Squeeze", last(net, y), {"axes": [1]}), net.weight(4)))
    kept = ops(oracle.checked(net, x, PUSH))
    assert kept[2:9] == ["Conv", "Add", "Relu", "Conv", "Add", "Relu", "Conv"]
    assert kept.count("Transpose") == 2


def test_reshapes_that_stand_for_transposes_cancel():
    net = Net(13)
    x = net.op("Reshape", net.same(net.input((2, 3), 4, 5, 6), 1), net.ints([-1, 5, 6, 1]))
    y = net.same(net.op("Reshape", net.op("Relu", x), net.ints([-1, 1, 5, 6])), 2)
    assert ops(oracle.checked(net, y, PUSH)) == ["Conv", "Relu", "Conv"]


def test_equal_transposes_are_shared_and_successive_ones_merge():
    net = Net()
    x = net.input(2, 3, 4, 5)
    outputs = [net.same(last(net, last(net, x)), 2), net.same(net.op("Transpose", x, perm=[0, 3, 1, 2]), 2)]
    assert ops(oracle.checked(net, outputs, PUSH)) == ["Transpose", "Conv", "Conv"]


def test_the_transpose_that_is_left_moves_the_thinnest_tensor():
    net = Net()
    x = net.listed("Slice", last(net, net.input(2, 8, 5)), {"starts": [0], "ends": [2], "axes": [2]})
    y = net.op("Tile", x, net.ints([1, 3, 1]))
    assert ops(oracle.checked(net, y, PUSH)) == ["Slice", "Transpose", "Tile"]


def test_a_subgraph_still_reads_its_tensor():
    net = Net()
    x = net.op("Relu", last(net, net.same(net.input(2, 3, 5, 4), 6)))
    then, otherwise = net.body("t"), net.body("e")
    branches = {"then_branch": then.graph(then.op("Neg", x)), "else_branch": otherwise.graph(otherwise.op("Abs", x))}
    chosen = net.op("If", net.input(dtype=TensorProto.BOOL), shapes=net.shapes[x], **branches)
    assert ops(oracle.checked(net, [chosen, net.same(first(net, x), 2)], PUSH)).count("Transpose") == 1


def test_quantizers_stay_beside_their_layers():
    net = Net(13)
    x = net.qdq(net.op("Tile", first(net, net.qdq(net.input(2, 5, 4, 3))), net.ints([1, 1, 1, 1])))
    y = net.listed("ReduceMax", last(net, net.qdq(net.same(x, 6))), {"axes": [1, 2]}, keepdims=0)
    pair = ["QuantizeLinear", "DequantizeLinear"]
    assert ops(oracle.checked(net, y, PUSH)) == [*pair, "Transpose", "Tile", *pair, "Conv", *pair, "ReduceMax"]


@pytest.mark.parametrize("quantized", [False, True])
def test_a_quantized_layer_keeps_its_residual_add(quantized):
    net = Net(13)
    x = net.input(2, 3, 5, 4)
    total = net.op("Add", net.same(net.qdq(x) if quantized else x, 3), first(net, net.input(2, 5, 4, 3)))
    after = oracle.forced(net.model(last(net, net.qdq(net.op("Relu", total)))), PUSH)
    assert ops(after).count("Transpose") == (2 if quantized else 1)


def test_an_empty_batch_still_runs():
    net = Net(13)
    x = net.listed("Unsqueeze", first(net, net.op("Relu", last(net, net.input((2, 0), 3, (4, 5))))), {"axes": [2]})
    after = oracle.forced(net.model(net.op("CumSum", x, net.ints(1))), PUSH)
    assert "Transpose" not in ops(after)
    assert [outputs[0].shape for outputs in oracle.run(after, net.feeds())] == [(2, 3, 1, 4), (0, 3, 1, 5)]


def test_a_region_that_nothing_reads_is_refused():
    net = Net()
    x = net.input(2, 3, 4)
    first(net, last(net, x))
    assert oracle.refusals(net.model(net.op("Tanh", x)), PUSH) == {"unused"}


def test_attention_keeps_its_transposes():
    net = Net()
    q, k = net.op("Split", net.op("Transpose", net.input(2, 5, 3, 8), perm=[0, 2, 1, 3]), outputs=2, axis=3)
    model = net.model(net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2])))
    assert oracle.forced(model, PUSH) == model


def conformer(net, x, **attributes):
    hidden = net.conv(first(net, net.op("LayerNormalization", x, net.weight(6))), 12, 1, **attributes)
    value, gate = net.listed("Split", hidden, {"split": [6, 6]}, outputs=2, axis=1)
    mixed = net.same(net.op("Mul", value, net.op("Sigmoid", gate)), 6, 5, group=6)
    return net.op("Add", x, last(net, net.conv(net.op("Mul", mixed, net.op("Sigmoid", mixed)), 6, 1, bias=False)))


@pytest.mark.parametrize("positions", [[(9, 12)], [(4, 6), (5, 3)]], ids=["1D", "2D"])
def test_only_the_depthwise_convolution_is_transposed(positions):
    net = Net(17)
    after = oracle.checked(net, conformer(net, net.input((2, 3), *positions, 6)), POINTWISE, PUSH)
    expected = "LayerNormalization MatMul Add Split Sigmoid Mul Transpose Conv Transpose Sigmoid Mul MatMul Add"
    assert ops(after) == expected.split()


def test_the_activation_may_also_stay_with_the_depthwise_convolution():
    net = Net(17)
    before = net.model(conformer(net, net.input(2, 9, 6)))
    near = [after for params, after in oracle.every_candidate(before, POINTWISE) if params["reach"] == "near"]
    assert [ops(after)[-6:] for after in near] == [["Conv", "Sigmoid", "Mul", "Transpose", "MatMul", "Add"]]
    oracle.assert_equivalent(before, near[0], net.feeds())


@pytest.mark.parametrize(
    ("outputs", "attributes"), [(4, {"strides": [2]}), (4, {"pads": [1, 0]}), (4, {"group": 2}), (8, {})]
)
def test_no_matmul_where_it_is_not_the_same_or_transposes_more(outputs, attributes):
    net = Net()
    model = net.model(net.conv(first(net, net.input(2, 9, 4)), outputs, 1, **attributes))
    assert oracle.forced(model, POINTWISE) == model


def test_weights_that_are_quantized_or_not_constant_are_refused():
    net = Net()
    x = first(net, net.input(2, 9, 4))
    weights = {"quantization-would-change": net.quantized_weight((3, 4, 1)), "weights-not-constant": net.input(3, 4, 1)}
    layers = [last(net, net.op("Conv", x, each)) for each in weights.values()]
    assert oracle.refusals(net.model(*layers), POINTWISE) == set(weights)


def grown(rng):
    """Random relayouts and operators, which branch and join, on tensors that often have axes of size 1."""
    net = Net(rng.choice([11, 13, 17, 18, 21]), seed=rng.randrange(99))
    dims = [rng.choice([1, 1, 3, 3, 4, (2 + axis, 4 + axis)]) for axis in range(rng.choice([3, 4]))]
    tensors = [net.input(*dims)]
    for _ in range(rng.randrange(4, 18)):
        x = rng.choice(tensors[-3:])
        tensors.append(step(rng, net, x, tensors) or net.op("Tanh", x))
    read = {name for node in net.nodes for name in node.input}
    return net, [name for name in tensors[1:] if name not in read or rng.random() < 0.1]


def step(rng, net, x, tensors):
    small, large = net.shapes[x]
    rank = len(small)
    axis, fixed = rng.randrange(rank), [a if a == b else None for a, b in zip(small, large, strict=True)]
    units = [i for i in range(rank) if fixed[i] == 1]
    peer = rng.choice([name for name in tensors if net.shapes[name] == net.shapes[x]])
    match rng.randrange(17):
        case 0 | 1:
            return net.op("Transpose", x, perm=rng.sample(range(rank), rank))
        case 2 | 3:
            return rng.choice([first, last])(net, x)
        case 4 if rank < 5:
            return net.listed("Unsqueeze", x, {"axes": [axis]})
        case 5 if units and rank > 2:
            return net.listed("Squeeze", x, {"axes": [rng.choice(units)]})
        case 6:
            return net.op("Add", x, peer)
        case 7:
            return net.op("Concat", x, peer, axis=axis - rank)
        case 8:
            return net.op("Mul", x, net.weight(*(rng.choice([1, size or 1]) for size in fixed[axis:])))
        case 9:
            return net.listed("Pad", x, {"pads": [rng.choice([0, 0, 1]) for _ in range(2 * rank)]})
        case 10 if small[axis] > 2:
            return net.listed("Slice", x, {"starts": [1], "ends": [2**63 - 1], "axes": [axis]})
        case 11:
            return net.listed("ReduceMax", x, {"axes": [axis]}, keepdims=int(rank < 3 or rng.random() < 0.5))
        case 12:
            return net.op("Sub", x, net.listed("ReduceMean", x, {"axes": [0]}, keepdims=0))
        case 13:
            return net.op("Softmax", x, axis=axis)
        case 14 if fixed[1] and rank > 2:
            return net.conv(x, rng.choice([2, 3]), 1)
        case 15 if fixed[1]:
            return net.batch_norm(x)
        case 16:
            return net.op("Reshape", net.op("Neg", x), net.op("Shape", peer), shapes=net.shapes[x])
    return None


def transposed_elements(model):
    graph, total = load(model).graph, 0
    for node in graph.nodes:
        if node.op == "Transpose":
            shape = graph.info(node.inputs[0]).shape
            order = [axis for axis in node.attribute("perm") if shape[axis] != 1]
            total += 0 if order == sorted(order) else math.prod(shape)
    return total


def trial(seed):
    net, outputs = grown(random.Random(seed))
    before = net.model(*outputs)
    after = oracle.forced(before, POINTWISE, PUSH)
    oracle.assert_equivalent(before, after, net.feeds())
    assert oracle.forced(after, POINTWISE, PUSH) == after, "a second run changes the model"
    assert net.dynamic or transposed_elements(after) <= transposed_elements(before)
    return after != before


@pytest.mark.parametrize("batch", range(6))
def test_random_graphs_stay_equivalent_and_transpose_no_more(batch):
    assert sum(trial(seed) for seed in range(40 * batch, 40 * batch + 40)) > 15


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx", "orin-dla"])
def test_transposes_that_can_cancel_are_not_moved_past_pointwise_layers(target):
    text = """(float[2,24,48,40] x) => (float[2,24,48,40] y) { c = Conv(x, u)  t = Transpose<perm=[0,2,3,1]>(c)
        a = Elu(t)  b = Transpose<perm=[0,3,1,2]>(a)  y = Conv(b, v) }"""
    model = parsed(text, u=(24, 24, 1, 1), v=(24, 24, 1, 1))
    result = rewriter.optimize(model, target=target, passes=["pointwise-to-matmul", "push-transposes"])
    assert [node.op_type for node in result.model.graph.node] == ["Conv", "Elu", "Conv"]
