"""A pass that edits its region with GraphSurgeon."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest
import zoo
from onnx_text import parsed

import rewriter
from rewriter.pass_api import Candidate, Pass, surgery


class Surgeon(Pass):
    def __init__(self, change, ops=("Conv", "Mul", "Relu")):
        self.change, self.ops = change, ops

    def propose(self, graph, context):
        nodes = [node for node in graph.nodes if node.op in self.ops]
        if not any(node.made_by for node in graph.nodes):
            yield Candidate(nodes, surgery(nodes, self.change), "operate")


def layer():
    model = parsed(
        """(float[n,4,h,8] x) => (float[n,4,h,8] y) { t = Tanh(x)  c = Conv<pads=[1,1,1,1]>(t, w)  m = Mul(c, two)
        r = Relu(m)  y = Add(r, x) }""", w=(4, 4, 3, 3), two=2.0,
    )  # fmt: skip
    for node in model.graph.node:
        node.name, node.doc_string = node.op_type.lower(), "as exported"
    return model


def run(change, **options):
    return rewriter.optimize(layer(), passes=[Surgeon(change)], force=True, **options)


def fold_the_scale(region):
    conv, mul, relu = region.nodes
    conv.inputs[1].values = conv.inputs[1].values * mul.inputs[1].values
    relu.inputs[0] = conv.outputs[0]


def test_the_edit_is_verified_and_planned_and_the_rest_is_untouched():
    result = run(fold_the_scale)
    assert zoo.outline(result.model) == "Tanh() Conv(,4x4x3x3) Relu() Add(,)"
    assert result.report.to_dict()["rewrites"][0]["evidence"] == ["whole-model", "region"]
    before, after = layer().graph.node, result.model.graph.node
    assert (after[0], after[3]) == (before[0], before[4])
    assert (after[1].name, after[1].doc_string, after[1].attribute) == ("conv", "as exported", before[1].attribute)
    assert rewriter.optimize(layer(), passes=[Surgeon(fold_the_scale)], plan=result.plan).model == result.model


def test_nodes_before_the_edit_stay_as_they_are():
    def add_twice(region):
        mul = region.nodes[1]
        mul.op, mul.inputs = "Add", [mul.inputs[0]] * 2

    after = run(add_twice).model.graph
    assert [node.op_type for node in after.node] == ["Tanh", "Conv", "Add", "Relu", "Add"]
    assert after.node[1] == layer().graph.node[1] and [tensor.name for tensor in after.initializer] == ["w"]


def test_a_node_can_be_appended_and_an_attribute_changed():
    def change(region):
        region.nodes[0].attrs["dilations"] = [1, 1]
        region.outputs = region.layer(op="Max", inputs=[region.outputs[0], np.zeros(1, np.float32)], outputs=["top"])

    assert zoo.outline(run(change).model) == "Tanh() Conv(,4x4x3x3) Mul(,) Relu() Max(,1) Add(,)"


def test_a_wrong_edit_is_caught():
    with pytest.raises(rewriter.NotEquivalentError, match="--skip surgeon"):
        run(lambda region: setattr(region.nodes[2], "op", "Abs"))


def test_an_edit_that_changes_nothing_is_refused():
    assert [remark.code for remark in run(lambda region: None).report.remarks] == ["unchanged"]


def read_a_stranger(region):
    region.nodes[2].inputs[0] = gs.Variable("stranger")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda region: region.outputs.clear(), "0 outputs"), (read_a_stranger, "stranger"), (lambda _: 1 / 0, "Zero")],
)
def test_a_broken_edit_names_its_pass(change, cause):
    with pytest.raises(rewriter.PassError, match=f"pass 'surgeon'.*{cause}"):
        run(change)
