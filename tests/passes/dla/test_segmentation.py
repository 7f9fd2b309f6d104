"""What segmentation networks need: large resizes, pooled maps, wide dilations and a classifier's head."""

import numpy as np
import pytest
from dla_models import Net, declined, one_conv, ops, placed, rewritten, weight_shapes

import rewriter


def resized(lengths, sizes=None, scales=None, opset=17, batch=2, grid=None, mode="linear", **attributes):
    """A Resize between two convolutions."""
    net = Net(batch, 3, *lengths, opset=opset)
    x, absent = net.conv("x", 3, 3, 1, 1), net.const([]) if 11 <= opset < 13 else ""
    inputs = [absent, absent, net.ints(batch, 3, *sizes)] if sizes else [absent, net.const([1, 1, *scales])]
    attributes |= {"coordinate_transformation_mode": grid} if grid else {}
    op = "Upsample" if opset < 10 else "Resize"
    net.conv(net.op(op, x, *inputs[opset < 11 :], mode=mode, **attributes), 3, 2, 1, 1)
    return net.model()


def on_the_dla(model, **settings):
    """The rewritten model, which computes the same and is predicted to be one subgraph with no fallback."""
    result = rewritten(model, **settings)
    assert placed(result) == (1, 0)
    return result.model


@pytest.mark.parametrize(
    "options",
    [
        *({"scales": scales} for scales in [(5, 6), (7, 8), (9, 12), (16, 1), (32, 2), (64, 15)]),
        {"sizes": (24, 80), "grid": "pytorch_half_pixel", "opset": 11},
        {"scales": (2, 2), "grid": "pytorch_half_pixel"},
        {"scales": (8, 16), "grid": "asymmetric"},
        {"scales": (8, 6), "opset": 10},
        {"scales": (8, 6), "opset": 9},
        {"sizes": (33, 25), "grid": "align_corners"},
        {"scales": (64, 35), "mode": "nearest"},
    ],
    ids=str,
)
def test_a_whole_scale_is_split_without_weights(options):
    after = ops(on_the_dla(resized((3, 5), **options)))
    assert set(after[1:-1]) <= {"Resize", "Upsample", "AveragePool", "Slice"}


@pytest.mark.parametrize(
    "options",
    [
        {"sizes": (40, 37)},
        {"sizes": (3, 2), "grid": "asymmetric"},
        {"sizes": (1, 9), "grid": "pytorch_half_pixel"},
        {"sizes": (24, 40), "grid": "align_corners"},
        {"scales": (11, 13)},
        {"scales": (8.2, 1.1)},
    ],
    ids=str,
)
def test_any_other_bilinear_resize_becomes_convolutions(options):
    assert set(ops(on_the_dla(resized((3, 5), **options)))) == {"Conv", "Transpose"}


@pytest.mark.parametrize(
    ("sizes", "options", "steps"),
    [
        ((32, 20), {}, ["Resize"]),
        ((64, 33), {"grid": "align_corners"}, ["Resize", "Resize"]),
        ((37, 5), {"mode": "cubic"}, ["Resize", "Resize", "Slice"]),
    ],
)
def test_a_pooled_map_is_repeated(sizes, options, steps):
    assert ops(on_the_dla(resized((1, 1), sizes, **options)))[1:-1] == steps


def spread(op, lengths, numbers, opset=17):
    net = Net(2, 3, *lengths, opset=opset)
    net.conv(net.op(op, net.conv("x", 3, 3, 1, 1), net.ints(*numbers)), 3, 2, 1, 1)
    return net.model()


@pytest.mark.parametrize(
    ("op", "lengths", "numbers", "opset"),
    [
        *(("Expand", (1, 1), (2, 3, 41, 64), opset) for opset in (8, 9, 10, 11, 18)),
        ("Expand", (6, 1), (1, 9), 17),
        ("Tile", (1, 1), (1, 1, 9, 7), 17),
    ],
)
def test_an_expand_or_a_tile_is_a_nearest_resize(op, lengths, numbers, opset):
    assert op not in ops(on_the_dla(spread(op, lengths, numbers, opset)))


def test_a_strip_is_repeated_along_one_axis_and_interpolated_along_the_other():
    assert "Transpose" not in ops(on_the_dla(resized((4, 1), (32, 37))))


