"""BF16, the nodes that the user keeps in FP32, the search for those that need it, and the number of casts."""

import numpy as np
import onnx
import oracle
import pytest
from building import build_error, needs_parser, noise
from onnx import TensorProto
from onnx_text import parsed

import rewriter
from rewriter.commands import main
from rewriter.verify.culprits import fewest

STACK = """(float[n,8,8,8] x) => (float[n,8,8,8] y) { [stem] a = Conv<pads=[1,1,1,1]>(x, w)  [act] r = Relu(a)
    ["body/conv"] b = Conv(r, v)  ["body/scale"] m = Mul(b, k)  [head] y = Conv(m, u) }"""


def stack(opset=17):
    return parsed(STACK, opset, w=(8, 8, 3, 3), v=(8, 8, 1, 1), u=(8, 8, 1, 1), k=(8, 1, 1))


def layer_types(model):
    """Of the weights, by the layer's name."""
    stored = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    return {node.name: stored[node.input[1]] for node in oracle.nodes(model, "Conv", "MatMul")}


@needs_parser
@pytest.mark.parametrize("opset", [9, 11, 17, 22])
def test_bf16_raises_the_opset_as_far_as_convolutions_need(opset):
    model = stack(opset)
    result = rewriter.optimize(model, to_bf16=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.opset_import[0].version == 22
    assert set(layer_types(result.model).values()) == {TensorProto.BFLOAT16}
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    report = result.report.to_dict()
    assert (report["precision"], report["conversion"]["casts"], report["conversion"]["share"]) == ("bf16", 2, 1)
    assert 1e-3 < report["verification"]["outputs"][0]["error"] < 0.02
    assert build_error(result.model, *noise(model, n=2)) == ""


@needs_parser
@pytest.mark.parametrize("call", ["HardSwish(a)", "Mish(a)", "ConvTranspose(a, w)"])
def test_an_operator_that_tensorrt_lacks_in_bf16_runs_in_fp32(call):
    text = "(float[1,8,6,6] x) => (float[1,8,6,6] y) {{ a = Conv(x, w)  b = {}  y = Conv(b, w) }}"
    model = parsed(text.format(call), 22, w=(8, 8, 1, 1))
    converted = rewriter.optimize(model, to_bf16=True, passes=[]).model
    assert build_error(converted, *noise(model)) == ""
    op = call.partition("(")[0]
    exported = rewriter.optimize(parsed(text.format("Relu(a)"), 22, w=(8, 8, 1, 1)), to_bf16=True, passes=[]).model
    [layer, _], [node] = oracle.nodes(exported, "Conv"), oracle.nodes(exported, "Relu")
    node.op_type = op
    node.input.extend(layer.input[1:] if op == "ConvTranspose" else [])
    assert not rewriter.check(exported, target="tensorrt-rtx")
    assert build_error(rewriter.optimize(exported, target="tensorrt-rtx").model, *noise(model)) == ""


def test_bf16_leaves_an_opset_that_has_all_it_needs_and_holds_large_values():
    model = parsed(
        "(float[4,16] x) => (float[4,16] y) { a = MatMul(x, w)  m = Mul(a, k)  y = MatMul(m, w) }", w=(16, 16), k=1e9
    )
    result = rewriter.optimize(model, to_bf16=True, passes=[])
    assert result.model.opset_import[0].version == 17 and result.report.to_dict()["conversion"]["kept"] == []


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [(["stem"], {"stem"}), (["body/*"], {"body/conv"}), (["st?m", "h*d"], {"stem", "head"}), (["Relu"], set())],
)
def test_a_pattern_keeps_the_nodes_of_that_whole_name_or_operator(patterns, kept):
    result = rewriter.optimize(stack(), to_fp16=True, keep_fp32=patterns)
    assert {name for name, dtype in layer_types(result.model).items() if dtype == TensorProto.FLOAT} == kept
    assert "as --keep-fp32 says so" in str(result.report)
    assert rewriter.optimize(stack(), plan=result.plan).model == result.model


