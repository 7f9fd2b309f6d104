"""No run costs the user a working model: not by a wrong path, a second run, or a commit."""

import os
import subprocess
import sys
import threading

import onnx
import pytest
from samples import FLAGS, FORCED, command, contents, ragged, refused, write

import rewriter
from rewriter import files


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A model whose data file has a name that any flag takes."""
    monkeypatch.chdir(tmp_path)
    onnx.save(ragged(), "model.onnx", save_as_external_data=True, location="weights.json")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("flag", ["-o", "--report", "--save-plan"])
@pytest.mark.parametrize("name", ["weights.json", "sub/../weights.json", "link.json"])
def test_the_command_never_overwrites_the_inputs_data(source, capsys, flag, name):
    os.mkdir("sub")
    os.symlink("weights.json", "link.json")
    before = contents(source.parent)
    assert "external data" in refused(capsys, "optimize", source, "-o", "out.onnx", flag, name, *FLAGS)
    assert contents(source.parent) == before


@pytest.mark.parametrize("options", [{}, {"to_fp16": True}, {"outputs": ["y2"]}])
def test_nor_does_the_library(source, options):
    before, result = contents(source.parent), rewriter.optimize(source, **FORCED, **options)
    for save in (result.save, result.plan.save, result.report.save):
        with pytest.raises(rewriter.InputError, match="external data"):
            save("weights.json")
    with pytest.raises(rewriter.InputError, match="it is the input model"):
        result.plan.save(source)
    assert contents(source.parent) == before


def test_a_conversion_in_place_keeps_the_data_that_it_read(source):
    [data] = rewriter.optimize(source, **FORCED).save(source)
    rewriter.optimize(source, to_fp16=True, verify=False, output=source)
    assert data.exists()


def test_a_read_only_file_is_not_replaced(source, capsys):
    source.chmod(0o444)
    before = contents(source.parent)
    assert "read-only" in refused(capsys, "optimize", source, "-o", source, *FLAGS)
    assert "read-only" in refused(capsys, "check", "--fix", source, "--static", "--shape", "x:1x16x8")
    with pytest.raises(rewriter.InputError, match="read-only"):
        rewriter.optimize(source, **FORCED).save(source)
    assert contents(source.parent) == before


def test_a_save_between_anothers_data_and_model_leaves_one_whole_model(tmp_path, monkeypatch):
    first, second = (rewriter.optimize(write(ragged(i), tmp_path / f"{i}.onnx", True), **FORCED) for i in (0, 1))
    out, replace = tmp_path / "out.onnx", files.Path.replace
    rival = threading.Thread(target=second.save, args=[out])

    def interleaved(self, target):
        if target == out and rival.ident is None:
            rival.start()
            rival.join(0.5)
        return replace(self, target)

    monkeypatch.setattr(files.Path, "replace", interleaved)
    first.save(out)
    rival.join()
    assert rewriter.verify(ragged(1), onnx.load(out)) and len(list(tmp_path.glob("*.data"))) == 1


@pytest.mark.parametrize(("cache", "left"), [("cache", 1), ("0.onnx/cache", 2)], ids=["a lock", "no room for one"])
def test_old_data_is_deleted_only_under_a_lock_and_no_lock_is_left_beside_the_model(tmp_path, monkeypatch, cache, left):
    results = [rewriter.optimize(write(ragged(i), tmp_path / f"{i}.onnx", True), **FORCED) for i in (0, 1)]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
    (folder := tmp_path / "models").mkdir()
    for result in results:
        result.save(folder / "out.onnx")
    assert sorted(file.suffix for file in folder.iterdir()) == [".data"] * left + [".onnx"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_the_cache_folder_is_the_systems_unless_there_is_one_at_the_usual_place(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert files.cache_folder() == tmp_path / "xdg/trt-rewriter"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert files.cache_folder() == tmp_path / ".cache/trt-rewriter"
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "Library")
    assert files.cache_folder() == tmp_path / "Library"
    (tmp_path / ".cache/trt-rewriter").mkdir(parents=True)
    assert files.cache_folder() == tmp_path / ".cache/trt-rewriter"


@pytest.fixture
def git(source, monkeypatch):
    for key in [key for key in os.environ if key.startswith("GIT_")]:
        monkeypatch.delenv(key)

    def run(*args):
        subprocess.run(["git", *args], check=True, capture_output=True)

    run("init")
    return run


@pytest.mark.parametrize("ignored", [False, True])
def test_the_fix_hook_fails_until_the_new_data_is_staged(source, capsys, git, ignored):
    if ignored:
        (source.parent / ".gitignore").write_text("*.data\n")
    git("add", ".")
    hook = "check", "model.onnx", "--static", "--shape", "x:1x16x8"
    status, printed, _ = command(capsys, *hook, "--fix")
    [data] = source.parent.glob("*.data")
    assert status == 1 and f"git add -f -- {data.name}" in printed
    git("add", "-u")
    assert [command(capsys, *hook, *flags)[0] for flags in ([], ["--fix"])] == [1, 1]
    git("add", "-f", "-N", data.name)
    assert command(capsys, *hook, "--fix")[0] == 1
    git("add", "-f", data.name)
    assert command(capsys, *hook, "--fix")[0] == 0


def test_data_kept_outside_git_is_only_a_note_and_only_for_a_tracked_model(source, git):
    def found():
        result = rewriter.check(source, passes=[], shapes="x:1x16x8")
        return [(finding.code, finding.severity) for finding in result.findings]

    assert found() == []
    git("add", "model.onnx")
    assert found() == [("untracked-data", "note")]