@pytest.mark.parametrize(
    ("model", "name", "code"),
    [
        (resized((3, 5), (40, 40)), "split-resize", "not-whole-scales"),
        (resized((3, 5), scales=(8.1, 8)), "split-resize", "not-whole-scales"),
        (resized((3, 5), (24, 40), grid="align_corners"), "split-resize", "not-whole-scales"),
        (resized((3, 5), scales=(11, 8)), "split-resize", "large-factor"),
        (resized((3, 5), scales=(37, 1), mode="nearest"), "split-resize", "large-factor"),
        (resized((3, 5), scales=(8, 8), mode="cubic"), "split-resize", "unsupported-resize"),
        (resized((3, 5), scales=(8, 8), mode="nearest", nearest_mode="ceil"), "split-resize", "unsupported-resize"),
        (resized(("h", "w"), scales=(8, 8)), "split-resize", "dynamic-shape"),
        (spread("Tile", (2, 1), (1, 1, 2, 2)), "split-resize", "not-spatial"),
        (spread("Tile", (1, 1), (2, 1, 2, 2)), "split-resize", "not-spatial"),
        (resized((8, 8), (3, 3), opset=18, antialias=1), "resize-to-conv", "unsupported-resize"),
        (resized((3, 5), (7, 7), opset=19, grid="half_pixel_symmetric"), "resize-to-conv", "unsupported-resize"),
        (resized((300, 2), (301, 2)), "resize-to-conv", "too-large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_resizes_that_are_refused(model, name, code):
    assert declined(model, name) == [code]


def test_xavier_gets_only_averages_that_do_not_pad():
    assert declined(resized((3, 5), scales=(8, 8)), "split-resize", "xavier-dla") == ["padding-counted"]
    assert declined(resized((3, 5), scales=(8, 8)), "resize-to-conv", "xavier-dla") == ["dla-no-gain"]
    on_the_dla(resized((3, 5), (17, 33), grid="align_corners"), target="xavier-dla")


def test_the_steps_follow_the_limits():
    limits = {"resize_linear": 2, "resize_nearest": 3, "pool_window": 2}
    assert ops(on_the_dla(resized((3, 5), scales=(8, 8)), dla_limits=limits)).count("AveragePool") == 2


@pytest.mark.parametrize(
    ("lengths", "sizes", "advice"),
    [
        ((1, 1), (32, 32), "repeat the 1x1 map by nearest resizes, with scales of at most 32"),
        ((4, 4), (32, 32), "train with linear resizes by whole scales of at most 4"),
        ((4, 4), (8, 8), "resize by whole scales"),
    ],
)
def test_the_advice_for_a_resize_would_place_it(lengths, sizes, advice):
    report = rewriter.check(resized(lengths, sizes), target="orin-dla", passes=["fold-pad"])
    assert [finding.fix for finding in report.findings if finding.code == "dla-resize"] == [advice]


def dilated(lengths, kernel, dilations, pads, channels=4, **attributes):
    net = Net(2, 2, *lengths)
    x = net.op("Relu", net.conv("x", 2, channels, 1, 1))
    net.op("Relu", net.conv(x, channels, 4, *kernel, dilations=dilations, pads=pads, **attributes))
    return net.model()


def test_taps_that_see_only_padding_are_dropped():
    assert weight_shapes(on_the_dla(dilated((32, 36), (3, 3), (36, 36), [36] * 4)))[1:] == [(4, 4, 1, 1)]


@pytest.mark.parametrize(
    ("kernel", "dilations", "pads", "attributes"),
    [
        ((3, 3), (36, 36), [36] * 4, {}),
        ((3, 3), (33, 12), [33, 12] * 2, {"group": 4}),
        ((2, 3), (40, 35), [20, 50, 21, 3], {"strides": [2, 3]}),  # no tap reaches every output
        ((2, 3), (36, 1), [0, 1, 0, 1], {}),
        ((3, 3), (1, 1), [100] * 4, {}),
    ],
)
def test_dilations_and_pads_above_the_limits(kernel, dilations, pads, attributes):
    assert "Pad" not in ops(on_the_dla(dilated((41, 50), kernel, dilations, pads, **attributes)))


def test_a_release_that_has_pad_gets_it():
    after = ops(on_the_dla(dilated((40, 40), (3, 3), (36, 36), [36] * 4), tensorrt_version="10.4"))
    assert (after.count("Conv"), after.count("Pad")) == (10, 8)


def test_a_dilation_that_would_exceed_the_buffer_is_split_by_taps():
    shapes = weight_shapes(on_the_dla(dilated((26, 26), (3, 3), (24, 24), [24] * 4, channels=320)))
    assert shapes.count((4, 320, 1, 1)) == 9


def test_a_large_pad_is_made_in_steps_and_in_runs_of_channels():
    net = Net(1, 48, 4, 200)
    net.op("Tanh", net.op("Pad", net.op("Relu", "x"), net.ints(0, 0, 36, 0, 0, 0, 4, 0)))
    assert weight_shapes(on_the_dla(net.model())) == [(32, 1, 10, 1), (32, 1, 32, 1), (16, 1, 10, 1), (16, 1, 32, 1)]


@pytest.mark.parametrize(
    ("model", "code"),
    [
        (dilated((8, 8), (2, 2), (40, 40), [20] * 4), "pad-exceeds-kernel"),
        (dilated((300, 300), (9, 9), (33, 33), [0] * 4), "too-large"),
        (dilated(("h", "w"), (3, 3), (36, 36), [36] * 4), "dynamic-shape"),
        (one_conv((1, 4, 100), 4, 3, dilations=[36]), "not-a-map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dilations_that_are_refused(model, code):
    assert declined(model, "split-dilation") == [code]


@pytest.mark.parametrize("name", ["split-resize", "resize-to-conv", "split-dilation"])
def test_no_layer_without_scales_is_put_among_quantizers(name):
    net = Net(1, 4, 40, 40)
    x = net.op("DequantizeLinear", net.op("QuantizeLinear", "x", net.const(0.1)), net.const(0.1))
    net.op("Resize", x, "", net.const([1, 1, 8, 8]), mode="linear", name="large")
    model = net.model("large", net.conv(x, 4, 4, 3, 3, dilations=[36, 36], pads=[36] * 4))
    assert declined(model, name) == ["quantization-would-change"]


ACTIVATIONS = {
    "hard-swish": lambda net, x: net.op("HardSwish", x),
    "gated": lambda net, x: net.op("Mul", x, net.op("HardSigmoid", x, alpha=1 / 6)),
    "silu": lambda net, x: net.op("Mul", net.op("Sigmoid", x), x),
    "divided": lambda net, x: net.op("Div", net.op("Mul", x, net.op("Relu", x)), net.const(np.arange(1, 9))),
}


def head(net, x, activation):
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    hidden = ACTIVATIONS[activation](net, net.op("Gemm", x, net.weight(8, 8), net.weight(8), transB=1))
    return hidden, net.op("Gemm", hidden, net.weight(5, 8), net.weight(5), transB=1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_head_stays_on_the_dla_with_its_activation(activation):
    net = Net(2, 8, 4, 4)
    head(net, "x", activation)
    assert "Gemm" not in ops(on_the_dla(net.model()))


def test_a_head_may_also_give_its_hidden_features():
    net = Net(2, 8, 4, 4)
    assert ops(on_the_dla(net.model(*head(net, "x", "silu")))).count("Flatten") == 2


def aspp():
    net = Net(1, 3, 38, 14)
    x = net.op("HardSwish", net.conv("x", 3, 8, 3, 3, pads=[1] * 4))
    branches = [net.conv(x, 8, 4, 3, 3, dilations=[rate] * 2, pads=[rate] * 4) for rate in (12, 36)]
    pooled = net.conv(net.op("GlobalAveragePool", x), 8, 4, 1, 1)
    branches.append(net.op("Resize", pooled, "", "", net.ints(1, 4, 38, 14), mode="linear"))
    scores = net.conv(net.op("Relu", net.op("Concat", *branches, axis=1)), 12, 2, 1, 1)
    masks = net.op("Resize", scores, "", "", net.ints(1, 2, 304, 99), mode="linear")
    return net.model(masks, head(net, x, "hard-swish")[1])


@pytest.mark.parametrize("is_half", [False, True])
def test_a_segmenter_is_one_subgraph_and_its_plan_replays(is_half):
    model = rewriter.optimize(aspp(), passes=["fold-pad"], to_fp16=is_half, verify=False).model
    result = rewriter.optimize(model, target="orin-dla")
    assert result.report.to_dict()["verification"]["outcome"] == "equivalent"
    assert placed(result) == (1, 0)
    assert rewriter.optimize(model, plan=result.plan, verify=False).model == result.model


def test_force_ends():
    rewritten(aspp(), force=True)
