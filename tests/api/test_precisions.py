"""Quantized models, and the conversion to FP16."""

import numpy as np
import onnx
import oracle
import pytest
from nets import FP16, FP32, NEWEST_OPSET, Net
from onnx import TensorProto
from onnx_text import parsed

import rewriter
from rewriter.measure.network import parse_summary

# For each pass: the input's shape, the output channels and the attributes of a convolution that it rewrites.
LAYERS = {
    "conv1d-to-conv2d": ((2, 4, (12, 15)), 6, {}),
    "deconv-to-conv": ((2, 4, 5, (6, 7)), 3, {"transposed": True, "strides": [2, 2]}),
    "fold-stride": ((2, 3, 9, (12, 15)), 6, {"strides": [2, 2]}),
    "conv3d-to-conv2d": ((2, 3, (5, 6), 4, 4), 6, {}),
    "fold-width": ((2, 3, 5, (12, 15)), 2, {}),
    "merge-groups": ((2, 8, 5, (6, 7)), 8, {"group": 4}),
    "pad-channels": ((2, 3, 5, (6, 7)), 6, {}),
}


def quantized_conv(net, x, outputs, per_channel=True, zero=0, stored=True, transposed=False, **attributes):
    shape = net.conv_weights(x, outputs, 3, attributes.get("group", 1), transposed)
    weights = net.quantized_weight(shape, int(transposed) if per_channel else None, zero, stored)
    return net.op("ConvTranspose" if transposed else "Conv", x, weights, net.weight(outputs), **attributes)


def fusions(model):
    """For each convolution: what makes its data and its weights, and the operators up to the next quantizer."""
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    found = []
    for node in oracle.nodes(model, "Conv", "ConvTranspose"):
        chain, last = [], node
        while last and last.op_type != "QuantizeLinear":
            last = next((each for each in model.graph.node if last.output[0] in each.input), None)
            chain += [last.op_type] if last else []
        found.append((makers.get(node.input[0]), makers.get(node.input[1]), *chain))
    return found


FUSED = ("DequantizeLinear", "DequantizeLinear", "Relu", "QuantizeLinear")


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"per_channel": False}, {"zero": 9}, {"stored": False}],
    ids=["per channel", "per tensor", "zero points", "float weights"],
)
def test_quantizers_stay_where_tensorrt_fuses_them(name, options):
    shape, outputs, attributes = LAYERS[name]
    net = Net()
    y = quantized_conv(net, net.qdq(net.input(*shape)), outputs, **options, **attributes)
    before = net.model(net.qdq(net.op("Relu", y), 0.0513))
    found = list(oracle.every_candidate(before, name, precision="int8"))
    assert found
    for params, after in found:
        oracle.assert_equivalent(before, after, net.feeds())
        assert fusions(after) == [FUSED], params
        arrays = oracle.stored(after)
        assert all((arrays[node.input[1]] > 0).all() for node in oracle.nodes(after, "DequantizeLinear"))
        assert max(arrays.values(), key=np.size).dtype == (np.int8 if options.get("stored", True) else np.float32)


@pytest.mark.parametrize("name", ["conv1d-to-conv2d", "fold-width", "pad-channels"])
def test_quantizers_inside_a_region_stay_fused(name):
    net = Net()
    y = net.qdq(net.input(2, 3, (13, 18)))
    for channels in (5, 6, 3):
        y = net.qdq(net.op("Relu", quantized_conv(net, y, channels, pads=[1, 1])), 0.0513)
    assert fusions(oracle.checked(net, y, name, precision="int8")) == [FUSED] * 3


def test_a_second_reader_does_not_come_between_a_convolution_and_its_quantizer():
    net = Net()
    x = net.qdq(net.input(2, 3, 8, 8))
    y = net.qdq(net.op("Relu", quantized_conv(net, x, 5)), 0.0513)
    after = oracle.checked(net, [net.op("Softmax", y, axis=1), net.op("Tanh", x)], "pad-channels", precision="int8")
    assert fusions(after) == [FUSED]


@pytest.mark.parametrize("opset", [13, NEWEST_OPSET])
def test_a_fold_between_two_quantized_layers_leaves_both_fused_and_is_verified(opset):
    net = Net(opset)
    x = net.qdq(net.op("Relu", quantized_conv(net, net.qdq(net.input(2, 3, 14, 14)), 4)), 0.0513)
    model = net.model(net.qdq(net.op("Relu", quantized_conv(net, x, 6, strides=[2, 2])), 0.0437))
    result = rewriter.optimize(model, passes=["fold-stride"], force=True, precision="int8")
    assert fusions(result.model) == [FUSED] * 2
    assert result.report.to_dict()["rewrites"][0]["evidence"] == ["whole-model", "region"]


