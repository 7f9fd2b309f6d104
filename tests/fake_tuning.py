"""A fake backend for the tuner's tests. Its times are made up: none of these numbers is a measurement."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import rewriter
from rewriter.errors import MeasureError
from rewriter.measure.jobs import Timing
from rewriter.tune import reuse, stopwatch, tuner


def bottlenecks(*widths, size=12):
    """64 channels to each width and back."""
    random, nodes, weights, source = np.random.default_rng(0), [], [], "x"
    for i, width in enumerate(widths):
        for name, shape in ((f"down{i}", (width, 64, 3, 3)), (f"up{i}", (64, width, 3, 3))):
            weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 20, f"{name}.w"))
            nodes.append(helper.make_node("Conv", [source, f"{name}.w"], [name], name, pads=[1] * 4))
            source = name
        nodes.append(helper.make_node("Softmax", [source], [source := f"out{i}"], axis=1))
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", 64, size, size]) for n in ("x", source))
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def widths(model):
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    convolutions = [node for node in model.graph.node if node.op_type == "Conv" and "stand-in" not in node.name]
    return [shapes[node.input[1]][0] for node in convolutions if node.name.startswith("down")]


class Fake:
    """A layer's `cost` is by its width: microseconds, "crash", "wrong" or "slow". `whole` gives a whole model's time.

    `luck` gives each build a factor. The clock advances only by `seconds` for each build.
    """

    workers = 1

    def __init__(self, cost, whole=None, gpu="fake", version="8.6.0", seconds=1, luck=lambda: 1, stop_at=None):
        self.identity = {"gpu": gpu, "engine": "tensorrt", "version": version, "driver": "0"}
        self.cost, self.whole, self.seconds, self.luck, self.stop_at = cost, whole, seconds, luck, stop_at
        self.clock, self.engines, self.blocks, self.models, self.jobs = 0.0, {}, [], [], []

    def run(self, job):
        self.jobs.append(job)
        return [self.timing(job, path) for path in job.models]

    def timing(self, job, path):
        model = onnx.load(path)
        found, is_block = widths(model), model.graph.name == "region"
        costs = [self.cost.get(width, 100) for width in found]
        if path not in self.engines:
            if len(self.engines) == self.stop_at:
                raise KeyboardInterrupt
            seconds = self.seconds(found, is_block) if callable(self.seconds) else self.seconds
            if self.clock + seconds > job.deadline or ("slow" in costs and is_block):
                self.clock = job.deadline
                return Timing(error="the time was up", timed_out=True)
            self.clock += seconds
            if "crash" in costs:
                return Timing(error="the builder stopped")
            self.engines[path] = self.luck()
            (self.blocks if is_block else self.models).append(found)
        total = sum(100 if isinstance(cost, str) else cost for cost in costs)
        totals = [self.whole(found, i) if self.whole and not is_block else total for i in range(len(job.shapes))]
        samples = tuple(tuple(t * self.engines[path] * (1 + 0.004 * (r % 3)) for r in range(9)) for t in totals)
        return Timing(samples, mismatch=float("wrong" in costs))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Optimizes on the backend, or on a machine without a GPU if that is None."""

    def go(model, backend, **options):
        def opened(trtexec):
            if backend is None:
                raise MeasureError("no usable GPU")
            return contextlib.nullcontext(backend)

        for module in (tuner, reuse):
            monkeypatch.setattr(module, "open_backend", opened)
        monkeypatch.setattr(stopwatch, "now", lambda: backend.clock)
        options = {"passes": ["pad-channels"], "tune_cache": tmp_path / "cache", "tune": True, **options}
        return rewriter.optimize(model, **{"verify": False, **options})

    return go


def section(result):
    return result.report.to_dict()["tuning"]
