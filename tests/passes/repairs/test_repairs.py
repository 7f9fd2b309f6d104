"""Each repair is exact, is applied by default, and gives a model that the real parser takes."""

import numpy as np
import oracle
import pytest
from building import needs_parser, noise, parser_error
from onnx_text import parsed

import rewriter

pytestmark = needs_parser
_RANDOM = np.random.default_rng(0)
_IMAGE = "(float[1,4,8,8] x) => (float[1,4,8,8] y)"


def repaired(before, name, was_refused=True, feeds=None, **settings):
    """The result of a default run of one pass, once all that holds for every repair is asserted."""
    found = rewriter.check(before, passes=[name], **settings)
    assert any(each.code == name and each.fixable for each in found.findings)
    after = rewriter.optimize(before, passes=[name], verify=False, **settings).model
    oracle.assert_equivalent(before, after, feeds or noise(before))
    assert bool(parser_error(before)) == was_refused
    assert parser_error(after) is None
    assert rewriter.check(after, passes=[name], **settings).passed
    return after


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, starts, ends)",
        "y = Slice(x, starts, ends, , steps)",
        'y = Slice(x, starts, ends, "", "")',
        'y = Slice(x, starts, ends, steps, "")',
        'y = Conv(x, w, "")',
        'y, z = Split<axis=1>(x, "")',
        'y = Trilu<upper=0>(x, "")',
    ],
)
def test_an_omitted_input_is_spelled_as_the_parser_wants_it(body):
    lists = {"starts": np.int32([0, 1]), "ends": np.int32([1, 4]), "steps": np.int32([1, 2]), "zero": [0]}
    before = parsed(f"(float[1,4,8,8] x) => (float[a,b,c,d] y) {{ {body} }}", w=(4, 4, 1, 1), **lists)
    after = repaired(before, "repair-optional-inputs", was_refused=body != "y = Slice(x, starts, ends)")
    assert oracle.counts(after) == oracle.counts(before)


def _quantized_layer(weights, zero, scale=0.01, bias_scale=0.0004):
    text = f"""{_IMAGE} {{ q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear<axis=0>(wq, ws, wz)  b = DequantizeLinear<axis=0>(bq, bs)  y = Conv(d, w, b) }}"""
    bias = np.array([-70000, 0, 300, 9000], np.int32)
    return parsed(text, 21, ir=10, s=0.04, z=np.int8(0), wq=weights, ws=scale, wz=zero, bq=bias, bs=bias_scale)


@pytest.mark.parametrize("bias_scale", [0.0004, np.array([0.0004]), np.array([1e-4, 2e-4, 3e-4, 4e-4])])
def test_an_int32_bias_becomes_floats_and_the_rest_stays_quantized(bias_scale):
    weights = _RANDOM.integers(-99, 99, (4, 4, 1, 1), np.int8)
    after = repaired(_quantized_layer(weights, np.int8(0), bias_scale=bias_scale), "dequantize-constants")
    assert oracle.counts(after) == {"QuantizeLinear": 1, "DequantizeLinear": 2, "Conv": 1}
    assert "bq" not in oracle.stored(after)


@pytest.mark.parametrize(
    ("zero", "stays_quantized"),
    [(np.uint8(128), True), (np.uint8(0), False), (np.int8(-3), False), (np.array([1, 2, 3, 4], np.uint8), False)],
)
def test_unsigned_and_asymmetric_weights(zero, stays_quantized):
    weights = _RANDOM.integers(0, np.iinfo(zero.dtype).max, (4, 4, 1, 1), zero.dtype)
    after = repaired(_quantized_layer(weights, zero, np.full(zero.shape, 0.01)), "dequantize-constants")
    assert oracle.counts(after)["DequantizeLinear"] == 1 + stays_quantized


def test_an_asymmetric_pair_on_weights_is_computed():
    text = f"{_IMAGE} {{ q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)  y = Conv(x, d) }}"
    after = repaired(parsed(text, w=(4, 4, 1, 1), s=0.004, z=np.int8(40)), "dequantize-constants")
    assert oracle.counts(after) == {"Conv": 1}