def test_int8_has_its_own_multiples():
    net = Net()
    model = net.model(quantized_conv(net, net.qdq(net.input(1, 8, 5, 5)), 24))
    after = oracle.forced(model, "pad-channels", precision="int8")
    assert max(oracle.stored(after).values(), key=np.size).shape == (32, 32, 3, 3)


def test_activation_scales_per_channel_follow_the_padding():
    net = Net()
    x = net.same(net.input(2, 8, 5, 5), 5)
    both = net.constant(net.random.uniform(0.02, 0.05, 5)), net.constant([0] * 5, TensorProto.INT8)
    y = net.same(net.op("DequantizeLinear", net.op("QuantizeLinear", x, *both), *both), 8)
    after = oracle.checked(net, y, "pad-channels")
    assert oracle.stored(after)[oracle.nodes(after, "QuantizeLinear")[0].input[1]].shape == (8,)


@pytest.mark.parametrize("kind", ["activation per channel", "scales along the kernel", "blocks"])
def test_a_rewrite_that_would_change_the_quantization_is_refused(kind):
    net = Net(21)
    x, weights = net.input(2, 4, 12), net.quantized_weight((6, 4, 4), 2 if kind == "scales along the kernel" else 0)
    if kind == "activation per channel":
        both = net.constant([0.02, 0.03, 0.04, 0.05]), net.constant([0] * 4, TensorProto.INT8)
        x = net.op("DequantizeLinear", net.op("QuantizeLinear", x, *both), *both)
    if kind == "blocks":
        data = net.constant(np.ones((6, 4, 4)), TensorProto.INT8)
        weights = net.op("DequantizeLinear", data, net.weight(6, 2, 4, positive=True), axis=1, block_size=2)
    model = net.model(net.op("Conv", x, weights, strides=[2]))
    assert oracle.refusals(model, "fold-stride") == {"quantization-would-change"}
    assert oracle.forced(model, "fold-stride") == model
    oracle.assert_equivalent(model, oracle.forced(model, *oracle.ALL_PASSES), net.feeds())


def test_a_wrong_scale_is_not_mistaken_for_rounding():
    def build(scale):
        net = Net()
        return net.model(net.conv(net.qdq(net.conv(net.input(2, 3, 40), 5), scale), 3))

    assert rewriter.verify(build(0.05), build(0.05))
    assert rewriter.verify(build(0.05), build(0.052)).outcome == "different"


def small_network():
    net = Net()
    x = net.op("Relu", net.conv(net.input(2, 3, 24, 24, name="x"), 10, 5, strides=[2, 2]))
    x = net.op("Add", x, net.same(net.op("Relu", net.same(x, 10, group=2)), 10))
    return net, net.model(net.conv(x, 2, 2, transposed=True, strides=[2, 2]))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_model_that_onnx_runtime_quantized(tmp_path, quantize, per_channel):
    net, model = small_network()
    path = quantize(model, net.feeds(), per_channel)
    result = rewriter.optimize(path, passes=oracle.ALL_PASSES, force=True, precision="int8")
    assert {step["pass"] for step in result.report.to_dict()["rewrites"]} >= {"fold-stride", "pad-channels"}
    assert {chain[:2] for chain in fusions(result.model)} == {FUSED[:2]}
    oracle.assert_equivalent(onnx.load(path), result.model, net.feeds())
    result.save(tmp_path / "out.onnx")
    assert all(summary.parses for summary in parse_summary([path, tmp_path / "out.onnx"]) or ())


def test_to_fp16_halves_the_weights_keeps_the_signature_and_says_it_is_lossy():
    net, model = small_network()
    result = rewriter.optimize(model, passes=["pad-channels"], force=True, to_fp16=True)
    oracle.assert_well_formed(model, result.model)
    assert {tensor.data_type for tensor in result.model.graph.initializer} == {FP16, TensorProto.INT64}
    assert result.model.graph.output[0].type.tensor_type.elem_type == FP32
    feeds = net.feeds()
    assert 0 < oracle.difference(oracle.run(model, feeds)[0], oracle.run(result.model, feeds)[0]) < 0.01
    assert any("lossy" in note and "0.02" in note for note in result.report.to_dict()["notes"])
    assert not rewriter.optimize(result.model, passes=["pad-channels"], force=True, to_fp16=True).changed


def test_to_fp16_fails_where_fp16_is_not_enough():
    text = "(float[2,3,11] x) => (float[2,5,11] y) { c = Conv(x, w, bias)  y = Sub(c, offset) }"
    model = parsed(text, w=(5, 3, 1), bias=np.full(5, 1000.0), offset=1000.0)  # FP16 has steps of 0.5 there
    with pytest.raises(rewriter.NotEquivalentError, match="--to-fp16 failed its check"):
        rewriter.optimize(model, passes=[], to_fp16=True)
