"""FP16's range: `--to-fp16` keeps in FP32 what would leave it, and a split that comes close is named."""

import numpy as np
import onnx
import pytest
from half_models import converted, in_half, true_error
from onnx_text import noise, parsed

import rewriter
from rewriter.convert.fp16 import flow_of, to_fp16
from rewriter.convert.narrowing import narrowed
from rewriter.graph.load import load
from rewriter.verify.models import compare_models
from rewriter.verify.pair import Terms

NORMS = {
    "layer": """m = ReduceMean<axes=[1]>(c)  d = Sub(c, m)  p = Pow(d, two)  q = ReduceMean<axes=[1]>(p)
        e = Add(q, eps)  s = Sqrt(e)  n = Div(d, s)""",
    "RMS": """p = Mul(c, c)  q = ReduceMean<axes=[1]>(p)  e = Add(q, eps)  s = Sqrt(e)  r = Reciprocal(s)
        n = Mul(c, r)""",
    "L2": "p = Pow(c, two)  q = ReduceSum(p, axis)  s = Sqrt(q)  e = Max(s, eps)  n = Div(c, e)",
    "sum of squares": "q = ReduceSumSquare<axes=[1]>(c)  e = Add(q, eps)  s = Sqrt(e)  n = Div(c, s)",
}
OTHERS = {
    "cube": "p = Mul(c, c)  q = Mul(p, c)  n = Div(q, million)",
    "product": "r = Relu(c)  p = Mul(r, c)  q = Mul(p, c)  n = Softsign(q)",
    "large constant": "n = Div(c, million)",
    "small values": "p = Div(c, million)  q = Div(p, million)  r = Mul(q, million)  n = Mul(r, million)",
}


def around(middle, tail="y = Conv(n, v)", kind="float"):
    text = f"(float[1,3,8] x) => ({kind}[1,C,8] y) {{ c = Conv(x, u)  {middle}  {tail} }}"
    constants = {"two": 2.0, "eps": 1e-6, "axis": [1], "million": 1e6}
    return parsed(text, u=noise(16, 3, 1) * 200, v=noise(16, 16, 1) / 4, **constants)


X = noise(1, 3, 8, seed=7)


@pytest.mark.parametrize("kind", [*NORMS, *OTHERS])
def test_what_would_leave_the_range_stays_in_fp32(kind):
    model = around((NORMS | OTHERS)[kind])
    flow = flow_of(model)
    whole = narrowed(flow, flow.steps, {})
    assert true_error(model, whole, x=X) > 0.1
    assert compare_models(load(model), load(whole), terms=Terms(lossy=0.02)).outcome == "different"
    half, notes = converted(model)
    assert true_error(model, half, x=X) < 0.01
    assert "in FP32" in notes and "overflow" in notes
    assert {tensor.name: tensor.data_type for tensor in half.graph.initializer}["u"] == onnx.TensorProto.FLOAT16


def test_a_norm_stays_in_fp32_without_the_check_and_inside_a_branch():
    branch = f"""yes = Greater(two, eps)  n = If(yes) <then_branch = t () => (float[1,16,8] i) {{
        {NORMS["layer"].replace("n = Div", "i = Div")} }}, else_branch = f () => (float[1,16,8] j) {{ j = Neg(c) }}>"""
    for model in (around(NORMS["layer"]), around(branch)):
        half, notes = converted(model, verify=False)
        assert true_error(model, half, x=X) < 0.01
        assert "kept 5 nodes in FP32" in notes


def test_an_output_beyond_the_range_is_made_in_fp32():
    model = around("n = Mul(c, c)", "y = Neg(n)")
    assert true_error(model, converted(model)[0], x=X) < 0.01


def test_an_overflow_ahead_of_an_integer_output_is_seen():
    model = around(OTHERS["cube"], "y = ArgMax<axis=1>(n)", "int64")
    assert "in FP32" in converted(model)[1]


def test_scores_beside_boxes_are_held_to_their_own_scale():
    text = """(float[1,8,100] x) => (float[1,16,100] y) { boxes = Mul(x, size)  a = Add(x, size)  b = Sub(a, size)
        scores = Sigmoid(b)  y = Concat<axis=1>(boxes, scores) }"""
    with pytest.raises(rewriter.NotEquivalentError, match="--to-fp16 failed its check"):
        converted(parsed(text, size=4000.0))


def test_an_ordinary_model_is_converted_whole_and_not_called_unchanged():
    model = around("n = Relu(c)")
    result = rewriter.optimize(model, passes=[], to_fp16=True)
    assert result.model == to_fp16(model)
    assert "unchanged" not in str(result.report) and "in FP32" not in str(result.report)


