"""Settings from pyproject.toml."""

from pathlib import Path

import onnx
import pytest
from dla_models import one_conv, weight_shapes

from rewriter import InputError
from rewriter.commands import build_parser, main
from rewriter.commands.options import settings
from rewriter.config.project import project_settings

SAMPLE = """
[tool.trt-rewriter]
version = 1
target = "orin-dla"
static = true
dla-limits = { cbuf-banks = 15, kernel = 16 }

[[tool.trt-rewriter.overrides]]
files = ["models/**/*.onnx"]
precision = "int8"
shapes = { "input.1" = "1x3x8x8", mask = [1, 8] }
dla-limits = { kernel = 8 }
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text(SAMPLE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("path", ["models/a.onnx", "models/deep/a.onnx"])
def test_an_override_applies_to_its_files(encoding, path):
    Path("pyproject.toml").write_bytes(SAMPLE.replace("\n", "\r\n").encode(encoding))
    assert project_settings(path) == {
        "target": "orin-dla",
        "static": True,
        "precision": "int8",
        "shapes": [{"input.1": (1, 3, 8, 8), "mask": (1, 8)}],
        "dla_limits": {"cbuf_banks": 15, "kernel": 8},
    }
    assert "precision" not in project_settings("a.onnx")


def test_flags_win():
    flags = ["--target", "xavier-dla", "--no-static", "--dla-limit", "kernel=4", "--tensorrt-version", "8.2"]
    assert settings(build_parser().parse_args(["check", "a.onnx", *flags]), "a.onnx") == {
        "target": "xavier-dla",
        "static": False,
        "tensorrt_version": "8.2",
        "dla_limits": {"cbuf_banks": 15, "kernel": 4},
    }


def test_the_nearest_file_with_our_table_counts():
    Path("a/b").mkdir(parents=True)
    Path("a/b/pyproject.toml").write_text("not even TOML")
    Path("a/pyproject.toml").write_text('[tool.trt-rewriter]\ninputs = "data.npz"')
    assert project_settings("a/b/m.onnx") == {"inputs": str(Path("a/data.npz"))}


def test_optimize_reads_the_settings():
    onnx.save(one_conv((1, 1706, 3, 3), 3, 3, 3), "a.onnx")
    assert main(["optimize", "a.onnx", "-o", "b.onnx", "--no-verify"]) == 0
    assert len(weight_shapes(onnx.load("b.onnx"))) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('targte = "orin-dla"', "unknown key 'targte'; did you mean 'target'"),
        ('target = "orin"', "did you mean 'orin-dla'"),
        ("tensorrt-version = 10.3", "must be text in quotes"),
        ("multiple = true", "must be a whole number"),
        ("skip = [1]", "must be a list of text"),
        ('inputs = ""', "'inputs' is empty"),
        ("min-dla-share = 95", "from 0 to 1"),
        ('rtol = "1e-3"', "must be a number"),
        ("atol = { out.1 = 0.1 }", "needs quotes"),
        ("version = 2", "reads version 1"),
        ('shapes = { x = "1x?" }', "cannot read the shape"),
        ('shapes = { input.1 = "1x3" }', "needs quotes"),
        ("overrides = [{ static = true }]", "needs 'files'"),
        ('overrides = [{ files = "other.onnx", shape = 1 }]', "did you mean 'shapes'"),
        ("target =", "not valid TOML"),
        ("[tool.trt_rewriter]", "belong in one table"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(line, message):
    Path("pyproject.toml").write_text(f"[tool.trt-rewriter]\n{line}\n")
    with pytest.raises(InputError, match=rf"pyproject\.toml.*{message}"):
        project_settings("a.onnx")
