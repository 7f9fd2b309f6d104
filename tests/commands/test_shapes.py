"""Shapes typed as for trtexec."""

import json

import pytest
from onnx import helper
from samples import command, model_of, ragged, refused, value, write

import rewriter
from rewriter.commands import build_parser
from rewriter.commands.options import settings
from rewriter.config.shapes import parse_shapes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, {"a": (1, 2), "b": (3, 4)}) for text in ("a:1x2,b:3x4", "a:[1, 2], b:[3,4]", "a:1,2,b:3,4")),
        *((text, {"a": (1, 2), "b": (3, 4)}) for text in ("a:1x2 b:3x4", "a:1x2; b:3x4", "a:1x2,b:3x4,")),
        ("0:1x3,1:1x4", {"0": (1, 3), "1": (1, 4)}),
        ("'in:0':1x3,'mask:0':1x4", {"in:0": (1, 3), "mask:0": (1, 4)}),
        ("in:0:1x3,mask:0:7", {"in:0": (1, 3), "mask:0": (7,)}),
        ("rate:scalar,x1:4", {"rate": (), "x1": (4,)}),
        ("'a:1,b':2,c:3", {"a:1,b": (2,), "c": (3,)}),
    ],
)
def test_several_inputs_in_one_text(text, expected):
    assert parse_shapes([text]) == [expected]


def chosen(verb, *flags):
    return settings(build_parser().parse_args([*verb, *flags]), "m.onnx").get("shapes")


@pytest.mark.parametrize("verb", [["check", "m"], ["optimize", "m", "-o", "n"], ["verify", "m", "n"], ["bench", "m"]])
def test_a_profile_puts_the_shapes_to_optimize_for_first(tmp_path, monkeypatch, verb):
    monkeypatch.chdir(tmp_path)
    expected = [{"a": (4, 3), "b": (2,)}, {"a": (1, 3), "b": (2,)}, {"a": (8, 3), "b": (5,)}]
    assert chosen(verb, "--minShapes=a:1x3", "--optShapes=a:4x3,b:2", "--maxShapes=a:8x3,b:5") == expected
    assert chosen(verb, "--min-shapes", "a:1x3", "--shapes", "a:4x3,b:2", "--max-shapes", "a:8x3,b:5") == expected
    table = 'min-shapes = "a:1x3"\nopt-shapes = { a = [4, 3], b = "2" }\nmax-shapes = "a:8x3,b:5"'
    (tmp_path / "pyproject.toml").write_text(f"[tool.trt-rewriter]\n{table}")
    assert chosen(verb) == expected
    assert chosen(verb, "--shape", "a:16x3") == [{"a": (16, 3)}]


def test_the_plan_is_made_for_the_opt_shapes(tmp_path, capsys):
    path, plan = write(ragged(), tmp_path / "m.onnx"), tmp_path / "plan.json"
    profile = "--minShapes=x:1x16x8", "--optShapes=x:2x16x40", "--maxShapes=x:4x16x64"
    assert command(capsys, "optimize", path, "-o", path, "--no-verify", "--save-plan", plan, *profile)[0] == 0
    assert json.loads(plan.read_text())["settings"]["shapes"] == {"x": [2, 16, 40]}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--minShapes=x:1x16x8"], "need --opt-shapes"),
        (["--minShapes=x:4x16x8", "--optShapes=x:2x16x8"], "x:4x16x8 exceeds x:2x16x8"),
        (["--optShapes=x:2x16x8,x:4x16x8"], "one shape for each input"),
        (["--shape", "x:1x16x8,y:2"], "unknown input 'y'"),
        (["--shape", "y*:2"], "unknown input 'y*'"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, capsys, flags, cause):
    assert cause in refused(capsys, "check", write(ragged(), tmp_path / "m.onnx"), *flags)


def test_the_library_takes_text_and_a_wildcard():
    inputs = [value(name, [f"n_{name}"]) for name in ("key0", "key1", "key2")]
    join = helper.make_node("Concat", ["key0", "key1", "key2"], ["y"], axis=0)
    model = model_of([join], inputs, [value("y", ["n"])])
    frozen = rewriter.optimize(model, shapes="key1:5,key*:3", static=True, verify=False).model
    assert [each.type.tensor_type.shape.dim[0].dim_value for each in frozen.graph.input] == [3, 5, 3]
    assert rewriter.verify(model, model, shapes="key*:3")
