"""The terminal and the page begin with the outcome, and the commands that they suggest can be pasted."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from dla_models import Net as DlaNet
from nets import Net
from samples import FLAGS, command, ragged, write
from test_html import HOSTILE, Page

import rewriter
from rewriter.pass_api import Candidate, Pass, Traits

DLA = ["--target", "orin-dla"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def suggested(printed):
    return [line.strip() for line in printed.splitlines() if line.startswith("  trt-rewriter ")]


def transposed(depth=1):
    """Aligned convolutions, and between the first two a pair of Transposes that cancel."""
    net = Net()
    x = net.same(net.input((1, 8), 64, 56, 56, name="x"), 64)
    x = net.op("Transpose", net.op("Relu", net.op("Transpose", x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])
    for _ in range(depth):
        x = net.op("Relu", net.same(x, 64))
    return net.model(x)


def test_the_outcome_comes_first_and_what_is_fine_is_one_line(capsys):
    run = "optimize", write(transposed(40), "m.onnx"), "-o", "o.onnx", "--shape", "x:8x64x56x56", "--no-verify"
    lines = command(capsys, *run, "--report", "r.json")[1].splitlines()
    report = json.loads(Path("r.json").read_text())
    before, after = report["estimate"]["us"]
    assert lines[0] == "1 rewrite applied for tensorrt, fp16:" and "Transpose" in lines[1] and before > after
    speedup = report["estimate"]["speedup"]
    span = "{low:.2f}x to {high:.2f}x".format(**speedup)
    assert speedup["low"] < before / after == speedup["value"] < speedup["high"]
    assert lines[2].startswith(f"estimated speedup of the whole model: {span}")
    assert "  trt-rewriter bench m.onnx o.onnx --shape x:8x64x56x56" in lines[:14]
    assert len(lines) <= 24 and "41 already-aligned" in lines[-1]
    assert command(capsys, *run, "-v")[1].count("[already-aligned]") == 41
    text = Page(report).text
    assert f"{span}|estimated speedup; not measured" in text and "convolutions left as they are" in text
    assert text.index("What changed") < text.index("What is left") < text.index("Next") < text.index("Convolutions")
    del report["estimate"]["speedup"]  # as earlier releases stored it
    assert f"{before / after:.2f}x|estimated speedup; not measured" in Page(report).text


@pytest.mark.skipif(sys.platform == "win32", reason="commands are quoted for a POSIX shell")
@pytest.mark.parametrize("name", ["my model's $(touch x);.onnx", "-m.onnx"])
def test_the_command_that_check_suggests_makes_it_pass(capsys, name):
    write(ragged(source="-in put:0"), name)
    status, printed, _ = command(capsys, "check", *DLA, "--dla-limit", "kernel=16", "--", name)
    [line] = suggested(printed)
    assert printed.splitlines()[0].startswith(f"{name}: ") and "--static" in line and "kernel=16" in line
    shell = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True, check=True)
    words = shell.stdout.splitlines()
    assert words == shlex.split(line) and command(capsys, *words[1:])[0] == 0
    status, printed, _ = command(capsys, "check", words[4], *DLA)
    assert status == 0 and "100.00% of FLOPs on the DLA" in printed and not suggested(printed)


class Doubtful(Pass):
    """Drops a second Softmax, but was never seen to be faster."""

    summary = "drop a Softmax that follows one"
    traits = Traits(proven_on=())

    def propose(self, graph, context):
        for node in graph.nodes:
            source = graph.producer(node.input(0))
            if node.op == "Softmax" and source and source.op == "Softmax":
                yield Candidate([node, source], lambda edit, n=node: edit.replace(n.outputs[0], n.input(0)), "drop it")


def test_check_says_when_tuning_is_worth_it():
    net = Net()
    path = write(net.model(net.op("Softmax", net.op("Softmax", net.input(64, 64, 64, 64)))), "m.onnx")
    result = rewriter.check(path, passes=[Doubtful()])
    assert result and str(result).splitlines()[0] == "m.onnx: passed, but it is worth tuning"
    assert [finding.code for finding in result.findings] == ["worth-tuning"]
    assert result.next[0].command.endswith("--tune")
    assert str(rewriter.check(path, passes=[Doubtful()], ignore=["worth-tuning"])).splitlines()[0] == "m.onnx: passed"


def test_a_model_that_is_wholly_off_the_dla_does_not_just_pass(capsys):
    net = Net()
    weights = net.quantized_weight((32, 32, 1, 1), stored=False)
    path = write(net.model(net.op("Conv", net.qdq(net.input(1, 32, 8, 8)), weights)), "m.onnx")
    status, printed, _ = command(capsys, "check", path, *DLA)
    assert status == 0 and printed.splitlines()[0] == "m.onnx: passed, but none of its FLOPs is predicted on the DLA"
    assert "--calibration-cache" in "".join(printed.splitlines()[:8])


def test_the_page_draws_the_partition_and_lists_every_fallback():
    net = DlaNet(1, 32, 32, 32)
    x = net.conv("x", 32, 32, 3, 3)
    for i in range(20):
        x = net.op("Erf", x, name=f"{HOSTILE}{i}")
    net.conv(x, 32, 32, 3, 3)
    report = rewriter.optimize(net.model(), target="orin-dla", verify=False).report
    page = Page(report.to_dict())
    assert page.text.count("DLA 1|") == page.text.count("GPU|20 nodes|") == page.text.count("DLA 2|") == 2
    assert page.text.count("[dla-operator]|") >= 20 and page.text.count("<script>alert(1)") == 20
    assert "script" not in page.tags and "on the GPU: 20 Erf: the DLA has no Erf" in str(report)


def test_check_suggests_a_cut_that_needs_no_gpu(capsys):
    net = DlaNet(1, 32, 32, 32)
    net.op("Erf", net.conv("x", 32, 32, 3, 3))
    [cut] = [each for each in rewriter.check(net.model(), target="orin-dla").findings if each.code == "dla-outputs"]
    flags = shlex.split(cut.fix)[1:]
    printed = command(capsys, "optimize", write(net.model(), "m.onnx"), "-o", "o.onnx", *DLA, *flags)[1]
    before, after = (line for line in printed.splitlines() if line.startswith("predicted "))
    assert before.endswith("1 node on the GPU") and after.endswith("1 DLA subgraph, 0 nodes on the GPU")
    assert [node.op_type for node in onnx.load("o.onnx").graph.node] == ["Conv"]


def test_the_data_file_is_named(capsys):
    printed = command(capsys, "optimize", write(ragged(), "m.onnx", True), "-o", "o.onnx", *FLAGS)[1]
    [data] = Path().glob("o.onnx.*.data")
    assert f"wrote o.onnx, which needs {data.name} beside it" in printed


def test_weights_listed_as_inputs_lead_to_the_flag(capsys):
    model = ragged()
    model.graph.input.extend(onnx.helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer)
    flags = "--passes", "pad-channels", "--force", "--shape", "x:1x16x8", "--no-verify"
    printed = command(capsys, "optimize", write(model, "m.onnx"), "-o", "o.onnx", *flags)[1]
    assert printed.startswith("No rewrite") and "--constant-weights" in suggested(printed)[0]
    assert command(capsys, *shlex.split(suggested(printed)[0])[1:], "--save-plan", "p.json")[0] == 0
    assert len(onnx.load("o.onnx").graph.input) == 1
    assert rewriter.optimize("m.onnx", plan="p.json", verify=False).model == onnx.load("o.onnx")
    assert not rewriter.check("m.onnx", constant_weights=True, passes=[])


def test_what_blocks_the_build_comes_first(capsys):
    net = Net()
    path = write(net.model(net.op("Bernoulli", net.input(4, 3, 3))), "m.onnx")
    status, printed, _ = command(capsys, "optimize", path, "-o", "o.onnx")
    lines = printed.splitlines()
    assert status == 1 and "cannot build" in lines[1] and "Bernoulli" in lines[lines.index("What is left:") + 1]
    assert not suggested(printed) and not rewriter.check(path)


def test_a_model_that_could_not_be_built_has_no_speedup_to_estimate_or_measure(capsys):
    net = Net()
    pooled = net.op("MaxPool", net.conv(net.input(1, 3, 317, 317), 8, 1), kernel_shape=[317, 317], strides=[317, 317])
    printed = command(capsys, "optimize", write(net.model(pooled), "m.onnx"), "-o", "o.onnx", "--no-verify")[1]
    assert "TensorRT needs this to build the model" in printed and "speedup" not in printed
    assert suggested(printed)[0] == "trt-rewriter bench o.onnx --profile"


def test_what_flags_changed_is_part_of_the_outcome():
    result = rewriter.optimize(ragged(), passes=[], to_fp16=True, static=True, shapes="x:1x16x8", outputs=["y1"])
    lines = str(result.report).splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["--outputs", "--static", "--to-fp16"]
    assert "freeze x:1x16x8" in lines[2] and "unchanged" not in str(result.report)
    assert lines[4].startswith("equivalent, apart from the lossy conversion: ")
    assert result.report.to_dict()["counts"]["convolutions"] == [3, 1]


def test_the_placement_is_that_of_the_converted_model(capsys):
    net = DlaNet(1, 32, 32, 32)
    net.conv("x", 32, 32, 3, 3)
    run = "optimize", write(net.model(), "m.onnx"), "-o", "o.onnx", *DLA, "--tensorrt-version", "11.4"
    [again] = suggested(command(capsys, *run)[1])
    status, printed, _ = command(capsys, *shlex.split(again)[1:], "--min-dla-share", "0.99")
    assert "--to-fp16" in again and status == 0
    assert "  trtexec --onnx=o.onnx --useDLACore=0 --allowGPUFallback --saveEngine=o.engine --verbose" in printed
