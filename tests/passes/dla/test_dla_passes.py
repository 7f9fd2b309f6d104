"""The legalizing passes, alone and together."""

import numpy as np
import pytest
from dla_models import Net, declined, one_conv, ops, placed, resnet, rewritten, weight_shapes
from hypothesis import given, settings
from hypothesis import strategies as st

import rewriter


def between(op, *constants, shape=(1, 4, 12, 12), opset=17, **attributes):
    """A node between two convolutions."""
    net = Net(*shape, opset=opset)
    inputs = [c if isinstance(c, str) else net.const(c, np.asarray(c).dtype if _whole(c) else "f") for c in constants]
    net.conv(net.op(op, net.op("Tanh", net.conv("x", shape[1], 4, 1, 1)), *inputs, **attributes), 4, 4, 1, 1)
    return net.model()


def _whole(value):
    return np.asarray(value).dtype.kind == "i"


@pytest.mark.parametrize("dynamo", [False, True])
def test_resnet_becomes_one_subgraph(dynamo):
    model, frozen = resnet(dynamo, "batch"), {"shapes": {"x": (1, 3, 56, 56)}, "static": True}
    result = rewritten(model, **frozen)
    assert ops(result.model)[-3:] == ["AveragePool", "Reshape" if dynamo else "Flatten", "Gemm"]
    assert result.report.to_dict()["dla"]["subgraphs"] == [2, 1]
    assert placed(result) == (1, 0)
    verified = rewriter.optimize(model, target="orin-dla", **frozen)
    assert verified.report.to_dict()["verification"]["outcome"] == "equivalent"


def test_dla_passes_offer_nothing_for_a_gpu():
    for name in ("chain-pools", "gemm-to-conv"):
        assert declined(resnet(False), name, "tensorrt", force=True) == []


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize(("size", "pools"), [((1, 1), 1), ((7, 7), 1), ((56, 20), 2), ((13, 67), 3)])
def test_global_pools(op, size, pools):
    result = rewritten(between(op, shape=(1, 4, *size)), tensorrt_version="8.6")
    assert ops(result.model).count(op.removeprefix("Global")) == pools
    assert placed(result) == (1, 0)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [13, 13], "pads": [6] * 4}),
        ("MaxPool", {"kernel_shape": [17, 3], "strides": [3, 2], "pads": [16, 1, 5, 0]}),
        ("AveragePool", {"kernel_shape": [12, 10], "strides": [12, 10]}),
        ("AveragePool", {"kernel_shape": [26, 2]}),
        ("ReduceMean", {"axes": [-1]}),
        ("ReduceMax", {"axes": [2]}),
    ],
)
def test_large_pools_and_reductions(op, attributes):
    assert placed(rewritten(between(op, shape=(1, 4, 26, 23), **attributes))) == (1, 0)


def test_pool_refusals():
    assert declined(between("AveragePool", kernel_shape=[9, 9]), "chain-pools") == ["unsupported-pool"]
    assert declined(between("ReduceMean", axes=[0]), "chain-pools") == ["not-spatial"]
    assert declined(between("GlobalAveragePool", shape=(1, 4, "h", "w")), "chain-pools") == ["dynamic-shape"]


def test_a_whole_head_becomes_convolutions():
    net = Net(2, 4, 5, 3)
    x = net.op("Gemm", net.op("Flatten", "x"), net.weight(60, 8), net.const(0.5), alpha=2.0, beta=3.0)
    x = net.op("MatMul", net.op("Relu", x), net.weight(8, 6))
    net.op("Softmax", net.op("Add", net.weight(6), x))
    result = rewritten(net.model())
    assert weight_shapes(result.model) == [(8, 4, 5, 3), (6, 8, 1, 1)]
    assert placed(result) == (1, 0)


def test_squeeze_and_excite_with_linear_layers():
    net = Net(1, 8, 10, 10)
    x = net.conv("x", 8, 8, 1, 1)
    y = net.op("MatMul", net.op("ReduceMean", x, axes=[2, 3], keepdims=0), net.weight(8, 8))
    net.op("Mul", x, net.op("Unsqueeze", net.op("HardSigmoid", y), net.ints(2, 3)))
    assert placed(rewritten(net.model())) == (1, 0)


