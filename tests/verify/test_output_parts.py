"""Every part of an output is seen at its own scale, and rounding raises no false alarm."""

import numpy as np
import onnx
import pytest
from onnx_text import noise, parsed

import rewriter
from rewriter.commands import main

UNCHECKED = "could not be checked"
TYPES = {"float": np.float32, "float16": np.float16}
LAYOUTS = {
    "channels first": "y = Identity(j)",
    "channels last": "y = Transpose<perm=[0,2,1]>(j)",
    "flat": "y = Flatten(j)",
    "interleaved": "t = Transpose<perm=[0,2,1]>(j)  y = Flatten(t)",
}


def outcome(a, b, **options):
    return rewriter.verify(a, b, **options).outcome


def detector(kind, layout, classes, anchors, factor=1.0, halves=False):
    """`halves` computes the boxes and the scores as sums of two parts, which rounds otherwise."""
    layers = "a = Conv(x, u)  c = Conv(x, v)"
    u, v = noise(4, 16, 1) / 4, noise(classes, 16, 1, seed=2) * 0.1 * factor
    weights = {"u": u, "v": v}
    if halves:
        layers = "e = Conv(x, u)  f = Conv(x, p)  a = Add(e, f)  g = Conv(x, v)  h = Conv(x, q)  c = Add(g, h)"
        weights = {"u": u * 0.3, "p": u * 0.7, "v": v * 0.3, "q": v * 0.7}
    text = f"""({kind}[1,16,{anchors}] x) => ({kind}[] y) {{ {layers}  boxes = Mul(a, size)  scores = Sigmoid(c)
        j = Concat<axis=1>(boxes, scores)  {LAYOUTS[layout]} }}"""
    return parsed(text, floats=TYPES[kind], size=64.0 if kind == "float16" else 64000.0, **weights)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("classes", "anchors"), [(80, 100), (1, 300), (2, 1)])
def test_boxes_do_not_set_the_scale_for_scores(kind, layout, classes, anchors):
    reference = detector(kind, layout, classes, anchors)
    assert outcome(reference, detector(kind, layout, classes, anchors, factor=0.0)) == "different"
    assert outcome(reference, detector(kind, layout, classes, anchors, halves=True)) == "equivalent"


MASKS = {
    "a channel": np.eye(16, 1),
    "a position": np.eye(1, 18),
    "one element": np.eye(1, 288).reshape(16, 18),
    "a triangle": 1 - np.tri(16, 18),
    "all but one": 1 - np.eye(1, 288).reshape(16, 18),
}


@pytest.mark.parametrize("value", [-1e9, -3e38, -np.inf])
@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_hides_nothing_and_equal_infinities_are_equal(mask, value):
    def masked(factor, where=MASKS[mask]):
        text = "(float[1,4,20] x) => (float[1,16,18] y) { c = Conv(x, w)  y = Add(c, mask) }"
        return parsed(text, w=noise(16, 4, 3) * factor, mask=np.where(where, value, 0.0))

    assert outcome(masked(1), masked(1.02)) == "different"
    assert outcome(masked(1), masked(1 + 2e-7)) == "equivalent"
    assert outcome(masked(1), masked(1, MASKS[mask] * 0)) == "different"


def test_a_nan_in_place_of_an_infinity_differs():
    text = "(float[1,16] x) => (float[1,16] y) { y = Add(x, mask) }"
    first, second = (parsed(text, mask=np.where(np.eye(1, 16), value, 0.0)) for value in (-np.inf, np.nan))
    assert outcome(first, second) == "different"


@pytest.mark.parametrize(
    "other", ["z = Cast<to=10>(x)", "h = Cast<to=10>(x)  z = Cast<to=1>(h)", "h = Cast<to=10>(y)  z = Neg(h)"]
)
def test_the_tolerance_comes_from_the_outputs_own_path(other):
    kind = "float" if "to=1>" in other else "float16"
    text = f"(float[1,40] x) => (float[1,40] y, {kind}[1,40] z) {{ y = Mul(x, k)  {other} }}"
    found = rewriter.verify(parsed(text, k=1.0), parsed(text, k=1.002))
    assert (found.outcome, "'y'" in found.message) == ("different", True)
    listed = rewriter.verify(parsed(text, k=1.0), parsed(text, k=1.0)).to_dict()["outputs"]
    assert [each["tolerance"] for each in listed] == [1e-4, 1e-2]


def test_the_size_of_an_fp16_tensor_loosens_nothing():
    text = "(float[n,40] x) => (float[n,40] y) { h = Cast<to=10>(x)  s = Shape(h)  m = Mul(x, k)  y = Reshape(m, s) }"
    assert outcome(parsed(text, k=1.0), parsed(text, k=1.002)) == "different"


