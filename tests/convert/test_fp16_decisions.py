"""What stays in FP32 by the model's structure alone, judged in true FP16 on data that the conversion never saw."""

import numpy as np
import pytest
from half_models import converted, evaluated, in_half, true_error
from onnx_text import noise, parsed


def unchecked(model):
    return converted(model, verify=False)[0]


def beside_a_layer(inputs, outputs, nodes, **constants):
    text = f"(float[1,8,4] x, {inputs}) => (float[1,8,4] y, {outputs}) {{ y = Conv(x, w)  {nodes} }}"
    return parsed(text, w=(8, 8, 1), **constants)


INTEGERS = {
    "frames": ("int64[1] z", "f = Cast<to=1>(n)  d = Div(f, hop)  l = Floor(d)  a = Add(l, one)  z = Cast<to=7>(a)"),
    "frames as floats": ("float[1] z", "f = Cast<to=1>(n)  d = Div(f, hop)  z = Ceil(d)"),
    "through a branch": (
        "int64[1] z",
        """f = Cast<to=1>(n)  yes = Greater(f, one)
        b = If(yes) <then_branch = t () => (float[1] i) { i = Add(f, one) },
        else_branch = e () => (float[1] j) { j = Neg(f) }>  z = Cast<to=7>(b)""",
    ),
    "mask": ("bool[N] z", "f = Cast<to=1>(n)  r = Range(one, end, one)  z = Less(r, f)"),
    "count": (
        "int64[1] z",
        "r = Range(first, n0, first)  m = Greater(r, first)  f = Cast<to=1>(m)  s = ReduceSum(f)  z = Cast<to=7>(s)",
    ),
    "positions": (
        "float[3,1] z",
        "f = Cast<to=1>(n)  p = Unsqueeze(f, axis)  a = MatMul(rates, p)  z = Sin(a)",
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", INTEGERS)
@pytest.mark.parametrize("length", [2049, 47999, 80000])
def test_arithmetic_on_integers_stays_exact(kind, length):
    outputs, nodes = INTEGERS[kind]
    constants = {
        "hop": 160.0,
        "one": 1.0,
        "end": 90000.0,
        "first": np.int64(1),
        "axis": [0],
        "rates": [[1.0], [0.3], [0.01]],
    }
    model = beside_a_layer("int64[1] n", outputs, f"n0 = Squeeze(n)  {nodes}", **constants)
    half, feed = unchecked(model), {"x": noise(1, 8, 4), "n": [length]}
    assert in_half(half, "Conv") == [True]
    assert np.array_equal(evaluated(model, **feed)[1], evaluated(half, **feed)[1])


def test_a_length_given_as_a_float_stays_exact():
    model = beside_a_layer("float[1] seconds", "int64[1] z", "m = Mul(seconds, rate)  z = Cast<to=7>(m)", rate=16000.0)
    assert evaluated(unchecked(model), x=noise(1, 8, 4), seconds=[10.0625])[1] == [161000]


def test_a_mean_over_a_long_signal():
    text = """(float[1,2,L] x) => (float[1,4,1] y) { c = Conv(x, u)  r = Relu(c)  s = ReduceSum(r, axis)
        l = Shape<start=2>(x)  f = Cast<to=1>(l)  m = Div(s, f)  y = Conv(m, v) }"""
    model = parsed(text, u=(4, 2, 1), v=(4, 4, 1), axis=[2])
    half = unchecked(model)
    assert in_half(half, "Conv") == [True, True] and true_error(model, half, x=noise(1, 2, 100000) * 5) < 0.002


def test_computed_scales_give_the_same_size():
    text = """(float[1,2,1,W] x) => (float[1,2,1,V] y) { c = Conv(x, w)  s = Shape(c)  f = Cast<to=1>(s)
        scales = Div(wanted, f)  y = Resize(c, , scales) }"""
    model = parsed(text, w=(2, 2, 1, 1), wanted=[1.0, 2.0, 1.0, 4099.5])
    assert true_error(model, unchecked(model), x=noise(1, 2, 1, 2051)) < 0.002


MASKS = {
    "added": "f = Cast<to=1>(mask)  i = Sub(one, f)  m = Mul(i, lowest)  masked = Add(s, m)",
    "selected": "b = Cast<to=9>(mask)  masked = Where(b, s, lowest)",
    "selected, then added": "b = Cast<to=9>(mask)  m = Where(b, zero, lowest)  masked = Add(s, m)",
    "filled": "b = Cast<to=9>(mask)  z = Shape(s)  m = Expand(lowest, z)  e = Where(b, s, m)  masked = Add(e, one)",
    "cast like": "f = CastLike(mask, s)  i = Sub(one, f)  l = CastLike(lowest, s)  m = Mul(i, l)  masked = Add(s, m)",
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("lowest", [-1e4, -1e9, -3.4e38])
def test_masked_attention_is_right_also_where_all_is_masked(kind, lowest):
    text = f"""(float[2,6,8] x, int64[2,1,6] mask) => (float[2,6,8] y) {{ q = MatMul(x, u)
        k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  {MASKS[kind]}  p = Softmax(masked)  y = MatMul(p, x) }}"""
    model = parsed(text, u=(8, 8), one=1.0, zero=0.0, lowest=lowest)
    half = unchecked(model)
    assert all(in_half(half, "MatMul"))
    assert true_error(model, half, x=noise(2, 6, 8), mask=[[[1, 1, 1, 0, 0, 0]], [[0] * 6]]) < 0.005


@pytest.mark.parametrize(
    "guarded",
    [
        "a = Add(r, eps)  n = Log(a)",
        "a = Max(r, eps)  n = Div(r, a)",
        "a = Add(r, eps)  s = Sqrt(a)  i = Reciprocal(s)  n = Mul(r, i)",
        "e = CastLike(eps, r)  a = Clip(r, e)  n = Log(a)",
    ],
)
def test_a_tiny_epsilon_still_guards(guarded):
    text = f"(float[1,8,4] x) => (float[1,8,4] y) {{ c = Conv(x, w)  r = Relu(c)  {guarded}  y = Conv(n, w) }}"
    model = parsed(text, w=(8, 8, 1), eps=1e-12)
    half = unchecked(model)
    assert all(in_half(half, "Conv")) and true_error(model, half, x=noise(1, 8, 4)) < 0.005


def test_constants_that_do_no_harm_keep_nothing():
    text = """(float[1,8,4] x) => (float[1,8,4] y) { c = Conv(x, w, dead)  r = Clip(c, zero, most)  a = Add(r, eps)
        y = Conv(a, w) }"""
    model = parsed(text, w=(8, 8, 1), dead=np.full(8, 1e-12), zero=0.0, most=3.4e38, eps=1e-12)
    half, notes = converted(model, verify=False)
    assert "in FP32" not in notes and true_error(model, half, x=noise(1, 8, 4)) < 0.002


SAMPLES, FRAME, BINS = 1024, 128, 65
_ANGLES, _WINDOW = 2 * np.pi * np.outer(np.arange(BINS), np.arange(FRAME)) / FRAME, np.hanning(FRAME)
_PARTS = "a = Conv<strides=[128]>(s, re)  b = Conv<strides=[128]>(s, im)"
_SQUARES = "aa = Mul(a, a)  bb = Pow(b, two)  power = Add(aa, bb)"
# Each makes `power`, of 1 x 65 x 8.
FILTERS = {
    "Conv": ("float[1,1,1024]", f"s = Identity(x)  {_PARTS}  {_SQUARES}"),
    "rank 1": ("float[1024]", f"s = Reshape(x, row)  {_PARTS}  {_SQUARES}"),
    "rank 4": ("float[1,1,1,1024]", f"s = Reshape(x, row)  {_PARTS}  {_SQUARES}"),
    "integers": ("int16[1,1024]", f"r = Reshape(x, row)  s = Cast<to=1>(r)  {_PARTS}  {_SQUARES}"),
    "scaled": ("float[1,1024]", f"r = Reshape(x, row)  s = Div(r, full)  {_PARTS}  {_SQUARES}"),
    "emphasized": ("float[1,1,1024]", f"s = Conv<pads=[1,0]>(x, taps)  {_PARTS}  {_SQUARES}"),
    "normalized": (
        "float[1,1,1024]",
        f"xx = Mul(x, x)  e = ReduceMean(xx)  f = Add(e, eps)  g = Sqrt(f)  s = Div(x, g)  {_PARTS}  {_SQUARES}",
    ),
    "MatMul": (
        "float[1,1024]",
        f"""r = Reshape(x, frames)  s = Transpose<perm=[0,2,1]>(r)
        a = MatMul(cos, s)  b = MatMul(sin, s)  {_SQUARES}""",
    ),
    "STFT": (
        "float[1,1024,1]",
        """s = STFT(x, hop, window, hop)  p = ReduceSumSquare<axes=[3], keepdims=0>(s)
        power = Transpose<perm=[0,2,1]>(p)""",
    ),
}
# Each makes `features`, of 1 x 16 x 8.
SCALES = {
    "log of power": "m = Conv(power, mel)  t = Max(m, eps)  features = Log(t)",
    "log of magnitude": "h = Sqrt(power)  m = Conv(h, mel)  t = Add(m, eps)  features = Log(t)",
    "power": "features = Conv(power, mel)",
    "magnitude": "h = Sqrt(power)  features = Conv(h, mel)",
}
_TONE = np.sin(np.arange(SAMPLES) * 0.3)
SOUNDS = [_TONE * 32767, np.random.default_rng(0).uniform(-32767, 32767, SAMPLES), _TONE * 2, np.zeros(SAMPLES)]


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("kind", FILTERS)
def test_a_spectrogram_survives_pcm_and_silence(kind, scale):
    declared, nodes = FILTERS[kind]
    text = f"""({declared} x) => (float[1,8,8] y) {{ {nodes}  {SCALES[scale]}
        c = Conv(features, u)  n = Relu(c)  y = Conv(n, v) }}"""
    cos, sin = np.cos(_ANGLES) * _WINDOW, np.sin(_ANGLES) * _WINDOW
    model = parsed(
        text, re=cos[:, None], im=sin[:, None], cos=cos, sin=sin, window=_WINDOW, hop=np.int64(FRAME), two=2.0,
        eps=1e-10, full=32768.0, row=[1, 1, -1], frames=[1, 8, FRAME], taps=[[[-0.97, 1.0]]],
        mel=np.abs(noise(16, BINS, 1)) / BINS, u=(8, 16, 1), v=(8, 8, 1),
    )  # fmt: skip
    half = unchecked(model)
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    assert max(true_error(model, half, x=sound.round().reshape(shape)) for sound in SOUNDS) < 0.01
    if scale.startswith("log"):
        assert in_half(half, "Conv")[-2:] == [True, True]


def test_a_batch_norm_that_was_trained_on_loud_spectra_ends_the_front_end():
    text = """(float[1,1,1024] x) => (float[1,8,8] y) { a = Conv<strides=[128]>(x, re)  m = Abs(a)
        n = BatchNormalization(m, one, zero, zero, variance)  y = Conv(n, u) }"""
    statistics = {"one": np.ones(BINS), "zero": np.zeros(BINS), "variance": np.full(BINS, 1e9)}
    model = parsed(text, re=np.cos(_ANGLES)[:, None], u=(8, BINS, 1), **statistics)
    half = unchecked(model)
    assert in_half(half, "Conv") == [False, True] and true_error(model, half, x=SOUNDS[0].reshape(1, 1, -1)) < 0.002


def test_the_gradient_of_a_bright_image():
    text = """(float[1,3,16,16] x) => (float[1,8,14,14] y) { a = Conv(x, u)  b = Conv(x, v)  p = Mul(a, a)
        q = Mul(b, b)  s = Add(p, q)  m = Sqrt(s)  y = Conv(m, w) }"""
    model = parsed(text, u=noise(4, 3, 3, 3), v=noise(4, 3, 3, 3, seed=2), w=(8, 4, 1, 1))
    half = unchecked(model)
    assert in_half(half, "Conv")[-1] and true_error(model, half, x=(noise(1, 3, 16, 16) > 0) * 255) < 0.002


ORDINARY = {
    "gate": "a = Conv(x, w)  b = Conv(x, w)  n = Mul(a, b)",
    "cube of a GELU": "a = Conv(x, w)  s = Mul(a, a)  c = Mul(s, a)  t = Tanh(c)  n = Mul(a, t)",
    "layer norm": """a = Conv(x, w)  m = ReduceMean<axes=[1]>(a)  d = Sub(a, m)  p = Pow(d, two)
        q = ReduceMean<axes=[1]>(p)  e = Add(q, eps)  s = Sqrt(e)  n = Div(d, s)""",
    "snake": "a = Conv(x, w)  r = Relu(a)  b = Conv(r, w)  s = Sin(b)  p = Pow(s, two)  n = Add(b, p)",
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_the_layers_of_an_ordinary_network_are_all_fp16(kind):
    model = parsed(
        f"(float[1,8,64] x) => (float[1,8,64] y) {{ {ORDINARY[kind]}  y = Conv(n, w) }}", w=(8, 8, 1), two=2.0, eps=1e-5
    )
    assert all(in_half(unchecked(model), "Conv"))
