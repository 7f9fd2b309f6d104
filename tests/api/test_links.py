"""No run costs a file that shares a link with one that it writes, and what it writes loads by the path given."""

import json
import os
import shutil
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
from building import needs_parser
from samples import FLAGS, FORCED, command, contents, ragged, refused, write

import rewriter
from rewriter import files
from rewriter.measure.network import parse_summary
from rewriter.tune.cache import Cache, Setting
from rewriter.tune.trials import Times, Trial

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")
both_links = pytest.mark.parametrize("link", [os.symlink, os.link], ids=["symbolic", "hard"])
FIX = "--fix", "--static", "--shape", "x:1x16x8"
BLOBS = Path("hub/models--a--b/blobs")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot(name, external=True):
    """A model in a Hugging Face cache, all of whose snapshots link to the same blobs."""
    if not BLOBS.exists():
        BLOBS.mkdir(parents=True)
        write(ragged(), BLOBS / "model.onnx", external)
    place = BLOBS.with_name("snapshots") / name
    place.mkdir(parents=True)
    for blob in BLOBS.iterdir():
        (place / blob.name).symlink_to(os.path.relpath(blob, place))
    return place / "model.onnx"


def loads(path):
    onnxruntime.InferenceSession(path)
    parses = all(each.parses for each in parse_summary([path]) or ())
    return parses and bool(rewriter.verify(path, onnx.load(path), shapes="x:1x16x8"))


@pytest.mark.parametrize("external", [False, True])
def test_a_fix_in_one_snapshot_leaves_the_blobs(capsys, external):
    a, b = snapshot("a", external), snapshot("b")
    before = contents(BLOBS)
    assert command(capsys, "check", a, *FIX)[0] == 1
    assert contents(BLOBS) == before and not a.is_symlink() and loads(a)
    assert command(capsys, "check", a, *FIX[1:])[0] == 0 and rewriter.verify(b, ragged())


@pytest.mark.parametrize("flags", [FLAGS, ["--passes", ""]], ids=["changed", "unchanged"])
@pytest.mark.parametrize(
    ("source", "output"),
    [("plain", "a"), ("a", "a"), ("a", "b"), ("a", "beside"), ("a", "plain"), ("blob", "a")],
)
def test_what_is_written_loads_by_its_path(capsys, flags, source, output):
    paths = {"a": snapshot("a/onnx"), "b": snapshot("b"), "plain": write(ragged(), Path("model.onnx"), True)}
    paths |= {"beside": paths["a"].with_name("out.onnx"), "blob": BLOBS / "model.onnx"}
    other, before = snapshot("c"), contents(BLOBS)
    assert command(capsys, "optimize", paths[source], "-o", paths[output], *flags)[0] == 0
    assert loads(paths[output]) and rewriter.verify(paths[output], ragged())
    assert contents(BLOBS) == before and rewriter.verify(other, ragged())


@both_links
def test_data_of_ours_that_has_become_a_link_is_written_again(link):
    [data] = rewriter.optimize(write(ragged(), "first.onnx", True), **FORCED).save("model.onnx")
    link(data.rename("kept"), data)
    result = rewriter.optimize("model.onnx", passes=[], output="model.onnx")
    assert loads("model.onnx") and Path("kept").read_bytes() == data.read_bytes()
    assert rewriter.verify(result.model, ragged())


@needs_parser
def test_a_cached_model_opens_also_from_the_blobs_that_repositories_share(capsys):
    path, shared = snapshot("a/onnx"), Path("hub/blobs/ab/abcd")
    shared.parent.mkdir(parents=True)
    (BLOBS / "weights.bin").rename(shared)
    (BLOBS / "weights.bin").symlink_to("../../blobs/ab/abcd")
    assert command(capsys, "check", path, "--parse", "--passes", "", "--errors", "parser")[0] == 0
    assert rewriter.optimize(path, passes=[]).report.to_dict()["parser"]["parses"] == [True, True]
    assert rewriter.verify(path, ragged())


@needs_parser
def test_a_cached_model_is_converted_for_timing(tmp_path):
    from rewriter.measure.builder import _prepared

    half = onnx.load_from_string(_prepared(snapshot("a"), None, True, tmp_path))
    assert {tensor.data_type for tensor in half.graph.initializer} == {onnx.TensorProto.FLOAT16}