@pytest.mark.parametrize(
    ("zero", "other", "stays_quantized"),
    [
        (np.int8(-128), np.int8(-128), False),
        (np.int8(7), np.int8(-2), False),
        (np.uint8(31), np.uint8(31), False),
        (np.int16(0), np.int16(0), False),
        (np.uint8(128), np.uint8(128), True),
    ],
)
def test_a_refused_pair_keeps_every_bit(zero, other, stays_quantized):
    text = f"{_IMAGE} {{ q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, o) }}"
    before = parsed(text, 21, ir=10, s=0.25, z=zero, o=other)
    ties = [{"x": np.arange(-128, 128, dtype=np.float32).reshape(1, 4, 8, 8) * 0.625}]
    after = repaired(before, "repair-quantizers", feeds=ties + noise(before, 30))
    assert bool(oracle.nodes(after, "QuantizeLinear")) == stays_quantized
    np.testing.assert_array_equal(oracle.run(before, ties), oracle.run(after, ties))


def test_a_uint8_pair_that_the_parser_takes_for_int8_is_repaired():
    text = f"""{_IMAGE} {{ q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        p = QuantizeLinear(d, s, o)  y = DequantizeLinear(p, s, o) }}"""
    mixed = parsed(text, s=0.01, z=np.uint8(0), o=np.int8(0))
    assert oracle.counts(repaired(mixed, "repair-quantizers", was_refused=False))["QuantizeLinear"] == 1
    after = repaired(parsed(text, s=0.01, z=np.uint8(0), o=np.uint8(9)), "repair-quantizers")
    assert not oracle.nodes(after, "QuantizeLinear")


def test_old_releases_get_a_stated_zero_point():
    text = f"{_IMAGE} {{ w = DequantizeLinear(wq, s)  y = Conv<kernel_shape=[1,1]>(x, w) }}"
    before = parsed(text, s=0.01, wq=_RANDOM.integers(-99, 99, (4, 4, 1, 1), np.int8))
    assert not rewriter.optimize(before, passes=["repair-quantizers"], verify=False).changed
    after = repaired(before, "repair-quantizers", was_refused=False, tensorrt_version="8.5")
    assert len(oracle.nodes(after, "DequantizeLinear")[0].input) == 3


@pytest.mark.parametrize(
    ("shape", "pool", "expected"),
    [
        ("317,317", "MaxPool<kernel_shape=[317,317]>", {"GlobalMaxPool": 1}),
        ("100000", "LpPool<kernel_shape=[100000], p=2>", {"GlobalLpPool": 1}),
        ("h,330", "MaxPool<kernel_shape=[320,320], strides=[7,5], pads=[1,2,3,0]>", {"MaxPool": 2}),
        ("330,330", "AveragePool<kernel_shape=[320,320], strides=[9,9], pads=[4,2,3,0]>", {"AveragePool": 2}),
        ("330,330", "AveragePool<kernel_shape=[320,320], strides=[200,200], ceil_mode=1>", {"AveragePool": 2}),
        ("330,330", 'MaxPool<kernel_shape=[320,320], strides=[200,200], auto_pad="SAME_UPPER">', {"MaxPool": 2}),
        ("250003", "MaxPool<kernel_shape=[120000], strides=[50000]>", {"MaxPool": 2}),
    ],
)
def test_a_pool_that_is_too_large(shape, pool, expected):
    results = ",".join("?" for _ in shape.split(","))
    before = parsed(f"(float[1,1,{shape}] x) => (float[1,1,{results}] y) {{ y = {pool}(x) }}")
    assert oracle.counts(repaired(before, "repair-pools", feeds=noise(before, h=333))) == expected


def test_the_largest_pool_that_parses_is_left():
    before = parsed("(float[1,1,99999] x) => (float[1,1,1] y) { y = MaxPool<kernel_shape=[99999]>(x) }")
    assert parser_error(before) is None
    assert not rewriter.optimize(before, passes=["repair-pools"], verify=False).changed


def test_unused_indices_are_dropped():
    text = f"{_IMAGE} {{ y, i = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], storage_order=1>(x) }}"
    assert len(oracle.nodes(repaired(parsed(text), "repair-pools"))[0].output) == 1


