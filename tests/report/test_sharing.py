"""A report is passed around: it names no folder that the user did not type, and hides no growth of the file."""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from onnx_text import parsed
from samples import FLAGS, FORCED, command, ragged, write
from test_html import Page

import rewriter
from rewriter.errors import brief


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("here", "model"), [(".", "models/m.onnx"), ("models", "m.onnx")])
def test_the_projects_inputs_are_named_from_the_current_folder(tmp_path, capsys, here, model):
    Path("pyproject.toml").write_text('[tool.trt-rewriter]\ninputs = "in.npz"\nshapes = "x:1x16x8"\nstatic = true\n')
    np.savez("in.npz", x=np.ones((1, 16, 8), np.float32))
    os.mkdir("models")
    write(ragged(), "models/m.onnx")
    os.chdir(here)
    checked = command(capsys, "check", model, "--format", "json")[1]
    words = shlex.split(json.loads(checked)["models"][0]["next"][0]["command"])
    status, printed, _ = command(capsys, *words[1:], "--report", "r.html", "--save-plan", "p.json")
    texts = [checked, printed, Path("r.html").read_text(), Path("p.json").read_text()]
    assert status == 0 and all("in.npz" in text for text in texts[:3]) and str(tmp_path) not in "".join(texts)


def test_an_error_of_check_names_no_folder(tmp_path, capsys):
    write(ragged(), "m.onnx", True)
    os.remove("weights.bin")
    printed = command(capsys, "check", "m.onnx", "--format", "json")[1]
    assert "no file weights.bin" in printed and str(tmp_path) not in printed


@pytest.mark.skipif(sys.platform == "win32", reason="the paths are POSIX ones")
def test_other_programs_messages_lose_folders_but_not_the_names_of_nodes(tmp_path):
    with tempfile.TemporaryDirectory(prefix="trt-rewriter-") as temporary:
        message = (
            f"/src/core/conv.cc:12 '/net/Conv' in {temporary}/0.onnx, {tmp_path}/a/w.bin, /env/site-packages/t/l.so"
        )
    assert brief(Exception(message)) == "conv.cc:12 '/net/Conv' in 0.onnx, a/w.bin, t/l.so"


@pytest.mark.parametrize("external", [False, True])
def test_a_file_that_grows_much_has_both_sizes(capsys, external):
    run = "optimize", write(ragged(), "m.onnx", external), "-o", "o.onnx", *FLAGS
    before = sum(file.stat().st_size for file in Path().iterdir())
    printed = command(capsys, *run, "--multiple", "512", "--report", "r.json")[1]
    after = sum(file.stat().st_size for file in Path().glob("o.onnx*"))
    report, line = json.loads(Path("r.json").read_text()), f"grows from 0.076 MB to {after / 1e6:.1f} MB"
    assert report["bytes"] == [before, pytest.approx(after, abs=1000)] and line in printed and line in Page(report).text
    assert "grows" not in command(capsys, *run, "--multiple", "8")[1]


def test_so_has_a_model_in_memory_and_one_that_is_fixed():
    assert "grows from 0.076 MB" in str(rewriter.optimize(ragged(), **FORCED, multiple=512).report)

    text = "(float[1,2048,1] x) => (float[1,5,513,2] y) { y = STFT<onesided=1>(x, hop, window, size) }"
    path = write(parsed(text, hop=np.int64(256), window=np.hanning(1024), size=np.int64(1024)), "m.onnx")
    assert "grows from 0.0043 MB to 4.2 MB" in str(rewriter.check(path, tensorrt_version="10.3", fix=True))