def test_a_link_out_of_the_cache_is_refused_with_a_remedy(capsys):
    path = snapshot("a")
    shutil.copy(BLOBS / "weights.bin", "private")
    path.with_name("weights.bin").unlink()
    path.with_name("weights.bin").symlink_to(Path("private").absolute())
    assert "copy it in place of the link" in refused(capsys, "optimize", path, "-o", "out.onnx")


@both_links
@pytest.mark.parametrize("flag", ["-o", "--report", "--save-plan"])
def test_a_named_link_is_replaced(capsys, link, flag):
    Path("shared").write_text("theirs")
    link("shared", "named.json")
    assert command(capsys, "optimize", write(ragged(), "m.onnx"), "-o", "o.onnx", *FLAGS, flag, "named.json")[0] == 0
    assert Path("shared").read_text() == "theirs" and len(Path("named.json").read_bytes()) > 100


def test_a_link_to_a_read_only_or_missing_file_is_replaced():
    Path("shared").write_text("theirs")
    Path("shared").chmod(0o400)
    for name, target in (("a", "shared"), ("b", "absent")):
        os.symlink(target, name)
        files.write_text(name, "ours")
    assert contents(Path()) == {"shared": b"theirs", "a": b"ours", "b": b"ours"}
    assert Path("a").stat().st_mode & 0o777 == 0o600


def test_a_standard_stream_is_no_link_to_replace(capfd):
    with pytest.raises(rewriter.InputError, match="not a regular file"):
        files.require_writable("/dev/stdout")


@both_links
def test_a_tuning_cache_is_not_appended_to_through_a_link(link):
    setting = Setting("gpu", "tensorrt", "8.6.0", "tensorrt", "fp16", "")

    def add(path, key):
        cache = Cache(path)
        cache.open_to_add()
        cache.add(setting, key, Trial((Times(2, 1, 1.9, 2.1),)))

    add("shared", "old")
    before = Path("shared").read_bytes()
    link("shared", "mine")
    add("mine", "new")
    assert Path("shared").read_bytes() == before
    assert list(Cache("mine").trials[setting]) == ["old", "new"]


def test_a_reproducer_goes_to_a_new_folder(capsys, monkeypatch):
    from rewriter.verify import proof

    def differing(original, rewritten, outcome, request):
        raise rewriter.NotEquivalentError(f"see {request.reproducer}")

    monkeypatch.setattr(proof, "prove", differing)
    os.mkdir("o.onnx.reproducer")
    os.symlink("absent", "o.onnx.reproducer-2")
    assert "o.onnx.reproducer-3" in command(capsys, "optimize", write(ragged(), "m.onnx"), "-o", "o.onnx")[2]


@both_links
def test_the_data_of_a_model_that_lives_on_elsewhere_is_kept(link):
    for name in ("out", "in"):
        os.mkdir(name)

    def saved(seed):
        return rewriter.optimize(write(ragged(seed), f"in/{seed}.onnx", True), **FORCED).save("out/model.onnx")

    [data] = saved(0)
    link(Path("out/model.onnx").rename("first.onnx").absolute(), "out/model.onnx")
    [second], [third] = saved(1), saved(2)
    assert data.exists() and third.exists() and not second.exists()


def test_data_that_a_rewrite_in_place_leaves_unused_is_named(capsys):
    run = "optimize", write(ragged(), "m.onnx", True), "-o", "m.onnx", "--passes", "pad-channels", "--force"
    assert "safe to delete" not in command(capsys, *run, "--multiple", "24")[1]
    [first] = Path().glob("*.data")
    printed = command(capsys, *run, "--multiple", "32", "--report", "r.json")[1]
    assert f"safe to delete, as no model in the folder uses it any more: {first}\n" in printed
    assert json.loads(Path("r.json").read_text())["unused_data"] == [first.name]
    first.unlink()
    [second] = Path().glob("*.data")
    cut = next(node.output[0] for node in onnx.load("m.onnx").graph.node if node.op_type == "Conv")
    printed = command(capsys, "check", "m.onnx", "--fix", "--outputs", cut)[1]
    assert f"uses it any more: {second}" in printed
    second.unlink()
    assert loads("m.onnx")
