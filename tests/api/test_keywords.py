"""The library's keywords: one for each flag, their defaults, and `--outputs` and the demands of a DLA."""

import argparse
import inspect
import json

import onnx
import pytest
from dla_models import Net as DlaNet
from dla_models import resnet
from nets import Net
from onnx import TensorProto
from samples import FORCED, command, ragged, refused, write

import rewriter
from rewriter.commands import build_parser

# As docs/settings-reference.md has them.
RENAMED = {"shape": "shapes", "dla_limit": "dla_limits", "no_verify": "verify"}
RENAMED |= dict.fromkeys(("min_shapes", "opt_shapes", "max_shapes"), "shapes")
OF_THE_TERMINAL = {"help", "traceback", "verbose", "format"}


@pytest.mark.parametrize("verb", ["optimize", "check", "verify", "bench"])
def test_each_flag_has_its_keyword(verb):
    [commands] = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    flags = {action.dest for action in commands.choices[verb]._actions if action.option_strings} - OF_THE_TERMINAL
    if verb == "bench":
        flags -= {"report", "read_times", "read_profile", "read_layers"}
    assert {RENAMED.get(flag, flag) for flag in flags} <= inspect.signature(getattr(rewriter, verb)).parameters.keys()


def test_the_library_writes_what_the_command_does(tmp_path):
    paths = {"output": tmp_path / "out.onnx", "report": tmp_path / "r.json", "save_plan": tmp_path / "p.json"}
    result = rewriter.optimize(ragged(), **FORCED, **paths)
    assert onnx.load(paths["output"]) == result.model and rewriter.Plan.load(paths["save_plan"]) == result.plan
    assert json.loads(paths["report"].read_text())["written"] == {"model": str(paths["output"]), "data": []}


def test_a_failed_check_is_false_until_it_is_fixed(tmp_path):
    path, options = write(ragged(), tmp_path / "m.onnx"), {"static": True, "shapes": "x:1x16x8"}
    assert not rewriter.check(path, **options)
    assert rewriter.check(path, fix=True, **options).findings[0].code == "fixed"
    assert rewriter.check(path, **options)
    with pytest.raises(rewriter.InputError, match="path"):
        rewriter.check(ragged(), fix=True)


def quantized(activations):
    net = Net()
    x = net.input(1, 32, 8, 8)
    weights = net.quantized_weight((32, 32, 1, 1), stored=False)
    return net.model(net.op("Conv", net.qdq(x, dtype=activations) if activations else x, weights))


@pytest.mark.parametrize(
    ("activations", "given", "expected"),
    [
        (TensorProto.INT8, None, "int8"),
        (TensorProto.UINT8, None, "int8"),
        (TensorProto.INT8, "fp16", "fp16"),
        (None, None, "fp16"),
    ],
)
def test_a_qdq_model_is_judged_as_int8(activations, given, expected):
    model = quantized(activations)
    result = rewriter.optimize(model, precision=given, verify=False)
    replayed = rewriter.optimize(model, plan=result.plan, verify=False)
    assert result.report.to_dict()["precision"] == replayed.report.to_dict()["precision"] == expected
    assert rewriter.check(model, precision=given).precision == expected


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("passes", [[], FORCED["passes"]])
def test_outputs_cuts_the_model(tmp_path, external, passes):
    source, out, expected = write(ragged(), tmp_path / "m.onnx", external), tmp_path / "out.onnx", tmp_path / "e.onnx"
    onnx.utils.extract_model(write(ragged(), tmp_path / "whole.onnx"), expected, ["x"], ["y2", "c1"])
    result = rewriter.optimize(source, outputs="y2,c1", passes=passes, force=True, output=out)
    onnx.checker.check_model(out, full_check=True)
    assert result.changed and rewriter.verify(expected, out)
    assert not any(tensor.name.startswith("w3") for tensor in onnx.load(out).graph.initializer)
    assert rewriter.optimize(source, plan=result.plan, verify=False).model == result.model
    assert not rewriter.optimize(out, outputs=["y2", "c1"], passes=[], verify=False).changed


def test_outputs_is_a_finding_until_the_model_is_cut(tmp_path, capsys):
    path = write(ragged(), tmp_path / "m.onnx")
    (tmp_path / "pyproject.toml").write_text('[tool.trt-rewriter]\noutputs = ["y1"]\npasses = []')
    assert [command(capsys, "check", path, *flags)[0] for flags in ([], ["--fix"], [])] == [1, 1, 0]
    assert [node.name for node in onnx.load(path).graph.node] == ["conv1", "tanh1"]


@pytest.mark.parametrize(
    ("name", "cause"), [("conv2", "its output is 'c2'"), ("y22", "did you mean 'y2'"), ("w1", "'w1'")]
)
def test_outputs_names_what_is_no_tensor(tmp_path, capsys, name, cause):
    assert cause in refused(capsys, "check", write(ragged(), tmp_path / "m.onnx"), "--outputs", name)


def parted():
    """Two equal convolutions that fit the DLA, around an operator that does not."""
    net = DlaNet(1, 32, 32, 32)
    net.conv(net.op("Erf", net.conv("x", 32, 32, 3, 3)), 32, 32, 3, 3)
    return net.model()


def test_demands_of_the_placement(tmp_path, capsys):
    path, dla = write(parted(), tmp_path / "m.onnx"), ["--target", "orin-dla"]
    assert command(capsys, "check", path, *dla, "--max-dla-subgraphs", "2", "--min-dla-share", "95%")[0] == 0
    status, printed, _ = command(capsys, "check", path, *dla, "--max-dla-subgraphs", "1")
    assert status == 1 and "2 DLA subgraphs predicted; at most 1 allowed" in printed
    status, printed, _ = command(capsys, "optimize", path, "-o", tmp_path / "o.onnx", *dla, "--max-dla-subgraphs", "1")
    assert status == 1 and "[max-dla-subgraphs]" in printed and (tmp_path / "o.onnx").exists()
    assert "need --target" in refused(capsys, "check", path, "--min-dla-share", "0.5")
    assert "from 0 to 1" in refused(capsys, "check", path, *dla, "--min-dla-share", "95")
    (tmp_path / "pyproject.toml").write_text('[tool.trt-rewriter]\ntarget = "orin-dla"\nmax-dla-subgraphs = 1')
    assert [command(capsys, "check", path, *flags)[0] for flags in ([], ["--target", "tensorrt"])] == [1, 0]


def test_a_share_that_optimize_reaches_is_fixable():
    net = DlaNet(1, 32, 64, 64)
    net.conv("x", 32, 8, 1, 39)
    found = rewriter.check(net.model(), target="orin-dla", min_dla_share=0.9).findings
    assert [(each.severity, each.fixable) for each in found if each.code == "min-dla-share"] == [("error", True)]


def test_a_gemm_that_became_a_convolution_is_counted():
    result = rewriter.optimize(resnet(False), passes=["gemm-to-conv"], force=True, target="orin-dla", verify=False)
    count = sum(node.op_type == "Conv" for node in result.model.graph.node)
    assert result.report.to_dict()["counts"]["convolutions"] == [count - 1, count]
