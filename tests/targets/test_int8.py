"""The predicted precisions and the findings for Q/DQ models, and the rewrites that INT8's costs lead to."""

import json
import math
import statistics
from pathlib import Path

import int8_table
import numpy as np
import onnx
import pytest
from blocks import quantizable
from blocks.net import Net
from fit_classic import layer_in, rows_of, time_in
from int8_models import C, on_a_grid, quantized
from quantizing import like_model_optimizer, like_pytorch, literally
from samples import command

import rewriter
from rewriter.targets.gpu.classic_kernels import layer_us
from rewriter.verify.accuracy import overall_error

W = {"w": (C, C, 1, 1)}
PLAIN = "a = Conv({x}, $u); r = Relu(a); b = Conv({r}, $v); s = Add(b, {r}); t = Relu(s); y = Conv({t}, $w)"

# What the inspector of TensorRT 8.6.0 showed for the last layer.
PRECISIONS = {
    "y = Conv({x}, $v)": "int8",
    "y = Conv({x}, w)": "float",
    "a = Tanh({x}); y = Conv(a, $v)": "float",
    "a = MaxPool<kernel_shape=[2,2]>({x}); y = Conv(a, $v)": "int8",
    "a = Transpose<perm=[0,1,3,2]>({x}); b = Relu(a); y = Conv(b, $v)": "int8",
    "a = AveragePool<kernel_shape=[2,2]>({x}); y = Conv(a, $v)": "float",
    "a = Concat<axis=2>({x}, {x}); y = Conv(a, $v)": "float",
    "y = Conv<group=64>({x}, $d)": "float",
    "a = Conv<group=64>({x}, $d); y = Identity({a})": "int8",
}


@pytest.mark.parametrize("body", PRECISIONS)
def test_a_layer_is_predicted_as_the_engine_ran_it(body):
    layers = rewriter.check(quantized(body, d=(C, 1, 3, 3), **W)).int8["layers"]
    assert layers[-1]["precision"] == PRECISIONS[body]


def found(model, **settings):
    findings = rewriter.check(model, **settings).findings
    return [(each.code, each.node) for each in findings if each.code.startswith("int8-") and each.node]


ASYMMETRIC = "q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z); y = Conv(d, $v)"
CONCAT = "a = Conv({x}, $u); b = Conv({a}, $v); c = Concat<axis=2>(a, b); y = Conv({c:N}, $w)"


@pytest.mark.parametrize(
    ("body", "constants", "expected"),
    [
        (PLAIN, {}, []),
        ("y = Conv({x}, w)", W, [("int8-float-weights", "y")]),
        (PLAIN.replace("Add(b, {r})", "Add(b, r)"), {}, [("int8-float-residual", "s")]),
        (PLAIN.replace("Add(b, ", "Add({b}, "), {}, [("int8-parted-sum", "s")]),
        (CONCAT.replace("N", "2"), {}, [("int8-concat-scales", "c")]),
        (CONCAT.replace("N", "1"), {}, []),
        ("a = Conv({x}, $u); y = Softmax({a})", {}, [("int8-lone-pair", "a_1q")]),
        (ASYMMETRIC, {"s": 0.1, "z": np.int8(-128)}, [("int8-asymmetric", "q")]),
        (ASYMMETRIC, {"s": 0.1, "z": np.uint8(0)}, [("int8-asymmetric", "q")]),
        ("y = Conv({x}, $w:1)", {}, [("int8-scale-axis", "y")]),
    ],
)
def test_each_fault_is_named_at_its_node_and_fitting_cures_it(body, constants, expected):
    model = quantized(body, **constants)
    assert found(model) == expected
    assert not found(rewriter.optimize(model, fit_int8=True, verify=False).model)


def test_folded_weights_fail_the_check_and_the_fix_passes(tmp_path, capsys):
    onnx.save(quantized("y = Conv({x}, w)", w=on_a_grid(C, C, 3, 3)), path := tmp_path / "model.onnx")
    status, out, _ = command(capsys, "check", path)
    assert status == 1
    assert "predicted: 0 of 1 layer in INT8" in out and "predicted after optimize: 1 of 1 layer in INT8" in out
    assert command(capsys, "check", path, "--fix")[0] == 1
    assert command(capsys, "check", path)[0] == 0


def test_a_model_that_gets_no_int8_does_not_just_pass(tmp_path, capsys):
    onnx.save(quantized("y = Conv({x}, w)", **W), path := tmp_path / "model.onnx")
    status, out, _ = command(capsys, "check", path, "-v")
    assert status == 0
    assert "passed, but none of its FLOPs is predicted in INT8" in out and "predicted precision" in out
    assert f"optimize {path} -o model.fast.onnx --fit-int8" in out
    assert command(capsys, "check", path, "--errors", "int8-*")[0] == 1


def test_a_float_model_and_a_dla_get_no_prediction():
    assert rewriter.check(quantized("y = Conv(x, w)", **W)).int8 is None
    assert rewriter.check(quantized(PLAIN), target="orin-dla").int8 is None


def network(build, **sizes):
    """With a batch of 1 of its data."""
    net = Net()
    model = net.model(build(net, **sizes))
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    single = onnx.ModelProto.FromString(model.SerializeToString())
    del single.graph.value_info[:]
    for value in (*single.graph.input, *single.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return single, np.random.default_rng(0).standard_normal((1, *shape[1:]), np.float32), shape


@pytest.mark.parametrize(
    ("build", "sizes", "expected"),
    [
        (quantizable.causal_1d, {}, {"conv1d-to-conv2d"}),
        (quantizable.residual_1d, {}, set()),
        (quantizable.c2f, {"channels": 96}, {"pad-channels"}),
        (quantizable.c2f, {}, set()),
        (quantizable.ragged, {}, set()),
    ],
)
def test_lifting_and_padding_are_applied_where_they_were_seen_to_pay(build, sizes, expected):
    model, data, shape = network(build, **sizes)
    result = rewriter.optimize(like_model_optimizer(model, data), shapes={"input": shape}, verify=False)
    assert {remark.pass_name for remark in result.report.remarks if remark.code == "pays"} == expected


def test_padding_is_exact_and_fp16_rounding_tips_steps_by_as_much_as_quantizing_costs():
    exact, data, _ = network(quantizable.ragged)
    before = like_pytorch(exact, data, scale=0.02)
    padded = rewriter.optimize(before, passes=["pad-channels"], multiple=64, force=True, verify=False).model
    [reference], [expected], [actual] = (literally(each, data) for each in (exact, before, padded))
    [tipped] = literally(before, data * (1 + 2**-11))  # one rounding of FP16
    assert overall_error(expected, actual) < 0.1 * overall_error(expected, tipped)
    assert overall_error(expected, tipped) > 0.3 * overall_error(reference, expected)


def test_the_rates_fit_the_profiled_layers():
    errors = [
        abs(math.log(layer_us(layer_in(row), "int8") / time_in(row))) for row in rows_of("classic-int8-layers.csv")
    ]
    assert statistics.median(errors) < math.log(1.2)


def test_the_manual_has_the_stored_figures():
    root = Path(__file__).parents[2]
    networks = json.loads((root / "benchmarks/results/int8.json").read_text())["networks"]
    page = (root / "docs/benchmarks.md").read_text("utf-8")
    assert "\n".join(int8_table.table(networks)) in page
    assert f"{statistics.geometric_mean(int8_table.gains(networks).values()):.2f}x" in page
