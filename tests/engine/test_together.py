"""Rewrites that pay only together are judged by their end state, and applied all or not at all."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import onnx
import oracle
import pytest
from onnx import numpy_helper

import rewriter
from rewriter.api import front_ends
from rewriter.api.settings import Settings
from rewriter.engine import choosers, discovery, lookahead
from rewriter.graph.node import id_of
from rewriter.pass_api import Candidate, Pass, Traits
from rewriter.targets.dla.target import DlaJudge

HEAD = ["gemm-to-conv", "lower-activations"]
LIFTED = ["conv1d-to-conv2d", "fold-outputs"]


def parsed(text, seed=0, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), name))
    return model


def heads(count=1, seed=0):
    """Classifier heads as MobileNetV3 has one."""
    trunk = "b = Conv(x, w) c = Relu(b) p = AveragePool<kernel_shape=[2,2]>(c) f = Flatten(p)"
    body = " ".join(f"a{i} = Gemm(f, u{i}) h{i} = HardSwish(a{i}) y{i} = Gemm(h{i}, v{i})" for i in range(count))
    outputs = ", ".join(f"float[1,10] y{i}" for i in range(count))
    weights = {f"{name}{i}": shape for i in range(count) for name, shape in (("u", (32, 64)), ("v", (64, 10)))}
    return parsed(
        f"g (float[1,16,2,2] x) => ({outputs}) {{ {trunk} {body} }}",
        seed,
        w=(32, 16, 1, 1),
        **weights,
    )


def signal():
    """Thin 1D layers: lifting them saves nothing, and to fold their outputs in 1D costs reformats."""
    layer = "c{i} = Conv<pads=[15,15]>(t{j}, w{i}) r{i} = Relu(c{i}) "
    layer += "t{i} = MaxPool<kernel_shape=[2], strides=[2]>(r{i})"
    body = " ".join(layer.format(i=i, j=i - 1) for i in (1, 2, 3))
    text = f"g (float[32,1,16384] t0) => (float[32,32,1] y) {{ {body} y = GlobalAveragePool(t3) }}"
    return parsed(text, w1=(8, 1, 31), w2=(16, 8, 31), w3=(32, 16, 31))


def applied(result):
    return [remark for remark in result.report.remarks if remark.kind == "applied"]


def passes_of(result):
    return [remark.pass_name for remark in applied(result)]


def installed(name, **traits):
    rewrite = discovery.select([name])[name]
    rewrite.name, rewrite.traits = f"own-{name}", replace(rewrite.traits, **traits)
    return rewrite


@pytest.mark.parametrize("target", ["orin-dla", "xavier-dla"])
def test_a_head_goes_to_the_dla_by_two_rewrites_that_are_declined_alone(target):
    for name in HEAD:
        assert not rewriter.optimize(heads(), target=target, passes=[name], verify=False).changed
    result = rewriter.optimize(heads(), target=target)
    report = result.report.to_dict()
    assert passes_of(result)[-2:] == HEAD and report["verification"]["outcome"] == "equivalent"
    assert (report["dla"]["subgraphs"][-1], report["dla"]["fallbacks"][-1]) == (1, 0)
    first, second = applied(result)[-2:]
    assert "judged together with lower-activations at 'h0" in first.message
    assert "judged together with gemm-to-conv at 'a0'" in second.message


def test_a_lifting_that_saves_nothing_is_applied_with_the_fold_that_needs_it():
    for name in LIFTED:
        assert not rewriter.optimize(signal(), passes=[name], verify=False).changed
    result = rewriter.optimize(signal(), verify=False)
    before, after = result.report.to_dict()["estimate"]["us"]
    assert passes_of(result) == LIFTED and after < 0.9 * before


@pytest.mark.parametrize("doubted", LIFTED)
@pytest.mark.parametrize("traits", [{"proven_on": ("tensorrt-rtx",)}, {"margin": 0.9}, {"least_gain_us": 500}])
def test_the_doubts_and_margins_of_each_member_hold_for_all(doubted, traits):
    other = next(name for name in LIFTED if name != doubted)
    assert rewriter.optimize(signal(), passes=[other, installed(doubted)], verify=False).changed
    assert not rewriter.optimize(signal(), passes=[other, installed(doubted, **traits)], verify=False).changed


@pytest.mark.parametrize(("model", "target"), [(heads(3), "orin-dla"), (signal(), "tensorrt")], ids=["dla", "gpu"])
def test_the_result_is_the_same_each_time_final_and_replayed_by_its_plan(model, target):
    result = rewriter.optimize(model, target=target, verify=False)
    assert rewriter.optimize(model, target=target, verify=False).model == result.model
    assert not rewriter.optimize(result.model, target=target, verify=False).changed
    replayed = rewriter.optimize(model, plan=result.plan, verify=False)
    assert replayed.model == result.model and passes_of(replayed) == passes_of(result)


class Respell(Pass):
    """Writes one operator for another. On the tensors here, which are not negative, all of them change nothing."""

    def __init__(self, old, new):
        self.name, self.old, self.new = old.lower(), old, new

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == self.old:
                yield Candidate([node], partial(self.build, node), f"{self.old} as {self.new}")

    def build(self, node, edit):
        edit.replace(node.outputs[0], edit.op(self.new, node.inputs[0]))


@pytest.mark.parametrize("row", [("Elu", "Celu", "Relu"), ("Elu", "Celu")])
def test_a_change_is_applied_only_if_the_one_that_it_enables_makes_it_pay(row):
    body = "a = Conv(x, w) b = Relu(a) c = Elu(b) y = Conv(c, w)"
    model = parsed(f"g (float[1,16,8,8] x) => (float[1,16,8,8] y) {{ {body} }}", w=(16, 16, 1, 1))
    result = rewriter.optimize(model, target="orin-dla", passes=[Respell(*pair) for pair in pairwise(row)])
    assert passes_of(result) == (["elu", "celu"] if row[-1] == "Relu" else [])


def test_a_plan_replays_on_other_weights():
    plan = rewriter.optimize(heads(), target="orin-dla", verify=False).plan
    assert passes_of(rewriter.optimize(heads(seed=1), plan=plan)) == HEAD


def test_check_names_each_member():
    found = rewriter.check(heads(), target="orin-dla")
    text = " ".join(f"{finding.code} {finding.fix}" for finding in found.findings if finding.fixable)
    assert not found and all(name in text for name in HEAD)


class Coarse(Pass):
    """Lowers HardSwish exactly, but by way of an offset that FP16 cannot bear."""

    traits = Traits(repairs=("dla-clip",))

    def __init__(self, offset, only=None):
        self.offset, self.only = offset, only

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "HardSwish":
                yield Candidate([node], partial(self.build, node), "lower it")

    def build(self, node, edit):
        def by(op, data, value):
            return edit.op(op, data, edit.literal(np.full([1] * edit.info(data).rank, value), data))

        data = node.inputs[0]
        offset = self.offset if self.only in (None, node.name.split("/")[0]) else 0
        shifted = by("Sub", by("Add", data, offset), offset)
        edit.replace(node.outputs[0], edit.op("Mul", shifted, edit.clip(by("Add", by("Mul", data, 1 / 6), 0.5), 0, 1)))


def test_a_guard_that_refuses_one_member_leaves_the_model_untouched_by_the_other():
    options = {"target": "orin-dla", "verify": False}
    assert len(applied(rewriter.optimize(heads(), passes=["gemm-to-conv", Coarse(0)], **options))) == 2
    result = rewriter.optimize(heads(), passes=["gemm-to-conv", Coarse(2000)], **options)
    assert not result.changed and not applied(result) and result.model == heads()


def test_a_refused_group_does_not_hold_up_the_others():
    result = rewriter.optimize(heads(2), target="orin-dla", passes=["gemm-to-conv", Coarse(2000, only="h0")])
    assert [remark.node.split("/")[0] for remark in applied(result)] == ["a1", "h1"]
    assert [node.output[0] for node in oracle.nodes(result.model, "Gemm", "HardSwish")] == ["a0", "h0", "y0"]


def test_a_chooser_hears_of_each_applied_change_once_and_of_no_other():
    heard, choose = [], choosers.by_cost(Settings(target="orin-dla").judge())

    def watched(site):
        decision = choose(site)
        if decision and decision.change:
            assert all(node in site.scope.members for node in decision.change.removed)
            heard.append((site.pass_name, site.round, site.id))
        return decision

    _, outcome = oracle.rewrite(heads(2), "gemm-to-conv", Coarse(2000, only="h0"), choose=watched, target="orin-dla")
    assert len(heard) == 2 and heard == [(step.pass_name, step.round, step.site) for step in outcome.steps]


def test_a_front_end_is_spared_by_every_member(monkeypatch):
    """The lifting keeps the kernels, and would be allowed. The fold would not."""

    def first_layer(flow, norms):
        return [step for step in flow.steps if id_of(step.node) == "0"]

    options = {"tensorrt_version": "11.0", "precision": "fp16", "verify": False}
    assert passes_of(rewriter.optimize(signal(), **options)) == LIFTED
    monkeypatch.setattr(front_ends, "front_ends", first_layer)
    assert not rewriter.optimize(signal(), **options).changed


def test_groups_that_burden_the_whole_model_are_not_applied(monkeypatch):
    monkeypatch.setattr(DlaJudge, "burden", lambda self, model: (model.node_count(),))
    assert not rewriter.optimize(heads(2), target="orin-dla", verify=False).changed


def test_a_pass_that_fails_only_on_trial_fails_no_run():
    class Fussy(Pass):
        def propose(self, graph, context):
            assert graph.inputs
            return ()

    assert passes_of(rewriter.optimize(heads(), target="orin-dla", passes=[*HEAD, Fussy()], verify=False)) == HEAD


def test_many_groups_take_no_more_rounds_than_one():
    few, many = (rewriter.optimize(heads(count), target="orin-dla", verify=False) for count in (1, 12))
    rounds = [{step["round"] for step in each.report.to_dict()["rewrites"]} for each in (few, many)]
    assert len(applied(many)) == 24 and rounds[0] == rounds[1]


def test_a_search_in_vain_ends_early(monkeypatch):
    """Each Neg has a size of its own, and stays on the GPU however it is spelled."""
    inputs = ", ".join(f"float[1,{i + 2}] x{i}" for i in range(200))
    outputs = inputs.replace("x", "y")
    model = parsed(f"g ({inputs}) => ({outputs}) {{ {' '.join(f'y{i} = Neg(x{i})' for i in range(200))} }}")
    tried, excerpt = [], lookahead.Excerpt.of
    monkeypatch.setattr(lookahead.Excerpt, "of", lambda *arguments: tried.append(1) or excerpt(*arguments))
    assert not rewriter.optimize(model, target="orin-dla", verify=False).changed
    assert 0 < len(tried) < 10


def test_a_remark_gives_no_time_for_work_that_stays():
    [lifting] = rewriter.optimize(signal(), passes=["conv1d-to-conv2d"], verify=False).report.remarks
    assert lifting.message.endswith(": estimated to make no difference")
    text = "g (float[8,16,64,64] x) => (float[8,16,64,64] y) { a = Transpose<perm=[0,2,3,1]>(x) "
    model = parsed(text + "y = Transpose<perm=[0,3,1,2]>(a) }")
    [cancelled] = applied(rewriter.optimize(model, passes=["push-transposes"], verify=False))
    assert "estimated to remove" in cancelled.message and cancelled.message.endswith("us of work and to add none")
