"""The classic cost model takes what was measured to win there, and leaves what was measured to lose."""

import math
import statistics

import fit_classic
import pytest
from fit_classic import layer_in, rows_of, time_in
from onnx_text import parsed

import rewriter
from rewriter.files import parse_toml
from rewriter.pass_api import Candidate, Pass
from rewriter.targets.gpu.classic_kernels import layer_us
from rewriter.targets.gpu.costs import RATES


def applied(model, **options):
    result = rewriter.optimize(model, verify=False, **options)
    return [remark.pass_name for remark in result.report.remarks if remark.kind == "applied"]


def causal_block(dilation):
    return parsed(
        f"""(float[8,64,16384] x) => (float[8,64,16384] y) {{ s = Conv(x, stem)  p = Pad(s, pads)
        a = Conv<dilations=[{dilation}]>(p, u)  r = Relu(a)  q = Pad(r, pads)  b = Conv<dilations=[{dilation}]>(q, v)
        c = Add(b, s)  d = Relu(c)  y = Conv(d, head) }}""",
        pads=[0, 0, 2 * dilation, 0, 0, 0], stem=(64, 64, 1), u=(64, 64, 3), v=(64, 64, 3), head=(64, 64, 1),
    )  # fmt: skip


def test_the_rates_fit_the_profiled_layers():
    rows = rows_of("classic-layers.csv")
    errors = [abs(math.log(layer_us(layer_in(row), "fp16") / time_in(row))) for row in rows]
    assert statistics.median(errors) < math.log(1.2)


def test_lifting_is_applied_where_it_lets_pads_fuse():
    assert applied(causal_block(4)) == ["conv1d-to-conv2d"]


def test_no_dilation_is_folded_where_that_parts_a_layer_from_its_sum_and_activation():
    assert applied(causal_block(32), target="tensorrt-rtx") == ["fold-pad", "fold-pad"]


