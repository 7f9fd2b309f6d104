"""--save-engine with the real TensorRT for RTX, and with a script that imitates trtexec; and the command in "Next"."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from building import needs_parser
from onnx_text import parsed
from samples import ROOT

import rewriter
from rewriter.commands import main
from rewriter.measure import makers

# It computes with ONNX Runtime, and takes the flags of its release.
SCRIPT = """
import json, pathlib, sys
import numpy as np
version, fault, *arguments = sys.argv[1:]
with open("calls", "a") as stream:
    print(json.dumps(arguments), file=stream)
flags = dict(argument[2:].partition("=")[::2] for argument in arguments)
print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{version}]\\n[I] Selected Device: Pretend")
if version.startswith("11") and flags.keys() & {"fp16", "int8", "bf16", "calib"}:
    sys.exit("[E] Unknown option")
model = pathlib.Path(flags.get("onnx") or flags["loadEngine"]).read_bytes()
if fault == "tanh" and b"Tanh" in model.replace(b"Tanh_", b""):
    sys.exit("[E] Error[10]: Could not find any implementation for node {ForeignNode[first...last]}")
if "saveEngine" in flags:
    pathlib.Path(flags["saveEngine"]).write_bytes(model)
if "exportOutput" in flags:
    import onnxruntime
    session = onnxruntime.InferenceSession(model)
    shape = [int(size) for size in flags.get("shapes", "2x8x8x8").removeprefix("x:").split("x")]
    [y] = session.run(None, {"x": np.fromfile(flags["loadInputs"].removeprefix("x:"), "f").reshape(shape)})
    values = ", ".join(map(str, (y * {"off": 1.2, "nan": np.nan}.get(fault, 1)).flat))
    sizes = "x".join(map(str, y.shape))
    text = f'[{{ "name" : "y", "dimensions" : "{sizes}", "values" : [ {values} ] }}]'
    pathlib.Path(flags["exportOutput"]).write_text(text)
