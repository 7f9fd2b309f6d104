"""A pass from another package works exactly like a built-in one, and a faulty one is named."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from samples import ROOT, command, model_of, ragged, refused, value, write

import rewriter


def sliced(bounds=(0, 16, 1), groups=1):
    constants = {"w": np.random.default_rng(0).normal(0, 0.1, (256, 64 // groups, 3, 3)), "b": np.arange(256.0)}
    tensors = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in constants.items()]
    names = [f"bound{i}" for i in range(len(bounds))]
    tensors += [numpy_helper.from_array(np.array([bound]), name) for bound, name in zip(bounds, names, strict=True)]
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["all"], "head", pads=[1] * 4, group=groups),
        helper.make_node("Slice", ["all", *names], ["y"]),
    ]
    return model_of(nodes, [value("x", [2, 64, 64, 64])], [value("y", [2, "c", "h", 64])], tensors)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(ROOT / "examples" / "trim_channels", folder / "source")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def example(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.mark.network
def test_the_example_pass_works_like_a_built_in(example, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write(sliced(), tmp_path / "model.onnx")
    assert "trt-rewriter-trim-channels" in command(capsys, "passes")[1]
    status, findings, _ = command(capsys, "check", source)
    assert status == 1 and "trim-channels" in findings

    assert command(capsys, "optimize", source, "-o", "a.onnx", "--save-plan", "p.json", "--report", "r.json")[0] == 0
    first = json.loads((tmp_path / "r.json").read_text())["rewrites"][0]
    assert (first["pass"], first["evidence"]) == ("trim-channels", ["whole-model", "region"])
    assert os.path.getsize("a.onnx") < source.stat().st_size / 4

    assert command(capsys, "optimize", source, "-o", "b.onnx", "--plan", "p.json", "--no-verify")[0] == 0
    assert onnx.load("a.onnx") == onnx.load("b.onnx")
    assert "trim-channels" not in str(rewriter.optimize(source, skip=["trim-channels"], verify=False).report)


@pytest.mark.network
@pytest.mark.parametrize(
    ("model", "codes"),
    [
        (sliced((-9, 2**40, -3, 2)), ["forced"]),
        (sliced(groups=2), ["grouped"]),
        (sliced((0, 16, 2)), []),
        (sliced((9, 0, 1, -1)), []),
    ],
)
def test_what_the_example_pass_accepts(example, model, codes):
    result = rewriter.optimize(model, passes=["trim-channels"], force=True)
    assert [remark.code for remark in result.report.remarks] == codes


_FAULTY = """
import sys
from rewriter.pass_api import Candidate, Pass

class Faulty(Pass):
    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "Tanh":
                x, y = node.inputs[0], node.outputs[0]
                {statement}
                return
        yield from ()
"""


def building(expression):
    return _FAULTY.format(statement=f"yield Candidate([node], lambda edit: {expression}, 'a fault')")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        info = tmp_path / "site" / "faulty-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[trt_rewriter.passes]\nfaulty = faulty_pass:Faulty\n")
        (info.parent / "faulty_pass.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        return "optimize", write(ragged(), tmp_path / "model.onnx"), "-o", tmp_path / "out.onnx"

    yield install
    sys.modules.pop("faulty_pass", None)


FAULTS = {
    "import-raises": "import absent_module",
    "import-exits": "raise SystemExit(0)",
    "not-a-pass": "class Faulty: pass",
    "bad-order": _FAULTY.format(statement="pass") + "Faulty.order = None",
    "propose-raises": _FAULTY.format(statement="1 / 0"),
    "propose-exits": _FAULTY.format(statement="sys.exit(0)"),
    "yields-rubbish": _FAULTY.format(statement="yield 7"),
    "no-nodes": _FAULTY.format(statement="yield Candidate([], print, '')"),
    "bad-params": _FAULTY.format(
        statement="yield Candidate([node], lambda e: e.replace(y, e.op('Relu', x)), '', {'a': object()})"
    ),
    "build-raises": building("1 / 0"),
    "builds-nothing": building("None"),
    "reads-nothing": building("edit.replace(y, edit.op('Relu', 'absent'))"),
    "replaces-by-nothing": building("edit.replace(y, 'absent')"),
    "invalid-node": building("edit.replace(y, edit.op('Relu', x, alpha=1))"),
    "changes-shape": building("edit.replace(y, edit.op('Concat', x, x, axis=1))"),
    "changes-type": building("edit.replace(y, edit.op('Cast', x, to=7))"),
    "makes-cycle": building("edit.replace(y, edit.op('Add', x, edit.op('ReduceMax', 'y3')))"),
    "never-ends": building("edit.replace(y, edit.op('Tanh', x))"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_pass_is_named_and_nothing_is_written(install, capsys, fault):
    run = install(FAULTS[fault])
    assert "pass 'faulty'" in refused(capsys, *run, "--passes", "faulty,split-cbuf", "--force", "--no-verify")
    assert not run[-1].exists()
    assert command(capsys, *run, "--skip", "faulty", "--no-verify")[0] == 0


def test_a_wrong_pass_is_caught_by_verification(install, capsys):
    run = install(building("edit.replace(y, edit.op('Sigmoid', x))"))
    status, _, error = command(capsys, *run, "--passes", "faulty", "--force")
    assert status == 1 and "--skip faulty" in error and not run[-1].exists()


def test_a_pass_that_cannot_be_loaded_does_not_hide_the_list(install, capsys):
    install(FAULTS["import-raises"])
    status, listed, _ = command(capsys, "passes")
    assert status == 2 and "pad-channels" in listed and "absent_module" in listed


@pytest.mark.network
def test_the_example_pass_shows_its_example(example, capsys):
    status, text, _ = command(capsys, "passes", "trim-channels")
    assert status == 0 and "y = Conv(x, float[3,64,1,1])" in text and "grouped: Trimming" in text


def test_a_pass_needs_no_example_and_no_docstring_to_be_shown(install, capsys):
    install(_FAULTY.format(statement="pass"))
    status, text, _ = command(capsys, "passes", "faulty")
    assert status == 0 and "by its order, 50" in text and "Before" not in text and "what is legal" not in text


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("'y = Tanh(x)'", "it must be an Example"),
        ("Example(X, 'y = Tanh(x', '...')", "cannot be read"),
        ("Example(X, 'y = Tanh(z)', '...')", "cannot be read"),
        ("Example(X, 'y = Add(x, flaot[8])', '...')", "cannot be read"),
        ("Example(X, 'a = Tanh(x)', '...')", "there is no output"),
        ("Example(X, 'y = Tanh(x)', None)", "must be text"),
        ("Example(X, 'y = Relu(x)', '...')", "the pass proposes nothing"),
        ("Example(X, 'y = Tanh(x)', '...', target='orin')", "unknown target 'orin'"),
        ("Example(X, 'y = Tanh(x)', '...')", "changed the result"),
    ],
)
def test_a_broken_example_is_named(install, capsys, given, cause):
    source = building("edit.replace(y, edit.op('Sigmoid', x))")
    install(f"{source}from rewriter.pass_api import Example\nX = 'float[1,8] x'\nFaulty.example = {given}")
    error = refused(capsys, "passes", "faulty")
    assert "pass 'faulty'" in error and cause in error