def test_gemm_refusals():
    net = Net(4, 4)
    net.op("MatMul", "x", "x")
    assert declined(net.model(), "gemm-to-conv") == ["weights-not-constant"]
    net = Net(1, 5, 4)
    net.op("MatMul", "x", net.weight(4, 4))
    assert declined(net.model(), "gemm-to-conv") == ["not-fully-connected"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [1] * 4},
        {"pads": [1, 0, 1, 0], "output_padding": [1, 1]},
        {"dilations": [2, 1]},
        {"group": 4},
        {"group": 2, "auto_pad": "SAME_UPPER"},
    ],
)
def test_transposed_convolutions(attributes):
    net = Net(1, 4, 5, 6)
    net.conv(net.deconv("x", 4, 8, 3, 3, strides=[2, 2], **attributes), 8, 2, 1, 1)
    result = rewritten(net.model())
    assert "ConvTranspose" in ops(result.model)
    assert placed(result) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "attributes", "first"),
    [
        ((1, 2, 40, 70), 2, (33, 65), {}, "split-kernel"),
        ((1, 2, 80, 4), 2, (65, 1), {"pads": [32, 0, 32, 0]}, "move-pads"),
        ((1, 3, 32, 32), 8, (16, 16), {"strides": [16, 16]}, "gather-taps"),
        ((1, 4, 12, 12), 4, (3, 3), {"dilations": [4, 4], "pads": [4] * 4}, "move-pads"),
        ((1, 4, 6, 6), 4, (1, 1), {"pads": [1] * 4}, "move-pads"),
        ((1, 8200, 1, 1), 2, (1, 1), {}, "split-channels"),
        ((1, 2, 1, 1), 8200, (1, 1), {}, "split-channels"),
        ((1, 4, 4, 6, 6), 4, (3, 3, 3), {"pads": [1] * 6}, "conv3d-to-conv2d"),
        ((1, 1, 1024), 8, (128,), {"strides": [64]}, "gather-taps"),
    ],
)
def test_convolutions_beyond_a_limit_end_on_the_dla(shape, outputs, kernel, attributes, first):
    report = rewritten(one_conv(shape, outputs, *kernel, **attributes)).report.to_dict()
    assert report["rewrites"][0]["pass"] == first
    assert report["dla"]["flops_share"] == [0, 1]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_no_repair_is_left_half_done_and_force_ends(data):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(2)]

    group, width = data.draw(st.sampled_from([1, 2])), data.draw(st.integers(1, 12))
    attributes = {"strides": pair(1, 2), "dilations": pair(1, 2), "pads": pair(0, 4) + pair(0, 4), "group": group}
    model = one_conv((1, group * width, 14, 14), 4, *pair(1, 7), **attributes)
    small = {"dla_limits": {"kernel": 4, "channels": 16, "cbuf_banks": 4, "cbuf_bank_bytes": 512}}
    assert rewritten(model, **small).report.to_dict()["dla"]["flops_share"][1] == 1
    rewritten(
        model, force=True, passes=["fold-pad", "move-pads", "split-cbuf", "split-channels", "split-kernel"], **small
    )


@pytest.mark.parametrize(
    ("op", "constants", "options"),
    [
        ("HardSwish", (), {}),
        ("HardSigmoid", (), {"alpha": 0.9, "beta": 0.4}),
        ("HardSigmoid", (), {"opset": 9}),
        ("Div", (6.0,), {}),
        ("Neg", (), {}),
        ("Pow", (2.0,), {}),
        ("Pow", (3.0,), {}),
        ("Clip", (-0.5, 0.5), {}),
        ("Gelu", (), {"approximate": "tanh", "opset": 20}),
        ("Resize", ("", "", [1, 4, 24, 36]), {}),
        ("Resize", ("", "", [24, 24]), {"opset": 18, "axes": [2, 3], "mode": "linear"}),
    ],
)
def test_a_lowered_operator_joins_two_subgraphs(op, constants, options):
    result = rewritten(between(op, *constants, **options))
    assert result.report.to_dict()["dla"]["subgraphs"] == [2, 1]
    assert placed(result) == (1, 0)


def test_lowering_refusals():
    assert declined(between("Div", 0.0), "lower-activations") == ["out-of-range"]
    assert declined(between("Resize", "", "", [1, 4, 18, 18]), "resize-by-scales") == ["not-whole-scales"]


@pytest.mark.parametrize("layer", ["conv", "deconv"])
def test_scales_and_shifts_fold_for_any_target(layer):
    net = Net(1, 4, 5, 5)
    x = net.op("Mul", net.weight(6, 1, 1), getattr(net, layer)("x", 4, 6, 3, 3, group=2))
    x = net.op("BatchNormalization", x, net.weight(6), net.weight(6), net.weight(6), net.const(np.arange(1, 7)))
    net.op("Div", net.op("Sub", net.const(2), net.op("Add", x, net.weight(1, 6, 1, 1))), net.const(3))
    assert len(ops(rewritten(net.model(), "tensorrt", force=True, passes=["fold-affine"]).model)) == 1


def test_what_does_not_fold():
    def scaled(value):
        net = Net(1, 4, 4, 4)
        net.op("Mul", net.conv("x", 4, 4, 1, 1), net.const(value))
        return net.model()

    assert declined(scaled([1, 2, 3, 4]), "fold-affine", force=True) == []  # along W, not C
    assert declined(scaled(np.inf), "fold-affine", force=True) == ["out-of-range"]
    assert declined(scaled(2), "fold-affine") == ["dla-no-gain"]


def padded(amounts, *fill, **attributes):
    net = Net(1, 4, 6, 6)
    x = net.op("Pad", "x", net.ints(*amounts), *map(net.const, fill), **attributes)
    net.conv(x, 4 + amounts[1], 4, 3, 3, pads=[1, 0, 0, 0])
    return net.model()


