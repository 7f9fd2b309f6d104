"""Layers are tied to nodes and judged. The records imitate the engine inspector's; the times are invented."""

from dataclasses import asdict

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from rewriter.graph.load import load
from rewriter.graph.sampling import assume
from rewriter.measure.bench import Benchmark
from rewriter.measure.jobs import Card, LayerTime
from rewriter.measure.profile import explain
from rewriter.report.timing import render

CARD = Card(bytes_per_s=3e12, fp32_flops_per_s=6e13, fp16_flops_per_s=1.2e14)
FLOPS = 2 * 64**3 * 27 * 64 * 64
TENSOR = {"Dimensions": [1000, 1000], "Format/Datatype": "Row major linear FP16 format"}


@pytest.fixture(scope="module")
def model():
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], "/net/conv[0]", pads=[1] * 6),
        helper.make_node("Relu", ["c"], ["r"]),
        helper.make_node("Mine", ["r"], ["y"], "mine", domain="example"),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 64, 64, 64, 64]) for name in "xy")
    weights = numpy_helper.from_array(np.ones((64, 64, 3, 3, 3), np.float32), "w")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("example", 1)]
    loaded = load(helper.make_model(helper.make_graph(nodes, "g", [x], [y], [weights]), opset_imports=opsets))
    assume(loaded, None)
    return loaded


def row(model, name="/net/conv[0]", us=1000.0, **info):
    return explain([LayerTime(name, us, info)], model, CARD, "fp16").layers[0]


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("__myl_Corr_myl0_1", "[ONNX Layer: added_cast]\x1f[ONNX Layer: /net/conv[0]]\x1e[ONNX Layer: node_of_r]"),
        ("/net/conv[0] + PWN(node_of_r)", ""),
        ("fused", "[ONNX Layer: /net/conv[0]]\x1f[ONNX Layer: Relu:1]"),
        ("/net/conv[0]+node_of_r_myl0_3", ""),
        ("{ForeignNode[/net/conv[0]...node_of_r]}", ""),
    ],
)
def test_layers_are_mapped_to_nodes(model, name, metadata):
    layer = row(model, name, Metadata=metadata)
    assert layer.nodes == ["/net/conv[0]", "r"]
    assert layer.flops_per_s == pytest.approx(FLOPS / 1e-3)
    assert layer.bytes_per_s == pytest.approx(2 * (2 * 64**4 + 64 * 64 * 27) / 1e-3)


@pytest.mark.parametrize(
    ("kernel", "us", "verdict", "evidence"),
    [
        ("sm80_xmma_fprop_implicit_gemm_f16f16_f16f32_g1_tensor16x8x16", 1000, "yes", "kernel"),
        ("sm90_xmma_gemm_f16f16_tilesize64x128x32_warpgroupsize1x1x1", 1000, "yes", "kernel"),
        ("trt_volta_h884cudnn_256x64", 1000, "yes", "kernel"),
        ("sm80_xmma_fprop_implicit_gemm_f32f32_g1_ffma_aligna4", 1000, "no", "kernel"),
        ("sm80_xmma_fprop", 1000, "unknown", "does not tell"),
        ("", 150, "yes", "387 TFLOP/s is above the 120"),
        ("", 600, "unknown", "no kernel"),
    ],
)
def test_tensor_core_evidence(model, kernel, us, verdict, evidence):
    layer = row(model, us=us, TacticName=kernel)
    assert layer.tensor_cores == verdict and evidence in layer.evidence


def test_a_node_name_is_no_evidence(model):
    assert row(model, "hmma_block").tensor_cores == "unknown"


def test_copies_are_summed_and_do_no_arithmetic(model):
    conv = {"Metadata": "[ONNX Layer: /net/conv[0]]"}
    layers = [
        LayerTime("__myl_CastTranResh_myl0_0", 40, conv),
        LayerTime("main", 30, conv),
        LayerTime("Reformatting CopyNode for Input Tensor 0 to x", 15),
        LayerTime("__myl_TranAddRelu_myl0_2", 10, conv),
        LayerTime("other", 5, {"LayerType": "Reformat"}),
    ]
    profile = explain(layers[::-1], model, CARD, "fp16")
    assert profile.reformat_share == pytest.approx(0.6)
    assert [layer.name for layer in profile.layers if layer.flops_per_s] == ["main"]
    assert [layer.us for layer in profile.layers] == [40, 30, 15, 10, 5]


@pytest.mark.parametrize(("plugin_us", "other_us", "flagged"), [(100, 10, True), (2, 1, False), (100, 900, False)])
@pytest.mark.parametrize(("name", "kind"), [("mine", "custom_layer"), ("unmapped", "PluginV3")])
def test_only_a_dominant_and_starved_plugin_is_flagged(model, name, kind, plugin_us, other_us, flagged):
    plugin = LayerTime(name, plugin_us, {"LayerType": kind, "Inputs": [TENSOR], "Outputs": [TENSOR]})
    profile = explain([plugin, LayerTime("/net/conv[0]", other_us)], model, CARD, "fp16")
    hints = [layer["hint"] for layer in asdict(profile)["layers"] if layer["hint"]]
    assert len(hints) == flagged
    assert all("1.3% of the card's bandwidth; check its build settings" in hint for hint in hints)


def test_the_text_answers_the_questions_and_cannot_steer_the_terminal(model):
    layers = [LayerTime("/net/conv[0]", 150, {"TacticName": "hmma\x1b[2J"}), LayerTime("mine", 800)]
    layers += [LayerTime(f"__myl_Move_\x1b[31m{i}", 1) for i in range(50)]
    identity = {"gpu": "pretend", "engine": "tensorrt", "version": "0"}
    text = render(Benchmark(identity, "fp16", [], [], None, [explain(layers, model, CARD, "fp16")]).to_dict())
    assert "\x1b" not in text
    assert "Time: 15.0% on Tensor Cores, 5.0% in reformats and copies, 80.0% in other layers." in text
    assert "hint: mine" in text and "(27 more)" in text


def test_what_holds_for_many_layers_is_said_once(model):
    layers = [LayerTime(f"conv{i}", 10, {"TacticName": f"hmma_{i}"}) for i in range(30)]
    profile = explain([LayerTime("/net/conv[0]", 150), *layers], model, CARD, "fp16")
    identity = {"gpu": "pretend", "engine": "tensorrt", "version": "0"}
    lines = render(Benchmark(identity, "fp16", [], [], None, [profile, profile]).to_dict()).splitlines()
    assert [line.split()[0] for line in lines if "Tensor Cores" in line] == ["Time", "layer", "Time", "layer", "Tensor"]
    assert [line.split()[-1] for line in lines if line.startswith(("/net", "conv0"))] == ["yes*", "yes"] * 2
    assert "(*)" in lines[-1]
