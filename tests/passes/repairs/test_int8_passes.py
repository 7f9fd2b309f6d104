"""The passes that put Q/DQ nodes where TensorRT fuses them. Each must leave every output bit as it was."""

import numpy as np
import oracle
import pytest
from int8_models import IO, SMALL, C, feeds, on_a_grid, quantized, scales_read
from onnx_text import noise

import rewriter

RESTORE = "restore-weight-quantizers"


def rewritten(before, *passes, exactly=True, **settings):
    """Forced, unless no pass is named."""
    chosen = {"passes": passes, "force": True} if passes else {}
    after = rewriter.optimize(before, **chosen, **settings).model
    oracle.assert_well_formed(before, after)
    for expected, actual in zip(oracle.run(before, feeds(before)), oracle.run(after, feeds(before)), strict=True):
        assert oracle.difference(expected, actual) <= (0 if exactly else 1e-5)
    return after


def remarks(model, name, **settings):
    report = rewriter.optimize(model, verify=False, **settings).report
    return [remark.code for remark in report.remarks if remark.pass_name == name]


def small(body, **constants):
    return quantized(body, SMALL.replace("?,?,?,?", "n,c,h,w"), **constants)


GRIDS = {
    "127 steps": on_a_grid(C, C, 3, 3),
    "PyTorch's 127.5 steps": on_a_grid(C, C, 3, 3, steps=127.5),
    "one scale for all": np.rint(noise(C, C, 1, 1) * 20).astype(np.float32) * np.float32(0.0123),
    "a channel of zeros": on_a_grid(C, C, 1, 1) * (np.arange(C) > 0).astype(np.float32)[:, None, None, None],
    "a norm folded in": on_a_grid(C, C, 3, 3) * noise(C, 1, 1, 1).astype(np.float32),
}


@pytest.mark.parametrize("name", GRIDS)
def test_weights_on_a_grid_become_int8(name):
    after = rewritten(small("y = Conv({x}, w)", w=GRIDS[name]), RESTORE, exactly=name == "127 steps")
    assert scales_read(after, "Conv") == [[0.03, "per channel"]]
    assert [array.dtype for array in oracle.stored(after).values() if array.ndim == 4] == [np.int8]


@pytest.mark.parametrize(("layer", "axis"), [("MatMul(", 1), ("Gemm(", 1), ("Gemm<transB=1>(", 0)])
def test_a_product_gets_its_scales_along_its_outputs(layer, axis):
    before = quantized(f"y = {layer}{{x}}, w)", "(float[4,32] x) => (float[4,32] y)", w=on_a_grid(32, 32, axis=axis))
    after = rewritten(before, RESTORE)
    assert [oracle.attribute(node, "axis") for node in oracle.nodes(after, "DequantizeLinear")].count(axis) == 1


def test_one_weight_off_the_grid_is_enough_to_refuse():
    weights = on_a_grid(C, C, 3, 3)
    weights[-1, -1, -1, -1] += np.abs(weights[-1]).max() / 127 / 50
    assert remarks(quantized("y = Conv({x}, w)", w=weights), RESTORE) == ["off-the-grid"]


def test_a_layer_on_floats_is_left_alone():
    assert not remarks(quantized("a = Tanh({x}); y = Conv(a, w)", w=on_a_grid(C, C, 1, 1)), RESTORE)


@pytest.mark.parametrize(
    ("layer", "shape", "code"),
    [
        ("Conv", (C, C, 3, 3), "pays"),
        ("Conv<group=64>", (C, 1, 3, 3), "pays"),
        ("Conv<group=16>", (C, 4, 3, 3), "pays"),
        ("Conv<group=8>", (C, 8, 3, 3), "worth-tuning"),
        ("Conv<group=32>", (C, 2, 3, 3), "no-int8-kernel"),
        ("ConvTranspose", (C, C, 2, 2), "no-int8-kernel"),
    ],
)
def test_only_a_layer_with_a_fast_int8_kernel_is_restored(layer, shape, code):
    model = quantized(f"a = {layer}({{x}}, w); y = Conv({{a}}, $v)", w=on_a_grid(*shape))
    assert remarks(model, RESTORE) == [code]


