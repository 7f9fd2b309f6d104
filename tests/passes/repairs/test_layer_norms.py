"""Every spelling of a layer norm is fused, and what cannot be is named."""

import numpy as np
import onnx
import oracle
import pytest
from building import needs_parser, noise, parser_error
from onnx.reference import ReferenceEvaluator
from onnx_text import parsed

import rewriter

NAME = "fuse-layer-norms"
_CENTERED = "m = MEAN(x)  d = Sub(x, m)"
_VARIANCE = f"{_CENTERED}  p = Pow(d, two)  v = MEAN(p)  e = Add(v, eps)"
_PLAIN = f"{_VARIANCE}  s = Sqrt(e)  n = Div(d, s)"
_AFFINE = "t = Mul(n, g)  y = Add(t, b)"
_MOMENTS = "m = MEAN(x)  p = Mul(x, x)  q = MEAN(p)  k = Mul(m, m)  v = Sub(q, k)"
_FOLDED = "s = Sqrt(e)  r = Reciprocal(s)  i = Mul(r, g)  u = Mul(x, i)  w = Mul(m, i)  o = Sub(b, w)  y = Add(u, o)"
SPELLINGS = {
    "PyTorch": f"{_PLAIN}  {_AFFINE}",
    "no bias": f"{_PLAIN}  y = Mul(g, n)",
    "no gain": f"{_PLAIN}  y = Add(b, n)",
    "bare": f"{_VARIANCE}  s = Sqrt(e)  y = Div(d, s)",
    "Mul": f"{_CENTERED}  p = Mul(d, d)  v = MEAN(p)  e = Add(eps, v)  s = Sqrt(e)  n = Div(d, s)  {_AFFINE}",
    "two Subs": f"{_VARIANCE}  s = Sqrt(e)  c = Sub(x, m)  n = Div(c, s)  {_AFFINE}",
    "two means": f"{_VARIANCE}  s = Sqrt(e)  l = MEAN(x)  c = Sub(x, l)  n = Div(c, s)  {_AFFINE}",
    "Reciprocal": f"{_VARIANCE}  s = Sqrt(e)  r = Reciprocal(s)  n = Mul(r, d)  {_AFFINE}",
    "one over": f"{_VARIANCE}  s = Sqrt(e)  r = Div(one, s)  n = Mul(d, r)  {_AFFINE}",
    "Pow -0.5": f"{_VARIANCE}  r = Pow(e, half)  n = Mul(d, r)  {_AFFINE}",
    "gain first": f"{_VARIANCE}  s = Sqrt(e)  t = Mul(g, d)  n = Div(t, s)  y = Add(n, b)",
    "unbiased": f"{_CENTERED}  p = Mul(d, d)  v = MEAN(p)  f = Mul(v, two)  e = Add(f, eps)  {_FOLDED}",
    "moments": f"{_MOMENTS}  e = Add(v, eps)  s = Sqrt(e)  d = Sub(x, m)  n = Div(d, s)  {_AFFINE}",
    "Flax": f"{_MOMENTS}  c = Max(zero, v)  e = Add(c, eps)  {_FOLDED}",
    "Keras": f"{_VARIANCE}  {_FOLDED}",
}


def _model(body, shape="N,5,16", axes=(-1,), gain=(16,), opset=17, floats=np.float32, outputs="", **constants):
    kind = "float16" if floats == np.float16 else "float"
    if opset < 18:
        body = body.replace("MEAN(", f"ReduceMean<axes={list(axes)}>(")
    else:
        body = body.replace("MEAN(x)", "ReduceMean(x, axes)").replace("MEAN(p)", "ReduceMean(p, axes)")
    numbers = {"zero": 0.0, "one": 1.0, "two": 2.0, "half": -0.5, "eps": 0.01, "axes": list(axes), "g": gain, "b": gain}
    text = f"({kind}[{shape}] x) => ({kind}[{shape}] y{outputs}) {{ {body} }}"
    return parsed(text, opset, floats, **(numbers | constants))


def _fused(before, **options):
    after = rewriter.optimize(before, passes=[NAME], verify=False, **options).model
    oracle.assert_equivalent(before, after, [{"x": feed["x"] * 3 + 1} for feed in noise(before, N=2, L=7)])
    return after


