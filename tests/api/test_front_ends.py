"""A spectrogram that will run in FP32 keeps its layers, and the rest of the model is rewritten as ever."""

import onnx
import pytest
from onnx_text import noise, parsed
from oracle import weight_shapes

import rewriter


def spectrogram():
    return parsed(
        """(float[32,1,64000] x) => (float[32,64,n] y) { a = Conv<strides=[128]>(x, bank)  p = Mul(a, a)
        m = Conv(p, mel)  e = Add(m, eps)  l = Log(e)  c = Conv(l, u)  g = Conv(l, v)
        h = Mul(c, g)  y = Conv(h, w) }""",
        bank=(128, 1, 512), mel=abs(noise(64, 128, 1)), eps=1e-3, u=(64, 64, 3), v=(64, 64, 3), w=(64, 64, 3),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("options", "is_spared"),
    [
        ({}, False),
        ({"to_fp16": True}, True),
        ({"tensorrt_version": "11"}, True),
        ({"target": "tensorrt-rtx"}, True),
        ({"target": "tensorrt-rtx", "precision": "tf32"}, False),
    ],
)
def test_the_filter_bank_is_folded_only_where_it_does_not_stay_in_fp32(options, is_spared):
    passes = ["conv1d-to-conv2d", "fold-stride"]
    model = spectrogram()
    result = rewriter.optimize(model, passes=passes, force=True, verify=False, **options)
    shapes = weight_shapes(result.model)
    assert (shapes[0] == (128, 1, 512, 1)) == is_spared and shapes[-1] == (64, 64, 3, 1)
    assert any(remark.code == "stays-in-fp32" for remark in result.report.remarks) == is_spared


@pytest.mark.parametrize(("release", "flag"), [("10.3", "--stronglyTyped"), ("8.6", "--layerPrecisions=")])
def test_the_output_says_how_to_keep_the_nodes_in_fp32(release, flag, tmp_path):
    asked = {"tensorrt_version": release, "to_fp16": True, "output": tmp_path / "o.onnx"}
    onnx.save(spectrogram(), tmp_path / "m.onnx")
    assert flag in str(rewriter.optimize(tmp_path / "m.onnx", passes=[], verify=False, **asked).report)
