"""Passes given as objects, and the independence of every decision from names."""

import numpy as np
import onnx
import pytest
import zoo
from onnx_text import parsed

import rewriter
from rewriter.engine import discovery
from rewriter.pass_api import Candidate, Pass, Traits

BUILT_IN = {name: each for name, each in discovery.select().items() if type(each).__module__.startswith("rewriter.")}
TWICE = "(float[1,8,16,16] x) => (float[1,8,16,16] y) { a = Relu(x)  y = Relu(a) }"


class Rule(Pass):
    """Rewrites the first node of an operator, once. It lists no other node, as the first release allowed."""

    traits = Traits(marks=("ruled",))

    def __init__(self, op, build, last=False):
        self.op, self.build, self.last = op, build, last

    def propose(self, graph, context):
        nodes = [node for node in graph.nodes if node.op == self.op]
        if nodes and not any(node.marks for node in graph.nodes):
            node = nodes[-1] if self.last else nodes[0]
            yield Candidate([node], lambda edit: edit.replace(node.outputs[0], self.build(edit, node)), "a rule")


def decisions(model, passes, options):
    result = rewriter.optimize(model, passes=passes, verify=False, **options)
    remarks = [(r.kind, r.pass_name.removeprefix("other-"), r.code, r.layers) for r in result.report.remarks]
    return remarks, zoo.outline(result.model)


@pytest.mark.parametrize("model", zoo.MODELS)
@pytest.mark.parametrize("options", [{}, {"target": "tensorrt-rtx"}, zoo.SMALL_DLA, {"target": "orin-dla"}], ids=str)
def test_a_subclass_of_each_built_in_pass_gets_the_same_decisions(model, options):
    others = [
        type("Other", (type(each),), {"name": f"other-{name}", "phase": "", "order": place})()
        for place, (name, each) in enumerate(BUILT_IN.items())
    ]
    assert decisions(zoo.MODELS[model](), others, options) == decisions(zoo.MODELS[model](), list(BUILT_IN), options)


@pytest.mark.parametrize(("name", "weight"), [("fold-width", "model/fold-1/w"), ("merge-groups", "a/merge-groups")])
def test_a_weights_name_decides_nothing_and_a_second_run_changes_nothing(name, weight):
    model = parsed("(float[1,8,9,40] x) => (float[1,8,9,38] y) { y = Conv<group=2>(x, w) }", w=(8, 4, 1, 3))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = weight
    once = rewriter.optimize(model, passes=[name], force=True)
    assert once.changed
    for tensor in once.model.graph.initializer:  # as a tool that renames everything would
        for node in once.model.graph.node:
            node.input[:] = [f"t{hash(each)}" if each == tensor.name else each for each in node.input]
        tensor.name = f"t{hash(tensor.name)}"
    assert not rewriter.optimize(once.model, passes=[name], force=True).changed


def dropping(last):
    def build(edit, node):
        edit.graph.consumers(node.outputs[0])
        return edit.op("Identity", edit.op("Neg", edit.op("Neg", node.inputs[0])))

    return Rule("Relu", build, last)


@pytest.mark.parametrize("last", [True, False], ids=["relies on the node before", "relies on the node after"])
def test_a_rewrite_is_verified_with_the_neighbours_that_it_does_not_list(last):
    result = rewriter.optimize(parsed(TWICE), passes=[dropping(last)], force=True)
    assert result.report.to_dict()["rewrites"][0]["evidence"] == ["whole-model", "region"]


def test_a_rewrite_that_is_wrong_among_its_neighbours_too_is_named():
    with pytest.raises(rewriter.NotEquivalentError, match="rule at 'y'"):
        rewriter.optimize(parsed(TWICE.replace("a = Relu", "a = Tanh")), passes=[dropping(True)], force=True)


