"""FP16's range: `--to-fp16` keeps in FP32 what would leave it, and a split that comes close is named."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_text import noise, parsed

import rewriter
from rewriter.convert.fp16 import to_fp16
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
    "large constant": "n = Div(c, million)",
    "small values": "p = Div(c, million)  q = Div(p, million)  r = Mul(q, million)  n = Mul(r, million)",
}


def around(middle, tail="y = Conv(n, v)", kind="float"):
    text = f"(float[1,3,8] x) => ({kind}[1,C,8] y) {{ c = Conv(x, u)  {middle}  {tail} }}"
    constants = {"two": 2.0, "eps": 1e-6, "axis": [1], "million": 1e6}
    return parsed(text, u=noise(16, 3, 1) * 200, v=noise(16, 16, 1) / 4, **constants)


def true_error(model, half):
    """ONNX's own evaluator computes in NumPy's FP16."""
    feed = {"x": noise(1, 3, 8, seed=7).astype(np.float32)}
    with np.errstate(all="ignore"):
        expected, actual = (ReferenceEvaluator(each).run(None, feed)[0] for each in (model, half))
    return np.nan_to_num(np.linalg.norm(actual - expected) / np.linalg.norm(expected), nan=np.inf)


def converted(model, **options):
    result = rewriter.optimize(model, passes=[], to_fp16=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result.model, " ".join(result.report.to_dict()["notes"])


@pytest.mark.parametrize("kind", [*NORMS, *OTHERS])
def test_what_would_leave_the_range_stays_in_fp32(kind):
    model = around((NORMS | OTHERS)[kind])
    assert true_error(model, to_fp16(model)) > 0.1
    assert compare_models(load(model), load(to_fp16(model)), terms=Terms(lossy=0.02)).outcome == "different"
    half, notes = converted(model)
    assert true_error(model, half) < 0.01
    assert "in FP32" in notes and "overflow" in notes
    assert {tensor.name: tensor.data_type for tensor in half.graph.initializer}["u"] == onnx.TensorProto.FLOAT16


def test_a_norm_stays_in_fp32_without_the_check_and_inside_a_branch():
    branch = f"""yes = Greater(two, eps)  n = If(yes) <then_branch = t () => (float[1,16,8] i) {{
        {NORMS["layer"].replace("n = Div", "i = Div")} }}, else_branch = f () => (float[1,16,8] j) {{ j = Neg(c) }}>"""
    for model in (around(NORMS["layer"]), around(branch)):
        half, notes = converted(model, verify=False)
        assert true_error(model, half) < 0.01
        assert "kept 5 nodes in FP32" in notes


def test_an_output_beyond_the_range_is_made_in_fp32():
    model = around("n = Mul(c, c)", "y = Neg(n)")
    assert true_error(model, converted(model)[0]) < 0.01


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


@pytest.mark.parametrize(("scale", "warns"), [(1, False), (500, True)])
def test_partial_sums_near_the_limit_are_named(scale, warns):
    model = parsed("(float[1,8,40,40] x) => (float[1,8,2,40] y) { y = Conv(x, w) }", w=noise(8, 8, 39, 1) * scale)
    result = rewriter.optimize(model, target="orin-dla", passes=["split-kernel"])
    assert result.changed
    assert any("partial sum" in note and "65504" in note for note in result.report.to_dict()["notes"]) == warns
