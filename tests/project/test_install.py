"""Installed outside the checkout, the command runs the main job."""

import os
import shutil
import site
import subprocess
import sys
import venv

import pytest
from samples import ROOT

from rewriter.engine import discovery

pytestmark = [pytest.mark.network, pytest.mark.skipif(os.name != "posix", reason="expects a POSIX environment")]


def run(*line, cwd):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHON"))}
    done = subprocess.run(line, cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", "dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-q", "--no-verify", "-m", "test"]):
        run("git", *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_runs_the_main_job(tmp_path, package):
    source, home = tmp_path / "source", tmp_path / "venv"
    for name in ("rewriter", "passes"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(home, symlinks=True)
    python, tool = home / "bin" / "python", home / "bin" / "trt-rewriter"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", package(source), cwd=tmp_path)
    shutil.rmtree(source)
    packages = next(home.glob("lib/*/site-packages"))
    assert {path.name for path in packages.iterdir() if path.suffix != ".dist-info"} == {"rewriter"}
    # This lends our dependencies. It does not run their .pth files, so the checkout stays out of reach.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    assert run(python, "-c", "import rewriter; print(rewriter.__file__)", cwd=tmp_path).startswith(str(home))
    modules = {path.relative_to(packages / "rewriter") for path in packages.glob("rewriter/**/*.py")}
    assert modules >= {path.relative_to(ROOT / "rewriter") for path in ROOT.glob("rewriter/**/*.py")}
    assert set(discovery.installed()) <= set(run(tool, "passes", cwd=tmp_path).split())
    run(python, ROOT / "examples" / "demo.py", "model.onnx", cwd=tmp_path)
    printed = run(tool, "optimize", "model.onnx", "-o", "out.onnx", "--report", "report.html", cwd=tmp_path)
    assert "1 rewrite applied" in printed and "conv1d-to-conv2d" in printed and "equivalent" in printed
    assert (tmp_path / "out.onnx").exists() and "font" in (tmp_path / "report.html").read_text("utf-8")
