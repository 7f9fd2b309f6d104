"""Writing models: external data, the 2 GB limit, and failures in the middle of a write."""

import importlib
import os
import shutil
import signal
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from samples import FLAGS, FORCED, command, contents, launch, model_of, ragged, value, write

import rewriter
from rewriter import files
from rewriter.graph import limits

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits and nameless files")
both_layouts = pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])


def is_rewritten(path, original):
    onnx.checker.check_model(path)
    loaded = onnx.load(path, "protobuf")
    return len(loaded.graph.node) > len(original.graph.node) and bool(rewriter.verify(original, loaded))


@both_layouts
def test_writing_in_place(tmp_path, capsys, external):
    path = write(ragged(), tmp_path / "model.onnx", external)
    path.chmod(0o640)
    before = contents(tmp_path)
    assert command(capsys, "optimize", path, "-o", path, *FLAGS)[0] == 0
    assert is_rewritten(path, ragged()) and path.stat().st_mode & 0o777 == 0o640
    once = contents(tmp_path)
    assert once.get("weights.bin") == before.get("weights.bin") and len(once) == len(before) + external
    assert command(capsys, "optimize", path, "-o", path, *FLAGS)[0] == 0
    assert contents(tmp_path) == once


@both_layouts
def test_an_unchanged_model_is_complete_in_another_folder(tmp_path, external):
    source, out = write(ragged(), tmp_path / "model.onnx", external), tmp_path / "other" / "out.onnx"
    out.parent.mkdir()
    rewriter.optimize(source, passes=[]).save(out)
    assert rewriter.verify(ragged(), onnx.load(out))
    assert external or out.read_bytes() == source.read_bytes()


@both_layouts
@pytest.mark.parametrize("name", ["my modèle 模型.onnx", "v1..2.onnx", "no-suffix", "n" * 245 + ".onnx"], ids=len)
def test_odd_paths(tmp_path, capsys, external, name):
    folder = tmp_path / "Données [2] & co"
    folder.mkdir()
    source = write(ragged(), folder / "entrée 1.onnx", external)
    extras = ["--report", folder / "r é.html", "--save-plan", folder / "p é.json"]
    assert command(capsys, "optimize", source, "-o", folder / name, *FLAGS, *extras)[0] == 0
    assert is_rewritten(folder / name, ragged()) and "entrée 1.onnx" in (folder / "r é.html").read_text("utf-8")


def test_superseded_data_goes_unless_another_model_uses_it(tmp_path):
    out = tmp_path / "out" / "out.onnx"
    out.parent.mkdir()
    for seed in range(4):
        rewriter.optimize(write(ragged(seed), tmp_path / f"{seed}.onnx", True), **FORCED).save(out)
        if seed == 0:
            shutil.copy(out, out.with_name("backup"))
    assert len(list(out.parent.glob("*.data"))) == 2
    assert is_rewritten(out, ragged(3)) and is_rewritten(out.with_name("backup"), ragged(0))


def test_a_result_outlives_being_saved_over_its_source(tmp_path):
    path = tmp_path / "model.onnx"
    rewriter.optimize(write(ragged(), tmp_path / "first.onnx", True), passes=["conv1d-to-conv2d"], force=True).save(
        path
    )
    result = rewriter.optimize(path, **FORCED)
    result.save(path)
    assert rewriter.verify(ragged(), result.model)


def test_a_source_that_changes_during_the_run_is_not_copied(tmp_path):
    source = write(ragged(), tmp_path / "model.onnx")
    result = rewriter.optimize(source, passes=[])
    source.write_bytes(b"half of a new export")
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == ragged().SerializeToString()


def test_external_data_that_changes_during_the_run_is_refused(tmp_path):
    result = rewriter.optimize(write(ragged(), tmp_path / "model.onnx", True), passes=[])
    data = tmp_path / "weights.bin"
    data.write_bytes(bytes(data.stat().st_size + 1))
    (tmp_path / "other").mkdir()
    with pytest.raises(rewriter.InputError, match="has changed"):
        result.save(tmp_path / "other" / "out.onnx")
    assert not contents(tmp_path / "other")


def test_padding_that_pushes_a_model_over_the_limit_moves_its_weights_out(tmp_path, monkeypatch):
    source, out = write(ragged(), tmp_path / "model.onnx"), tmp_path / "out.onnx"
    monkeypatch.setattr(limits, "MAX_PROTOBUF_BYTES", source.stat().st_size + 100)
    rewriter.optimize(source, **FORCED | {"verify": True}).save(out)
    assert out.stat().st_size < 4096 and len(list(tmp_path.glob("out.onnx.*.data"))) == 1
    assert is_rewritten(out, ragged())


def test_a_model_over_the_limit_is_verified_and_written(tmp_path, monkeypatch):
    source = write(ragged(), tmp_path / "model.onnx", True)
    expected = rewriter.optimize(ragged(), **FORCED).model
    for module in ("rewriter.graph.limits", "rewriter.runtime.runner"):
        monkeypatch.setattr(importlib.import_module(module), "MAX_PROTOBUF_BYTES", 8192)
    result = rewriter.optimize(source, **FORCED | {"verify": True})
    result.save(tmp_path / "out.onnx")
    assert result.report.to_dict()["rewrites"][0]["evidence"] == ["whole-model", "region"]
    assert result.model.graph.node == expected.graph.node and rewriter.verify(source, result.model)
    assert is_rewritten(tmp_path / "out.onnx", ragged())


