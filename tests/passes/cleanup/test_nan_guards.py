"""Attention's IsNaN and Where go only where no row can be wholly masked."""

import numpy as np
import oracle
import pytest
from idioms import in_half, model, tidied

NAME = "drop-nan-guards"
_MIN, _INF = "-3.4028234e38", "float{-inf}"
_INPUTS = "float[n,3,3] q, bool[n,1,3] b, int64[n,1,3] i, float[n,1,3] f"
_FROM_INTEGERS = "c = Cast<to=1>(i); o = Sub(1.0, c); m = Mul(o, {}); t = Add(s, m)"
_TRIANGLE = """l = Shape<start=1>(q); e = Expand(1.0, l); r = Trilu<upper=0>(e); z = Equal(r, 0.0)
    m = Where(z, -3.4028234e38, 0.0); t = Add(s, m)"""


def _mask(rows, masked="-inf"):
    return "float[3,3]{" + ",".join("0" if each == "o" else masked for each in rows.replace(" ", "")) + "}"


def _model(masking, softmax="Softmax", inputs=_INPUTS):
    nodes = f"s = MatMul(q, q); {masking}; w = {softmax}(t); a = IsNaN(w); g = Where(a, 0.0, w); y = MatMul(g, q)"
    if "float16" in inputs:
        nodes = in_half(nodes)
    return model(nodes, inputs)


_ONES = "l = Shape(f); e = ConstantOfShape<value=float[1]{1}>(l)"
_UNPADDED = f"""{_ONES}; c = Cast<to=9>(e); k = Gather(l, 2); r = Range(0, k, 1)
    z = GreaterOrEqual(r, 0); o = And(z, c)
    m = Where(o, 0.0, {_INF}); t = Add(s, m)"""
SAFE = {
    "a mask of ones": _UNPADDED,
    "an inverted mask of ones": f"{_ONES}; o = Sub(1.0, e); c = Cast<to=9>(o); m = Where(c, {_MIN}, o); t = Add(s, m)",
    "no mask": "t = Div(s, 8.0)",
    "causal": f"t = Add(s, {_mask('o-- oo- ooo')})",
    "causal by the minimum": f"t = Add({_mask('o-- oo- ooo', _MIN)}, s)",
    "causal by Where": f"t = Where(bool[3,3]{{1,0,0,1,1,0,1,1,1}}, s, {_INF})",
    "a window": f"t = Add(s, {_mask('o-- -o- --o')})",
    "moderate": "m = Where(b, 0.0, -10000.0); t = Add(s, m)",
    "moderate from integers": _FROM_INTEGERS.format("-10000.0"),
    "moderate and causal": f"m = Where(b, 0.0, -100.0); u = Add(s, m); t = Add(u, {_mask('o-- oo- ooo')})",
    "a bias of scores": "r = MatMul(q, float[3,3]); u = Transpose<perm=[0,2,1]>(r); t = Add(s, u)",
}
UNSAFE = {
    "a mask of zeros": _UNPADDED.replace("{1}", "{0}"),
    "a mask of ones and a fed one": _UNPADDED.replace("And(z, c)", "And(c, b)"),
    "positions that fall short": _UNPADDED.replace("(r, 0)", "(r, 5)"),
    "positions below zero": _UNPADDED.replace("Range(0, k", "Range(-3, 0"),
    "-inf at run time": f"m = Where(b, 0.0, {_INF}); t = Add(s, m)",
    "the minimum at run time": f"m = Where(b, 0.0, {_MIN}); t = Add(s, m)",
    "filled at run time": "t = Where(b, s, -1000000000.0)",
    "the minimum from integers": _FROM_INTEGERS.format(_MIN),
    "a huge factor": "c = Cast<to=1>(b); o = Sub(c, 1.0); m = Mul(o, 1000000000.0); t = Add(s, m)",
    "fed as floats": "t = Add(s, f)",
    "a logarithm": "c = Cast<to=1>(b); m = Log(c); t = Add(s, m)",
    "a closed row": f"t = Add(s, {_mask('--- oo- ooo')})",
    "a closed row by the minimum": f"t = Add(s, {_mask('--- oo- ooo', _MIN)})",
    "two masks that close a row": f"u = Add(s, {_mask('o-- oo- ooo', _MIN)}); t = Add(u, {_mask('-oo ooo ooo', _MIN)})",
    "causal and padded": f"m = Where(b, 0.0, {_MIN}); u = Add(s, m); t = Add(u, {_mask('o-- oo- ooo')})",
    "a transposed mask": f"u = Add(s, {_mask('o-- o-- o--', _MIN)}); t = Transpose<perm=[0,2,1]>(u)",
}


@pytest.mark.parametrize("name", SAFE)
def test_the_guard_goes(name):
    scores = np.random.default_rng(0).standard_normal((2, 3, 3)).astype(np.float32)
    closed = {"q": scores, "b": np.zeros((2, 1, 3), bool), "i": np.zeros((2, 1, 3), np.int64), "f": scores[:, :1]}
    assert not oracle.nodes(tidied(_model(SAFE[name]), NAME, feeds=[closed]), "IsNaN")


@pytest.mark.parametrize("name", UNSAFE)
def test_the_guard_stays(name):
    before = _model(UNSAFE[name])
    assert oracle.forced(before, NAME) == before
    assert oracle.refusals(before, NAME) == {"row-can-be-masked"}


def test_a_causal_mask_of_any_length():
    inputs, scores = "float[n,h,h] q", np.random.default_rng(0).standard_normal((2, 5, 5)).astype(np.float32)
    assert not oracle.nodes(tidied(_model(_TRIANGLE, inputs=inputs), NAME, feeds=[{"q": scores}]), "IsNaN")
    for old, new in (("(e)", "(e, -1)"), ("upper=0", "upper=1"), ("-3.4028234e38, 0.0", "0.0, -3.4028234e38")):
        assert oracle.refusals(_model(_TRIANGLE.replace(old, new), inputs=inputs), NAME) == {"row-can-be-masked"}


def test_the_rows_are_those_of_the_softmax():
    masking = f"t = Add(s, {_mask('o-- o-- o--', _MIN)})"
    assert not oracle.refusals(_model(masking), NAME)
    assert oracle.refusals(_model(masking, "Softmax<axis=1>"), NAME) == {"row-can-be-masked"}


@pytest.mark.parametrize(("value", "codes"), [("-65504.0", {"row-can-be-masked"}), ("-10000.0", set())])
def test_the_minimum_of_fp16_overflows_with_a_score(value, codes):
    before = _model(f"m = Where(b, 0.0, {value}); t = Add(s, m)", inputs="float16[n,3,3] q, bool[n,1,3] b")
    assert oracle.refusals(before, NAME) == codes
    assert bool(oracle.nodes(oracle.forced(before, NAME), "IsNaN")) == bool(codes)


def test_a_guard_that_hides_another_nan_stays():
    assert oracle.refusals(_model("r = Sqrt(s); t = MatMul(r, q)"), NAME) == {"not-finite"}
