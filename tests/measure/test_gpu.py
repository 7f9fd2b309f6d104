"""Measuring on a real GPU, with whichever TensorRT is installed. Without one, all is skipped.

The models are tiny and alike, so that classic TensorRT's timing cache spares most of the work. This file needs only
pytest and the installed package: `pytest --noconftest tests/measure/test_gpu.py`.
"""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import rewriter
from rewriter.commands import main
from rewriter.measure import bench as benchmarking
from rewriter.measure.backends import open_backend
from rewriter.measure.jobs import Job
from rewriter.measure.timing_cache import CacheFile
from rewriter.tune import tuner

pytestmark = pytest.mark.gpu
SHAPE = (4, 16, 256)


def conv1d(gain=1.0, batch=SHAPE[0]):
    weights = gain * np.random.default_rng(0).standard_normal((16, 16, 3), np.float32) / 7
    node = helper.make_node("Conv", ["x", "w"], ["y"], "conv", pads=[1, 1])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (batch, *SHAPE[1:])) for name in "xy")
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


def detector():
    """Two causal 1D layers, which the default rewrites lift, and then TensorRT's own plugin for suppression."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13, "trt": 1]>
        g (float[4,16,4096] x) =>
        (int32[4,1] count, float[4,100,4] kept, float[4,100] best, int32[4,100] classes, float[4,4096,12] scores)
        <int64[6] pads = {0, 0, 2, 0, 0, 0}, int64[2] parts = {4, 12}> {
            padded = Pad(x, pads)  first = Conv(padded, w)  active = Relu(first)
            again = Pad(active, pads)  second = Conv(again, w)
            rows = Transpose<perm = [0, 2, 1]>(second)
            boxes, logits = Split<axis = 2>(rows, parts)
            scores = Sigmoid(logits)
            count, kept, best, classes = trt.EfficientNMS_TRT<
                plugin_version = "1", background_class = -1, box_coding = 1, max_output_boxes = 100,
                score_activation = 0, score_threshold = 0.25, iou_threshold = 0.5
            >(boxes, scores)
        }""")
    model.graph.initializer.extend(conv1d().graph.initializer)
    for node in model.graph.node:
        node.name = "suppress" if node.domain else f"node-{node.output[0]}"
    return model


def saved(model, path):
    onnx.save(model, path)
    return path


class Shared:
    """Lends the module's backend, since a new process's first classic build takes a quarter of a minute."""

    def __init__(self, backend):
        self.backend = backend

    def __enter__(self):
        return self.backend

    def __exit__(self, *exception):
        pass


@pytest.fixture(scope="module", autouse=True)
def backend(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        try:
            opened = open_backend()
        except rewriter.MeasureError as error:
            if "no usable GPU" not in str(error) and "is not installed" not in str(error):
                raise
            pytest.skip(str(error))
        with opened:
            for module in (benchmarking, tuner):
                patch.setattr(module, "open_backend", lambda trtexec: Shared(opened))
            yield opened


def test_the_command_times_compares_and_profiles(tmp_path, capsys):
    a, b = saved(conv1d(), tmp_path / "a.onnx"), saved(conv1d(gain=1.02), tmp_path / "b.onnx")
    assert main(["bench", str(a), str(b), "--profile", "--report", str(tmp_path / "r.json")]) == 0
    assert "outputs agree" in capsys.readouterr().out
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["mismatch"] == pytest.approx(0.02, abs=0.005)
    assert all(0.5 < us < 100_000 for us in report["runs"][0]["median_us"])
    layers = report["profiles"][0]["layers"]
    assert sum(layer["share"] for layer in layers) == pytest.approx(1)
    assert any("conv" in layer["nodes"] and layer["flops_per_s"] for layer in layers)


def test_one_dynamic_engine_is_timed_at_each_shape():
    result = rewriter.bench(conv1d(batch="n"), shapes=[{"x": (1024, *SHAPE[1:])}, {"x": (1, *SHAPE[1:])}])
    large, small = (run.median_us[0] for run in result.runs)
    assert large > small


def test_a_tuned_model_is_verified(tmp_path):
    result = rewriter.optimize(conv1d(), passes=["conv1d-to-conv2d"], tune=True, tune_cache=tmp_path / "cache")
    report = result.report.to_dict()
    assert report["tuning"]["timed"] >= 1 and report["tuning"]["confirmed"]
    assert all("problem" not in contender for contender in report["tuning"]["contenders"])
    assert report["verification"]["outcome"] == "equivalent"


def test_a_real_plugin_is_flagged_beside_rewritten_layers(backend, tmp_path, capsys):
    if backend.identity["engine"] != "tensorrt" or int(backend.identity["version"].split(".")[0]) > 10:
        pytest.skip("only classic TensorRT up to 10 has this plugin")
    original, fast, report = saved(detector(), tmp_path / "a.onnx"), tmp_path / "b.onnx", tmp_path / "r.json"
    result = rewriter.optimize(original, output=fast)
    assert "conv1d-to-conv2d" in [step["pass"] for step in result.report.to_dict()["rewrites"]]
    status = main(["bench", str(original), str(fast), "--profile", "--report", str(report)])
    printed = capsys.readouterr().out
    layers = json.loads(report.read_text())["profiles"][1]["layers"]
    [plugin] = [layer for layer in layers if layer["hint"]]
    assert plugin["nodes"] == ["suppress"] and plugin["share"] > 0.3 and plugin["bytes_per_s"]
    assert "of the card's bandwidth" in plugin["hint"] and "this plugin takes" in printed
    for name in ("node-first", "node-second"):
        assert any(name in layer["nodes"] and layer["flops_per_s"] for layer in layers)
    assert "score threshold" in plugin["hint"]
    assert status == 0 and "outputs agree" in printed and "were not compared: 'best', 'classes', 'count'" in printed


def test_a_build_fills_the_timing_cache_and_a_broken_model_costs_only_itself(backend, tmp_path):
    broken = conv1d()
    broken.graph.node[0].op_type = "NoSuchOperator"
    paths = saved(conv1d(), tmp_path / "a.onnx"), saved(broken, tmp_path / "b.onnx")
    good, bad = backend.run(Job(paths, ({"x": SHAPE},), rounds=3))
    assert good.median() > 0 and bad.error and not bad.samples_us
    if backend.identity["engine"] == "tensorrt":
        stored = CacheFile(backend.identity["gpu"], backend.identity["version"]).read()
        assert len(stored) > 1000  # a cache without entries has 179 bytes in TensorRT 8.6
