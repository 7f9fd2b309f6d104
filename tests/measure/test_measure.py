"""Statistics, data, the real parser and builder, and `bench` around a backend that invents its figures."""

import json
import math
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import rewriter.measure.bench as benchmarking
from rewriter.commands import main
from rewriter.errors import InputError, MeasureError
from rewriter.measure import local, network, process
from rewriter.measure.backends import open_backend
from rewriter.measure.feeds import generated, matching, mismatch
from rewriter.measure.jobs import LayerTime, Timing
from rewriter.measure.process import installed_engines
from rewriter.measure.rounds import interleaved
from rewriter.measure.statistics import ratio

needs_rtx = pytest.mark.skipif(installed_engines() != ["tensorrt-rtx"], reason="needs TensorRT for RTX alone")
HEADER = '<ir_version: 8, opset_import: ["" : 17]>'


def relu(signature="float[N, 8] x"):
    return onnx.parser.parse_model(f"{HEADER} g ({signature}) => (float[N, 8] y) {{ y = Relu({signature[-1]}) }}")


@pytest.fixture
def path(tmp_path):
    onnx.save(relu(), tmp_path / "a.onnx")
    return str(tmp_path / "a.onnx")


@pytest.fixture
def backend(monkeypatch):
    """Says that the second model is twice as fast."""

    def run(job):
        fake.jobs.append(job)
        assert all(onnx.load(model).graph.node for model in job.models)
        layers = (LayerTime("y", 5.0),) if job.profile else ()
        return [
            Timing(((us,) * 5,) * len(job.shapes), fake.error, fake.mismatch, layers)
            for us in (10.0, 5.0)[: len(job.models)]
        ]

    identity = {"gpu": "pretend", "engine": "tensorrt", "version": "0", "driver": "0"}
    fake = SimpleNamespace(identity=identity, run=run, jobs=[], error=None, mismatch=0.001)
    monkeypatch.setattr(benchmarking, "open_backend", lambda trtexec: nullcontext(fake))
    return fake


def test_the_interval_separates_a_gain_from_noise():
    base, same = np.random.default_rng(1).normal(100, 2, (2, 15)).tolist()
    gain, noise = ratio(base, [us / 2 for us in same]), ratio(base, same)
    assert 1.9 < gain.low < gain.value < gain.high < 2.1
    assert noise.low < 1 < noise.high
    assert noise == ratio(base, same)


@pytest.mark.parametrize("samples", [[], [0.0], [math.nan]])
def test_a_ratio_needs_times(samples):
    with pytest.raises(MeasureError):
        ratio([1.0], samples)


def test_rounds_rotate_and_fit_their_length():
    calls, costs = [], {}
    for us in (5.0, 9000.0):
        costs[lambda: None] = us

    def time(launch, count):
        calls.append((costs[launch], count))
        return costs[launch]

    assert interleaved(list(costs), time, 2, 1500) == [(5, 5), (9000, 9000)]
    assert calls[-4:] == [(5, 300), (9000, 1), (9000, 1), (5, 300)]


def test_generated_data_is_signed_and_repeatable():
    data = generated("x", (64,), np.dtype("float16"))
    assert data.dtype == np.float16 and data.min() < 0 < data.max() and data.all()
    assert np.array_equal(data, generated("x", (64,), np.dtype("float16")))
    assert set(generated("ids", (64,), np.dtype("int64"))) == {0, 1}
    assert generated("rate", (), np.dtype("float32")).shape == ()


def test_the_feed_with_the_right_shapes_is_used():
    feeds = [{"x": np.ones(2)}, {"x": np.ones(3)}]
    assert matching(feeds, {"x": (3,)}) is feeds[1]
    assert matching(feeds, {"x": (4,)}) == {}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([3, 4], [3, 4.5], 0.1),
        ([3, 4], [3, math.nan], math.inf),
        ([3, 4], [[3, 4]], math.inf),
        ([-math.inf, 4], [1, 4], 0),
        ([math.nan, 4], [math.nan, math.nan], None),
        ([0, 0], [2, 2], 2),
        ([math.nan], [math.nan], None),
    ],
)
def test_mismatch(first, second, expected):
    assert mismatch({"y": np.array(first)}, {"y": np.array(second)}) == pytest.approx(expected)