def test_a_1d_deconvolution_gets_its_pads():
    text = "(float[1,2,5] x) => (float[1,3,10] y) { y = ConvTranspose<strides=[2], output_shape=[10]>(x, w) }"
    after = rewriter.optimize(parsed(text, w=(2, 3, 4)), passes=["state-deconv-pads"]).model
    assert oracle.attribute(oracle.nodes(after)[0], "pads") == [1, 1]
    assert parser_error(after) is None


@pytest.mark.parametrize(
    ("signal", "call", "bins"),
    [
        ("1,400,1", "STFT(x, hop, window, size)", 31),
        ("n,t,1", "STFT<onesided=0>(x, hop, window)", 60),
        ("2,t,1", "STFT<onesided=1>(x, hop, , size)", 31),
        ("1,400,2", "STFT<onesided=0>(x, hop, window, size)", 60),
    ],
)
def test_stft_becomes_a_convolution(signal, call, bins):
    text = f"(float[{signal}] x) => (float[?,?,?,2] y) {{ y = {call} }}"
    before = parsed(text, hop=np.int64(16), window=np.hanning(60), size=np.int64(60))
    after = repaired(before, "stft-to-conv", signal.endswith("2"), noise(before, n=3, t=333))
    assert oracle.weight_shapes(after) == [(2 * bins, int(signal[-1]), 60)]


@pytest.mark.parametrize("tail", ["Abs(i)", "Atan(ratio)"])
def test_the_exact_zeros_of_the_nyquist_bin_raise_no_false_alarm(tail):
    text = f"""(float[1,400,1] x) => (float[1,77,11] y) {{ s = STFT<onesided=1>(x, hop, window)
        r = Gather<axis=3>(s, zero)  i = Gather<axis=3>(s, one)  ratio = Div(i, r)  y = {tail} }}"""
    before = parsed(text, hop=np.int64(5), window=np.hanning(20), zero=np.int64(0), one=np.int64(1))
    report = rewriter.optimize(before, passes=["stft-to-conv"]).report.to_dict()
    assert report["rewrites"] and report["verification"]["outcome"] == "equivalent"


@pytest.mark.parametrize(("release", "code"), [("10.3", "required"), ("10.5", "neutral")])
def test_stft_is_then_folded_like_a_convolution(release, code):
    text = "(float[8,64000,1] x) => (float[8,497,257,2] y) { y = STFT<onesided=1>(x, hop, window, size) }"
    before = parsed(text, hop=np.int64(128), window=np.hanning(512), size=np.int64(512))
    report = rewriter.optimize(before, tensorrt_version=release, verify=False).report.to_dict()
    first, *later = report["rewrites"]
    assert first["pass"] == "stft-to-conv"
    assert any("kernel 512, stride 128" in step["summary"] or "kernel 512x1" in step["summary"] for step in later)
    assert code in [remark["code"] for remark in report["remarks"] if remark["pass"] == "stft-to-conv"]


def _stft(frame, head="", kind=np.int64):
    text = f"(float[1,16384,1] x) => (float[1,?,?,2] y) {{ {head}  y = STFT<onesided=1>(x, hop, window) }}"
    return parsed(text, hop=kind(160), **{"taper" if head else "window": np.hanning(frame)})


def _codes(model, name, **settings):
    report = rewriter.optimize(model, passes=[name], verify=False, **settings).report.to_dict()
    return [remark["code"] for remark in report["remarks"] if remark["pass"] == name]


@pytest.mark.parametrize(
    "settings",
    [{}, {"tensorrt_version": "10.5"}, {"target": "tensorrt-rtx"}, {"target": "orin-dla", "tensorrt_version": "10.7"}],
)
def test_an_stft_that_the_release_takes_is_replaced_only_if_the_file_stays_small(settings):
    assert _codes(_stft(400), "stft-to-conv", **settings) == ["neutral"]
    assert _codes(_stft(1024), "stft-to-conv", **settings) == ["not-needed"]
    assert rewriter.check(_stft(8192), **settings).passed


def test_a_large_stft_is_replaced_where_it_is_refused():
    assert _codes(_stft(1024), "stft-to-conv", tensorrt_version="10.3") == ["required"]
    for model in (_stft(1024, kind=np.int32), _stft(1024, "window = Sqrt(taper)")):
        assert _codes(model, "stft-to-conv") == ["required"]
    assert parser_error(model)


