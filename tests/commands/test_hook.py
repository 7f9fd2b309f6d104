"""The hooks, installed and run by pre-commit itself."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from dla_models import ops, resnet

ROOT = Path(__file__).parents[2]


@pytest.mark.network
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="pre-commit installs hooks from a git repository")
def test_try_repo(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "pyproject.toml").write_text('[tool.trt-rewriter]\ntarget = "orin-dla"\n')
    (project / "My Model.ONNX").write_bytes(resnet(True).SerializeToString())
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment["PRE_COMMIT_HOME"] = str(tmp_path / "cache")

    def run(*command):
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, check=False)

    assert run("git", "init").returncode == run("git", "add", ".").returncode == 0
    done = run(sys.executable, "-m", "pre_commit", "try-repo", str(ROOT), "--all-files")
    assert done.returncode == 1, done.stdout + done.stderr
    checked, fixed = done.stdout.split("- hook id: ")[1:]
    assert checked.startswith("trt-rewriter-check")
    assert "My Model.ONNX: error: pool: predicted to fall back" in checked
    assert "files were modified" not in checked
    assert "files were modified" in fixed
    assert "My Model.ONNX: passed" in fixed
    assert "GlobalAveragePool" not in ops(onnx.load(project / "My Model.ONNX", format="protobuf"))
