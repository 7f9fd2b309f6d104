"""The tuner's logic, against a fake backend whose times are made up. None of these numbers is a measurement."""

import contextlib
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import rewriter
from rewriter.commands import main
from rewriter.measure.jobs import Timing
from rewriter.pass_api import Candidate, Pass, Traits
from rewriter.targets.base import Judge, Verdict
from rewriter.tune import tuner


def bottlenecks(*widths):
    """64 channels to each width and back."""
    random, nodes, weights, source = np.random.default_rng(0), [], [], "x"
    for i, width in enumerate(widths):
        for name, shape in ((f"down{i}", (width, 64, 3, 3)), (f"up{i}", (64, width, 3, 3))):
            weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 20, f"{name}.w"))
            nodes.append(helper.make_node("Conv", [source, f"{name}.w"], [name], name, pads=[1] * 4))
            source = name
        nodes.append(helper.make_node("Softmax", [source], [source := f"out{i}"], axis=1))
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", 64, 12, 12]) for n in ("x", source))
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def widths(model):
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    return [shapes[node.input[1]][0] for node in convolutions if node.name.startswith("down")]


class Fake:
    workers = 2

    def __init__(self, cost, whole=None, gpu="fake"):
        self.identity = {"gpu": gpu, "engine": "tensorrt", "version": "0", "driver": "0"}
        self.cost, self.whole, self.sites = cost, whole, []

    def run(self, job):
        models = [onnx.load(path) for path in job.models]
        is_site = models[0].graph.name == "region"
        self.sites += [widths(model) for model in models[1:] if is_site]
        timings = []
        for found in map(widths, models):
            costs = [self.cost.get(width, 100) for width in found]
            if "crash" in costs or "slow" in costs:
                timings.append(Timing(error="the builder stopped", timed_out="slow" in costs))
                continue
            total = sum(1 if cost == "wrong" else cost for cost in costs)
            totals = [self.whole(found, i) if self.whole and not is_site else total for i in range(len(job.shapes))]
            samples = tuple(tuple(t * (1 + 0.004 * (r % 3)) for r in range(9)) for t in totals)
            timings.append(Timing(samples, mismatch=float("wrong" in costs)))
        return timings


@pytest.fixture
def run(monkeypatch, tmp_path):
    def go(model, backend, **options):
        monkeypatch.setattr(tuner, "open_backend", lambda trtexec: contextlib.nullcontext(backend))
        options = {"passes": ["pad-channels"], "tune_cache": tmp_path / "cache", **options}
        return rewriter.optimize(model, tune=True, **options)

    return go


def test_keeps_the_fastest_candidate_and_its_plan_replays(run):
    model = bottlenecks(20, 100)
    result = run(model, Fake({24: 40, 32: 60, 104: 120, 112: 110, 128: 130}))
    assert widths(result.model) == [24, 100]
    assert {remark.code for remark in result.report.remarks} == {"timed-faster", "timed-no-faster"}
    assert rewriter.optimize(model, plan=result.plan).model == result.model


def test_a_gain_within_the_noise_leaves_the_original(run):
    model = bottlenecks(45)
    result = run(model, Fake({48: 99.7, 64: 99.8}))
    assert result.model == model
    assert result.report.to_dict()["tuning"]["kept"] == "original"


def test_a_gain_that_vanishes_in_the_model_leaves_the_original(run):
    result = run(bottlenecks(45), Fake({48: 10}, whole=lambda found, shape: 100))
    assert not result.changed
    assert [remark.code for remark in result.report.remarks] == ["no-gain-in-model"]


def test_it_must_lose_at_no_shape(run):
    shapes = [{"x": (n, 64, 12, 12)} for n in (8, 1)]
    backend = Fake({48: 10}, whole=lambda found, shape: 100 if found == [45] else (20, 104)[shape])
    assert not run(bottlenecks(45), backend, shapes=shapes).changed


@pytest.mark.parametrize(("fault", "code"), [("crash", "build-failed"), ("wrong", "wrong-numbers")])
def test_a_faulty_candidate_is_dropped_with_a_remark(run, fault, code):
    result = run(bottlenecks(45), Fake({48: 50, 64: fault}))
    assert widths(result.model) == [48]
    assert f"[{code}]" in result.report.remarks[0].message