def image_model(nodes, **constants):
    text = f"(float[1,3,16,16] x) => (float[1,8,16,16] y) {{ {nodes}  y = Conv(n, v) }}"
    return parsed(text, u=(8, 3, 1, 1), v=(8, 8, 1, 1), **constants)


PIXELS = np.random.default_rng(3).integers(0, 256, (1, 3, 16, 16))
PRODUCT = "c = Conv(x, u)  r = Relu(c)  a = Conv(r, v)  p = Mul(r, a)  q = Mul(p, c)  n = Softsign(q)"


def test_an_image_model_survives_pixels_up_to_255():
    model = image_model(PRODUCT)
    assert true_error(model, to_fp16(model), x=PIXELS) > 0.1
    half, notes = converted(model)
    assert true_error(model, half, x=PIXELS) < 0.02 and all(in_half(half, "Conv")) and "0 to 255" in notes
    assert converted(half, verify=False)[0] == half


def test_given_inputs_say_how_bright_the_images_are():
    assert "in FP32" not in converted(image_model(PRODUCT), inputs={"x": PIXELS / 255})[1]


def test_a_model_for_bright_images_is_not_refused_for_dim_noise():
    model = image_model(
        "s = Sub(x, mean)  c = Conv(s, u)  i = InstanceNormalization(c, one, zero)  n = Relu(i)",
        mean=127.5,
        one=np.ones(8),
        zero=np.zeros(8),
    )
    half, _ = converted(model)
    assert true_error(model, half, x=PIXELS) < 0.002 and in_half(half, "Conv")[-1]


def test_made_up_data_does_not_overrule_given_inputs():
    text = "(float[1,8,40] x) => (float[1,8,40] y) { c = Conv(x, w, bias)  y = Sub(c, offset) }"
    model = parsed(text, w=(8, 8, 1), bias=np.full(8, 1000.0), offset=1000.0)
    assert "on made-up data" in converted(model, inputs={"x": noise(1, 8, 40) * 1000})[1]
    with pytest.raises(rewriter.NotEquivalentError, match="--rtol"):
        converted(model, inputs={"x": noise(1, 8, 40)})


def test_scores_that_noise_leaves_near_zero_are_judged_by_their_logits():
    text = "(float[1,8,40] x) => (float[1,8,40] y) { c = Conv(x, w)  a = Add(c, bias)  y = Sigmoid(a) }"
    result = rewriter.optimize(parsed(text, w=(8, 8, 1), bias=-16.0), passes=[], to_fp16=True)
    assert "ahead of their Sigmoid" in result.report.to_dict()["verification"]["message"]
    assert in_half(result.model, "Sigmoid") == [True]


def test_an_overflow_inside_a_branch():
    branch = """yes = Greater(two, eps)  n = If(yes) <then_branch = t () => (float[1,16,8] i) { r = Relu(c)
        p = Mul(r, c)  i = Softsign(p) }, else_branch = f () => (float[1,16,8] j) { j = Neg(c) }>"""
    model = around(branch)
    assert true_error(model, converted(model)[0], x=X) < 0.01


def test_predicted_lengths_are_those_of_fp32():
    text = """(float[1,8,300] x) => (float[1,8,L] y) { c = Conv(x, w)  a = Relu(c)  b = Mul(a, k)
        d = Ceil(b)  s = ReduceSum(d)  t = Mod<fmod=1>(s, most)  n = Cast<to=7>(t)  z = Reshape(n, one)
        e = Conv(x, w)  y = Slice(e, zero, z, axis) }"""
    model = parsed(text, w=(8, 8, 1), k=30.0, most=299.0, one=[1], zero=[0], axis=[2])
    half, notes = converted(model)
    assert in_half(half, "Conv") == [False, True] and "rounding" in notes


def test_the_report_gives_the_error_of_the_fp16_model():
    text = """(float[1,32,8,8] x) => (float[1,32,8,8] y) { c = Conv(x, w)  t = Transpose<perm=[0,2,3,1]>(c)  r = Relu(t)
        y = Transpose<perm=[0,3,1,2]>(r) }"""
    model = parsed(text, w=(32, 32, 1, 1))
    result = rewriter.optimize(model, passes=["push-transposes"], force=True, to_fp16=True)
    report = result.report.to_dict()
    [output] = report["verification"]["outputs"]
    assert report["rewrites"] and output["tolerance"] == 0.02
    assert output["error"] == pytest.approx(true_error(model, result.model, x=noise(1, 32, 8, 8)), rel=0.3)
    assert f"{output['error']:.2g}" in report["verification"]["message"]
