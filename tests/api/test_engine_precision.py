"""No model loses its INT8 in place or unawares, and an FP32 file is not called FP16 where it will run in FP32."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_text import noise, parsed
from samples import command, ragged, refused, write

import rewriter
from rewriter.pass_api import Candidate, Pass, Traits, value_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantized(first=0, second=0, dtype=np.int8):
    """Two layers, each with the given zero point on its input. The INT32 bias needs a repair that costs no INT8."""
    text = """(float[1,16,8,8] x) => (float[1,16,8,8] y) { q = QuantizeLinear(x, s, z1)  d = DequantizeLinear(q, s, z1)
        u = DequantizeLinear(w, s, z)  bias = DequantizeLinear(b, s)  c = Conv(d, u, bias)
        r = QuantizeLinear(c, s, z2)  e = DequantizeLinear(r, s, z2)  v = DequantizeLinear(w, s, z)  y = Conv(e, v) }"""
    weights, zeros = (noise(16, 16, 1, 1) * 4).astype(np.int8), {"z1": dtype(first), "z2": dtype(second)}
    return write(parsed(text, s=0.0625, z=np.int8(0), w=weights, b=np.arange(16, dtype=np.int32), **zeros), "m.onnx")


@pytest.mark.parametrize(("zeros", "amount"), [((3, 3), "all"), ((0, 3), "some")])
def test_int8_is_dropped_only_into_another_file(capsys, zeros, amount):
    path = quantized(*zeros)
    before = Path(path).read_bytes()
    status, printed, _ = command(capsys, "check", path, "--fix")
    assert status == 1 and f"lose {amount} of its INT8" in printed and "ActivationSymmetric" in printed
    assert "`check --fix` fixes" not in printed and not any(each.fixable for each in rewriter.check(path).findings)
    assert command(capsys, "check", path, "--fix", "--ignore", "int8-lost")[0] == 1
    assert "quantize the float model again" in refused(capsys, "optimize", path, "-o", f"./{path}")
    with pytest.raises(rewriter.InputError, match="INT8"):
        rewriter.optimize(path).save(path)
    assert Path(path).read_bytes() == before
    status, printed, _ = command(capsys, "optimize", path, "-o", "o.onnx", "--report", "r.html")
    assert status == 0 and "INT8 is gone" in printed.split("\n\n")[0] and "INT8 is gone" in Path("r.html").read_text()


@pytest.mark.parametrize("zeros", [(0, 0), (128, 128, np.uint8)])
def test_a_repair_that_keeps_int8_is_made_in_place(zeros):
    result = rewriter.check(quantized(*zeros), fix=True)
    assert result and [finding.code for finding in result.findings] == ["fixed"]
    assert [node.op_type for node in onnx.load("m.onnx").graph.node].count("QuantizeLinear") == 2


class FoldWeights(Pass):
    """Gives the last layer its weights as floats."""

    traits = Traits(required=True)

    def propose(self, graph, context):
        for node in graph.nodes:
            source = graph.producer(node.input(1)) if node.op == "Conv" and len(node.inputs) == 2 else None
            if source and source.op == "DequantizeLinear":

                def build(edit, node=node, source=source):
                    floats = edit.store(value_of(edit, source.input(0)) * np.float32(0.0625))
                    edit.replace(node.outputs[0], edit.clone(node, [node.input(0), floats])[0])

                yield Candidate([node], build, "fold the weights")


def test_an_outside_pass_cannot_cost_one_layer_its_int8():
    before = Path(quantized()).read_bytes()
    result = rewriter.check("m.onnx", passes=[FoldWeights()], fix=True)
    assert not result and result.findings[0].code == "int8-lost" and "fold-weights" in result.findings[0].message
    assert Path("m.onnx").read_bytes() == before


def test_rewrites_that_carry_the_quantizers_along_lose_nothing(quantize):
    path = quantize(ragged(), [{"x": noise(1, 16, 32).astype(np.float32)}])
    report = rewriter.optimize(path, force=True, verify=False, shapes="x:1x16x32", output=path).report
    assert len(report.to_dict()["rewrites"]) > 1 and not report.findings


STRONGLY_TYPED = [
    ["--target", "tensorrt-rtx"],
    ["--tensorrt-version", "11"],
    ["--tensorrt-version", "11.2"],
    ["--target", "orin-dla", "--tensorrt-version", "11"],
]


def plain():
    return write(
        parsed("(float[1,16,16,16] x) => (float[1,16,14,14] y) { y = Conv(x, w) }", w=(16, 16, 3, 3)), "m.onnx"
    )


@pytest.mark.parametrize("flags", STRONGLY_TYPED, ids=" ".join)
@pytest.mark.parametrize("verb", [["check"], ["optimize", "-o", "o.onnx"]], ids=["check", "optimize"])
def test_an_fp32_file_is_called_so_until_the_suggested_command_converts_it(capsys, flags, verb):
    status, printed, _ = command(capsys, *verb, plain(), *flags)
    [words] = [shlex.split(line)[1:] for line in printed.splitlines() if "trt-rewriter" in line and "--to-fp16" in line]
    assert status == 0 and "FP32" in printed and ", fp16" not in printed
    status, printed, _ = command(capsys, *words)
    assert status == 0 and ", fp16" in printed and "runs-in-fp32" not in printed
    [record] = json.loads(command(capsys, "check", words[3], *flags, "--format", "json")[1])["models"]
    assert record["precision"] == "fp16" and "--to-fp16" not in json.dumps(record)


def test_the_reports_say_fp32_and_the_plan_still_replays():
    result = rewriter.optimize(ragged(), target="tensorrt-rtx", shapes="x:8x16x4000", report="r.html", verify=False)
    assert result.changed and result.report.to_dict()["precision"] == "fp32"
    assert "precision fp32" in Path("r.html").read_text() and "once it is converted to FP16" in str(result.report)
    assert rewriter.optimize(ragged(), plan=result.plan, verify=False).model == result.model


@pytest.mark.parametrize(
    ("model", "settings", "precision"),
    [
        (plain, {"tensorrt_version": "10.16"}, "fp16"),
        (plain, {"tensorrt_version": 11, "precision": "tf32"}, "tf32"),
        (quantized, {"tensorrt_version": 11, "precision": "fp16"}, "int8"),
    ],
)
def test_other_engines_and_files_need_no_conversion(model, settings, precision):
    result = rewriter.check(model(), **settings)
    assert result.precision == precision and "--to-fp16" not in str(result)


def test_a_bare_version_is_read_everywhere(capsys):
    Path("pyproject.toml").write_text("[tool.trt-rewriter]\ntensorrt-version = 11\n")
    assert command(capsys, "optimize", plain(), "-o", "o.onnx", "--save-plan", "p.json")[0] == 0
    assert rewriter.optimize("m.onnx", plan="p.json").report.to_dict()["precision"] == "fp32"
    assert rewriter.check("m.onnx", target="orin-dla", tensorrt_version=11).dla["tensorrt_version"] == "11.4"
    assert "no cache" in refused(capsys, "optimize", quantized(), "-o", "o.onnx", "--calibration-cache", "c")
    with pytest.raises(rewriter.InputError, match="write it as text"):
        rewriter.check("m.onnx", tensorrt_version=10.1)
