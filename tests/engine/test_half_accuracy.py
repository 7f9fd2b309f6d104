"""No rewrite is much less accurate than the original in true FP16, and harmless ones are not stopped."""

import subprocess
import sys

import numpy as np
import onnx
import oracle
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_text import noise, parsed

import rewriter
from rewriter.engine import accuracy, site
from rewriter.pass_api import Candidate, Pass


def codes(result):
    return {remark.code for remark in result.report.remarks}


def high_pass(taps=(-1.0, 1.0), floats=np.float32, length=4000):
    kind = "float" if floats == np.float32 else "float16"
    text = f"({kind}[1,1,{length}] x) => ({kind}[1,32,n] y) {{ d = Conv(x, taps)  y = Conv(d, w) }}"
    return parsed(text, floats=floats, taps=[[taps]], w=(32, 1, 7))


def test_the_tests_true_fp16_is_that_of_the_reference_implementation():
    x = (noise(1, 1, 200) + 100).astype(np.float16)
    [[ours]] = oracle.run(high_pass(length=200), [{"x": x.astype(np.float32)}], oracle.in_true_fp16)
    [theirs] = ReferenceEvaluator(high_pass(floats=np.float16, length=200)).run(None, {"x": x})
    assert np.mean(ours == theirs) > 0.99


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"target": "orin-dla"}])
@pytest.mark.parametrize("floats", [np.float32, np.float16])
@pytest.mark.parametrize("taps", [(-1.0, 1.0), (1.0, -2.0, 1.0)])
def test_a_filter_that_removes_an_offset_is_not_merged(taps, floats, options):
    model = high_pass(taps, floats)
    result = rewriter.optimize(model, passes=["merge-chains"], force=True, verify=False, **options)
    feeds = [{"x": (noise(1, 1, 4000) + offset).astype(np.float32)} for offset in (100, 1000)]
    assert oracle.fp16_errors(model, result.model, feeds).max() < 1e-3
    assert "fp16-accuracy" in codes(result)


def test_by_default_only_other_filters_are_merged_and_that_one_in_tf32():
    assert not rewriter.optimize(high_pass()).changed
    for model, precision in ((high_pass((0.3, 0.8)), "fp16"), (high_pass(), "tf32")):
        result = rewriter.optimize(model, precision=precision, passes=["merge-chains"])
        assert oracle.counts(result.model) == {"Conv": 1}


def test_it_is_seen_in_a_large_padded_image_behind_a_resize():
    laplacian = np.array([[2.0**-12, 1, 0], [1, -4, 1], [0, 1, -(2.0**-12)]])
    text = """(float[1,16,540,960] x) => (float[1,16,1080,1920] y) {
        r = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , scales)
        y = Conv<pads=[1,1,1,1]>(r, w) }"""
    for weights, code in ((np.broadcast_to(laplacian, (16, 16, 3, 3)), "fp16-accuracy"), ((16, 16, 3, 3), "forced")):
        model = parsed(text, scales=[1.0, 1.0, 2.0, 2.0], w=weights)
        assert codes(rewriter.optimize(model, passes=["fold-resize"], force=True, verify=False)) == {code}


@pytest.mark.parametrize("first", ["pad-channels", "fold-width"])
def test_it_is_seen_among_the_surplus_channels_and_positions_of_an_earlier_rewrite(first):
    text = "(float[1,1,8,4] x) => (float[1,1,8,2] y) { d = Conv(x, taps)  y = Mul(d, k) }"
    model = parsed(text, taps=[[[[1.0, 2.0, -3.0]]]], k=0.566)
    _, outcome = oracle.rewrite(oracle.forced(model, first), "fold-affine")
    assert [remark.code for remark in outcome.remarks] == ["fp16-accuracy"]


def long_kernel(weights):
    return parsed("(float[1,8,60,40] x) => (float[1,8,21,40] y) { y = Conv(x, w) }", w=weights)


SPLIT = {"target": "orin-dla", "passes": ["split-kernel"], "force": True}


def test_a_split_whose_parts_cancel_is_refused():
    step = np.broadcast_to(np.repeat([1.0, -1.0], 20).reshape(40, 1), (8, 8, 40, 1))
    assert codes(rewriter.optimize(long_kernel(step), **SPLIT)) == {"fp16-accuracy"}
    assert codes(rewriter.optimize(long_kernel(noise(8, 8, 40, 1) * 500), **SPLIT)) == {"forced"}


def test_a_split_whose_parts_overflow_on_the_given_data_is_not_written():
    model = long_kernel(np.ones((8, 8, 40, 1)))
    square_wave = np.tile(np.repeat([1000, -1000], 20), 2)[:60].reshape(60, 1) + np.zeros((1, 8, 60, 40))
    assert rewriter.optimize(model, inputs={"x": square_wave / 1000 + noise(1, 8, 60, 40)}, **SPLIT).changed
    with pytest.raises(rewriter.NotEquivalentError, match=r"in FP16.*feed 1.*overflows.*--skip split-kernel"):
        rewriter.optimize(model, inputs={"x": square_wave}, **SPLIT)


class ScaleLast(Pass):
    """Turns (x * k) * (x * k) into (x * x) * (k * k)."""

    def propose(self, graph, context):
        for node in graph.nodes:
            scaling = graph.producer(node.inputs[0])
            if scaling and not node.made_by:

                def build(edit, node=node, data=scaling.inputs[0], factor=scaling.inputs[1]):
                    square = edit.op("Mul", data, data)
                    edit.replace(node.outputs[0], edit.op("Mul", edit.op("Mul", square, factor), factor))

                yield Candidate([node, scaling], build, "scale last")