def test_groups_of_48_channels_stay_in_floating_point():
    io = IO.replace(f",{C},", ",96,")
    model = quantized("a = Conv<group=2>({x}, w); y = Conv({a}, $v)", io, w=on_a_grid(96, 48, 3, 3), v=(C, 96, 1, 1))
    assert remarks(model, RESTORE) == ["not-profitable"]
    assert scales_read(rewriter.optimize(model, fit_int8=True, passes=[], verify=False).model, "Conv")[0] == [
        None,
        None,
    ]


def test_restoring_is_left_to_the_tuner_on_tensorrt_for_rtx():
    model = quantized("y = Conv({x}, w)", w=on_a_grid(C, C, 3, 3))
    assert remarks(model, RESTORE, target="tensorrt-rtx") == ["worth-tuning"]


def test_a_plan_restores_the_weights_of_a_retrained_model():
    first, second = (quantized("y = Conv({x}, w)", w=on_a_grid(C, C, 3, 3, steps=steps)) for steps in (127, 100))
    replayed = rewriter.optimize(second, plan=rewriter.optimize(first, verify=False).plan, verify=False).model
    assert scales_read(replayed, "Conv") == [[0.03, "per channel"]]


def test_the_pair_ahead_of_a_relu_goes_and_no_int8_is_lost():
    before = small("a = Conv({x}, $u); s = Add(a, {x}); r = Relu({s}); y = Conv({r}, $v)")
    assert scales_read(rewritten(before), "Relu") == [[None]]
    assert not rewriter.optimize(before).report.findings


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv({x}, $u); r = Relu({a:2}); y = Conv({r}, $v)",
        "a = Conv({x}, $u); r = Relu({a}); b = Conv({r}, $v); y = Add(b, r)",
        "a = Conv({x}, $u); r = Relu({a}); b = Conv({r}, $v); y = Add(b, {a})",
        "a = Conv({x}, $u); r = Tanh({a}); y = Conv({r}, $v)",
        "a = Log(x); r = Relu({a}); y = Conv({r}, $v)",
    ],
)
def test_a_pair_whose_rounding_shows_stays(body):
    assert not rewriter.optimize(small(body), passes=["merge-quantizers"], force=True).changed


@pytest.mark.parametrize(("second", "scale"), [("{b}", 0.03), ("{b:2}", None)])
def test_a_layer_behind_a_concat_of_one_scale_gets_that_pair(second, scale):
    body = f"a = Conv({{x}}, $u); b = Conv({{x}}, $v); c = Concat<axis=1>({{a}}, {second}); y = Conv(c, $w)"
    after = rewritten(small(body, w=(C, 2 * C, 3, 3)), "move-quantizers")
    assert scales_read(after, "Conv")[-1] == [scale, "per channel"]
    assert remarks(quantized(body, w=(C, 2 * C, 3, 3)), "move-quantizers") == ["pays"] * bool(scale)


@pytest.mark.parametrize(
    ("low", "high", "ops"),
    [(0.0, 6.0, {"Relu"}), (0.0, 1.0, {"Relu", "Min"}), (-1.0, 1.0, {"Max", "Min"}), (-6.0, 6.0, set())],
)
def test_a_clip_ahead_of_a_quantizer_keeps_only_the_limits_that_show(low, high, ops):
    before = small("a = Mul(x, gain); k = Clip(a, low, high); y = Conv({k}, $v)", gain=4.0, low=low, high=high)
    assert oracle.counts(rewritten(before, "relax-clips")).keys() & {"Clip", "Max", "Min", "Relu"} == ops


