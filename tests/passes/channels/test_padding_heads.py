"""pad-channels through attention."""

import pytest
from nets import Net
from oracle import checked, counts, nodes, stored
from seeded import each_is_exact, each_seed, size, start

import rewriter


def reshaped(net, x, *rest):
    """Keeps the batch and the tokens."""
    return net.op("Reshape", x, net.ints([0, 0, *rest]), shapes=[(*shape[:2], *rest) for shape in net.shapes[x]])


def projections(net, x, form, heads, head):
    if form == "apart":
        parts = [reshaped(net, net.linear(x, heads * head), heads, head) for _ in "qkv"]
        return [net.op("Transpose", part, perm=[0, 2, 1, 3]) for part in parts]
    joint = net.op("Transpose", reshaped(net, net.linear(x, 3 * heads * head), 3, heads, head), perm=[2, 0, 3, 1, 4])
    if form == "gathered":
        return [net.op("Gather", joint, net.ints(index)) for index in range(3)]
    parts = net.listed("Split", joint, {"split": [1, 1, 1]}, outputs=3)
    return [net.listed("Squeeze", part, {"axes": [0]}) for part in parts]


def attention(net, x, form, heads, head, adapt=lambda net, x: x):
    query, key, value = projections(net, x, form, heads, head)
    query, key = adapt(net, query), net.op("Transpose", adapt(net, key), perm=[0, 1, 3, 2])
    shares = net.op("Softmax", net.op("Mul", net.op("MatMul", query, key), net.constant(head**-0.5)), axis=3)
    mixed = net.op("Transpose", net.op("MatMul", shares, value), perm=[0, 2, 1, 3])
    return net.linear(reshaped(net, mixed, heads * head), net.shape(x)[-1])


def widths(model):
    arrays = stored(model)
    return [arrays[node.input[1]].shape for node in nodes(model, "MatMul") if node.input[1] in arrays]


@each_seed
def test_each_head_grows_and_no_node_is_added(seed):
    rng, net = start(seed)
    form, heads, head = rng.choice(["apart", "gathered", "split"]), rng.randint(2, 3), rng.choice([3, 4, 6, 12])
    y = attention(net, net.input(size(rng, 1, 2), size(rng, 3, 5), 8), form, heads, head)
    after, padded = each_is_exact(net, y, "pad-channels"), heads * (16 if head > 8 else 8)
    assert widths(after) == [*([(8, padded)] * 3 if form == "apart" else [(8, 3 * padded)]), (padded, 8)]
    assert {**counts(after), "Constant": 0} == {**counts(net.model(y)), "Constant": 0}


@pytest.mark.parametrize("form", ["apart", "gathered"])
@pytest.mark.parametrize("op", ["Sigmoid", "Softmax"])
def test_queries_and_keys_that_lose_their_zeros_are_cut_back(form, op):
    net = Net()
    checked(net, attention(net, net.input(2, 5, 8), form, 2, 6, lambda net, x: net.op(op, x)), "pad-channels")


@pytest.mark.parametrize(("head", "padded"), [(36, 40), (40, 40)])
def test_unaligned_heads_are_padded_by_default(head, padded):
    net = Net()
    model = net.model(attention(net, net.input(32, 256, 144), "apart", 4, head))
    assert widths(rewriter.optimize(model, verify=False).model) == [(144, 4 * padded)] * 3 + [(4 * padded, 144)]