def _notes(model, **options):
    return [each for each in rewriter.check(model, **options).findings if each.code == "fp16-overflow"]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "form", [{}, {"opset": 18}, {"axes": (1, 2), "gain": (5, 16)}, {"axes": (-1, -2)}, {"gain": (1, 1, 16)}]
)
def test_a_spelling_becomes_one_node(spelling, form):
    before = _model(SPELLINGS[spelling], **form)
    assert oracle.counts(_fused(before)) == {"LayerNormalization": 1}
    assert _notes(before, skip=[NAME, "cleanup"]) and not _notes(before)


def test_sums_without_their_axes_are_followed():
    body = """t = ReduceSum<keepdims=0>(x, axes)  a = Mul(t, share)  p = Mul(x, x)  z = ReduceSum<keepdims=0>(p, axes)
        q = Div(z, count)  k = Mul(a, a)  v = Sub(q, k)  f = Add(v, eps)
        e = Unsqueeze(f, axes)  m = Reshape(a, kept)"""
    before = _model(f"{body}  {_FOLDED}", "N,5,12", gain=(12,), share=1 / 12, count=12.0, kept=[-1, 5, 1])
    assert oracle.counts(_fused(before)) == {"LayerNormalization": 1}


def test_a_batch_that_inference_knows_by_two_names():
    body = """a = ReduceMean<axes=[1], keepdims=0>(x)  z = Slice(x, first, many, first)  l = Shape<end=1>(z)
        kept = Concat<axis=0>(l, unit)  f = Reshape(a, kept)  m = Expand(f, kept)
        d = Sub(x, m)  p = Mul(d, d)  v = MEAN(p)  e = Add(v, eps)"""
    before = _model(f"{body}  {_FOLDED}", "N,16", unit=[1], first=[0], many=[99])
    assert oracle.counts(_fused(before)) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "body",
    [
        SPELLINGS["PyTorch"],
        f"f = Cast<to=1>(x)  {_PLAIN.replace('(x', '(f')}  h = Cast<to=10>(n)  t = Mul(h, g)  y = Add(t, b)",
        f"""{_CENTERED}  f = Cast<to=1>(d)  p = Mul(f, f)  v = MEAN(p)  e = Add(v, eps)  s = Sqrt(e)
            h = Cast<to=10>(s)  n = Div(d, h)  {_AFFINE}""",
    ],
)
def test_an_fp16_model_and_its_casts(body):
    before = _model(body, floats=np.float16, eps=np.float32(0.01) if "Cast" in body else 0.01)
    result = rewriter.optimize(before)
    assert oracle.counts(result.model) == {"LayerNormalization": 1}
    assert result.report.to_dict()["verification"]["outcome"] == "equivalent"


def test_a_gain_for_each_channel_follows_a_norm_over_the_positions():
    after = _fused(_model(SPELLINGS["Keras"], "N,4,6,6", (2, 3), (4, 1, 1)))
    assert oracle.counts(after) == {"LayerNormalization": 1, "Mul": 1, "Add": 1}


def test_a_normalized_tensor_that_others_read_is_the_result():
    after = _fused(_model(SPELLINGS["PyTorch"], outputs=", float[N,5,16] n"))
    assert oracle.counts(after) == {"LayerNormalization": 1, "Mul": 1, "Add": 1}


@pytest.mark.parametrize(
    "body",
    [
        f"{_CENTERED}  p = Pow(d, two)  v = MEAN(p)  s = Sqrt(v)  e = Add(s, eps)  y = Div(d, e)",
        "p = Pow(x, two)  v = MEAN(p)  e = Add(v, eps)  s = Sqrt(e)  r = Reciprocal(s)  y = Mul(x, r)",
        f"{_VARIANCE}  s = Sqrt(e)  y = Div(x, s)",
        f"{_CENTERED}  p = Pow(d, two)  v = ReduceMean<axes=[1]>(p)  e = Add(v, eps)  s = Sqrt(e)  y = Div(d, s)",
        f"{_PLAIN}  l = Log(s)  y = Add(n, l)",
        f"{_CENTERED}  p = Mul(d, d)  v = ReduceMean<axes=[2], keepdims=0>(p)  s = Sqrt(v)  y = Div(d, s)",
    ],
    ids=["epsilon outside", "RMS", "not centered", "other axes", "shared deviation", "misaligned"],
)
def test_what_is_no_layer_norm_is_left_and_named(body):
    before = _model(body, "16,16,16")
    assert not rewriter.optimize(before, passes=[NAME], force=True, verify=False).changed
    [note] = _notes(before)
    assert (note.severity, note.node) == ("note", "p") and "FP32" in note.fix