def test_zero_padding_folds():
    (conv,) = rewritten(padded([0, 0, 1, 0, 0, 0, 2, 1])).model.graph.node
    assert [list(a.ints) for a in conv.attribute if a.name == "pads"] == [[2, 0, 2, 1]]
    assert declined(padded([0, 0, 1, 1] * 2, 1.0), "fold-pad") == ["not-zero-padding"]
    assert declined(padded([0, 0, 1, 1] * 2, mode="reflect"), "fold-pad") == ["not-zero-padding"]
    assert declined(padded([0, 1, 0, 0, 0, 0, 0, 0]), "fold-pad") == ["not-spatial-padding"]
    assert declined(padded([0, 0, 2, 2] * 2), "fold-pad") == ["pad-exceeds-kernel"]


def test_lifting_pays_and_channel_padding_does_not():
    net = Net(1, 5, 20)
    net.conv(net.op("Relu", net.conv("x", 5, 7, 3)), 7, 3, 3)
    report = rewritten(net.model()).report.to_dict()
    assert [step["pass"] for step in report["rewrites"]] == ["conv1d-to-conv2d"]
    assert report["dla"]["subgraphs"] == [2, 1]


def test_no_rewrite_opens_a_subgraph_beyond_the_limit():
    net = Net(1, 4, 2, 2)
    net.conv(net.op("Erf", net.conv("x", 4, 4, 1, 1)), 4, 4, 1, 1, pads=[1] * 4)
    assert declined(net.model(), "move-pads", dla_limits={"subgraphs": 1}) == ["dla-subgraph-limit"]


def test_a_wide_dilation_is_not_filled_with_zeros():
    model = one_conv((1, 32, 30, 30), 32, 3, 3, dilations=[12, 12], pads=[12] * 4)
    result = rewritten(model)
    assert weight_shapes(result.model) == [(32, 1, 25, 1), (32, 1, 1, 25), (32, 32, 3, 3)]
    assert placed(result) == (1, 0)
    assert ops(rewritten(model, tensorrt_version="10.4").model) == ["Pad", "Conv"]


@pytest.mark.parametrize(("pads", "kernel"), [([1, 1, 1, 1], (3, 3)), ([2, 0, 0, 1], (3, 2))])
def test_a_kernel_grows_to_take_its_own_padding(pads, kernel):
    assert weight_shapes(rewritten(one_conv((1, 4, 6, 6), 4, 1, 1, pads=pads)).model) == [(4, 4, *kernel)]


@pytest.mark.parametrize(
    ("pads", "spelled"),
    [([0, 1, 0, 0, 0, 3, 0, 0], ["Concat"]), ([0, 0, 2, 0, 0, 0, 1, 3], ["Conv", "Conv"])],
)
def test_a_pad_of_zeros_stays_on_the_dla(pads, spelled):
    net = Net(2, 4, 5, 6)
    net.op("Tanh", net.op("Pad", net.op("Relu", "x"), net.ints(*pads)))
    result = rewritten(net.model())
    assert ops(result.model)[1:-1] == spelled
    assert placed(result) == (1, 0)


def test_pads_that_cannot_be_spelled_otherwise():
    assert declined(padded([0, 0, 1, 1] * 2, mode="edge"), "lower-pads") == ["not-zero-padding"]
    assert declined(padded([0, 0, -1, 1] * 2), "lower-pads") == ["not-spatial-padding"]
    assert declined(padded([0, 0, 125, 0] * 2), "lower-pads") == ["pad-exceeds-kernel"]
    small = {"cbuf_banks": 2, "cbuf_bank_bytes": 256}
    assert declined(padded([0, 0, 3, 0] * 2), "lower-pads", dla_limits=small) == ["too-wide"]


@pytest.mark.parametrize("pool", [{"op": "GlobalAveragePool"}, {"op": "AveragePool", "kernel_shape": [2, 2]}])
def test_on_xavier_an_average_counts_its_padding(pool):
    result = rewritten(between(**pool), "xavier-dla")
    assert result.report.to_dict()["dla"]["subgraphs"] == [2, 1]
    assert declined(between("AveragePool", kernel_shape=[3, 3], pads=[1] * 4), "chain-pools", "xavier-dla") == []


@pytest.mark.parametrize("length", [10, 13])
def test_a_window_that_ceil_mode_may_add_is_left_alone(length):
    pool = {"kernel_shape": [9, 2], "strides": [1, 3], "pads": [0, 0, 0, 1], "ceil_mode": 1}
    net = Net(1, 4, 12, length - 1)
    net.op("MaxPool", "x", **pool)
    assert declined(net.model(), "chain-pools", force=True) == ["unsupported-pool"]


def test_a_bias_is_folded_into_its_transposed_convolution():
    net = Net(1, 4, 5, 5)
    net.op("Add", net.op("ConvTranspose", "x", net.weight(4, 4, 2, 2), strides=[2, 2]), net.weight(1, 4, 1, 1))
    assert [(f.code, f.severity) for f in rewriter.check(net.model(), target="orin-dla").findings] == [
        ("dla-deconv-bias", "error")
    ]
    assert ops(rewritten(net.model()).model) == ["ConvTranspose"]