"""
PROFILE = ["--min-shapes=x:1x8x8x8", "--opt-shapes=x:2x8x8x8", "--max-shapes=x:4x8x8x8"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """(float[n,8,8,8] x) => (float[n,8,8,8] y) { [first] a = Conv(x, w)  [bend] t = Tanh(a)  [mish] m = Mish(t)
        [last] y = Conv(m, w) }"""
    onnx.save(parsed(text, 18, w=(8, 8, 1, 1)), "in.onnx")
    Path("trtexec.py").write_text(SCRIPT)
    Path("old.engine").write_text("old")


def optimize(*flags):
    return main(["optimize", "in.onnx", "-o", "out.onnx", "--report", "report.json", *flags])


def through_trtexec(version, fault, *flags):
    return optimize(
        "--save-engine", "old.engine", "--trtexec", shlex.join([sys.executable, "trtexec.py", version, fault]), *flags
    )


def report():
    return json.loads(Path("report.json").read_text())


@needs_parser
def test_tensorrt_for_rtx_builds_without_a_gpu_and_the_model_is_repaired_for_it(capsys):
    model = parsed("(float[n,8,2] x) => (float[n,8,2] y) { y = DFT(x) }")
    onnx.save(model, "in.onnx")
    assert optimize("--save-engine", "new.engine", "--to-fp16", "--shape", "x:4x8x2") == 0
    engine, shown = report()["engine"], capsys.readouterr().out
    assert Path("new.engine").stat().st_size > 1000 and report()["target"] == engine["engine"] == "tensorrt-rtx"
    assert "the engine takes only x:4x8x2" in shown and "--saveEngine" not in shown
    assert engine["gpu"] or "the engine was not run, as there is no GPU" in shown


@needs_parser
def test_the_library_needs_no_model_file():
    result = rewriter.optimize(onnx.load("in.onnx"), save_engine="new.engine")
    assert result.report.to_dict()["engine"]["file"] == "new.engine" and Path("new.engine").exists()


@needs_parser
def test_a_build_that_the_real_builder_fails_names_the_node_and_keeps_the_model(capsys):
    text = "(float[1,2,16,8] x) => (float[1,2,16,8] y) { r = Relu(x)  [heads] a = Attention(r, r, r)  y = Tanh(a) }"
    onnx.save(parsed(text, 23, ir=11), "in.onnx")
    assert optimize("--save-engine", "old.engine", "--tensorrt-version", "10.16") == 1
    assert "the build fails at Attention 'heads'" in capsys.readouterr().out
    assert Path("out.onnx").exists() and Path("old.engine").read_text() == "old"


@pytest.mark.parametrize(
    ("version", "flags", "expected"),
    [
        ("8601", [], {"--fp16"}),
        ("8601", ["--precision=tf32"], set()),
        (
            "8601",
            ["--to-fp16", "--keep-fp32=last"],
            {"--fp16", "--precisionConstraints=obey", "--layerPrecisions=last:fp32"},
        ),
        ("100300", [], {"--fp16"}),
        ("100300", ["--to-fp16"], {"--stronglyTyped"}),
        ("110100", ["--to-fp16"], set()),
    ],
)
def test_trtexec_gets_the_flags_of_its_release_and_next_gives_the_same(version, flags, expected):
    assert through_trtexec(version, "none", *PROFILE, *flags) == 0
    assert Path("old.engine").read_bytes() == Path("out.onnx").read_bytes()
    engine = report()["engine"]
    assert "agrees with ONNX Runtime on the original: the largest error on 3 inputs" in engine["message"]
    assert (b"Softplus" in Path("out.onnx").read_bytes()) == (version == "8601")
    profile = {"--minShapes=x:1x8x8x8", "--optShapes=x:2x8x8x8", "--maxShapes=x:4x8x8x8"}
    build = json.loads(Path("calls").read_text().splitlines()[1])
    assert set(build[2:-4]) == expected | profile
    assert optimize("--tensorrt-version", engine["version"], *PROFILE, *flags) == 0
    [command] = [each["command"] for each in report()["next"] if each["command"].startswith("trtexec")]
    assert set(shlex.split(command)) == {"trtexec", "--onnx=out.onnx", "--saveEngine=out.engine"} | expected | profile


RECIPES = re.findall(r"(?m)^trt-rewriter (optimize .*)\n(trtexec .*)$", (ROOT / "docs" / "engines.md").read_text())


@pytest.mark.parametrize(("recipe", "version"), list(zip(RECIPES, ("8601", "100300", "110000"), strict=True)))
def test_a_recipe_of_the_manual_builds_and_its_command_by_hand_is_the_suggested_one(recipe, version, capsys):
    model = parsed("(float[2,8,8,8] x) => (float[2,8,8,8] y) { a = Conv(x, w)  y = Mish(a) }", 18, w=(8, 8, 1, 1))
    onnx.save(model, "model.onnx")
    command, by_hand = shlex.split(recipe[0]), recipe[1]
    assert main([*command, "--trtexec", shlex.join([sys.executable, "trtexec.py", version, "none"])]) == 0
    assert "the engine agrees with ONNX Runtime" in capsys.readouterr().out and Path("fast.engine").exists()
    assert main(command[:-2]) == 0
    assert f"  {by_hand}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("off", "output 'y' is off by 0.2"),
        ("nan", "output 'y' is off by inf"),
        ("tanh", "the build fails at Tanh 'bend'"),
    ],
)
def test_an_engine_that_differs_or_fails_is_status_1_and_is_not_written(fault, words, capsys):
    assert through_trtexec("100300", fault) == 1
    assert words in capsys.readouterr().out and report()["engine"]["file"] is None
    assert Path("out.onnx").exists() and Path("old.engine").read_text() == "old"


def test_the_users_tolerance_and_data_decide():
    np.savez("data.npz", x=np.ones((3, 8, 8, 8), "f"))
    assert through_trtexec("100300", "off", "--rtol", "0.3", "--inputs", "data.npz") == 0
    assert report()["engine"]["profile"] == [{"x": [3, 8, 8, 8]}]


def test_without_tensorrt_or_a_place_to_write_nothing_is_begun(monkeypatch, capsys):
    assert optimize("--save-engine", "out.onnx") == optimize("--save-engine", "none/x.engine") == 2
    monkeypatch.setattr(makers, "engines_for", lambda target: [])
    assert optimize("--save-engine", "x.engine") == 3
    assert "install trt-rewriter[tensorrt]" in capsys.readouterr().err and not Path("out.onnx").exists()


def test_a_dla_gets_the_flag_for_asymmetric_pairs():
    text = """(float[1,32,8,8] x) => (float[1,32,8,8] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Relu(d) }"""
    onnx.save(parsed(text, s=0.1, z=np.uint8(7)), "in.onnx")
    optimize("--target", "orin-dla", "--tensorrt-version", "11")
    [command] = [each["command"] for each in report()["next"] if each["command"].startswith("trtexec")]
    assert "--uint8AsymmetricQuantizationDLA" in command and "--int8" not in command


@pytest.mark.parametrize("target", ["tensorrt", "orin-dla"])
def test_a_release_beyond_the_table_is_taken_with_a_note(target):
    found = rewriter.check("in.onnx", target=target, tensorrt_version="13.1").findings
    assert any("TensorRT 13.1 is newer than the table" in each.message for each in found)
    assert "newer than the table" in str(rewriter.optimize("in.onnx", target=target, tensorrt_version=12).report)
    assert "newer than" not in str(rewriter.optimize("in.onnx", tensorrt_version=11).report)
