"""A status of 1 means that the chosen TensorRT cannot build the model, or that much is to be gained."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from building import needs_parser
from onnx_text import parsed
from samples import command, write

import rewriter
from rewriter.api import parsing
from rewriter.measure.network import parse_summary


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--no-verify"], ["--target", "tensorrt-rtx"], ["--target", "orin-dla"]])
def test_a_result_that_cannot_be_built_is_written_with_status_1(capsys, flags):
    path = write(parsed("(float[1,36] x) => (int32[1,1] y) { y = Multinomial(x) }"), "m.onnx")
    assert command(capsys, "optimize", path, "-o", "o.onnx", *flags)[0] == 1 and Path("o.onnx").exists()
    assert ("build-operator", "error") in [(f.code, f.severity) for f in rewriter.optimize(path).report.findings]


def non_zero():
    """Classic TensorRT builds it, and TensorRT for RTX does not."""
    return write(parsed("(float[4] x) => (int64[1,?] y) { y = NonZero(x) }"), "m.onnx")


@needs_parser
@pytest.mark.parametrize(
    ("flags", "status"), [([], 0), (["--tensorrt-version", "10.16"], 0), (["--target", "tensorrt-rtx"], 1)]
)
def test_a_parser_speaks_only_for_its_own_engine(capsys, flags, status):
    found, printed, _ = command(capsys, "optimize", non_zero(), "-o", "o.onnx", *flags)
    assert found == status and "cannot parse" in printed and ("cannot build" in printed) == bool(status)
    found, printed, _ = command(capsys, "check", "m.onnx", "--parse", "--ignore", "build-*", *flags)
    assert found == status and "[parser]" in printed
    assert command(capsys, "check", "m.onnx", "--parse", "--errors", "parser", *flags)[0] == 1


@needs_parser
@pytest.mark.parametrize(("version", "counts"), [(None, True), ("10.3.0", True), ("10.16", False)])
def test_and_only_for_its_own_release(monkeypatch, version, counts):
    def classic(*given):
        return [replace(each, engine="tensorrt", release=(10, 3)) for each in parse_summary(*given)]

    monkeypatch.setattr(parsing, "parse_summary", classic)
    findings = rewriter.optimize(non_zero(), tensorrt_version=version).report.findings
    assert [finding.code for finding in findings] == ["parser"] * counts


def branches(depth, tail="y = Relu(last)", **constants):
    """Two branches that merge, ahead of layers that nothing speeds up."""
    layers = " ".join(f"c{i} = Conv<pads=[1,1,1,1]>(t{i}, w)  t{i + 1} = Relu(c{i})" for i in range(depth))
    body = f"a = Conv(x, u)  b = Conv(x, v)  s = Add(a, b)  t0 = Relu(s)  {layers}  {tail.replace('last', f't{depth}')}"
    weights = {"u": (96, 96, 1, 1), "v": (96, 96, 1, 1), "w": (96, 96, 3, 3)}
    return write(parsed(f"(float[1,96,56,56] x) => (float[1,96,?,?] y) {{ {body} }}", **weights, **constants), "m.onnx")


def test_a_small_gain_is_a_note_with_the_next_command(capsys):
    before = Path(branches(20)).read_bytes()
    status, printed, _ = command(capsys, "check", "m.onnx", "--fix")
    assert status == 0 and "trt-rewriter optimize m.onnx" in printed and Path("m.onnx").read_bytes() == before
    assert any("note:" in line and "[merge-branches]" in line for line in printed.splitlines())
    assert command(capsys, "check", "m.onnx", "--errors", "merge-branches")[0] == 1


@pytest.mark.parametrize("depth", range(0, 12, 2))
def test_a_gain_fails_from_a_tenth_on(depth):
    result = rewriter.check(branches(depth))
    before, after = result.estimate["us"]
    assert result.findings and result.passed == (before / after < 1.1)
    assert depth or not result.passed


def test_a_repair_fails_whatever_the_gain():
    tail = "q = DequantizeLinear(k, scale)  y = Mul(last, q)"
    found = rewriter.check(branches(20, tail, k=np.int32([3]), scale=0.5)).findings
    assert [(f.code, f.severity) for f in found] == [("dequantize-constants", "error"), ("merge-branches", "note")]