_IF = """(float[1,4] x) => (float[1,?] y) { y = If(c) <then_branch = a () => (float[1,8] t) {
    t = Concat<axis=1>(x, x) }, else_branch = b () => (float[1,4] u) { u = Relu(x) }> }"""
_POOL = f'{_IMAGE} {{ y, "" = MaxPool<kernel_shape=[1,1]>(x) }}'


@pytest.mark.parametrize(("text", "name"), [(_IF, "inline-if"), (_POOL, "repair-pools")])
def test_a_repair_is_required_only_by_a_release_that_needs_it(text, name):
    model = parsed(text, c=True)
    assert parser_error(model) is None
    assert _codes(model, name, tensorrt_version="8.6") == ["required"]
    for settings in ({}, {"tensorrt_version": "10.11"}, {"target": "tensorrt-rtx"}):
        assert _codes(model, name, **settings) == ["neutral"]


def test_a_uint8_pair_on_float_weights_parses_but_would_be_clipped():
    text = f"{_IMAGE} {{ q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)  y = Conv(x, d) }}"
    model = parsed(text, w=(4, 4, 1, 1), s=0.01, z=np.uint8(0))
    assert oracle.counts(repaired(model, "dequantize-constants", was_refused=False)) == {"Conv": 1}


@pytest.mark.parametrize(
    ("call", "opset", "newer"),
    [
        ("LayerNormalization<axis=-2, epsilon=0.1>(x, g, g)", 17, "8.6"),
        ("LayerNormalization(x, row)", 17, "8.6"),
        ("Gelu(x)", 20, "10.3"),
        ('Gelu<approximate="tanh">(x)', 20, "10.3"),
        ("Mish(x)", 18, "10.3"),
        ("CastLike(x, row)", 17, "10.3"),
    ],
)
def test_an_operator_is_spelled_out_only_for_a_release_that_lacks_it(call, opset, newer):
    before = parsed(f"{_IMAGE} {{ y = {call} }}", opset, g=(8, 8), row=(8,))
    after = repaired(before, "spell-out-operators", was_refused=False, tensorrt_version="8.5")
    assert before.graph.node[0].op_type not in oracle.counts(after)
    for release in (newer, None):
        assert not rewriter.optimize(before, skip=["cleanup"], tensorrt_version=release, verify=False).changed


_PADDED = """(float[1,64,50,50] x) => (float[1,64,50,50] y) {{ {path}
    wq = QuantizeLinear(w, ws, o)  wd = DequantizeLinear(wq, ws, o)  y = Conv(d, wd) }}"""
_PAD_AHEAD = "p = Pad(x, pads)  q = QuantizeLinear(p, s, z)  d = DequantizeLinear(q, s, other)"
_PAD_BETWEEN = "q = QuantizeLinear(x, s, z)  p = Pad(q, pads, z)  d = DequantizeLinear(p, s, other)"


def _padded(path, zero=0, other=0):
    zeros = {"z": np.int8(zero), "other": np.int8(other), "o": np.int8(0)}
    return parsed(_PADDED.format(path=path), pads=[0, 0, 1, 1, 0, 0, 1, 1], s=0.04, ws=0.002, w=(64, 64, 3, 3), **zeros)


def test_a_pad_folds_across_a_quantizer_pair():
    after = repaired(_padded(_PAD_AHEAD), "fold-pad", was_refused=False, precision="int8")
    assert oracle.counts(after) == {"QuantizeLinear": 2, "DequantizeLinear": 2, "Conv": 1}


@pytest.mark.parametrize("path", [_PAD_AHEAD, _PAD_BETWEEN])
def test_a_pad_folds_only_if_its_fill_arrives_as_zero(path):
    before = _padded(path, 5, 5)
    after = oracle.forced(before, "fold-pad")
    assert not oracle.nodes(after, "Pad")
    oracle.assert_equivalent(before, after, noise(before))
    assert oracle.refusals(_padded(path, 5, 4), "fold-pad") == {"not-zero-padding"}
