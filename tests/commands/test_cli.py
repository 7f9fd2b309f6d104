"""The command line: bad input, shapes as people type them, and what a run prints and writes."""

import json
import os

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import FLAGS, FORCED, command, launch, ragged, refused, write

import rewriter
from rewriter.config.shapes import parse_shape, parse_shapes

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
WHOLE = ragged().SerializeToString()


@pytest.fixture
def model(tmp_path):
    return write(ragged(), tmp_path / "model.onnx")


@pytest.mark.parametrize("verb", ["optimize", "check", "verify", "bench"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:-6], "truncated"),
        (WHOLE[:2], "truncated"),
        (b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        (b"<html>404</html>", "not an ONNX model"),
        (POINTER, "git lfs pull"),
    ],
    ids=["missing", "empty", "half", "no-opset", "header", "zip", "html", "pointer"],
)
def test_a_bad_model_file_is_named_with_its_cause(tmp_path, capsys, model, verb, content, cause):
    bad, out = tmp_path / "bad.onnx", tmp_path / "out.onnx"
    if content is not None:
        bad.write_bytes(content)
    rest = {"optimize": ["-o", out], "verify": [model]}.get(verb, [])
    if (verb, content) == ("check", POINTER):  # the hook must not block a clone without LFS
        assert "lfs" in "".join(command(capsys, verb, bad)[1:]).lower()
        return
    line = refused(capsys, verb, bad, *rest)
    assert "bad.onnx" in line and cause in line.split("bad.onnx")[-1]
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--passes", "pad-chanels"], "did you mean 'pad-channels'"),
        (["--skip", "nothing"], "unknown pass 'nothing'"),
        (["--shape", "input:1x16x8"], "unknown input 'input'; known: x; declared as x:?x16x?"),
        (["--shape", "x:1x17x8"], "does not fit input 'x'"),
        (["--shape", "x:1x16"], "does not fit input 'x'"),
        (["--shape", "x:1x16x0"], "cannot read the shape"),
        (["--shape", "x:99999x16x999999999"], "limit"),
        (["--static"], "--static needs"),
        (["--multiple", "0"], "multiple"),
        (["--force", "--tune"], "only one"),
        (["--inputs", "absent.npz"], "absent.npz"),
        (["--plan", "absent.json"], "absent.json"),
        (["--report", "report.txt"], ".json or .html"),
        (["--save-plan", "model.onnx"], "both name"),
        (["--save-plan", "out.onnx"], "both name"),
        (["-o", "absent/out.onnx"], "does not exist"),
        (["-o", "absent/"], "folder"),
        (["-o", "."], "folder"),
        (["-o", "n" * 300], "cannot write"),
    ],
)
def test_a_bad_option_writes_nothing(tmp_path, capsys, monkeypatch, model, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refused(capsys, "optimize", model, "-o", "out.onnx", *flags)
    assert os.listdir() == ["model.onnx"] and model.read_bytes() == WHOLE


def test_a_folder_is_no_model(tmp_path, capsys):
    assert "folder" in refused(capsys, "optimize", tmp_path, "-o", tmp_path / "out.onnx")


def test_a_real_process_fails_with_one_line(tmp_path):
    done = launch("optimize", tmp_path / "absent.onnx", "-o", tmp_path / "out.onnx")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("args", [["--help"], ["optimize", "--help"], ["--version"]])
def test_help_imports_no_heavy_package(args):
    done = launch(*args, setup="import atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))")
    heavy = {"google", "numpy", "onnx", "onnx_graphsurgeon", "onnxruntime", "polygraphy", "tensorrt", "tensorrt_rtx"}
    loaded = set(done.stderr.split()) - {"google"}  # a namespace that some installations create at start-up
    assert done.returncode == 0 and "trt-rewriter" in done.stdout and "rewriter.commands" in loaded
    assert not heavy & {name.partition(".")[0] for name in loaded}


def test_a_run_verifies_writes_and_reports(tmp_path, capsys, model):
    out, report = tmp_path / "out.onnx", tmp_path / "report.json"
    status, printed, logged = command(capsys, "optimize", model, "-o", out, *FLAGS[:-1], "--report", report)
    assert (status, logged) == (0, "") and "equivalent" in printed
    data = json.loads(report.read_text())
    assert data["counts"]["1D_convolutions"] == [3, 0] and all(each["evidence"] for each in data["rewrites"])
    onnx.checker.check_model(out, full_check=True)
    assert command(capsys, "verify", model, out)[0] == 0
    assert command(capsys, "verify", model, write(ragged(seed=1), tmp_path / "other.onnx"))[0] == 1


@pytest.mark.parametrize(
    "sizes", ["2x16x40", "2X16X40", "2,16,40", "[2, 16, 40]", "(2,16,40)", " 2 x 16 x 40 ", "[2, 16, 40,]"]
)
@pytest.mark.parametrize("name", ["x", "serving_default:0", "onnx::Conv_0", "entrée 1"])
def test_shapes_are_read_as_people_type_them(tmp_path, capsys, name, sizes):
    path = write(ragged(source=name), tmp_path / "model.onnx")
    assert command(capsys, "optimize", path, "-o", path, *FLAGS, "--static", "--shape", f"{name}:{sizes}")[0] == 0
    assert [d.dim_value for d in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [2, 16, 40]


def test_repeated_names_give_several_sets_of_shapes():
    assert parse_shapes(["a:1x2", "'b:0':3", "a:4x2"]) == [{"a": (1, 2), "b:0": (3,)}, {"a": (4, 2), "b:0": (3,)}]
    with pytest.raises(rewriter.InputError, match="give 1 or 3"):
        parse_shapes(["a:1", "a:2", "a:3", "b:1", "b:2"])


@given(st.text("ab:/.0é", min_size=1), st.lists(st.integers(1, 10**6), min_size=1), st.sampled_from(["x", ",", ", "]))
def test_any_shape_survives_being_typed(name, shape, separator):
    assert parse_shape(f"{name}:{separator.join(map(str, shape))}") == (name, tuple(shape))


@given(st.text() | st.text("x:0123,[]() -.*'\n²٣").map("x:".__add__))
def test_any_text_is_a_shape_or_an_input_error(text):
    try:
        name, shape = parse_shape(text)
    except rewriter.InputError as error:
        assert "--shape" in str(error) or "NAME:" in str(error)
    else:
        assert name and min(shape) > 0


@pytest.mark.parametrize("options", [{}, {"to_fp16": True}, {"shapes": {"x": (1, 16, 9)}, "static": True}])
def test_the_library_is_silent_and_leaves_the_model_alone(capfd, options):
    proto = ragged()
    result = rewriter.optimize(proto, **FORCED | {"verify": True}, **options)
    assert result.changed and result.model is not proto
    assert rewriter.verify(proto, proto) and rewriter.check(proto).model == "model"
    assert proto.SerializeToString() == WHOLE
    assert capfd.readouterr() == ("", "")


def test_a_graphsurgeon_graph_is_accepted_and_left_alone(capfd):
    import onnx_graphsurgeon as gs

    graph = gs.import_onnx(ragged())
    before = gs.export_onnx(graph).SerializeToString()
    result = rewriter.optimize(graph, **FORCED)
    assert result.changed and rewriter.verify(ragged(), result.model)
    assert gs.export_onnx(graph).SerializeToString() == before
    assert capfd.readouterr() == ("", "")