LEFT_ALONE = {
    "a 1D classifier, which TensorRT fuses as it is": parsed(
        """(float[32,16,8192] x) => (float[32,64,1] y) { a = Conv<pads=[4,4]>(x, u)  b = Relu(a)
        c = MaxPool<kernel_shape=[2], strides=[2]>(b)  d = Conv<pads=[4,4]>(c, v)  e = Relu(d)
        y = GlobalAveragePool(e) }""", u=(32, 16, 9), v=(64, 32, 9),
    ),
    "long depthwise kernels, whose folds add copies": parsed(
        """(float[8,256,1000] x) => (float[8,256,1000] y) { a = Conv<pads=[31,31], group=256>(x, u)  b = Conv(a, v)
        y = Relu(b) }""", u=(256, 1, 63), v=(256, 256, 1),
    ),
    "an image's stem, which has a kernel of its own": parsed(
        "(float[32,3,224,224] x) => (float[32,64,112,112] y) { y = Conv<pads=[3,3,3,3], strides=[2,2]>(x, u) }",
        u=(64, 3, 7, 7),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_was_measured_to_lose_is_left_alone(name):
    assert applied(LEFT_ALONE[name]) == []


def test_a_rewrite_must_lose_at_none_of_the_given_shapes():
    model = parsed(
        "(float[n,64,h,w] x) => (float[n,3,h,w] y) { y = Conv<pads=[1,1,1,1]>(x, u) }", u=(3, 64, 3, 3)
    )  # fmt: skip
    large, small, options = {"x": (1, 64, 1024, 1024)}, {"x": (1, 64, 16, 16)}, {"passes": ["fold-outputs"]}
    assert applied(model, shapes=[large, {"x": (2, 64, 1024, 1024)}], **options) == ["fold-outputs"]
    result = rewriter.optimize(model, shapes=[large, small], verify=False, **options)
    assert [remark.code for remark in result.report.remarks] == ["loses-at-a-shape"]


class Shortcut(Pass):
    """Drops the last `count` Transposes of a chain of four, with the nodes between them."""

    def __init__(self, name, order, count):
        self.name, self.order, self.count = name, order, count

    def propose(self, graph, context):
        nodes = [node for node in graph.nodes if node.op == "Transpose"]
        if len(nodes) == 4:
            first, last = nodes[-self.count], nodes[-1]
            yield Candidate(
                nodes[-self.count :], lambda edit: edit.replace(last.outputs[0], first.inputs[0]), "cut it short"
            )


def test_of_two_rewrites_that_exclude_each_other_the_better_is_applied_whichever_comes_first():
    model = parsed(
        """(float[64,64,64] x) => (float[64,64,64] y) { a = Transpose(x)  b = Abs(a)  c = Transpose(b)  d = Abs(c)
        e = Transpose(d)  f = Abs(e)  g = Transpose(f)  y = Abs(g) }"""
    )
    for orders in ((1, 2), (2, 1)):
        assert applied(model, passes=[Shortcut("small", orders[0], 2), Shortcut("large", orders[1], 4)]) == ["large"]


class Each(Pass):
    """Drops any Softmax but the first."""

    name, order = "each", 1

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "Softmax" and graph.producer(node.inputs[0]):
                yield Candidate([node], lambda edit, node=node: edit.replace(node.outputs[0], node.inputs[0]), "drop")


class Half(Pass):
    """Puts two nodes in the place of the whole chain."""

    name, order = "half", 2

    def propose(self, graph, context):
        def build(edit):
            edit.replace("y", edit.op("LogSoftmax", edit.op("LogSoftmax", "a")))

        if len(chain := graph.nodes[1:]) == 4:
            yield Candidate(chain, build, "halve")


def test_several_small_rewrites_win_against_a_large_one_that_saves_less_than_all_of_them():
    body = "a = Softmax(x)  b = Softmax(a)  c = Softmax(b)  d = Softmax(c)  y = Softmax(d)"
    model = parsed(f"(float[64,64,256] x) => (float[64,64,256] y) {{ {body} }}")
    assert applied(model, passes=[Half()]) == ["half"]
    assert applied(model, passes=[Each(), Half()]) == ["each"] * 4


def test_the_fit_prints_a_table_that_can_stand_in_the_file_of_rates(capsys):
    fit_classic.main()
    printed, stored = parse_toml(capsys.readouterr().out)["tensorrt"]["layers"], RATES["tensorrt"]["layers"]
    assert {name: [*rates] for name, rates in printed.items()} == {name: [*rates] for name, rates in stored.items()}
    assert printed["wide"] == pytest.approx(stored["wide"], rel=0.1)


def test_a_resize_is_merged_though_its_activation_then_runs_alone():
    model = parsed(
        """(float[1,64,256,256] x) => (float[1,64,512,512] y) { s = Conv(x, stem)  r = Resize(s, , scales)
        c = Conv<pads=[1,1,1,1]>(r, w)  a = LeakyRelu(c)  y = Conv(a, head) }""",
        scales=[1.0, 1.0, 2.0, 2.0], stem=(64, 64, 1, 1), w=(64, 64, 3, 3), head=(64, 64, 1, 1),
    )  # fmt: skip
    assert applied(model, passes=["fold-resize"]) == ["fold-resize"]


def test_grouped_layers_with_long_kernels_are_estimated_as_they_were_profiled():
    rows = [row for row in rows_of("classic-layers.csv") if int(row["groups"]) > 1 and row["model"] == "wav2vec2-front"]
    assert len(rows) == 5
    for row in rows:
        assert layer_us(layer_in(row), "fp16") == pytest.approx(time_in(row), rel=0.15)


def test_a_mean_in_myelin_is_dearer_along_an_inner_axis():
    def estimate(axis):
        body = f"n = LayerNormalization(x, g)  y = ReduceMean<axes=[{axis}]>(n)"
        model = parsed(f"(float[8,512,512] x) => (float[a,b,c] y) {{ {body} }}", g=(512,))
        return rewriter.optimize(model, verify=False).report.to_dict()["estimate"]["us"][1]

    assert estimate(1) > 2 * estimate(2)


@pytest.mark.parametrize(("node", "measured_us"), [("ReduceMean<axes=[1]>", 29), ("Softmax<axis=1>", 125)])
def test_a_walk_along_an_inner_axis_takes_as_long_at_a_batch_of_1(node, measured_us):
    model = parsed(f"(float[1,400,1536] x) => (float[a,b,c] y) {{ y = {node}(x) }}")
    estimate = rewriter.optimize(model, verify=False).report.to_dict()["estimate"]["us"][1]
    assert estimate == pytest.approx(measured_us, rel=0.1)


def test_pooling_over_time_is_not_made_channels_last_at_a_batch_of_1():
    def is_turned(pooling):
        model = parsed(
            f"""(float[1,400,512] x) => (float[a,b,c] y) {{ t = Transpose<perm=[0,2,1]>(x)  h = Conv(t, w)
            {pooling}  y = Transpose<perm=[0,2,1]>(p) }}""",
            w=(512, 512, 1),
        )
        return "pointwise-to-matmul" in applied(model)

    assert is_turned("p = Softmax<axis=1>(h)")
    assert not is_turned("p = Softmax<axis=2>(h)")


def test_a_rewrite_for_an_assumed_batch_of_1_must_not_lose_at_a_large_one():
    model = parsed(
        """(float[n,128,14,14] x) => (float[n,128,14,14] y) {
        a = Conv<group=128, pads=[1,1,1,1]>(x, u)  y = Conv(a, v) }""",
        u=(128, 1, 3, 3), v=(128, 128, 1, 1),
    )  # fmt: skip
    assert applied(model, shapes={"x": (1, 128, 14, 14)}, passes=["merge-chains"]) == ["merge-chains"]
    [remark] = rewriter.optimize(model, passes=["merge-chains"], verify=False).report.remarks
    assert remark.kind == "missed"
    assert "at a batch of 32" in remark.message
