"""`--fit-int8` from end to end."""

import json

import numpy as np
import onnx
import pytest
from int8_models import SMALL, C, feeds, quantized, scales_read
from onnx_text import noise, parsed
from onnxruntime import quantization
from oracle import counts, run, stored
from quantizing import by_onnxruntime
from samples import command, refused

import rewriter

RESIDUAL = "a = Conv({x}, $u); r = Relu(a); b = Conv({r}, $v); s = Add(b, r); t = Relu(s); y = Conv({t}, $w)"


def fitted(model, **options):
    return rewriter.optimize(model, fit_int8=True, passes=[], **options)


def error(reference, model, count=2):
    data = feeds(reference, count)
    expected, actual = (np.array(run(each, data), np.float64) for each in (reference, model))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def float_net():
    text = """(float[1,16,12,12] x) => (float[1,10] y) {
        a = Conv<pads=[1,1,1,1]>(x, u, bias)  r = Relu(a)  b = Conv(r, v, bias)  k = Clip(b, low, high)
        c = Conv(k, w, bias)  s = Add(c, r)  t = Relu(s)  p = GlobalAveragePool(t)  f = Flatten(p)
        y = Gemm<transB=1>(f, z) }"""
    weights = {"u": (16, 16, 3, 3), "v": noise(16, 16, 1, 1), "w": (16, 16, 1, 1), "z": (10, 16)}
    return parsed(text, bias=noise(16) / 4, low=0.0, high=6.0, **weights)


@pytest.mark.parametrize("integers", [quantization.QuantType.QInt8, quantization.QuantType.QUInt8])
def test_the_defaults_of_onnx_runtime_come_to_run_in_int8(integers):
    exact = float_net()
    before = by_onnxruntime(exact, feeds(exact)[0]["x"], activation_type=integers, weight_type=integers)
    result = rewriter.optimize(before, fit_int8=True, inputs=feeds(exact))
    after, report = result.model, result.report.to_dict()
    assert [each["precision"] for each in report["int8"]["layers"]] == ["int8"] * 4
    assert not [each for each in report["findings"] if each["code"].startswith(("int8-", "build-"))]
    assert (counts(after)["Relu"], counts(after)["Clip"]) == (2, 1)
    assert error(exact, after) < 2 * error(exact, before)
    assert 0 < report["fit"]["errors"]["fitted"]["y"] < 0.1
    assert "--fit-int8" in report["conversions"]


def test_the_reported_error_is_that_on_the_given_inputs():
    before = quantized(RESIDUAL, SMALL)
    result = fitted(before, inputs=feeds(before, 1))
    errors = result.report.to_dict()["fit"]["errors"]
    assert errors["data"] == "given"
    assert errors["fitted"]["y"] == pytest.approx(error(before, result.model, 1), rel=0.05)


def test_a_residual_is_read_through_the_pair_of_its_layer():
    after = fitted(quantized(RESIDUAL, SMALL)).model
    assert scales_read(after, "Add") == [[None, 0.03]]
    assert counts(after)["QuantizeLinear"] == 3


def test_the_pairs_that_part_a_layer_from_its_sum_and_its_activation_go():
    body = "a = Conv({x}, $u); s = Add({a}, {x}); g = Sigmoid({s}); m = Mul({s}, {g})"
    after = fitted(quantized(body + "; b = Conv({m}, $v); y = Identity({b})", SMALL)).model
    assert counts(after)["QuantizeLinear"] == 2
    assert scales_read(after, "Add") == [[None, 0.03]]


@pytest.mark.parametrize(("factor", "first"), [(2, 0.06), (8, 0.03)])
def test_a_concat_gets_one_scale_unless_a_layer_would_lose_over_two_bits(factor, first):
    body = "a = Conv({x}, $u); b = Conv({a}, $v); c = Concat<axis=1>({a}, {b:N}); y = Conv({c:N}, $w)"
    after = fitted(quantized(body.replace("N", str(factor)), SMALL, w=(C, 2 * C, 1, 1))).model
    assert [each[0] for each in scales_read(after, "Conv")] == [0.03, first, round(0.03 * factor, 5)]


@pytest.mark.parametrize("weights", ["v", "$v:1"])
def test_float_weights_and_those_with_scales_on_the_wrong_axis_are_rounded_by_output_channel(weights):
    before = quantized(f"y = Conv({{x}}, {weights})", SMALL, v=(32, C, 3, 3))
    result = fitted(before)
    assert result.report.to_dict()["fit"]["rounded_weights"] == 1
    assert sorted(array.shape for array in stored(result.model).values() if array.size > 1) == [
        (32,),
        (32,),
        (32, C, 3, 3),
    ]
    assert 0 < error(before, result.model) < 0.02


