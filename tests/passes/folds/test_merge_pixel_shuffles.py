"""merge-pixel-shuffles: every spelling and every candidate against ONNX Runtime."""

import itertools

import oracle
import pytest
from folding import SEEDS, activation, candidates, chosen, copies
from hypothesis import given
from nets import Net
from onnx import TensorProto
from random_graphs import random_net, random_window

import rewriter

NAME = "merge-pixel-shuffles"
END = 2**63 - 1
FOCUS = [(0, 0), (1, 0), (0, 1), (1, 1)]


def by_reshapes(net, x, split, order, joined):
    return net.op("Reshape", net.op("Transpose", net.op("Reshape", x, net.ints(split)), perm=order), net.ints(joined))


def depth_to_space(net, x, size, spelling):
    _, channels, height, width = net.shape(x)
    channels //= size * size
    if spelling in ("DCR", "CRD"):
        return net.op("DepthToSpace", x, blocksize=size, **({"mode": spelling} if net.opset >= 11 else {}))
    split = [-1, channels, size, size, height, width]
    return by_reshapes(net, x, split, [0, 1, 4, 2, 5, 3], [-1, channels, height * size, width * size])


def every(net, x, starts, size, axes, end=END):
    lists = (starts, [end] * len(axes), axes, [size] * len(axes))
    return net.op("Slice", x, *map(net.ints, lists))