def test_an_output_that_is_not_finite_does_not_keep_signed_data_from_the_others():
    text = "(float[1,40] x) => (float[1,40] y, float[1,40] z) {{ y = {}(x)  z = Log(x) }}"
    identity, relu = (parsed(text.format(op)) for op in ("Identity", "Relu"))
    assert outcome(identity, relu) == "different"
    assert outcome(identity, identity) == "equivalent"


def test_an_output_that_is_never_a_number_is_named():
    model = parsed("(float[1,40] x) => (float[1,40] y, float[1,40] z) { y = Neg(x)  z = Mul(x, k) }", k=np.nan)
    found = rewriter.verify(model, model)
    assert (found.outcome, "'z' is not finite" in found.message) == (UNCHECKED, True)


DISCRETE = {
    "Hardmax": ("float", "y = Hardmax<axis=1>(c)"),
    "argsort": ("int64", "v, y = TopK<axis=1>(c, eight)"),
    "ArgMax": ("int64", "y = ArgMax<axis=1>(c)"),
    "strings": ("string", "i = ArgMax<axis=1>(c)  y = Gather(labels, i)"),
}


@pytest.mark.parametrize("kind", DISCRETE)
def test_discrete_outputs_are_checked_and_a_tie_is_no_difference(kind):
    def model(weights):
        text = "(float[1,4,4000] x) => ({}[] y) {{ c = Conv(x, w)  {} }}".format(*DISCRETE[kind])
        return parsed(text, w=weights, eight=[8], labels=np.array(list("abcdefgh"), object))

    weights = noise(8, 4, 1) * 0.002 + 1  # the channels are close, so some are all but tied
    assert outcome(model(weights), model(weights)) == "equivalent"
    assert outcome(model(weights), model(weights * (1 + 1e-7 * noise(8, 4, 1, seed=2)))) == "equivalent"
    assert outcome(model(weights), model(weights[::-1])) == "different"


@pytest.mark.parametrize(
    "whole", ["AveragePool<kernel_shape=[320,320]>(c)", "GlobalAveragePool(c)", "ReduceMean<axes=[2,3]>(c)"]
)
def test_the_references_own_rounding_in_a_long_sum_is_no_difference(whole):
    text = "(float[1,2,320,320] x) => (float[1,2,1,1] y) {{ c = Add(x, b)  {} }}"
    chain = "p = AveragePool<kernel_shape=[16,16], strides=[16,16]>(c)  y = AveragePool<kernel_shape=[20,20]>(p)"
    first, second = parsed(text.format(f"y = {whole}"), b=0.7), parsed(text.format(chain), b=0.7)
    assert outcome(first, second) == outcome(second, first) == "equivalent"
    assert outcome(first, parsed(text.format(chain), b=0.701)) == "different"


def two_outputs(first, second):
    text = "(float[1,40] x) => (float[1,40] y, float[1,40] z) { y = Mul(x, a)  z = Add(x, b) }"
    return parsed(text, a=first, b=second)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "different"),
        ({"rtol": 0.02}, "different"),
        ({"rtol": 0.02, "atol": 0.2}, "equivalent"),
        ({"rtol": {"y": 0.02}, "atol": {"z": 0.2}}, "equivalent"),
        ({"rtol": {"z": 0.02}, "atol": {"y": 0.2}}, "different"),
        ({"rtol": {"y": 0.005}, "atol": {"z": 0.2}}, "different"),
        ({"atol": {"": 1.0, "z": 0.05}, "rtol": 0}, "different"),
        ({"atol": {"": 1.0, "z": 0.2}, "rtol": 0}, "equivalent"),
    ],
)
def test_tolerances_for_each_output(options, expected):
    assert outcome(two_outputs(1.0, 0.0), two_outputs(1.01, 0.1), **options) == expected


def test_given_tolerances_can_be_stricter():
    assert outcome(two_outputs(1.0, 0.0), two_outputs(1.00001, 0.0)) == "equivalent"
    assert outcome(two_outputs(1.0, 0.0), two_outputs(1.00001, 0.0), rtol=0, atol=0) == "different"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rtol": {"w": 1}}, "unknown output 'w'"), ({"atol": -1}, "at least 0"), ({"rtol": "1"}, "finite number")],
)
def test_a_tolerance_that_makes_no_sense_is_named(options, message):
    with pytest.raises(rewriter.InputError, match=message):
        outcome(two_outputs(1.0, 0.0), two_outputs(1.0, 0.0), **options)


