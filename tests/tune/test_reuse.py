"""A run without --tune that is given a tuning cache. The cache is filled by a fake backend."""

import shutil
from pathlib import Path

import onnx
import pytest
from fake_tuning import Fake, bottlenecks, section, widths
from onnx_text import parsed

import rewriter
from rewriter.commands import main


@pytest.fixture
def reuse(run):
    run(bottlenecks(45), Fake({48: 50}))
    return lambda model, backend, **options: run(model, backend, tune=False, **options)


def notes(result):
    return " ".join(result.report.to_dict()["notes"])


@pytest.mark.parametrize("backend", [Fake({}), None], ids=["on that GPU", "without a GPU"])
def test_the_timings_decide_the_same_block_in_another_model(reuse, tmp_path, backend):
    stored, model = (tmp_path / "cache").read_bytes(), bottlenecks(100, 45, 45)
    assert widths(rewriter.optimize(model, passes=["pad-channels"], verify=False).model) == [100, 45, 45]
    result = reuse(model, backend)
    assert widths(result.model) == [100, 48, 48]
    assert "timings of 2 blocks, from tensorrt 8.6.0 on fake in fp16, in place of estimates" in str(result.report)
    assert "the whole model was not timed" in section(result)["message"] and not section(result)["confirmed"]
    assert (tmp_path / "cache").read_bytes() == stored and not (backend and backend.jobs)


def test_the_tuned_model_comes_out_again_with_its_figures(reuse):
    result = reuse(bottlenecks(45), None)
    assert widths(result.model) == [48] and "tuned 2.00x" in section(result)["message"]


def test_what_the_whole_model_refuted_stays_refuted(run):
    run(bottlenecks(45), Fake({48: 50}, whole=lambda found, shape: found[0]))
    assert not run(bottlenecks(45), None, tune=False).changed


@pytest.mark.parametrize(
    ("backend", "options", "why"),
    [
        (Fake({}, gpu="another"), {}, "this machine has tensorrt 8.6.0 on another"),
        (Fake({}, version="10.3.0"), {}, "this machine has tensorrt 10.3.0 on fake"),
        (Fake({}), {"tensorrt_version": "10.3"}, "--tensorrt-version is 10.3"),
        (None, {"tensorrt_version": "8.5"}, "--tensorrt-version is 8.5"),
        (None, {"precision": "tf32"}, "this run is for tf32"),
        (None, {"target": "tensorrt-rtx"}, "--target is tensorrt-rtx"),
        (Fake({}), {"target": "orin-dla"}, "--target is orin-dla"),
        (Fake({}), {"trtexec": ["trtexec"]}, "this run has another --trtexec command"),
    ],
)
def test_timings_from_elsewhere_are_not_used_and_the_output_says_why(reuse, backend, options, why):
    result = reuse(bottlenecks(45), backend, **options)
    assert section(result) is None and not any(each.code.startswith("timed") for each in result.report.remarks)
    assert f"timings of tensorrt 8.6.0 on fake in fp16 were not used, as {why}" in notes(result)


def test_without_a_gpu_only_a_flag_can_choose_between_two_settings(run, reuse):
    run(bottlenecks(45), Fake({64: 50}, version="10.3.0"))
    result = reuse(bottlenecks(45), None)
    assert not result.changed and "no GPU here to tell which hold" in notes(result)
    assert [widths(reuse(bottlenecks(45), None, tensorrt_version=each).model) for each in ("8.6", "10")] == [[48], [64]]


def test_a_failed_build_counts_until_it_has_succeeded(run):
    for cost, code in (("crash", "build-failed"), (50, "timed-faster")):
        run(bottlenecks(61), Fake({64: cost}))
        assert [remark.code for remark in run(bottlenecks(61), None, tune=False).report.remarks] == [code]


def test_a_cache_that_has_nothing_for_the_model_says_so(reuse):
    assert "decides a block of this model" in notes(reuse(bottlenecks(100), None))


def test_the_cache_of_an_earlier_release_is_used_on_its_gpu(run, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data/tuning-cache-v1.jsonl", tmp_path / "cache")
    assert widths(run(bottlenecks(45), Fake({}, version="0"), tune=False).model) == [48]
    assert "only the GPU that made them" in notes(run(bottlenecks(45), None, tune=False))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_cache_that_an_editor_has_saved_is_read_and_added_to(run, reuse, tmp_path, encoding):
    path = tmp_path / "cache"
    path.write_text(f"\n{path.read_text()}\n\n", encoding, newline="\r\n")
    assert widths(reuse(bottlenecks(45), None).model) == [48]
    run(bottlenecks(61), Fake({64: 50}))
    assert widths(reuse(bottlenecks(45, 61, 64), None).model) == [48, 64, 64]


def test_the_cache_holds_no_command(run, tmp_path):
    run(bottlenecks(45), Fake({48: 50}), trtexec=["ssh", "me@board", "trtexec"])
    assert "board" not in (tmp_path / "cache").read_text()


def test_a_plan_or_force_decides_without_the_cache(reuse):
    assert "--force decides; the tuning cache was not used" in notes(reuse(bottlenecks(45), None, force=True))


def test_a_missing_cache_is_an_error(tmp_path, capsys):
    onnx.save(bottlenecks(45), tmp_path / "in.onnx")
    arguments = [str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--tune-cache", str(tmp_path / "none")]
    assert main(["optimize", *arguments]) == 2
    assert "does not exist; give --tune" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


def test_real_timings_of_another_model_decide_a_block(run):
    """The cache is that of benchmarks/tuning.py for the upsampler, whose first Resize this model has too."""
    model = parsed(
        """(float[1,8,256,256] x) => (float[1,8,512,512] y) { s = Conv(x, stem)
        r = Resize<coordinate_transformation_mode="asymmetric", cubic_coeff_a=-0.75, mode="nearest",
            nearest_mode="floor">(s, , scales)
        c = Conv<dilations=[1,1], group=1, kernel_shape=[3,3], pads=[1,1,1,1], strides=[1,1]>(r, w, b)
        a = LeakyRelu<alpha=0.2>(c)  y = Conv(a, head) }""",
        scales=[1.0, 1.0, 2.0, 2.0], stem=(64, 8, 1, 1), w=(64, 64, 3, 3), b=(64,), head=(8, 64, 1, 1),
    )  # fmt: skip
    cache = Path(__file__).parents[1] / "data/tuning-cache-h200.jsonl"
    [remark] = run(model, None, tune=False, tune_cache=cache, passes=["fold-resize"]).report.remarks
    assert remark.code == "timed-faster" and "107.3 us before and 94.9 us after" in remark.message