# By what makes a Clip's input: whether TensorRT 8.6.0 computed something else.
CLIPPED = {
    "a = Conv({x}, w)": True,
    "a = Tanh(x)": True,
    "b = Conv({x}, $u); a = Add(b, x)": True,
    "b = Conv({x}, $u); a = MaxPool<kernel_shape=[2,2]>(b)": True,
    "a = Conv({x}, $u)": False,
    "b = Conv({x}, $u); a = Add(b, {x})": False,
    "a = Identity({x})": False,
}


@pytest.mark.parametrize("source", CLIPPED)
def test_a_clip_that_would_run_on_integers_is_repaired(source):
    model = quantized(source + "; k = Clip(a, low, high); y = Conv({k}, $v)", w=(C, C, 1, 1), low=0.0, high=6.0)
    assert remarks(model, "relax-clips", tensorrt_version="8.6") == ["required"] * CLIPPED[source]


def test_such_a_clip_is_a_kernel_less_on_any_release():
    model = quantized("a = Conv(x, w); k = Clip(a, low, high); y = Conv({k}, $v)", w=(C, C, 1, 1), low=0.0, high=6.0)
    assert remarks(model, "relax-clips") == ["pays"]


@pytest.mark.parametrize(
    ("release", "end", "rounds"),
    [("8.6", "Add({m}, {x})", 2), ("10.3", "Add({m}, {x})", 0), ("8.6", "Conv({m}, $v)", 0)],
)
def test_a_quantized_silu_ahead_of_an_add_is_spelled_out_for_tensorrt_8(release, end, rounds):
    before = small("a = Conv({x}, $u); g = Sigmoid({a}); m = Mul({a}, {g}); y = " + end)
    assert oracle.counts(rewritten(before, tensorrt_version=release))["Round"] == rounds
    assert "int8-lost" not in [each.code for each in rewriter.check(before, tensorrt_version=release).findings]


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = Conv({x}, $w:1)", {}),
        ("y = Conv<group=32>({x}, $w)", {"w": (C, 2, 3, 3)}),
        (
            "q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z); y = Conv(d, $w)",
            {"s": np.linspace(0.02, 0.06, C), "z": np.zeros(C, np.int8)},
        ),
    ],
)
def test_a_layer_that_tensorrt_gets_wrong_in_int8_is_left_to_floats(body, constants):
    before = small(body, **constants)
    assert not rewriter.check(before)
    assert None in scales_read(rewritten(before, exactly=False), "Conv")[0]
    assert "int8-lost" in [each.code for each in rewriter.optimize(before).report.findings]


def test_the_kernel_is_stated_beside_quantized_weights_for_tensorrt_8():
    [conv] = oracle.nodes(rewritten(small("y = Conv({x}, $w)"), tensorrt_version="8.6"), "Conv")
    assert oracle.attribute(conv, "kernel_shape") == [1, 1]


def test_nesting_concats_of_int8_tensors_loses_no_int8():
    body = "a = Conv({x}, $u); b = Concat<axis=1>({x}, {a}); c = Conv({b}, $v); d = Concat<axis=1>({x}, {a}, {c})"
    before = small(body + "; y = Conv({d}, $w)", v=(C, 2 * C, 1, 1), w=(C, 3 * C, 1, 1))
    result = rewriter.optimize(before, passes=["nest-concats"], force=True)
    assert result.changed and not result.report.findings


@pytest.mark.parametrize(
    ("name", "start"), [("merge-quantizers", "r = Relu({a})"), ("relax-clips", "r = Clip(a, low, high)")]
)
def test_a_rewrite_is_verified_with_all_the_quantizers_that_it_relies_on(name, start):
    moves = "; ".join(f"t{step + 1} = Transpose<perm=[0,1,3,2]>(t{step})" for step in range(4))
    body = f"a = Mul(x, gain); {start}; t0 = MaxPool<kernel_shape=[1,1]>(r); {moves}; b = Conv({{r}}, $v)"
    before = small(body + "; y = Add(b, {t4})", gain=4.0, low=0.0, high=6.0)
    assert rewritten(before, name) != before
