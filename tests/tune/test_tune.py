"""The tuner's logic, against a fake backend."""

import random
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import oracle
import pytest
from fake_tuning import Fake, bottlenecks, section, widths

import rewriter
import rewriter.api.settings
from rewriter.commands import main
from rewriter.pass_api import Candidate, Pass, Traits
from rewriter.targets.base import Judge, Verdict
from rewriter.targets.catalog import judge_for


def codes(result):
    return {remark.code for remark in result.report.remarks}


def test_keeps_the_fastest_candidate_and_its_plan_replays(run):
    model = bottlenecks(20, 100)
    result = run(model, Fake({24: 40, 32: 60, 104: 120, 112: 110, 128: 130}), verify=True)
    assert widths(result.model) == [24, 100]
    assert codes(result) == {"timed-faster", "timed-no-faster"}
    assert section(result)["confirmed"] and section(result)["kept"] == "tuned"
    assert rewriter.optimize(model, plan=result.plan).model == result.model


def test_all_is_built_at_the_cheap_level_and_each_file_once(run):
    backend = Fake({48: 50})
    result = run(bottlenecks(45), backend)
    assert {job.level for job in backend.jobs} == {2}
    assert (sorted(backend.blocks), backend.models) == ([[45], [48], [64]], [[45], [48]])
    assert (section(result)["builds"], section(result)["timed"]) == (5, 2)


def test_a_gain_within_the_noise_leaves_the_original(run):
    model = bottlenecks(45)
    result = run(model, Fake({48: 99, 64: 98}))
    assert result.model == model
    assert section(result)["kept"] == "original"


def test_a_small_gain_counts_once_second_builds_have_shown_it(run):
    backend = Fake({48: 92})
    result = run(bottlenecks(45), backend)
    assert widths(result.model) == [48]
    assert (backend.blocks.count([48]), backend.models) == (2, [[45], [48], [45], [48]])
    assert len({job.timing_cache for job in backend.jobs}) == 2  # the block's second builds have one of their own


def test_the_luck_of_builds_is_no_gain(run, tmp_path):
    for seed in range(25):
        backend = Fake({}, luck=partial(random.Random(seed).uniform, 0.96, 1.04))
        assert not run(bottlenecks(45), backend, tune_cache=tmp_path / str(seed)).changed


def test_a_whole_model_that_was_only_lucky_once_is_not_kept(run):
    luck = iter([1, 1, 1, 1, 0.93, 1, 1])  # three blocks, and two builds of each model
    result = run(bottlenecks(45), Fake({48: 50}, whole=lambda found, shape: 100, luck=lambda: next(luck)))
    assert not result.changed and "not surely faster" in section(result)["message"]


def test_a_gain_that_vanishes_in_the_model_leaves_the_original(run):
    result = run(bottlenecks(45), Fake({48: 10}, whole=lambda found, shape: 100))
    assert not result.changed
    assert codes(result) == {"no-gain-in-model"}


def test_it_must_lose_at_no_shape(run):
    shapes = [{"x": (n, 64, 12, 12)} for n in (8, 1)]
    backend = Fake({48: 10}, whole=lambda found, shape: 100 if found == [45] else (20, 104)[shape])
    result = run(bottlenecks(45), backend, shapes=shapes)
    assert not result.changed and "slower at one set of shapes" in section(result)["message"]
    assert backend.blocks.count([48]) == 2  # one for each


@pytest.mark.parametrize(("slowdown", "is_tidied"), [(1, True), (1.05, False)])
def test_the_cleanup_stays_unless_it_is_slower_than_the_file_as_it_was(run, slowdown, is_tidied):
    model = bottlenecks(64)
    model.graph.node.insert(0, onnx.helper.make_node("Identity", ["x"], ["same"]))
    model.graph.node[1].input[0] = "same"

    class Tidy(Fake):
        def timing(self, job, path):
            self.cost = {64: 100 * (1 if oracle.nodes(onnx.load(path), "Identity") else slowdown)}
            return super().timing(job, path)

    assert run(model, Tidy({}), passes=["cleanup"]).changed == is_tidied