@needs_rtx
def test_the_parser_counts_only_reshapes_of_activations(tmp_path):
    body = """<float[8] c = {1, 2, 3, 4, 5, 6, 7, 8}, int64[1] zero = {0}> {
        row = Unsqueeze(c, zero)
        size = Shape(x)
        ones = Expand(row, size)
        turned_ones = Transpose(ones)
        turned = Transpose(x)
        sum = Add(turned, turned_ones)
        y = Reshape(sum, size) }"""
    onnx.save(onnx.parser.parse_model(f"{HEADER} g (float[N, 8] x) => (float[N, 8] y) {body}"), tmp_path / "a.onnx")
    odd = relu()
    odd.graph.node[0].op_type = "Mystery"
    onnx.save(odd, tmp_path / "b.onnx")
    bad, good = network.parse_summary([tmp_path / "b.onnx", tmp_path / "a.onnx"])
    assert good == network.ParseSummary(True, None, 2, "tensorrt-rtx")
    assert not bad.parses and "Mystery" in bad.error and bad.reshapes is None


@needs_rtx
def test_the_real_builder_takes_our_profile_and_refuses_plugins(path, monkeypatch):
    script = """if True:
        import pathlib, sys
        from rewriter.measure.builder import Builder
        from rewriter.measure.jobs import Job
        builder = Builder("tensorrt-rtx")
        job = Job((), ({"x": (2, 8)}, {"x": (1, 8)}, {"x": (5, 8)}))
        print(builder.build(pathlib.Path(sys.argv[1]), job, [{}] * 3).nbytes)
        assert builder.build(pathlib.Path(sys.argv[1]), Job((), job.shapes[:1]), [{}], fold=True).nbytes
        builder.load_plugins(["libmine.so"])"""
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "builds no custom plugins" in done.stderr
    assert int(done.stdout) > 0


def test_without_tensorrt(monkeypatch, path):
    for module in (local, process):
        monkeypatch.setattr(module, "installed_engines", list)
    assert network.parse_summary([path]) is None
    with pytest.raises(MeasureError, match="not installed; install"):
        open_backend()


def test_without_a_gpu_the_status_is_3(monkeypatch, path, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(local, "installed_engines", lambda: ["tensorrt-rtx"])
    assert main(["bench", path]) == 3
    out, err = capfd.readouterr()
    assert not out and "no usable GPU" in err and err.count("\n") == 1


def test_two_protos_at_two_shapes(backend):
    result = benchmarking.bench(relu(), relu(), shapes=[{}, {"x": (4, 8)}], profile=True)
    report = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert result.speedup.value == 2 and report == result.to_dict() and report["outputs_agree"]
    speedup = {"value": 2, "low": 2, "high": 2}
    assert report["runs"][1] == {"shapes": {"x": [4, 8]}, "median_us": [10, 5], "speedup": speedup}
    assert report["notes"] == ["assumed --shape x:1x8; give the real one"]
    assert [profile["layers"][0]["nodes"] for profile in report["profiles"]] == [["y"], ["y"]]


def test_shapes_come_from_the_data_or_from_a_static_model(backend, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((3, 8), np.float32))
    assert benchmarking.bench(relu(), inputs=tmp_path / "in.npz").notes == []
    assert benchmarking.bench(relu(), relu("float[6, 8] x")).notes == []
    assert "random data" in benchmarking.bench(relu(), inputs=tmp_path / "in.npz", shapes={"x": (2, 8)}).notes[0]
    assert [job.shapes for job in backend.jobs] == [({"x": (3, 8)},), ({"x": (6, 8)},), ({"x": (2, 8)},)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"b": relu("float[N, 8] z")}, "same inputs"),
        ({"b": relu("float[6, 8] x"), "shapes": {"x": (2, 8)}}, "does not fit"),
        ({"shapes": {"z": (1, 8)}}, "unknown input"),
        ({"precision": "fp61"}, "unknown precision"),
        ({"plugins": ["absent.so"]}, "does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_measuring(backend, options, cause):
    with pytest.raises(InputError, match=cause):
        benchmarking.bench(relu(), **options)
    assert not backend.jobs


def test_a_build_failure_is_an_error(backend):
    backend.error = "no tactic fits"
    with pytest.raises(MeasureError, match="model A: no tactic fits"):
        benchmarking.bench(relu(), relu())


@pytest.mark.parametrize(("distance", "status"), [(0.001, 0), (None, 0), (0.5, 1), (math.inf, 1)])
def test_the_status_follows_the_outputs(backend, path, tmp_path, capsys, distance, status):
    backend.mismatch, report = distance, tmp_path / "report.json"
    assert main(["bench", path, path, "--report", str(report)]) == status
    text = capsys.readouterr().out
    assert "2.00x" in text and ("DIFFER" in text) == bool(status)
    assert json.loads(report.read_text(), parse_constant=pytest.fail)["format"] == "trt-rewriter-bench"


def test_bad_usage_has_status_2(backend, path):
    assert main(["bench"]) == 2
    assert main(["bench", f"{path}.absent"]) == 2
    assert main(["bench", path, "--report", str(Path(path).with_suffix(".html"))]) == 2
    assert not backend.jobs
