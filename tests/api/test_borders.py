"""A model with other borders computes what the original does behind the same steps in NumPy."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import oracle
import pytest
from building import build_error, needs_parser
from onnx import TensorProto
from onnx_text import parsed

import rewriter
from rewriter.commands import main
from rewriter.graph import border_nodes

MEAN, STD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
CAMERA = {
    "input_type": {"x": "uint8"},
    "input_layout": {"x": "nhwc"},
    "bgr": ["x"],
    "mean": {"x": MEAN},
    "std": {"x": STD},
}
FLAGS = [
    "--input-type=x:uint8",
    "--input-layout=x:nhwc",
    "--bgr=x",
    "--mean=x:123.7,116.3,103.5",
    "--std=x:58.4,57.1,57.4",
]


def net(first="c = Conv(x, w)", opset=17, shape="n,3,12,10"):
    text = (
        f"(float[{shape}] x) => (float[n,?,?,?] y, int64[n,1,?,?] k) {{ {first}  y = Relu(c)  k = ArgMax<axis=1>(c) }}"
    )
    return parsed(text, opset, w=(8, 3, 3, 3))


def frames(count=2):
    return np.random.default_rng(0).integers(0, 256, (count, 12, 10, 3), np.uint8)


def prepared(frame, mean=MEAN, std=STD):
    return ((frame[..., ::-1] - np.float32(mean)) / np.float32(std)).astype(np.float32).transpose(0, 3, 1, 2)


def types(values):
    return [value.type.tensor_type.elem_type for value in values]


@pytest.mark.parametrize(
    ("first", "left"),
    [
        ("c = Conv(x, w)", []),
        ("c = Conv<pads=[1,1,1,1]>(x, w)", ["Sub"]),
        ('c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', ["Sub"]),
        ("a = Conv(x, w)  b = Conv<pads=[0,0,0,1], strides=[1,1]>(x, w)  c = Concat<axis=3>(a, b)", ["Sub"]),
        ("t = Tanh(x)  c = Conv(t, w)", ["Gather", "Sub", "Div"]),
    ],
)
def test_a_cameras_frame_goes_straight_in_and_what_is_exact_is_folded(first, left):
    model = net(first)
    after = rewriter.optimize(model, passes=["cleanup", "borders"], **CAMERA).model
    onnx.checker.check_model(after, full_check=True)
    assert [node.op_type for node in oracle.nodes(after, "Gather", "Sub", "Div")] == left
    assert [size.dim_value or size.dim_param for size in after.graph.input[0].type.tensor_type.shape.dim] == [
        "n",
        12,
        10,
        3,
    ]
    [expected], [actual] = oracle.run(model, [{"x": prepared(frames())}]), oracle.run(after, [{"x": frames()}])
    assert oracle.difference(expected, actual) < 1e-5


@pytest.mark.parametrize(("mean", "std", "left"), [(1000.0, 2.0, ["Sub"]), (0.0, 1e7, ["Div"])])
def test_a_step_that_fp16_would_blur_stays_a_node_unless_the_precision_is_tf32(mean, std, left):
    asked = {"mean": {"x": [mean] * 3}, "std": {"x": [std] * 3}, "passes": ["cleanup", "borders"]}
    for precision, expected in (("fp16", left), ("tf32", [])):
        after = rewriter.optimize(net(), precision=precision, **asked).model
        assert [node.op_type for node in oracle.nodes(after, "Sub", "Div")] == expected


@needs_parser
@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_half_borders_of_a_half_model_need_no_cast(half):
    asked = {"input_type": {"x": half}, "output_type": {"y": half, "k": "int32"}, f"to_{half}": True}
    after = rewriter.optimize(net(opset=11), **asked).model
    onnx.checker.check_model(after, full_check=True)
    dtype = TensorProto.FLOAT16 if half == "fp16" else TensorProto.BFLOAT16
    assert types((*after.graph.input, *after.graph.output)) == [dtype, dtype, TensorProto.INT32]
    assert [oracle.attribute(node, "to") for node in oracle.nodes(after, "Cast")] == [TensorProto.INT32]
    assert build_error(after, {"x": np.zeros((2, 3, 12, 10), ml_dtypes.bfloat16)}) == ""


def test_a_patch_embedding_behind_a_frame_stays_a_convolution():
    text = """(float[32,3,224,224] x) => (float[32,56,56,96] y) { c = Conv<strides=[4,4]>(x, w)
        t = Transpose<perm=[0,2,3,1]>(c)  y = LayerNormalization(t, g) }"""
    after = rewriter.optimize(parsed(text, w=(96, 3, 4, 4), g=(96,)), verify=False, **CAMERA).model
    assert [node.op_type for node in after.graph.node][:3] == ["Cast", "Transpose", "Conv"]


def test_a_model_with_its_channels_last_is_normalized_along_them():
    model = parsed("(float[n,12,10,3] x) => (float[n,12,10,3] y) { y = Tanh(x) }")
    after = rewriter.optimize(model, **CAMERA | {"input_layout": {}}).model
    expected = np.tanh(prepared(frames()).transpose(0, 2, 3, 1))
    assert oracle.difference([expected], oracle.run(after, [{"x": frames()}])[0]) < 1e-5


def test_subgraphs_read_the_prepared_input_and_the_old_output():
    text = """(float[1,3,12,10] x, bool c) => (float[1,3,12,10] y, float[1,3,12,10] z) { y = Relu(x)
        z = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Neg(y) }> }"""
    after = rewriter.optimize(parsed(text), output_type={"y": "fp16"}, **CAMERA).model
    [(_, negative)] = oracle.run(after, [{"x": frames(1), "c": np.array(True)}], form=lambda same: same)
    np.testing.assert_allclose(negative, -prepared(frames(1)), atol=1e-5)


@pytest.mark.parametrize("tail", ["c = Identity(a)", "q = QuantizeLinear(a, s)  c = DequantizeLinear(q, s)"])
def test_the_nodes_are_held_against_numpy(monkeypatch, tail):
    model = parsed(f"(float[1,3,8,8] x) => (float[1,8,6,6] c) {{ a = Conv(x, w)  {tail} }}", w=(8, 3, 3, 3), s=0.02)
    assert rewriter.optimize(model, **CAMERA).changed
    preparing = border_nodes._preparing

    def slightly_off(value, frame, taken):
        return preparing(value, replace(frame, std=[58.4, 57.1, 59.0]), taken)

    monkeypatch.setattr(border_nodes, "_preparing", slightly_off)
    with pytest.raises(rewriter.NotEquivalentError, match="the new interface"):
        rewriter.optimize(model, **CAMERA)


def test_an_output_that_its_new_type_cannot_hold_fails():
    model = parsed("(float[4,8] x) => (float[4,8] y) { y = Mul(x, k) }", k=1e6)
    with pytest.raises(rewriter.NotEquivalentError, match="Inf"):
        rewriter.optimize(model, output_type="y:fp16")


@pytest.mark.parametrize("shape", [(4, 3, 12, 10), (4, 12, 10, 3)])
def test_a_shape_may_be_given_in_either_layout(shape):
    after = rewriter.optimize(net(), shapes={"x": shape}, static=True, inputs={"x": frames(4)}, **CAMERA).model
    assert [size.dim_value for size in after.graph.input[0].type.tensor_type.shape.dim] == [4, 12, 10, 3]


def test_a_second_run_prepares_nothing_twice():
    once = rewriter.optimize(net(), **CAMERA).model
    assert rewriter.optimize(once, **CAMERA).model == once
    with pytest.raises(rewriter.InputError, match="an earlier run has changed input 'x'"):
        rewriter.optimize(once, mean={"x": (1, 2, 3)})


def test_the_flags_the_project_and_a_plan_give_one_result_and_say_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(net(), "in.onnx")
    extras = ["--output-type", "k:int32", "--save-plan", "plan.json", "--report", "report.json"]
    assert main(["optimize", "in.onnx", "-o", "a.onnx", *FLAGS, *extras]) == 0
    shown = capsys.readouterr().out
    assert "input 'x' is now uint8 ?x12x10x3 NHWC BGR; the model applies mean 123.7, 116.3, 103.5 and std" in shown
    assert "output 'k' is now int32" in shown and "--optShapes=x:1x12x10x3" in shown
    [entry] = json.loads((tmp_path / "report.json").read_text())["interface"]["inputs"]
    assert (entry["type"], entry["layout"], entry["bgr"], entry["mean"]) == ("uint8", "nhwc", True, list(MEAN))
    assert main(["optimize", "in.onnx", "-o", "b.onnx", "--plan", "plan.json"]) == 0
    (tmp_path / "pyproject.toml").write_text(
        f"""[tool.trt-rewriter]
        input-type = {{ x = "uint8" }}
        input-layout = "x:nhwc"
        output-type = ["k:int32"]
        bgr = ["x"]
        mean = {{ x = {list(MEAN)} }}
        std = "x: 58.4, 57.1, 57.4" """
    )
    assert main(["optimize", "in.onnx", "-o", "c.onnx"]) == 0
    assert onnx.load("a.onnx") == onnx.load("b.onnx") == onnx.load("c.onnx")
    main(["check", "in.onnx", "--fix"])
    assert types(onnx.load("in.onnx").graph.input) == [TensorProto.FLOAT]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--input-type=image:fp16", "unknown input 'image'"),
        ("--input-type=x:int8", "'int8'; it takes fp16, bf16, uint8"),
        ("--input-type=fp16", "write NAME:fp16|bf16|uint8"),
        ("--input-type=x:fp16 --input-type=x:uint8", "two values for 'x'"),
        ("--input-type=x:bf16 --tensorrt-version=8.6", "bf16 needs TensorRT 9.0"),
        ("--input-type=x:uint8 --tensorrt-version=8.4", "uint8 needs TensorRT 8.5"),
        ("--output-type=z:fp16", "unknown output 'z'"),
        ("--output-type=y:int32", "cannot make int32 of 'y', which is FLOAT"),
        ("--output-type=k:fp16", "cannot make fp16 of 'k', which is INT64"),
        ("--input-layout=x:chw", "'chw'; it takes nhwc"),
        ("--bgr=y", "unknown input 'y'"),
        ("--mean=x:1,2", "has 2 numbers, but 'x' has 3 channels"),
        ("--mean=x:1,a,3", "'a' is none"),
        ("--mean=x:1,nan,3", "'nan' is none"),
        ("--std=x:1,0,1", "numbers above 0 for 'x'"),
    ],
)
def test_a_wrong_name_type_or_count_is_named(flags, words, tmp_path, capsys):
    onnx.save(net(), tmp_path / "in.onnx")
    assert main(["optimize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), *flags.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line and not (tmp_path / "out.onnx").exists()
