"""The benchmark's scripts, on a tiny model and a fake backend. No figure here is a measurement."""

import hashlib
import importlib
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from rewriter.measure import local
from rewriter.measure.jobs import LayerTime, Timing


def normed(opset):
    random = np.random.default_rng(0)
    sizes = {"w": (5, 3, 3), "scale": (5,), "bias": (5,)}
    weights = [numpy_helper.from_array(random.standard_normal(s, np.float32), name) for name, s in sizes.items()]
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("InstanceNormalization", ["c", "scale", "bias"], ["y"], epsilon=0.5),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 16])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 5, 14])
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


class Fake:
    workers, identity = 2, {"gpu": "fake", "engine": "tensorrt", "version": "0", "driver": "0"}

    def __init__(self, *module, workers):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def run(self, job):
        if job.models[0].parent.name == "broken":
            raise RuntimeError("lost")
        layers = (LayerTime("conv", 3.0, {"LayerType": "CaskConvolution", "Inputs": [{"Dimensions": [1]}]}),)
        times = [100 if path.stem == "original" else 50 for path in job.models]
        return [Timing(((us,) * 3,), mismatch=0.0, layers=layers) for us in times]


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    models, speed = importlib.import_module("models"), importlib.import_module("speed")
    monkeypatch.setattr(models, "CACHE", tmp_path / "models")
    for name, opset in (("old", 13), ("new", 18), ("broken", 13)):
        source = models.Source(lambda path, opset=opset: onnx.save(normed(opset), path), ((2, 3, 16),))
        monkeypatch.setitem(models.SOURCES, name, source)
    monkeypatch.setattr(speed, "_pool", lambda jobs: ThreadPoolExecutor(1))
    monkeypatch.setattr(local, "LocalBackend", Fake)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        importlib.import_module(name).main()

    return run


def test_only_files_that_were_timed_and_verified_reach_the_table(script, capsys):
    variants = ["--variant", "lifted=--force --passes conv1d-to-conv2d", "--variant", "same=--passes merge-groups"]
    script("speed", "prepare", "work", "--models", "old,new", "--spell-out-norms", *variants)
    timed = onnx.load("work/static/new/lifted.onnx")
    assert "InstanceNormalization" not in {node.op_type for node in timed.graph.node}
    script("speed", "time", "work", "timed.json", "--models", "old,new", "--profile")
    script("speed", "verify", "work", "verified.json", "--models", "old")
    with pytest.raises(SystemExit, match=r"^new static lifted: timed but not verified"):
        script("chart", "timed.json", "verified.json")
    script("speed", "verify", "work", "verified.json", "--models", "old,new")
    capsys.readouterr()
    script("chart", "timed.json", "verified.json", "--svg", "chart.svg")
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| new | 100 | 2.00 | unchanged |",
        "| **Geometric mean** |  | **2.00** | **1.00** |",
        "| **Median** |  | **2.00** | **1.00** |",
        "| **Worst** |  | **2.00** | **1.00** |",
    ]
    assert "2.00x" in Path("chart.svg").read_text()


def test_a_failure_costs_only_its_own_figure_and_is_not_averaged_away(script):
    script("speed", "prepare", "work", "--models", "broken,old", "--variant", "typo=--nope", "--variant", "ours=")
    script("speed", "time", "work", "timed.json", "--models", "broken,old")
    broken, old = json.loads(Path("timed.json").read_text())["rows"]
    assert "lost" in broken["notes"][0]
    assert "--nope" in old["variants"]["typo"]["error"]
    assert old["variants"]["original"]["samples_us"] == [[100, 100, 100]]
    with pytest.raises(SystemExit, match="broken static ours: not timed"):
        script("chart", "timed.json", "--variants", "ours")


def test_only_stored_engines_are_timed(script):
    script("speed", "prepare", "work", "--models", "old,new", "--variant", "lifted=--force --passes conv1d-to-conv2d")
    stored_engines = importlib.import_module("stored_engines")
    original = Path("work/static/old/original.onnx")
    Path("work/engines").mkdir()
    stored_engines.engine_path(Path("work"), hashlib.sha256(original.read_bytes()).hexdigest()).write_bytes(b"engine")
    assert stored_engines.load(original) == b"engine"
    script("speed", "time", "work", "timed.json", "--models", "old,new", "--stored", "--builders", "3")
    result = json.loads(Path("timed.json").read_text())
    assert [(row["model"], list(row["variants"])) for row in result["rows"]] == [("old", ["original"])]
    assert result["method"]["builders"] == 3
