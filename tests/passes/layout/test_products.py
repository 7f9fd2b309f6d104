"""flatten-products and matmul-to-conv."""

import onnx
import pytest
from nets import Net
from oracle import checked, counts, forced, nodes
from seeded import each_is_exact, each_seed, is_refused, size, start


def layer_norm(net, x):
    return net.op("LayerNormalization", x, net.weight(net.shape(x)[-1]), net.weight(net.shape(x)[-1]))


def row_step(rng, net, x, kinds):
    kind, width, rank = rng.choice(kinds), net.shape(x)[-1], len(net.shape(x))
    last = rng.choice([-1, rank - 1])
    if kind == "norm" and net.opset >= 17:
        return layer_norm(net, x)
    if kind == "scale":
        return net.op("Mul", x, net.weight(*[1] * rng.randrange(rank), width))
    if kind == "gate":
        return net.op("Mul", x, net.op("Sigmoid", net.linear(x, width)))
    if kind == "softmax":
        return net.op("Softmax", x, axis=last)
    if kind == "centre":
        return net.op("Sub", x, net.listed("ReduceMean", x, {"axes": [last]}))
    if kind == "parts":
        return net.op("Concat", x, net.listed("Slice", x, {"starts": [1], "ends": [3], "axes": [last]}), axis=last)
    return net.op(rng.choice(["Relu", "Erf", "Tanh"]), x)


def ranks_of_products(model):
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*inferred.input, *inferred.value_info)}
    return {ranks[node.input[0]] for node in nodes(model, "MatMul")}


@each_seed
def test_a_run_of_row_operators_is_flattened_as_a_whole(seed):
    rng, net = start(seed)
    x = net.input(size(rng, 1, 3), *(size(rng, 2, 4) for _ in range(rng.randint(2, 3))), 6)
    hidden = net.linear(x, 8)
    for _ in range(rng.randint(1, 4)):
        hidden = row_step(rng, net, hidden, ["norm", "scale", "gate", "softmax", "centre", "parts", "unary"])
    y = net.op("Add", net.linear(hidden, 6, rng.random() < 0.5), x)
    outputs = [y, hidden] if rng.random() < 0.3 else [y]
    after = each_is_exact(net, outputs, "flatten-products")
    assert counts(after)["Reshape"] == 1 + len(outputs)
    assert net.dynamic or ranks_of_products(after) == {3}


def test_a_flattened_product_stays_between_its_quantizers():
    net = Net()
    product = net.op("MatMul", net.qdq(net.input((1, 2), 4, 5, 6)), net.quantized_weight((6, 8), axis=1))
    after = checked(net, net.op("MatMul", net.qdq(product), net.quantized_weight((8, 6))), "flatten-products")
    makers = {name: node.op_type for node in nodes(after) for name in node.output}
    assert {makers[name] for node in nodes(after, "MatMul") for name in node.input} == {"DequantizeLinear"}


def test_a_softmax_across_rows_ends_the_run():
    net = Net()
    y = net.linear(net.op("Softmax", net.linear(net.input(2, 3, 4, 6), 8), axis=1), 6)
    assert counts(checked(net, y, "flatten-products"))["Reshape"] == 4


def test_a_product_of_two_activations_is_not_flattened():
    net = Net()
    model = net.model(net.op("MatMul", net.input(2, 3, 4, 6), net.input(2, 3, 6, 4)))
    assert forced(model, "flatten-products") == model


@each_seed
def test_products_on_a_transposed_map_become_convolutions(seed):
    rng, net = start(seed)
    axes = rng.randint(1, 3)
    x = net.op(
        "Transpose",
        net.input(size(rng, 1, 2), 6, *(size(rng, 2, 4) for _ in range(axes))),
        perm=[0, *range(2, axes + 2), 1],
    )
    hidden = net.linear(x, 8)
    for _ in range(rng.randint(0, 3)):
        hidden = row_step(rng, net, hidden, ["scale", "gate", "unary"])
    rows = net.linear(hidden, 5, rng.random() < 0.5)
    ends = rng.choice([["map"], ["rows"], ["map", "rows"]])
    outputs = [
        rows if end == "rows" else net.op("Transpose", rows, perm=[0, axes + 1, *range(1, axes + 1)]) for end in ends
    ]
    after = counts(each_is_exact(net, outputs, "matmul-to-conv"))
    assert (after["MatMul"], after["Transpose"]) == (0, int("rows" in ends))


def to_map(net, tokens):
    turned, (small, large) = net.op("Transpose", tokens, perm=[0, 2, 1]), (shape[0] for shape in net.shapes[tokens])
    width = net.shape(tokens)[-1]
    return net.op("Reshape", turned, net.ints([0, width, 3, 4]), shapes=[(small, width, 3, 4), (large, width, 3, 4)])


@pytest.mark.parametrize("batch", [2, (1, 3)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_projection_of_tokens_merges_into_the_convolution_behind_it(batch, bias):
    net = Net()
    y = net.conv(to_map(net, net.linear(net.input(batch, 12, 6), 8, bias)), 4, 1)
    after = counts(each_is_exact(net, y, "matmul-to-conv"))
    assert (after["MatMul"], after["Conv"]) == (0, 1)


def test_a_bias_is_not_merged_into_a_convolution_that_pads():
    net = Net()
    y = net.same(to_map(net, net.linear(net.input(2, 12, 6), 8)), 4)
    assert counts(each_is_exact(net, y, "matmul-to-conv"))["Conv"] == 2


def test_a_quantized_product_stays_a_product():
    net = Net()
    y = to_map(net, net.op("MatMul", net.qdq(net.input(2, 12, 6)), net.quantized_weight((6, 8))))
    assert is_refused(net, y, "matmul-to-conv", "quantization-would-change")