@pytest.mark.parametrize(("fault", "code"), [("crash", "build-failed"), ("wrong", "wrong-numbers")])
def test_a_faulty_candidate_is_dropped_with_a_remark(run, tmp_path, fault, code):
    assert widths(run(bottlenecks(45), Fake({48: 50, 64: fault})).model) == [48]
    assert codes(run(bottlenecks(61), Fake({64: fault}))) == {code}


def test_repeats_of_a_block_share_its_timing_and_a_second_run_needs_no_build(run, tmp_path):
    first, second, other = Fake({48: 50}), Fake({48: 50}), Fake({48: 50}, gpu="another")
    assert widths(run(bottlenecks(*[45] * 6), first).model) == [48] * 6
    assert first.blocks.count([48]) == 1
    with (tmp_path / "cache").open("a") as stream:
        stream.write('\n{"gpu": "cut short", "times": [[1.')
    assert widths(run(bottlenecks(*[45] * 6), second).model) == [48] * 6
    run(bottlenecks(45), other)
    assert not second.jobs and len(other.blocks) == 3


@pytest.mark.parametrize("stop_at", range(1, 7))
def test_an_interrupted_run_goes_on_with_what_it_had_finished(run, stop_at):
    model, cost = bottlenecks(61, 250, 125), {256: 20, 128: 40, 64: 120}
    stopped, resumed = Fake(cost, stop_at=stop_at), Fake(cost)
    with pytest.raises(KeyboardInterrupt):
        run(model, stopped)
    assert widths(run(model, resumed).model) == [61, 256, 128]
    assert sorted(width for [width] in stopped.blocks + resumed.blocks if width in cost) == sorted(cost)


def test_the_budget_goes_to_the_costliest_layer_and_is_kept(run):
    model, backend = bottlenecks(61, 250, 125, size=256), Fake({}, seconds=20)
    result = run(model, backend, tune_budget=100)  # 60 seconds for blocks of 40
    assert backend.blocks == [[250], [256]] and backend.clock <= 100
    assert "the budget left 2 blocks" in section(result)["message"]
    backend = Fake({}, seconds=20)
    run(model, backend, tune_budget=100)
    assert backend.blocks == [[125], [128]]


def test_repeats_count_together(run):
    backend = Fake({}, seconds=20)
    run(bottlenecks(250, *[125] * 6, size=256), backend, tune_budget=100)
    assert backend.blocks == [[125], [128]]


def test_a_block_that_ran_out_of_time_waits_for_a_larger_budget(run):
    model, attempts = bottlenecks(61, 250, size=256), []
    for budget in (100, 100, 400):
        backend = Fake({256: "slow", 64: 50})
        run(model, backend, tune_budget=budget)
        attempts.append([250] in backend.blocks)
        assert backend.clock <= budget
    assert attempts == [True, False, True]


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


@pytest.fixture
def wider_is_better(monkeypatch):
    monkeypatch.setattr(
        rewriter.api.settings, "judge_for", lambda *arguments: WiderIsBetter(judge_for(*arguments).target)
    )


@pytest.mark.parametrize(("cost_of_64", "kept"), [(20, 64), (150, 48)])
def test_a_site_gives_way_to_a_better_rival_unless_the_times_refute_that(run, wider_is_better, cost_of_64, kept):
    result = run(bottlenecks(45), Fake({48: 50, 64: cost_of_64}), passes=[Widen(48), Widen(64)])
    assert widths(result.model) == [kept]


def test_a_gain_that_the_budget_leaves_unconfirmed_is_not_taken_until_the_next_run(run):
    def seconds(found, is_block):
        return 1 if is_block else 70

    result = run(bottlenecks(45), Fake({48: 50}, seconds=seconds), tune_budget=100)
    assert not result.changed and "before all gains were confirmed; another run" in section(result)["message"]
    assert widths(run(bottlenecks(45), Fake({48: 50}), tune_budget=100).model) == [48]


def test_a_default_rewrite_that_is_slower_is_not_returned(run, wider_is_better):
    result = run(bottlenecks(45), Fake({64: 50}, whole=lambda found, shape: found[0]), passes=[Widen(64)])
    assert not result.changed