def test_identical_sites_share_timings_and_a_second_run_needs_none(run, tmp_path):
    first, second, other = Fake({48: 50}), Fake({48: 50}), Fake({48: 50}, gpu="another")
    assert widths(run(bottlenecks(45, 45, 45), first).model) == [48] * 3
    assert sorted(first.sites) == [[48], [64]]
    with (tmp_path / "cache").open("a") as stream:
        stream.write('\n["cut short", 1.')
    assert widths(run(bottlenecks(45, 45, 45), second).model) == [48] * 3
    run(bottlenecks(45), other)
    assert (second.sites, len(other.sites)) == ([], 2)


@pytest.fixture
def slow_builder(monkeypatch):
    """One worker, on a clock that advances only by 20 seconds for each build."""
    backend, clock = Fake({}), [0]
    backend.workers, measure = 1, backend.run

    def run(job):
        clock[0] += 20 * len(job.models)
        return measure(job)

    backend.run = run
    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    return backend


def test_the_budget_goes_to_the_costliest_layer_and_no_job_overruns_it(run, slow_builder):
    result = run(bottlenecks(61, 250, 125), slow_builder, tune_budget=100)  # 60 seconds for jobs of 40
    assert slow_builder.sites == [[256]]
    assert "the budget left 2" in result.report.to_dict()["tuning"]["message"]
    run(bottlenecks(61, 250, 125), slow_builder, tune_budget=100)
    assert slow_builder.sites == [[256], [128]]


def test_identical_sites_count_together(run, slow_builder):
    run(bottlenecks(250, *[125] * 4), slow_builder, tune_budget=100)
    assert slow_builder.sites == [[128]]


def test_a_build_that_runs_out_of_time_is_left_to_the_rules(run):
    result = run(bottlenecks(61), Fake({64: "slow"}, whole=lambda found, shape: 100))
    assert "longer than the budget" in result.report.remarks[0].message
    assert "build-failed" not in result.report.remarks[0].message


def test_the_cache_of_an_earlier_release_is_used(run, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data/tuning-cache-v1.jsonl", tmp_path / "cache")
    backend = Fake({48: 50})
    assert widths(run(bottlenecks(45), backend).model) == [48]
    assert not backend.sites


class Widen(Pass):
    """Adds zero filters to a layer of 45, and slices them off."""

    def __init__(self, width, required=False):
        self.name, self.width, self.order = f"widen-{width}", width, width
        self.traits = Traits(required=required, marks=("widened",))

    def propose(self, graph, context):
        for node in graph.nodes:
            if (conv := graph.convolution(node)) and conv.outputs == 45:
                yield Candidate([node], partial(self.build, node), "widen")

    def build(self, node, edit):
        weights = edit.weight(node.inputs[1], lambda w: np.pad(w, [(0, self.width - 45), *[(0, 0)] * 3]))
        [wide] = edit.clone(node, [node.inputs[0], weights])
        edit.replace(node.outputs[0], edit.slice(wide, {1: (0, 45)}))


class WiderIsBetter(Judge):
    def weigh(self, change):
        width = max(change.sample(node.outputs[0])[1] for node in change.added)
        return Verdict(True, (width,), "pays", "wide", gain_us=width, before_us=100)


@pytest.mark.parametrize(("cost_of_64", "kept"), [(20, 64), (120, 48)])
def test_a_site_gives_way_to_a_better_rival_unless_the_times_refute_that(run, monkeypatch, cost_of_64, kept):
    monkeypatch.setattr(tuner, "_rules_for", lambda backend, judge: WiderIsBetter(replace(judge.target, name="wide")))
    result = run(bottlenecks(45), Fake({48: 50, 64: cost_of_64}), passes=[Widen(48), Widen(64)])
    assert widths(result.model) == [kept]


def test_a_model_that_builds_only_when_repaired_is_tuned_against_its_repair(run):
    result = run(bottlenecks(45), Fake({45: "crash"}), passes=[Widen(48, required=True)])
    assert widths(result.model) == [48]
    assert result.report.to_dict()["tuning"]["kept"] == "original"


def test_a_foreign_file_is_not_used_as_the_cache(run, tmp_path):
    (tmp_path / "cache").write_text("notes")
    with pytest.raises(rewriter.InputError, match="not a tuning cache"):
        run(bottlenecks(45), Fake({}))
    assert (tmp_path / "cache").read_text() == "notes"


def test_without_a_gpu_the_status_is_3_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    onnx.save(bottlenecks(45), tmp_path / "in.onnx")
    assert main(["optimize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--tune"]) == 3
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not (tmp_path / "out.onnx").exists()