def test_check_and_plans_take_objects_beside_names():
    rule, model = Rule("Relu", lambda edit, node: edit.op("Abs", node.inputs[0]), True), parsed(TWICE)
    rule.name, rule.traits = "mine", Traits(required=True, marks=("ruled",))
    assert "mine" in [finding.code for finding in rewriter.check(model, passes=[rule, "fold-pad"]).findings]
    assert rewriter.check(model, passes=[rule], ignore=["mine"]).passed
    result = rewriter.optimize(model, passes=[rule, "fold-pad"])
    assert result.changed and rewriter.optimize(model, plan=result.plan, passes=[rule]).model == result.model
    assert not rewriter.optimize(model, passes=[rule], skip=["mine"]).changed


@pytest.mark.parametrize(
    ("passes", "cause"),
    [([Rule], "as an object"), ([7], "not as 7"), ([Rule("A", None), Rule("B", None)], "two of the given passes")],
)
def test_what_is_no_usable_pass_is_named(passes, cause):
    with pytest.raises(rewriter.InputError, match=cause):
        rewriter.optimize(parsed(TWICE), passes=passes)


def test_an_operator_with_several_outputs_can_be_added():
    def by_halves(edit, node):
        halves = edit.node("Split", node.inputs, 2, {"axis": 1})
        return edit.op("Concat", *(edit.op("Relu", half) for half in halves), axis=1)

    result = rewriter.optimize(parsed(TWICE), passes=[Rule("Relu", by_halves)], force=True)
    assert zoo.outline(result.model) == "Split() Relu() Relu() Concat(,) Relu()"
    assert [(entry.key, entry.value) for entry in result.model.graph.node[0].metadata_props] == [
        ("trt_rewriter.made_by", "rule"),
        ("trt_rewriter.marks", "ruled"),
    ]


def test_a_custom_operator_is_imported_and_needs_a_reference_to_be_verified():
    rule = Rule("Relu", lambda edit, node: edit.node("my.ops::Ramp", node.inputs, version=3)[0])
    with pytest.raises(rewriter.UnverifiedError, match="references"):
        rewriter.optimize(parsed(TWICE), passes=[rule], force=True)
    body = '<domain: "my.ops", opset_import: ["" : 17]> Ramp (x) => (y) { y = Relu(x) }'
    rule.references = [onnx.parser.parse_function(body)]
    model = rewriter.optimize(parsed(TWICE), passes=[rule], force=True).model
    onnx.checker.check_model(model, full_check=True)
    assert not model.functions and ("my.ops", 3) in [(each.domain, each.version) for each in model.opset_import]
    assert {r.code for r in rewriter.optimize(parsed(TWICE), passes=[rule]).report.remarks} == {"worth-tuning"}
    rule.references = [onnx.parser.parse_function(body.replace("Relu", "Abs"))]
    with pytest.raises(rewriter.NotEquivalentError):
        rewriter.optimize(parsed(TWICE), passes=[rule], force=True)


def test_an_invalid_copy_is_named():
    rule = Rule("Relu", lambda edit, node: edit.clone(node, node.inputs, alpha=2)[0])
    with pytest.raises(rewriter.PassError, match=r"pass 'rule' broke the graph.*alpha"):
        rewriter.optimize(parsed(TWICE), passes=[rule], force=True, verify=False)


@pytest.mark.parametrize(("size", "divisor"), [(0.0017, 32768.0), (300.0, 0.001)], ids=["underflow", "overflow"])
def test_computed_weights_must_fit_the_precision(size, divisor):
    weights = np.random.default_rng(0).standard_normal((16, 16, 3, 3)) * size
    text = "(float[1,16,16,16] x) => (float[1,16,14,14] y) { c = Conv(x, w)  y = Div(c, k) }"
    model, options = parsed(text, w=weights, k=divisor), {"passes": ["fold-affine"], "force": True}
    assert [remark.code for remark in rewriter.optimize(model, **options).report.remarks] == ["out-of-range"]
    assert rewriter.optimize(model, precision="tf32", **options).changed
