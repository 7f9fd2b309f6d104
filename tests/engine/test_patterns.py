"""The matcher for local rules."""

import pytest
from idioms import model

import rewriter
from rewriter.graph.load import load
from rewriter.graph.sampling import assume
from rewriter.pass_api import Graph, OneOf, Op, Product, Refused, Rule
from rewriter.pass_api.internal import matches_at


def _graph(nodes, inputs):
    loaded = load(model(nodes, inputs))
    assume(loaded, None)
    return Graph(loaded.graph)


def _matches(pattern, nodes, inputs="float[2,4] x, float[2,4] z"):
    return list(matches_at(_graph(nodes, inputs), pattern, "y"))


def test_a_match_names_its_tensors_and_lists_its_nodes_from_the_outermost():
    [match] = _matches(Op("Sub", Op("Relu", "data", name="inner"), "other"), "r = Relu(x); y = Sub(r, z)")
    assert (match["data"], match["inner"], match["other"]) == ("x", "r", "z")
    assert [node.op for node in match.nodes] == ["Sub", "Relu"]
    assert match.node("inner").op == "Relu" and "missing" not in match


@pytest.mark.parametrize(("op", "is_found"), [("Add", True), ("Mul", True), ("Sub", False)])
def test_only_commutative_operators_match_in_either_order(op, is_found):
    assert bool(_matches(Op(op, Op("Relu"), "other"), f"r = Relu(x); y = {op}(z, r)")) == is_found


def test_a_name_stands_for_one_tensor():
    pattern = Op("Mul", "a", Op("Sigmoid", "a"))
    assert _matches(pattern, "s = Sigmoid(x); y = Mul(s, x)")
    assert not _matches(pattern, "s = Sigmoid(z); y = Mul(s, x)")


@pytest.mark.parametrize("reader", ["y2 = Tanh(r)", "y2 = Identity(r)"])
def test_an_inner_tensor_may_be_read_elsewhere_only_if_it_is_shared(reader):
    nodes = f"r = Relu(x); y = Neg(r); {reader}"
    assert not _matches(Op("Neg", Op("Relu")), nodes)
    assert _matches(Op("Neg", Op("Relu", shared=True)), nodes)


@pytest.mark.parametrize(
    ("constant", "is_found"), [("0.1", True), ("float[1,1]{0.1}", True), ("0.1001", False), ("float[4]{0.1}", False)]
)
def test_a_number(constant, is_found):
    assert bool(_matches(Op("Add", "a", 0.1), f"y = Add(x, {constant})")) == is_found


def test_choices_and_conditions():
    steep = Op("LeakyRelu", name="steep", when=lambda graph, node: node.attribute("alpha") > 0.5)
    pattern = OneOf(steep, Op(("Relu", "LeakyRelu")))
    assert "steep" in _matches(pattern, "y = LeakyRelu<alpha=0.9>(x)")[0]
    assert "steep" not in _matches(pattern, "y = LeakyRelu<alpha=0.1>(x)")[0]
    assert not _matches(pattern, "y = Tanh(x)")


@pytest.mark.parametrize(
    ("nodes", "is_found"),
    [
        ("a = Mul(x, x); b = Mul(a, t); y = Mul(b, -0.5)", True),
        ("a = Mul(t, x); b = Div(x, -2.0); y = Mul(a, b)", True),
        ("a = Pow(x, 2.0); b = Neg(t); c = Mul(0.5, b); y = Mul(c, a)", True),
        ("a = Mul(x, x); b = Mul(a, t); y = Mul(b, 0.5)", False),
        ("a = Mul(x, z); b = Mul(a, t); y = Mul(b, -0.5)", False),
        ("a = Pow(x, 3.0); b = Mul(a, t); y = Mul(b, -0.5)", False),
        ("a = Mul(x, x); b = Div(a, t); y = Mul(b, -0.5)", False),
        ("a = Mul(x, x); b = Mul(a, t); y = Div(b, 0.0)", False),
        ("a = Mul(x, x); b = Mul(a, t); y = Mul(b, -0.5); y2 = Relu(a)", False),
    ],
)
def test_a_product_in_any_grouping(nodes, is_found):
    assert bool(_matches(Product("a", "a", Op("Tanh"), times=-0.5), f"t = Tanh(z); {nodes}")) == is_found


def test_a_division_of_integers_is_no_product():
    assert not _matches(Product("a", times=0.5), "y = Div(x, 2)", "int64[4] x")


class _DropDoubleNeg(Rule):
    summary = "Drop two Negs"
    pattern = Op("Neg", Op("Neg", "x"))

    def applies(self, graph, match, context):
        if match["x"] == "z":
            raise Refused("not-this-one", "it reads z")
        return True

    def rewrite(self, edit, match):
        return edit.op("Identity", match["x"])


def test_a_rule_finds_each_choice_from_its_rarest_operator():
    class Found(_DropDoubleNeg):
        pattern = OneOf(Op("Neg", Op("Neg", Op("Erf", "x"))), Product(Op("Tanh", "x"), times=2))

    nodes = "a = Erf(x); b = Neg(a); y1 = Neg(b); c = Neg(x); y2 = Neg(c); d = Tanh(x); e = Neg(d); y3 = Div(e, -0.5)"
    offered = Found().propose(_graph(nodes, "float[4] x"), None)
    assert [each.nodes[0].outputs[0] for each in offered] == ["y1", "y3"]


def test_a_rule_rewrites_and_refuses():
    before = model("a = Neg(x); b = Neg(a); c = Neg(z); d = Neg(c); y = Add(b, d)", "float[4] x, float[4] z")
    result = rewriter.optimize(before, passes=[_DropDoubleNeg()], force=True)
    assert [node.op_type for node in result.model.graph.node] == ["Neg", "Neg", "Add"]
    assert [(each.kind, each.code) for each in result.report.remarks] == [
        ("applied", "forced"),
        ("refused", "not-this-one"),
    ]
