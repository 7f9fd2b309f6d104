"""A layer that the cost models have no rate for is named, and gets no time."""

import onnx
import pytest
from onnx_text import parsed
from samples import command

import rewriter
from rewriter.pass_api import Candidate, Pass

pytestmark = pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx"])
UNKNOWN = {
    "Einsum": 'y = Einsum<equation="nchw,ncvw->nchv">(c, c)',
    "CumSum": "y = CumSum(c, one)",
    "my::Plugin": "y = my.Plugin(c)",
    "NonMaxSuppression": "b = Reshape(c, boxes) s = Reshape(c, scores) k = NonMaxSuppression(b, s)  y = Cast<to=1>(k)",
}


def model_of(tail):
    text = f"(float[8,64,64,64] x) => (float[] y) {{ c = Conv(x, w)  {tail} }}"
    model = parsed(text, w=(64, 64, 1, 1), one=1, boxes=[1, -1, 4], scores=[1, 4, -1])
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    return model


def estimate(tail, target):
    return rewriter.check(model_of(tail), target=target, passes=[]).estimate


@pytest.mark.parametrize("op", UNKNOWN)
def test_the_estimate_names_it(op, target):
    assert [each["op"] for each in estimate(UNKNOWN[op], target)["unknown"]] == [op]


def test_it_adds_no_time_and_a_norm_does(target):
    once, twice = (estimate(tail, target) for tail in ("y = CumSum(c, one)", "d = CumSum(c, one)  y = CumSum(d, one)"))
    assert once["us"] == twice["us"] and [each["node"] for each in twice["unknown"]] == ["d", "y"]
    norm = estimate("y = Softmax(c)", target)
    assert norm["unknown"] == [] and norm["us"][1] > once["us"][1]


def test_arithmetic_on_shapes_and_weights_is_no_layer(target):
    tail = "n = Shape(c)  m = BitwiseNot(n)  v = Trilu(w)  y = Conv(c, v)"
    assert estimate(tail, target)["unknown"] == []


def test_the_commands_name_it_even_if_nothing_else_has_a_time(target, tmp_path, capsys):
    onnx.save(parsed("(float[4,8] x) => (float[4,8] y) { y = CumSum(x, one) }", one=1), path := tmp_path / "m.onnx")
    for verb in (["check"], ["optimize", "--no-verify", "-o", tmp_path / "out.onnx"]):
        assert "the time of CumSum 'y' is unknown" in command(capsys, *verb, path, "--target", target)[1]


class Respell(Pass):
    """Writes the model's last node anew."""

    def __init__(self, write):
        self.write = write

    def propose(self, graph, context):
        node = graph.producer("y")
        if not node.made_by:
            yield Candidate([node], lambda edit: edit.replace("y", self.write(edit, node)), "respell it")


def verdict(tail, write, target):
    result = rewriter.optimize(model_of(tail), target=target, passes=[Respell(write)], verify=False)
    [remark] = [each for each in result.report.remarks if each.pass_name == "respell"]
    return remark, result.report.to_dict()["estimate"]


def test_a_change_that_adds_one_is_not_judged(target):
    def write(edit, node):
        return edit.op("Einsum", "c", equation="nchw->nhwc")

    remark, _ = verdict("y = Transpose<perm=[0,2,3,1]>(c)", write, target)
    assert remark.code == "unknown-layer" and "Einsum that it would add" in remark.message


def test_a_change_that_trades_one_for_known_work_is_not_judged(target):
    def write(edit, node):
        return edit.transpose("c", [0, 2, 3, 1])

    remark, _ = verdict('y = Einsum<equation="nchw->nhwc">(c)', write, target)
    assert remark.code == "unknown-layer" and "Einsum that it would remove" in remark.message


def test_a_change_that_only_removes_one_pays_and_claims_no_speedup(target):
    def write(edit, node):
        return edit.op("Identity", "d")

    remark, times = verdict('d = Softmax(c)  y = Einsum<equation="nchw->nchw">(d)', write, target)
    assert remark.code == "pays" and times["us"][0] is None and times["unknown"] == []


def test_one_that_stays_on_both_sides_blocks_nothing(target):
    def write(edit, node):
        return edit.clone(node, ["c", "one"])[0]

    there_and_back = "t = Transpose<perm=[0,2,3,1]>(c)  u = Transpose<perm=[0,3,1,2]>(t)  y = CumSum(u, one)"
    remark, times = verdict(there_and_back, write, target)
    assert remark.code == "pays" and times["us"][0] > times["us"][1]
    result = rewriter.optimize(model_of(there_and_back), target=target, verify=False)
    assert [node.op_type for node in result.model.graph.node] == ["Conv", "CumSum"]


def test_no_gain_is_claimed_for_the_whole_model_so_check_passes(target):
    there_and_back = "t = Transpose<perm=[0,2,3,1]>(c)  r = Relu(t)  u = Transpose<perm=[0,3,1,2]>(r)"
    assert not rewriter.check(model_of(f"{there_and_back}  y = Tanh(u)"), target=target)
    found = rewriter.check(model_of(f"{there_and_back}  y = CumSum(u, one)"), target=target)
    assert found and any(each.fixable for each in found.findings)
    assert "estimated speedup of all but 1 unknown layer" in str(found)
