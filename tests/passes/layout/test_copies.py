"""pads-to-concat and nest-concats."""

import pytest
from nets import Net
from oracle import checked, counts, forced, nodes
from seeded import each_is_exact, each_seed, is_refused, size, start


def pad(net, x, amounts, mode):
    return net.listed("Pad", x, {"pads": amounts}, mode=mode)


@each_seed
def test_a_pad_that_copies_becomes_slices_and_concats(seed):
    rng, net = start(seed, (10, 11, 13, 18, 19, 21))
    axes = rng.randint(1, 3)
    x = net.input(size(rng, 1, 2), 3, *(size(rng, 4, 6) for _ in range(axes)))
    before, after = ([rng.randint(0, 3) for _ in range(axes)] for _ in "ab")
    after[-1] = after[-1] or 1
    mode = rng.choice(["reflect", "edge", "wrap"][: 3 if net.opset >= 19 else 2])
    found = counts(each_is_exact(net, pad(net, x, [0, 0, *before, 0, 0, *after], mode), "pads-to-concat"))
    assert found["Pad"] == 0 and found["Concat"] == sum(map(any, zip(before, after, strict=True)))


def test_a_convolution_behind_the_concat_still_reads_dequantized_data():
    net = Net()
    x = pad(net, net.qdq(net.input(1, 4, (6, 8), 6)), [0, 0, 1, 1] * 2, "reflect")
    after = checked(net, net.op("Conv", x, net.quantized_weight((4, 4, 3, 3))), "pads-to-concat")
    makers = {name: node.op_type for node in nodes(after) for name in node.output}
    assert [makers[name] for name in nodes(after, "Conv")[0].input] == ["DequantizeLinear"] * 2


@pytest.mark.parametrize(
    ("amounts", "code"),
    [
        ([0, 1, 0, 0, 0, 1], "not-spatial-padding"),
        ([0, 0, -1, 0, 0, 2], "not-spatial-padding"),
        ([0, 0, 9, 0, 0, 9], "too-large"),
    ],
)
def test_other_pads_are_refused(amounts, code):
    net = Net()
    assert is_refused(net, pad(net, net.input(1, 4, 20), amounts, "edge"), "pads-to-concat", code)


@each_seed
def test_each_concat_of_a_dense_block_joins_two_tensors(seed):
    rng, net = start(seed)
    parts = [net.input(size(rng, 1, 2), 4, *(size(rng, 3, 5) for _ in range(rng.randint(1, 2))))]
    joined, is_newest_first, is_quantized = parts[0], rng.random() < 0.5, rng.random() < 0.3
    for _ in range(rng.randint(3, 5)):
        parts.append(net.op("Relu", net.same(net.qdq(joined) if is_quantized else joined, rng.randint(1, 4))))
        joined = net.op(
            "Concat", *(parts[::-1] if is_newest_first else parts), axis=rng.choice([1, 1 - len(net.shape(joined))])
        )
    after = each_is_exact(net, joined, "nest-concats")
    assert {len(node.input) for node in nodes(after, "Concat")} == {2}
    assert counts(after) == counts(net.model(joined))


def test_concats_of_another_order_or_axis_are_left():
    net = Net()
    a, b, c = (net.input(1, 4, 5) for _ in "abc")
    others = net.op("Concat", b, a, c, axis=1), net.op("Concat", a, b, c, axis=2)
    model = net.model(net.op("Concat", a, b, axis=1), *others)
    assert forced(model, "nest-concats") == model
