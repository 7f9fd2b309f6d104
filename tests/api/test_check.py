"""The `check` command."""

import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from dla_models import Net, one_conv, ops, resnet

import rewriter
from rewriter.commands import main

DLA = ["--target", "orin-dla"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(resnet(False), "resnet.onnx")
    net = Net(1, 4, 4, 4)
    net.op("Erf", "x", name="a,b%\n::error::c")
    onnx.save(net.model(), "erf.onnx")


def test_fixable_findings_fail_and_the_output_of_optimize_passes(capsys):
    before = Path("resnet.onnx").read_bytes()
    assert main(["check", "resnet.onnx", *DLA]) == 1
    assert "error: pool: predicted to fall back to the GPU" in capsys.readouterr().out
    assert Path("resnet.onnx").read_bytes() == before
    assert main(["optimize", "resnet.onnx", "-o", "out.onnx", "--no-verify", *DLA]) == 0
    assert main(["check", "out.onnx", *DLA]) == 0
    assert "100.00% of FLOPs on the DLA, 1 DLA subgraph, 0 nodes on the GPU" in capsys.readouterr().out


def test_on_a_gpu_the_findings_are_the_rewrites():
    net = Net(8, 52, 56, 56)
    net.conv(net.op("Relu", net.conv("x", 52, 101, 3, 3)), 101, 77, 3, 3)
    result = rewriter.optimize(net.model(), target="tensorrt-rtx", verify=False)
    applied = [step["pass"] for step in result.report.to_dict()["rewrites"]]
    found = rewriter.check(net.model(), target="tensorrt-rtx").findings
    assert applied and sorted(finding.code for finding in found if finding.severity == "error") == sorted(applied)
    assert rewriter.check(result.model, target="tensorrt-rtx")


def test_notes_can_be_made_errors_and_errors_ignored(capsys):
    assert main(["check", "erf.onnx", *DLA]) == 0
    assert main(["check", "erf.onnx", *DLA, "--errors", "dla-*"]) == 1
    assert main(["check", "resnet.onnx", *DLA, "--ignore", "dla-global-pool,gemm-to-conv"]) == 0
    assert main(["check", "erf.onnx", "--ignore", "dla-cbuff"]) == 2
    assert "did you mean 'dla-cbuf'" in capsys.readouterr().err


def test_it_goes_on_after_a_bad_file_and_skips_a_pointer(capsys):
    Path("bad.onnx").write_text("hello")
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert main(["check", "lfs.onnx"]) == 0
    capsys.readouterr()
    assert main(["check", "bad.onnx", "lfs.onnx", "resnet.onnx", "--format", "json", *DLA]) == 2
    report = json.loads(capsys.readouterr().out)
    bad, pointer, model = report["models"]
    assert (report["format"], report["version"]) == ("trt-rewriter-check", 1)
    assert "not an ONNX model" in bad["error"]
    assert [finding["code"] for finding in pointer["findings"]] == ["lfs-pointer"]
    assert [(f["code"], f["node"], f["basis"]) for f in model["findings"] if f["severity"] == "error"] == [
        ("dla-global-pool", "pool", "documented"),
    ]
    assert model["dla"]["optimized"] == {"flops_share": 1, "subgraphs": 1, "fallbacks": 0}


def test_a_name_cannot_forge_an_annotation(capsys):
    Path("erf.onnx").rename("a,b.onnx")
    assert main(["check", "a,b.onnx", "--format", "github", "--ignore", "dla-unused", *DLA]) == 0
    first, summary = capsys.readouterr().out.splitlines()
    assert first.startswith("::notice file=a%2Cb.onnx,title=dla-operator::a,b%25\\n")
    assert summary.startswith("::notice ")


def test_fix_rewrites_only_what_needs_it():
    untouched = Path("erf.onnx").stat().st_mtime_ns
    assert main(["check", "--fix", "resnet.onnx", "erf.onnx", *DLA]) == 1
    assert "GlobalAveragePool" not in ops(onnx.load("resnet.onnx"))
    assert Path("erf.onnx").stat().st_mtime_ns == untouched
    assert main(["check", "--fix", "resnet.onnx", "erf.onnx", *DLA]) == 0


def test_static_is_a_finding_until_the_model_is_frozen():
    onnx.save(one_conv(("n", 4, 8, 8), 4, 1, 1), "dynamic.onnx")
    flags = ["dynamic.onnx", *DLA, "--static", "--shape", "x:2x4x8x8"]
    assert [main(["check", *flags, *more]) for more in ([], ["--fix"], [])] == [1, 1, 0]
    assert onnx.load("dynamic.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


def test_it_imports_no_runtime():
    code = (
        "import sys; from rewriter.commands import main; main(['check', 'resnet.onnx', '--target', 'orin-dla']);"
        "print(sorted({'onnxruntime', 'polygraphy', 'tensorrt', 'tensorrt_rtx'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"