def test_a_layer_that_was_left_in_floating_point_stays_so():
    before = quantized("a = Conv({x}, $u); r = Relu(a); y = Conv(r, v)", SMALL, v=(C, C, 1, 1))
    after = fitted(before).model
    assert scales_read(after, "Conv") == [[0.03, "per channel"], [None, None]]
    assert error(before, after) < 1e-5


def test_a_residual_without_a_range_takes_one_from_the_inputs():
    before = quantized("a = Conv({x}, $u); b = Conv({x}, $v); s = Add(a, b); y = Conv({s}, $w)", SMALL)
    without = fitted(before)
    assert scales_read(without.model, "Add") == [[None, None]]
    assert [each.fix for each in without.report.findings if each.code == "missing-scales"] == [
        "give real data with --inputs"
    ]
    measured = fitted(before, inputs=feeds(before))
    assert measured.report.to_dict()["fit"]["measured"] == ["b"]
    assert scales_read(measured.model, "Add")[0][1] > 0


@pytest.mark.parametrize(("opset", "floats"), [(11, np.float32), (19, np.float16)])
def test_scales_have_the_form_that_the_opset_allows(opset, floats):
    io = SMALL.replace("float", "float16") if floats is np.float16 else SMALL
    after = fitted(quantized("y = Conv({x}, v)", io, opset, floats, v=(C, C, 1, 1))).model
    onnx.checker.check_model(after, full_check=True)
    assert (scales_read(after, "Conv")[0][1] == "per channel") == (opset >= 13)


def test_a_plan_records_the_flag_and_replays_it(tmp_path):
    before, plan = quantized(RESIDUAL), tmp_path / "plan.json"
    first = rewriter.optimize(before, fit_int8=True, save_plan=plan, verify=False)
    assert json.loads(plan.read_text())["settings"]["fit_int8"] is True
    assert rewriter.optimize(before, plan=plan, verify=False).model == first.model


def test_it_never_runs_under_fix(tmp_path, capsys):
    onnx.save(quantized(RESIDUAL, SMALL), path := tmp_path / "model.onnx")
    content = path.read_bytes()
    assert "--fit-int8 is lossy" in refused(capsys, "check", path, "--fix", "--fit-int8")
    (tmp_path / "pyproject.toml").write_text("[tool.trt-rewriter]\nfit-int8 = true\n")
    command(capsys, "check", path, "--fix")
    assert path.read_bytes() == content
    assert "--fit-int8" in command(capsys, "optimize", path, "-o", tmp_path / "fast.onnx")[1]


@pytest.mark.parametrize(
    ("body", "options", "cause"),
    [
        ("y = Relu(x)", {}, "--fit-int8 cannot convert this model: it has no Q/DQ nodes"),
        ("y = Relu({x})", {}, "no convolution or matrix product reads quantized data"),
        (RESIDUAL, {"target": "orin-dla"}, "for the DLA, give --calibration-cache"),
        (RESIDUAL, {"precision": "fp16"}, "give --precision int8"),
        (RESIDUAL, {"calibration_cache": "model.cache"}, "give only one"),
    ],
)
def test_what_it_cannot_do_is_named(body, options, cause):
    with pytest.raises(rewriter.InputError, match=cause):
        fitted(quantized(body, SMALL), **options)


@pytest.mark.parametrize("has_data", [False, True])
def test_it_goes_with_changed_inputs(has_data):
    io = "(float[n,3,h,w] x) => (float[n,64,h,w] y)"
    before = quantized("a = Conv({x}, $u); y = Conv({a}, $v)", io, u=(C, 3, 1, 1))
    frames = [{"x": np.random.default_rng(0).integers(0, 256, (1, 8, 6, 3), np.uint8)}]
    camera = {"input_type": ["x:uint8"], "input_layout": ["x:nhwc"], "mean": {"x": [128] * 3}, "std": {"x": [64] * 3}}
    result = fitted(before, shapes={"x": (1, 8, 6, 3)}, inputs=frames if has_data else None, **camera)
    assert result.report.to_dict()["fit"]["errors"]["fitted"]["y"] < 0.01
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8


def test_the_page_shows_the_prediction_and_the_error(tmp_path):
    fitted(quantized(RESIDUAL, SMALL), report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "3 of 3 layers in INT8" in page and "fitted the model to INT8, which is lossy" in page
