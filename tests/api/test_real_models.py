"""Published models, which are downloaded on first use."""

import os

import models
import numpy as np
import onnx
import oracle
import pytest

import rewriter
from rewriter.measure.network import parse_summary

pytestmark = pytest.mark.network
_SLOW = pytest.mark.skipif(not os.environ.get("TRT_REWRITER_LARGE"), reason="takes minutes; set TRT_REWRITER_LARGE=1")
KOKORO = pytest.param("kokoro", marks=_SLOW)


def verified(model, **options):
    """The result and its report, once the model has changed and every rewrite has evidence."""
    result = rewriter.optimize(model, **options)
    report = result.report.to_dict()
    assert result.changed
    assert report["verification"]["outcome"] == "equivalent"
    assert report["rewrites"]
    assert all(step["evidence"] for step in report["rewrites"])
    return result, report


def test_piper_decoder_loses_its_1d_convolutions_and_its_reshapes(tmp_path):
    path = models.fetch("piper-decoder")
    result, _ = verified(path, passes=["conv1d-to-conv2d", "pad-channels"])
    assert {len(shape) for shape in oracle.weight_shapes(result.model)} == {4}
    latent, mask = models.shapes("piper-decoder")
    random = np.random.default_rng(0)
    feeds = [
        {latent: random.standard_normal((1, 192, n), np.float32), mask: np.ones((1, 1, n), np.float32)}
        for n in (23, 40)
    ]
    oracle.assert_equivalent(onnx.load(path), result.model, feeds)
    result.save(tmp_path / "out.onnx")
    summaries = parse_summary([path, tmp_path / "out.onnx"])
    if summaries is None:
        pytest.skip("counting the reshapes needs TensorRT")
    assert summaries[0].reshapes > 100
    assert summaries[1].reshapes <= 4


def test_a_model_without_convolutions_comes_out_byte_for_byte_unless_it_is_tidied(tmp_path):
    path = models.fetch("minilm")
    rewriter.optimize(path, skip=["cleanup"]).save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("name", "after_onnxslim"), [("minilm", 466), ("silero-vad", 88), ("magika", 93)])
def test_the_cleanup_leaves_few_nodes_and_each_step_is_verified_alone(name, after_onnxslim):
    result, report = verified(models.fetch(name), passes=["cleanup"])
    assert all("region" in step["evidence"] for step in report["rewrites"])
    assert len(oracle.nodes(result.model)) == report["cleanup"]["nodes"][1] <= 1.05 * after_onnxslim
    assert not rewriter.optimize(result.model, passes=["cleanup"], verify=False).changed


@pytest.mark.parametrize("name", ["piper", KOKORO, "silero-vad", "basic-pitch", "dnsmos", "ppocr-det", "magika"])
def test_default_settings_rewrite_and_verify(name):
    result, _ = verified(models.fetch(name))
    before = onnx.load(models.fetch(name)).graph
    assert (result.model.graph.input, result.model.graph.output) == (before.input, before.output)


def test_piper_is_verified_on_given_inputs():
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 20))
    inputs = {"input": phonemes, "input_lengths": np.array([20]), "scales": np.array([0, 1, 0], np.float32)}
    _, report = verified(models.fetch("piper"), inputs=inputs)
    assert all("whole-model" in step["evidence"] for step in report["rewrites"])


@pytest.mark.parametrize("name", [KOKORO, "silero-vad"])
def test_a_forced_lift_reaches_every_1d_convolution(name):
    _, report = verified(models.fetch(name), passes=["conv1d-to-conv2d"], force=True)
    assert report["counts"]["1D_convolutions"][1] == 0
    assert all("region" in step["evidence"] for step in report["rewrites"])


def test_a_real_model_that_onnx_runtime_quantized(quantize, tmp_path):
    model = onnx.version_converter.convert_version(onnx.load(models.fetch("dnsmos")), 13)
    noise = np.random.default_rng(0).standard_normal((1, 144160), np.float32)
    path = quantize(model, [{model.graph.input[0].name: noise}], op_types_to_quantize=["Conv"])
    result, _ = verified(path, passes=["conv1d-to-conv2d", "pad-channels"], force=True, precision="int8")
    makers = {name: node.op_type for node in result.model.graph.node for name in node.output}
    layers = oracle.nodes(result.model, "Conv")
    assert {makers[name] for node in layers for name in node.input[:2]} == {"DequantizeLinear"}
    result.save(tmp_path / "out.onnx")
    assert all(summary.parses for summary in parse_summary([path, tmp_path / "out.onnx"]) or ())