def with_tables(folder, count, rows):
    """The ragged model beside embedding tables of 4 KiB a row, in a sparse file with a mark in each last row."""
    model, size = ragged(), rows * 4096
    model.graph.input.append(value("row", [1], TensorProto.INT64))
    with (folder / "tables.bin").open("wb") as stream:
        for i in range(count):
            stream.seek((i + 1) * size - 4096)
            stream.write(np.full(1024, i + 1, np.float32).tobytes())
            table = model.graph.initializer.add(name=f"table{i}", data_type=TensorProto.FLOAT, dims=[rows, 1024])
            table.data_location = TensorProto.EXTERNAL
            for key, entry in (("location", "tables.bin"), ("offset", i * size), ("length", size)):
                table.external_data.add(key=key, value=str(entry))
            model.graph.node.append(helper.make_node("Gather", [table.name, "row"], [f"found{i}"]))
            model.graph.output.append(value(f"found{i}", [1, 1024]))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def last_rows(path, count):
    import onnxruntime

    feed = {"x": np.zeros((1, 16, 4), np.float32), "row": np.array([-1])}
    return [row.mean() for row in onnxruntime.InferenceSession(path).run([f"found{i}" for i in range(count)], feed)]


@linux
def test_untouched_external_weights_are_streamed(tmp_path):
    source, out = with_tables(tmp_path, 1, rows=2**16), tmp_path / "out.onnx"
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr))"
    done = launch("optimize", source, "-o", out, *FLAGS, setup=peak)
    assert done.returncode == 0 and int(done.stderr.split("VmHWM:")[1].split()[0]) < 160 * 1024  # the table has 256 MiB
    assert last_rows(out, 1) == [1]
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(not os.environ.get("TRT_REWRITER_LARGE"), reason="set TRT_REWRITER_LARGE=1; needs 10 GB of disk")
def test_a_model_really_over_2_gb(tmp_path):
    source, out = with_tables(tmp_path, 2, rows=300_000), tmp_path / "out.onnx"
    done = launch("optimize", source, "-o", out, *FLAGS[:-1])
    assert done.returncode == 0 and "equivalent" in done.stdout, done.stderr
    assert next(tmp_path.glob("*.data")).stat().st_size > 2**31 and last_rows(out, 2) == [1, 2]
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(not os.environ.get("TRT_REWRITER_LARGE"), reason="set TRT_REWRITER_LARGE=1; needs 12 GB of memory")
def test_padding_really_pushes_a_model_over_2_gb(tmp_path):
    wide, random = 2**20, np.random.default_rng(0)
    weights = {"a": (250, wide, 1, 1), "b": (wide, 250, 1, 1)}
    constants = (onnx.numpy_helper.from_array(random.random(s, np.float32) - 0.5, n) for n, s in weights.items())
    nodes = [helper.make_node("Conv", ["x", "a"], ["h"]), helper.make_node("Conv", ["h", "b"], ["y"])]
    source, out = tmp_path / "model.onnx", tmp_path / "out.onnx"
    onnx.save(model_of(nodes, [value("x", [1, wide, 1, 1])], [value("y", [1, wide, 1, 1])], constants), source)
    done = launch("optimize", source, "-o", out, *FLAGS)
    assert done.returncode == 0, done.stderr
    assert source.stat().st_size < 2**31 <= next(tmp_path.glob("*.data")).stat().st_size
    assert launch("verify", source, out).returncode == 0
    shutil.rmtree(tmp_path)


@linux
@both_layouts
def test_a_full_disk_leaves_everything_as_it_was(tmp_path, external):
    path = write(ragged(), tmp_path / "model.onnx", external)
    before = contents(tmp_path)
    cap = "import resource; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    done = launch("optimize", path, "-o", path, *FLAGS, setup=cap)
    assert done.returncode == 2 and "cannot write" in done.stderr and done.stderr.count("\n") == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("nameless", [False, True])
@pytest.mark.parametrize("failing", [".data", ".onnx"])
def test_an_error_in_either_file_leaves_no_trace(tmp_path, monkeypatch, failing, nameless):
    path = write(ragged(), tmp_path / "model.onnx", True)
    before, replace = contents(tmp_path), files.Path.replace

    def full(self, target):
        if target.suffix == failing:
            raise OSError(28, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(files.Path, "replace", full)
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with pytest.raises(rewriter.InputError, match="No space left"):
        rewriter.optimize(path, **FORCED).save(path)
    assert contents(tmp_path) == before


def test_a_file_is_written_where_links_are_not_supported(tmp_path, monkeypatch):
    def unsupported(*args, **options):
        raise OSError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", unsupported)
    files.write_text(tmp_path / "a", "text")
    assert contents(tmp_path) == {"a": b"text"}


_KILL = """
import stat
left, sync = [{file}], os.fsync
def fsync(descriptor):
    left[0] -= stat.S_ISREG(os.fstat(descriptor).st_mode)
    return sync(descriptor) if left[0] else os.kill(os.getpid(), {signal})
os.fsync = fsync
"""


@linux
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("file", [1, 2], ids=["data", "model"])
def test_a_kill_in_mid_write_leaves_the_old_model_and_data(tmp_path, sent, file):
    path = write(ragged(), tmp_path / "model.onnx", True)
    before = contents(tmp_path)
    done = launch("optimize", path, "-o", path, *FLAGS, setup=_KILL.format(file=file, signal=int(sent)))
    after = contents(tmp_path)
    assert done.returncode == (-sent if sent == signal.SIGKILL else 130)
    assert before.items() <= after.items() and (sent == signal.SIGKILL or after == before)
    if stream := files._nameless(tmp_path):
        stream.close()
        assert not any(name.endswith(".tmp") for name in after)