def space_to_depth(net, x, size, spelling, positions=None):
    _, channels, height, width = net.shape(x)
    positions = positions or list(itertools.product(range(size), repeat=2))
    if spelling == "operator" or net.opset < 10:
        return net.op("SpaceToDepth", x, blocksize=size)
    if spelling == "slices":
        return net.op("Concat", *(every(net, x, starts, size, [2, 3]) for starts in positions), axis=1)
    if spelling == "nested":
        rows = [every(net, x, [start], size, [2]) for start in range(size)]
        return net.op("Concat", *(every(net, rows[i], [j], size, [-1]) for i, j in positions), axis=1)
    split = [-1, channels, height // size, size, width // size, size]
    return by_reshapes(net, x, split, [0, 1, 3, 5, 2, 4], [-1, channels * size * size, height // size, width // size])


def random_layer(rng, net, x, outputs):
    """Of any geometry that the input is large enough for."""
    while True:
        kernel, attributes, least = random_window(rng, 2, False)
        if all(length >= n for shape in net.shapes[x] for length, n in zip(shape[2:], least, strict=True)):
            return net.conv(x, outputs, kernel, rng.random() < 0.5, **attributes)


def lengths(rng, spelling, unit):
    """Dynamic where the spelling has no sizes in it."""
    dynamic = spelling != "reshapes" and rng.random() < 0.5
    return [(6 * unit, 7 * unit) if dynamic else rng.choice([5, 6]) * unit for _ in range(2)]


@given(SEEDS)
def test_depth_to_space_between_layers_of_any_geometry(rng):
    net, size, spelling = random_net(rng), rng.choice([2, 2, 3]), rng.choice(["DCR", "CRD", "reshapes"])
    y = net.input(rng.choice([2, (1, 3)]), 3, *lengths(rng, spelling, 1))
    y = activation(rng, net, random_layer(rng, net, y, 2 * size * size))
    y = activation(rng, net, depth_to_space(net, y, size, spelling))
    y = activation(rng, net, random_layer(rng, net, y, rng.choice([2, 9])))
    found = candidates(net, net.same(y, 3), NAME)
    assert found or net.dtype == TensorProto.BFLOAT16
    for params, after in found:
        assert params["form"] in ("thin", "folded") or not copies(after)


@given(SEEDS)
def test_space_to_depth_between_layers_of_any_geometry(rng):
    net, size = random_net(rng), rng.choice([2, 2, 3])
    spelling = rng.choice(["operator", "slices", "nested", "reshapes"])
    y = net.input(rng.choice([2, (1, 3)]), 3, *lengths(rng, spelling, size))
    y = activation(rng, net, net.same(y, 2, rng.choice([1, 3])))
    positions = rng.sample(list(itertools.product(range(size), repeat=2)), size * size)
    y = activation(rng, net, space_to_depth(net, y, size, spelling, positions))
    found = candidates(net, random_layer(rng, net, y, 4), NAME)
    assert "previous" in [params["form"] for params, _ in found]
    assert not any(copies(after) for _, after in found)


@pytest.mark.parametrize("spelling", ["slices", "nested"])
def test_a_focus_layer_becomes_one_strided_convolution(spelling):
    net = Net()
    y = net.same(space_to_depth(net, net.input(1, 3, 16, 16), 2, spelling, FOCUS), 32)
    (conv,) = chosen(net, y, NAME, form="next").graph.node
    geometry = [oracle.attribute(conv, name) for name in ("kernel_shape", "strides", "pads")]
    assert geometry == [[6, 6], [2, 2], [2, 2, 2, 2]]


@pytest.mark.parametrize(("positions", "end"), [([(0, 0), (1, 0), (0, 1), (0, 1)], END), (FOCUS, 14), (FOCUS[:2], END)])
def test_slices_that_miss_some_positions_are_no_shuffle(positions, end):
    net = Net()
    x = net.input(1, 3, 16, 16)
    y = net.op("Concat", *(every(net, x, starts, 2, [2, 3], end) for starts in positions), axis=1)
    assert not candidates(net, net.same(y, 8), NAME)


@given(SEEDS)
def test_reshapes_in_any_order_are_absorbed_rightly_or_not_at_all(rng):
    net = Net()
    order = [0, *rng.sample(range(1, 6), 5)]
    source, result = rng.sample([[1, 8, 2, 2], [1, 2, 4, 4], [1, 4, 2, 4]], 2)
    y = by_reshapes(net, net.input(*source), [1, 2, 2, 2, 2, 2], order, result)
    for _, after in candidates(net, net.same(y, 9), NAME):
        assert not copies(after)


def test_a_pixel_unshuffle_with_computed_sizes():
    net = Net()
    x = net.input(1, 3, (8, 10), (6, 12))
    halves = [net.op("Div", net.op("Gather", net.op("Shape", x), net.ints([axis])), net.ints([2])) for axis in (2, 3)]
    split = net.op("Concat", net.ints([1, 3]), halves[0], net.ints([2]), halves[1], net.ints([2]), axis=0)
    y = net.op("Reshape", x, split, shapes=[(1, 3, 4, 2, 3, 2), (1, 3, 5, 2, 6, 2)])
    y = net.op("Transpose", y, perm=[0, 1, 3, 5, 2, 4])
    y = net.op(
        "Reshape", y, net.op("Concat", net.ints([1, 12]), *halves, axis=0), shapes=[(1, 12, 4, 3), (1, 12, 5, 6)]
    )
    assert oracle.counts(chosen(net, net.same(y, 8), NAME, form="next")) == {"Conv": 1}


def test_a_pixel_shuffle_along_one_axis():
    net = Net()
    y = by_reshapes(net, net.same(net.input(2, 4, 7), 12, bias=False), [2, 4, 3, 7], [0, 1, 3, 2], [2, 4, 21])
    assert oracle.counts(chosen(net, y, NAME, form="previous")) == {"ConvTranspose": 1}


def test_quantized_neighbours_keep_their_quantizers():
    net = Net()
    y = net.qdq(space_to_depth(net, net.input(1, 3, 8, 8), 2, "slices"))
    y = net.op("Conv", y, net.quantized_weight((8, 12, 3, 3), axis=0))
    ((params, after),) = candidates(net, y, NAME)
    assert params == {"form": "next"}
    assert oracle.counts(after) == {"QuantizeLinear": 1, "DequantizeLinear": 2, "Conv": 1}


def test_a_shuffle_of_integers_is_refused():
    net = Net()
    y = net.op("DepthToSpace", net.input(1, 8, 4, 4, dtype=TensorProto.UINT8), blocksize=2)
    assert oracle.refusals(net.model(y), NAME) == {"not-float"}


def test_forcing_it_with_its_inverses_converges_and_stays():
    net = Net()
    y = net.same(space_to_depth(net, net.conv(net.input(1, 3, 16, 16), 4, 2, strides=[2, 2]), 2, "reshapes"), 16)
    y = net.conv(net.same(depth_to_space(net, y, 2, "CRD"), 4), 2, 2, transposed=True, strides=[2, 2])
    passes = (NAME, "fold-stride", "deconv-to-conv", "fold-outputs", "fold-width", "merge-chains")
    after = oracle.checked(net, y, *passes)
    assert not oracle.rewrite(after, *passes)[1].steps


@pytest.mark.parametrize("spelling", ["CRD", "reshapes"])
@pytest.mark.parametrize("target", ["orin-dla", "xavier-dla"])
def test_a_super_resolution_network_is_one_dla_subgraph(spelling, target):
    net = Net()
    y = net.same(space_to_depth(net, net.input(1, 3, 16, 16), 2, "reshapes"), 16)
    y = net.op("Relu", depth_to_space(net, net.same(y, 64), 2, spelling))
    y = depth_to_space(net, net.same(y, 12), 2, spelling)
    result = rewriter.optimize(net.model(y), target=target)
    oracle.assert_equivalent(net.model(y), result.model, net.feeds())
    assert set(oracle.counts(result.model)) == {"Conv", "ConvTranspose", "Relu"}
    assert not any(any(oracle.attribute(node, "pads", [])) for node in oracle.nodes(result.model, "ConvTranspose"))