def test_a_kept_node_is_not_merged_away_and_its_repair_is_kept():
    assert not oracle.nodes(rewriter.optimize(stack(), to_fp16=True, force=True, passes=["fold-affine"]).model, "Mul")
    result = rewriter.optimize(stack(), to_fp16=True, force=True, passes=["fold-affine"], keep_fp32="body/scale")
    assert oracle.nodes(result.model, "Mul") and "kept-in-fp32" in [each.code for each in result.report.remarks]
    model = parsed(
        "(float[4,16] x) => (float[4,16] y) { a = MatMul(x, w)  [act] m = Mish(a)  y = MatMul(m, w) }", 18, w=(16, 16)
    )
    report = rewriter.optimize(model, to_fp16=True, keep_fp32=["act"], tensorrt_version="8.6").report.to_dict()
    assert [each["op"] for each in report["conversion"]["kept"]] == ["Softplus", "Tanh", "Mul"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--to-fp16 --keep-fp32=body", "'body' matches no node's whole name"),
        ("--to-fp16 --keep-fp32=stem --keep-fp32=conv", "did you mean 'Conv'"),
        ("--keep-fp32=stem", "give --to-fp16 or --to-bf16"),
        ("--to-fp16 --to-bf16", "give only one"),
        ("--to-bf16 --tensorrt-version=8.6", "bf16 needs TensorRT 9.0"),
        ("--to-bf16 --target=orin-dla", "the DLA has no bf16"),
    ],
)
def test_what_cannot_be_done_is_named(flags, words, tmp_path, capsys):
    onnx.save(stack(), tmp_path / "in.onnx")
    assert main(["optimize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), *flags.split()]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out.onnx").exists()


def test_the_project_gives_the_conversion_and_a_flag_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(stack(), "in.onnx")
    (tmp_path / "pyproject.toml").write_text('[tool.trt-rewriter]\nto-bf16 = true\nkeep-fp32 = ["head"]\n')
    for flags, dtype in (([], "BFLOAT16"), (["--to-fp16"], "FLOAT16"), (["--no-to-bf16"], "FLOAT")):
        assert main(["optimize", "in.onnx", "-o", "out.onnx", "--passes=cleanup", *flags]) == 0
        found = layer_types(onnx.load("out.onnx"))
        assert (found["stem"], found["head"]) == (TensorProto.DataType.Value(dtype), TensorProto.FLOAT)


@pytest.mark.parametrize("half", ["to_fp16", "to_bf16"])
def test_the_few_nodes_that_cause_the_error_are_found_and_named(half):
    """An offset is added and taken off again, in the middle of twelve layers."""
    layers = [f"t{i + 1} = MatMul(t{i}, w)" for i in range(12)]
    layers[6] = "[up] u = Add(t6, k)  [act] r = Relu(u)  [down] d = Sub(r, k)  t7 = MatMul(d, w)"
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((32, 32)))[0]
    model = parsed(f"(float[8,32] t0) => (float[8,32] t12) {{ {'  '.join(layers)} }}", w=rotation, k=900.0)
    report = rewriter.optimize(model, passes=[], **{half: True}).report
    found = report.to_dict()["conversion"]
    assert ([each["node"] for each in found["kept"]], found["share"], found["casts"]) == (["up", "act", "down"], 1, 4)
    assert "they make the error too large" in str(report) and "'up', 'act', 'down'" in str(report)


def test_the_search_takes_few_trials():
    trials = []
    found = fewest(range(1000), lambda chosen: trials.append(1) or {3, 500, 998} <= set(chosen))
    assert found == [3, 500, 998] and len(trials) < 60


def test_nodes_between_layers_take_the_type_that_needs_fewer_casts():
    text = """(float[4,16] x) => (float[4,16] y, float[4,16] z, float[4,16] v) { a = MatMul(x, w)
        y = Relu(a)  z = Tanh(a)  v = Sigmoid(a) }"""
    assert oracle.counts(rewriter.optimize(parsed(text, w=(16, 16)), to_fp16=True).model)["Cast"] == 2
