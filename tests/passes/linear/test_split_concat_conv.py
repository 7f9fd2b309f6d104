"""split-concat-conv."""

import pytest
from nets import Net
from oracle import checked, counts, forced, nodes
from seeded import each_is_exact, each_seed, is_refused, size, start

PASS = "split-concat-conv"
GRIDS = ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"]


def like(net, x, small):
    """The shape of `x` with the channels of `small`, as a tensor and at the two sizes."""
    shape, channels = net.op("Shape", x), net.shape(small)[1]
    batch, positions = (net.op("Slice", shape, net.ints([a]), net.ints([b])) for a, b in ((0, 1), (2, 9)))
    sizes = [(each[0], channels, *each[2:]) for each in net.shapes[x]]
    return net.op("Concat", batch, net.ints([channels]), positions, axis=0), sizes


def enlarged(rng, net, x):
    kind, channels = rng.choice(["expand", "resize to sizes", "resize by scales"]), rng.randint(1, 5)
    if kind == "expand":
        small = net.conv(net.op("GlobalAveragePool", x), channels, 1)
        shape, sizes = like(net, x, small)
        return net.op("Expand", small, shape, shapes=sizes)
    small = net.conv(x, channels, 2, strides=[2, 2])
    manner = {"mode": rng.choice(["nearest", "linear", "cubic"]), "coordinate_transformation_mode": rng.choice(GRIDS)}
    if kind == "resize by scales":
        return net.op("Resize", small, "", net.constant([1, 1, 2, 2]), **manner)
    shape, sizes = like(net, x, small)
    return net.op("Resize", small, "", "", shape, shapes=sizes, **manner)


@each_seed
def test_enlarged_parts_are_convolved_while_they_are_small(seed):
    rng, net = start(seed, (13, 17, 18, 21))
    x = net.input(size(rng, 1, 2), 3, rng.choice([4, (4, 8)]), 6)
    parts = [x, *(enlarged(rng, net, x) for _ in range(rng.randint(1, 3)))]
    y = net.conv(net.op("Concat", *rng.sample(parts, len(parts)), axis=1), 4, 1, rng.random() < 0.7)
    after = each_is_exact(net, y, PASS)
    enlarging = {node.output[0] for node in nodes(after, "Resize")}
    assert counts(after)["Expand"] == 0 and enlarging.isdisjoint(
        name for node in nodes(after, "Conv", "Concat") for name in node.input
    )


def pooled(net):
    x = net.input(2, 4, 6)
    return net.op("Concat", x, net.op("Tile", net.op("GlobalMaxPool", x), net.ints([1, 1, 6])), axis=1)


def test_a_tile_of_one_position_is_a_broadcast():
    net = Net()
    assert counts(checked(net, net.conv(pooled(net), 3, 1), PASS)) == {"GlobalMaxPool": 1, "Conv": 2, "Add": 1}


@pytest.mark.parametrize("settings", [{"kernel": 3}, {"kernel": 1, "pads": [1, 1]}, {"kernel": 1, "group": 2}])
def test_only_a_plain_pointwise_convolution_is_split(settings):
    net = Net()
    model = net.model(net.conv(pooled(net), 4, **settings))
    assert forced(model, PASS) == model


def test_a_quantized_convolution_stays_whole():
    net = Net()
    y = net.op("Conv", net.qdq(pooled(net)), net.quantized_weight((3, 8, 1)))
    assert is_refused(net, y, PASS, "quantization-would-change")