@pytest.mark.parametrize(
    ("flags", "status"), [("--rtol y:0.02 --atol z:0.2", 0), ("--atol 1 --atol z:1e-3", 1), ("--rtol y", 2)]
)
def test_the_flags_for_tolerances(tmp_path, flags, status):
    onnx.save(two_outputs(1.0, 0.0), tmp_path / "a.onnx")
    onnx.save(two_outputs(1.01, 0.1), tmp_path / "b.onnx")
    assert main(["verify", str(tmp_path / "a.onnx"), str(tmp_path / "b.onnx"), *flags.split()]) == status


def test_a_last_bit_that_depends_on_an_elements_place_is_no_difference():
    """On silence all logarithms are equal but for that bit, which the division makes as large as any value."""
    text = """(float[1,33,31] x) => (float[1,33,31] y) {{ a = Abs(x)  b = Add(a, floor)  {}  low = ReduceMin(v)
        d = Sub(v, low)  top = ReduceMax(d)  e = Add(top, tiny)  y = Div(d, e) }}"""
    moved = "t = Transpose<perm=[0,2,1]>(b)  u = Log(t)  v = Transpose<perm=[0,2,1]>(u)"
    first, second = (parsed(text.format(middle), floor=1e-10, tiny=1e-30) for middle in ("v = Log(b)", moved))
    assert outcome(first, second) == "equivalent"


def test_a_value_that_fp16_rounding_tips_over_a_threshold_is_no_difference():
    text = "(float16[1,8,4000] x) => (float16[1,4,4000] y) { c = Conv(x, w)  y = Shrink<lambd=0.5>(c) }"
    weights = noise(4, 8, 1) / 3
    reference, rounded, wrong = (parsed(text, floats=np.float16, w=weights * k) for k in (1, 1.0004, 1.05))
    assert outcome(reference, rounded) == "equivalent"
    assert outcome(reference, wrong) == "different"


def test_a_gross_fault_differs_also_if_noise_moves_a_part_of_the_output_far():
    text = "(float[1,4,500] x) => (float[1,10,500] y) { c = Conv(x, w)  m = Mul(c, k)  y = Sin(m) }"
    weights, gains = noise(10, 4, 1), np.where(np.eye(10, 1), 2e4, 1.0)
    reference = parsed(text, w=weights, k=gains)
    assert outcome(reference, parsed(text, w=weights * (1 + 2e-7), k=gains)) != "different"
    assert outcome(reference, parsed(text, w=-weights, k=gains)) == "different"


@pytest.mark.parametrize("pads", [[0, 0, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1]])
def test_an_average_pool_counts_its_padding_under_every_runtime(pads):
    window, head = "kernel_shape=[2,2], strides=[2,2]", "(float[1,4,13,13] x) => (float[1,4,h,w] y)"
    pooled = parsed(f"{head} {{ y = AveragePool<{window}, count_include_pad=1, pads={pads}>(x) }}", opset=19)
    amounts = [0, 0, *pads[:2], 0, 0, *pads[2:]]
    padded = parsed(f"{head} {{ p = Pad(x, amounts)  y = AveragePool<{window}>(p) }}", opset=19, amounts=amounts)
    assert rewriter.verify(pooled, padded)


def test_a_fault_behind_a_global_pool_is_seen_though_noise_averages_to_nothing():
    text = """(float[1,16,64,64] x) => (float[1,16,64,64] y) {
        p = GlobalAveragePool(x)  a = Sub(p, level)  r = Relu(a)  g = Mul(r, k)  y = Add(x, g)
    }"""
    assert rewriter.verify(*(parsed(text, level=0.5, k=k) for k in (1.0, 2.0))).outcome == "different"


@pytest.mark.parametrize(("high", "expected"), [(127.0, "equivalent"), (100.0, "different")])
def test_a_quantizer_that_is_spelled_out_may_tip_a_step_but_must_clip_alike(high, expected):
    head, shared = "(float[4,9,64,64] x) => (float[4,9,62,62] y)", {"w": noise(9, 9, 3, 3), "s": 0.07}
    pair = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"
    spelled = "a = Mul(x, inverse)  b = Round(a)  c = Clip(b, low, high)  d = Mul(c, s)"
    first = parsed(f"{head} {{ {pair}  y = Conv(d, w) }}", z=np.int8(0), **shared)
    second = parsed(f"{head} {{ {spelled}  y = Conv(d, w) }}", inverse=1.000002 / 0.07, low=-128.0, high=high, **shared)
    assert rewriter.verify(first, second).outcome == expected