def test_a_model_that_takes_longer_than_the_budget_gets_the_default_rewrite_and_its_blocks_timed(run, wider_is_better):
    def seconds(found, is_block):
        return 1 if is_block else 500

    first, second = Fake({64: 50}, seconds=seconds), Fake({64: 50}, seconds=seconds)
    result = run(bottlenecks(45), first, passes=[Widen(64)], tune_budget=100)
    assert widths(result.model) == [64] and first.blocks and first.clock <= 100
    assert not section(result)["confirmed"] and "larger --tune-budget" in section(result)["message"]
    run(bottlenecks(45), second, passes=[Widen(64)], tune_budget=100)
    assert not second.jobs
    assert section(run(bottlenecks(45), second, passes=[Widen(64)], tune_budget=2000))["confirmed"]


@pytest.mark.parametrize(("wrong", "kept"), [(45, 64), (64, 45)])
def test_onnx_runtime_decides_which_of_two_engines_is_wrong(run, wider_is_better, wrong, kept):
    model = bottlenecks(45)
    feed = {"x": np.random.default_rng(0).standard_normal((1, 64, 12, 12), np.float32)}
    [[right]] = oracle.run(model, [feed])

    class Differing(Fake):
        def timing(self, job, path):
            found = onnx.load(path)
            timing, sign = super().timing(job, path), -1 if widths(found) == [wrong] else 1
            mismatch = float(path != job.models[0] and found.graph.name != "region")
            return replace(timing, mismatch=mismatch, inputs=feed, outputs={"out0": sign * right})

    assert widths(run(model, Differing({64: 50}), passes=[Widen(64)]).model) == [kept]


def test_a_model_that_builds_only_when_repaired_is_tuned_against_its_repair(run):
    result = run(bottlenecks(45), Fake({45: "crash"}), passes=[Widen(48, required=True)])
    assert widths(result.model) == [48]


def test_an_original_that_does_not_build_is_an_error(run, wider_is_better):
    with pytest.raises(rewriter.MeasureError, match=r"original model cannot be timed.*the builder stopped"):
        run(bottlenecks(45), Fake({45: "crash"}), passes=[Widen(64)])


def test_what_is_timed_spares_the_nodes_that_the_result_must_spare(run):
    class Anew(Widen):
        def build(self, node, edit):
            weights = edit.weight(node.inputs[1], lambda w: np.pad(w, [(0, 3), *[(0, 0)] * 3]))
            wide = edit.op("Conv", node.inputs[0], weights, pads=[1] * 4)
            edit.replace(node.outputs[0], edit.slice(wide, {1: (0, 45)}))

    backend = Fake({48: 50})
    result = run(bottlenecks(45), backend, passes=[Anew(48)], to_fp16=True, keep_fp32=["down0"])
    assert widths(result.model) == [45] and [48] in backend.blocks and not backend.models


def test_the_cache_of_an_earlier_release_is_used(run, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data/tuning-cache-v1.jsonl", tmp_path / "cache")
    backend = Fake({48: 50}, version="0")
    assert widths(run(bottlenecks(45), backend).model) == [48]
    assert not backend.blocks


def test_progress_names_what_is_being_built(run, capsys):
    run(bottlenecks(45), Fake({48: 50}), progress=True)
    shown = capsys.readouterr().err
    assert "now single rewrites; blocks: 1 of 2 done" in shown and "now the whole model (tuned)" in shown


def test_a_foreign_file_is_not_used_as_the_cache(run, tmp_path):
    (tmp_path / "cache").write_text("notes")
    with pytest.raises(rewriter.InputError, match="not a tuning cache"):
        run(bottlenecks(45), Fake({}))
    assert (tmp_path / "cache").read_text() == "notes"


@pytest.mark.parametrize("budget", [0, -1, float("inf"), float("nan"), "60"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(rewriter.InputError, match="positive number of seconds"):
        rewriter.optimize(bottlenecks(45), tune=True, tune_budget=budget)


def test_a_dla_is_not_tuned_on_the_gpu():
    with pytest.raises(rewriter.InputError, match="for a DLA, give --trtexec"):
        rewriter.optimize(bottlenecks(45), tune=True, target="orin-dla")


def test_without_a_gpu_the_status_is_3_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    onnx.save(bottlenecks(45), tmp_path / "in.onnx")
    assert main(["optimize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--tune"]) == 3
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not (tmp_path / "out.onnx").exists()