def test_a_very_long_norm_is_fused_only_on_demand():
    before = _model(SPELLINGS["bare"], "1,2,131072")
    assert oracle.counts(rewriter.optimize(before, verify=False).model) == oracle.counts(before) and _notes(before)
    assert oracle.counts(oracle.forced(before, NAME)) == {"LayerNormalization": 1}


def test_a_norm_over_the_channels_gets_its_transposes_only_on_demand():
    before = _model(SPELLINGS["PyTorch"], "N,16,L,6", (1,), (16, 1, 1))
    assert not rewriter.optimize(before, skip=["cleanup"], verify=False).changed and _notes(before)
    assert oracle.counts(_fused(before, force=True)) == {"LayerNormalization": 1, "Transpose": 2}
    assert oracle.counts(_fused(_model(SPELLINGS["PyTorch"], "N,16,1,1", (1,), (16, 1, 1)))) == {
        "LayerNormalization": 1
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tensorrt_version": "8.6"},
        {"tensorrt_version": "10.3", "precision": "int8"},
        {"target": "tensorrt-rtx"},
        {"target": "orin-dla", "tensorrt_version": "10.3"},
    ],
)
def test_it_is_applied_for_the_overflow_and_not_as_a_repair(options):
    before = _model(SPELLINGS["PyTorch"], "1,4,5,16")
    report = rewriter.optimize(before, **options).report.to_dict()
    applied = [each for each in report["remarks"] if each["kind"] == "applied" and each["code"] != "cleanup"]
    assert [(each["pass"], each["code"]) for each in applied] == [(NAME, "overflow")]
    assert not rewriter.check(before, **options).passed


@pytest.mark.parametrize(
    ("opset", "options", "cure"),
    [
        (16, {}, "opset 17"),
        (17, {"tensorrt_version": "8.5"}, "TensorRT 8.6"),
        (17, {"precision": "tf32"}, None),
        (16, {"target": "tensorrt-rtx"}, None),
    ],
)
def test_without_the_operator_there_is_a_note_where_the_fp16_flag_applies(opset, options, cure):
    before = _model(SPELLINGS["PyTorch"], opset=opset)
    result = rewriter.optimize(before, skip=["cleanup"], verify=False, **options)
    assert not result.changed
    reported = [each["fix"] for each in result.report.to_dict()["findings"] if each["code"] == "fp16-overflow"]
    assert reported == [note.fix for note in _notes(before, **options)]
    assert [cure in fix for fix in reported] == [True] * bool(cure)


@pytest.mark.parametrize("release", ["8.6", "11.0"])
def test_the_opset_is_raised_for_a_release_that_is_known_to_have_the_operator(release):
    after = rewriter.optimize(_model(SPELLINGS["PyTorch"], opset=13), tensorrt_version=release).model
    assert after.opset_import[0].version == 17 and oracle.nodes(after, "LayerNormalization")


def test_the_squares_that_overflowed_in_true_fp16_are_gone():
    before = _model(SPELLINGS["PyTorch"], floats=np.float16)
    feed = {"x": noise(before, 600, N=1)[0]["x"].astype(np.float16)}
    [exact] = oracle.run(before, [{"x": feed["x"].astype(np.float32)}])
    with np.errstate(over="ignore"):
        assert oracle.difference(exact, [ReferenceEvaluator(before).run(None, feed)[0].astype(np.float32)]) > 0.3
    after = rewriter.optimize(before, verify=False).model
    assert oracle.attribute(oracle.nodes(after)[0], "stash_type", 1) == onnx.TensorProto.FLOAT
    assert oracle.difference(exact, oracle.run(after, [{"x": feed["x"].astype(np.float32)}])[0]) < 1e-4


@needs_parser
def test_the_result_parses():
    assert parser_error(_fused(_model(SPELLINGS["Keras"], axes=(1, 2)))) is None