def test_an_outside_pass_may_not_bring_in_an_overflow():
    model = parsed("(float[1,8,64] x) => (float[1,8,64] y) { s = Mul(x, k)  y = Mul(s, s) }", k=0.01)
    result = rewriter.optimize(model, passes=[ScaleLast()], force=True, verify=False)
    assert [(each.code, "overflows" in each.message) for each in result.report.remarks] == [("fp16-accuracy", True)]
    assert rewriter.optimize(model, passes=[ScaleLast()], force=True, precision="tf32").changed


def two_branches(filter_scale, norm_scale, shift):
    u, v, gamma = noise(16, 16, 3, 3) / 12, noise(16, 16, 1, 1) / 4, np.ones(16)
    u[3], v[3], gamma[3] = u[3] * filter_scale, v[3] * filter_scale, norm_scale
    return parsed(
        """(float[1,16,32,32] x) => (float[1,16,32,32] y) { a = Conv<pads=[1,1,1,1]>(x, u)  b = Conv(x, v)
        p = BatchNormalization(a, gamma, beta, mean, var)  q = BatchNormalization(b, gamma, beta, mean, var)
        y = Add(p, q) }""",
        u=u, v=v, gamma=gamma, beta=noise(16) * shift, mean=np.zeros(16), var=np.ones(16),
    )  # fmt: skip


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(("filter_scale", "norm_scale"), [(1e-12, 0.1), (1e-8, 0.01), (1, 1e-12), (1e-30, 1e-5)])
def test_a_filter_that_is_zero_in_fp16_anyway_stops_no_rewrite_and_no_plan(filter_scale, norm_scale, shift):
    plan, retrained = rewriter.optimize(two_branches(1, 1, 1)).plan, two_branches(filter_scale, norm_scale, shift)
    for options in ({}, {"plan": plan}):
        assert oracle.counts(rewriter.optimize(retrained, **options).model) == {"Conv": 1}


def test_one_live_filter_that_would_underflow_stops_it():
    assert "out-of-range" in codes(rewriter.optimize(two_branches(1e-3, 1e-4, 0), passes=["merge-branches"]))


def test_a_stored_plan_replays_without_a_step_that_would_harm(monkeypatch, tmp_path):
    with monkeypatch.context() as unguarded:
        unguarded.setattr(site, "require_accuracy", lambda *arguments: None)
        rewriter.optimize(high_pass(), save_plan=tmp_path / "plan.json")
    result = rewriter.optimize(high_pass(), plan=tmp_path / "plan.json")
    assert result.model == onnx.ModelProto.FromString(high_pass().SerializeToString())
    [note] = result.report.to_dict()["notes"]
    assert "merge-chains at 'd' was left out" in note and "[fp16-accuracy]" in note


def test_it_replays_the_other_steps_and_names_each_that_is_left_out(monkeypatch):
    text = """(float[1,1,4000] x) => (float[1,32,n] y, float[1,32,n] z, float[1,32,n] u) {
        d = Conv(x, taps)  y = Conv(d, w)  e = Conv(x, taps)  z = Conv(e, w)  f = Conv(x, smooth)  u = Conv(f, w) }"""
    model = parsed(text, taps=[[[-1.0, 1.0]]], smooth=[[[1.0, 1.0]]], w=(32, 1, 7))
    with monkeypatch.context() as unguarded:
        unguarded.setattr(site, "require_accuracy", lambda *arguments: None)
        plan = rewriter.optimize(model, passes=["merge-chains"], force=True).plan
    result = rewriter.optimize(model, plan=plan)
    assert oracle.counts(result.model) == {"Conv": 5}
    first, second = result.report.to_dict()["notes"]
    assert "at 'd' was left out" in first and "at 'e' was left out" in second


def test_the_trial_does_not_import_an_installed_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("class Tensor: ...")
    onnx.save(high_pass(), tmp_path / "model.onnx")
    code = "import sys, rewriter; rewriter.check('model.onnx'); print({'onnxruntime', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "{'onnxruntime'}\n"


def with_one_new_value(weights):
    weights = weights.copy()
    weights[2, 1, 0] = np.nextafter(weights[2, 1, 0], np.float32(0))
    return weights


@pytest.mark.parametrize(
    ("compute", "is_tried"),
    [
        (lambda w: w[[3, 0, 0, 1], ::-1], False),
        (lambda w: -w.swapaxes(0, 1), False),
        (lambda w: np.tril(w), False),
        (with_one_new_value, True),
        (lambda w: with_one_new_value(w[::-1]), True),
    ],
)
def test_computed_weights_get_a_trial_only_if_a_magnitude_is_new(monkeypatch, compute, is_tried):
    class Recompute(Pass):
        def propose(self, graph, context):
            def build(edit):
                edit.replace("y", edit.clone(node, ["x", edit.store(compute(edit.constant("w")), "w")])[0])

            node = graph.producer("y")
            if not node.made_by:
                yield Candidate([node], build, "recompute")

    trials = []
    monkeypatch.setattr(accuracy, "_rehearse", lambda *arguments: trials.append(arguments))
    weights = np.linspace(2, 3, 48).reshape(4, 4, 3)
    model = parsed("(float[1,4,16] x) => (float[1,4,14] y) { y = Conv(x, w) }", w=weights)
    assert rewriter.optimize(model, passes=[Recompute()], force=True, verify=False).changed
    assert bool(trials) == is_tried
