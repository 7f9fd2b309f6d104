"""Dead and doubled nodes, in every kind of scope, and what must survive them."""

import numpy as np
import onnx
import oracle
import pytest
from nets import Net
from onnx import helper
from onnx_text import parsed
from tidying import cleaned, feeds, ops

import rewriter

DATA = feeds((2, 4), (3, 4))
BOTH_WAYS = [{**feed, "c": np.array(way)} for feed in DATA for way in (False, True)]


def rows(nodes, **options):
    return parsed(f"(float[n,4] x) => (float[n,4] y) {{ {nodes} }}", **options)


def test_dead_nodes_and_unused_initializers_go_and_inputs_stay():
    text = "(float[n,4] x, float[4] z) => (float[n,4] y) { a = Add(z, w)  b = Exp(a)  y = Abs(x) }"
    after = cleaned(parsed(text, w=(4,), idle=(9,)), [{**feed, "z": np.ones(4, np.float32)} for feed in DATA])
    assert (ops(after), len(after.graph.initializer)) == (["Abs"], 0)


def test_an_unused_initializer_alone_goes():
    assert not cleaned(rows("y = Abs(x)", idle=(9,)), DATA).graph.initializer


def test_doubled_chains_merge():
    nodes = "a = Tanh(x)  b = Tanh(x)  c = Gather<axis=1>(a, i)  d = Gather<axis=1>(b, j)  y = Mul(c, d)"
    assert ops(cleaned(rows(nodes, i=[3, 2, 1, 0], j=[3, 2, 1, 0]), DATA)) == ["Gather", "Mul", "Tanh"]


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("a = LeakyRelu<alpha=0.1>(x)  b = LeakyRelu<alpha=0.2>(x)", {}),
        ("t = Tanh(x)  a = Sub(x, t)  b = Sub(t, x)", {}),
        ("a = Add(x, p)  b = Add(x, q)", {"p": 1e-10, "q": 2e-10}),
        ("a = Clip(x, p)  b = Clip(x, , p)", {"p": 0.5}),
        ("a = RandomNormalLike(x)  b = RandomNormalLike(x)", {}),
        ("a = Dropout(x, p, on)  b = Dropout(x, p, on)", {"p": 0.5, "on": True}),
        ("a = Noise_TRT(x)  b = Noise_TRT(x)  idle = Log_TRT(x)", {}),
    ],
)
def test_nodes_that_may_differ_stay_apart(nodes, constants):
    model = rows(f"{nodes}  y = Mul(a, b)", **constants)
    assert oracle.forced(model, "cleanup") == model


def test_each_reader_keeps_its_own_quantizers():
    net = Net()
    x = net.op("Relu", net.input(1, 4, 6, 6))
    model = net.model(net.op("Add", net.qdq(x), net.same(net.qdq(x), 4)))
    assert oracle.forced(model, "cleanup") == model


def test_two_outputs_that_are_equal_are_computed_once():
    model = parsed("(float[n,4] x) => (float[n,4] y, float[n,4] z) { y = Tanh(x)  z = Tanh(x) }")
    assert ops(cleaned(model, DATA)) == ["Identity", "Tanh"]


def test_branches_are_tidied_and_keep_what_they_read():
    then = "k = Constant<value_float=2.0>()  m = Neg(k)  i = Identity(b)  dead = Exp(i)  r = Mul(i, m)"
    branches = f"then_branch = g1 () => (float[n,4] r) {{ {then} }}, "
    branches += "else_branch = g2 () => (float[n,4] r) { i = Add(d, w)  r = Identity(i) }"
    nodes = f"a = Tanh(x)  b = Identity(a)  d = Tanh(x)  y = If<{branches}>(c)"
    after = cleaned(parsed(f"(float[n,4] x, bool c) => (float[n,4] y) {{ {nodes} }}", w=(4,)), BOTH_WAYS)
    assert ops(after) == ["Add", "Identity", "Identity", "If", "Mul", "Tanh"]
    assert sorted(oracle.stored(after)) == ["m", "w"]


def test_large_weights_are_not_copied_into_a_subgraph():
    branch = "() => (float[n,128] r) { t = Transpose(w)  r = MatMul(x, t) }"
    nodes = f"y = If<then_branch = g1 {branch}, else_branch = g2 {branch}>(c)"
    model = parsed(f"(float[n,128] x, bool c) => (float[n,128] y) {{ {nodes} }}", w=(128, 128))
    assert oracle.forced(model, "cleanup") == model


def test_a_loop_keeps_the_nodes_that_hand_on_its_values():
    body = """body = step (int64 i, bool go, float[n,4] v) => (bool on, float[n,4] w, float[n,4] each) {
        on = Identity(go)  a = Cast<to=1>(v)  b = Tanh(a)  w = Identity(b)  each = Identity(v) }"""
    text = f"(float[n,4] x) => (float[n,4] y, float[3,n,4] z) {{ y, z = Loop<{body}>(count, yes, x) }}"
    assert ops(cleaned(parsed(text, count=3, yes=True), DATA)) == ["Identity", "Identity", "Loop", "Tanh"]


def test_a_function_keeps_its_constants_as_nodes_and_serves_every_caller():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[n,4] x, float[2,6] z) => (float[n,4] y, float[2,6] u) {
            y = local.F<slope=0.1>(x)  u = local.F<slope=0.3>(z)
        }
        <domain: "local", opset_import: ["" : 17]>
        F<slope>(v) => (r) {
            k = Constant<value_float=2.0>()  m = Neg(k)  i = Identity(v)  a = Mul(i, m)
            s = Shape<start=1>(a)  f = Cast<to=1>(s)  b = Div(a, f)  r = LeakyRelu<alpha: float = @slope>(b)
        }""")
    after = cleaned(model, [{**feed, "z": np.ones((2, 6), np.float32)} for feed in DATA])
    left = [node.op_type for node in after.functions[0].node]
    assert left == ["Constant", "Mul", "Shape", "Cast", "Div", "LeakyRelu"]


def test_a_branch_that_was_tidied_can_be_inlined_and_verified():
    inner = "then_branch = g3 () => (float[n,4] p) { s = Shape<start=1>(t)  f = Cast<to=1>(s)  p = Mul(x, f) }, "
    inner += "else_branch = g4 () => (float[n,4] q) { q = Neg(x) }"
    outer = f"then_branch = g1 () => (float[n,4] r) {{ t = Exp(x)  r = If<{inner}>(yes) }}, "
    outer += "else_branch = g2 () => (float[n,4] e) { e = Abs(x) }"
    model = parsed(f"(float[n,4] x, bool c) => (float[n,4] y) {{ y = If<{outer}>(c) }}", yes=True)
    assert ops(cleaned(model, BOTH_WAYS, ["cleanup", "inline-if"])) == ["Abs", "If", "Mul"]


def test_a_model_with_a_plugin_is_tidied_around_it():
    model = rows("a = Identity(x)  p = Gate_TRT(a)  b = Identity(p)  c = Tanh(b)  d = Tanh(p)  y = Add(c, d)")
    assert ops(rewriter.optimize(model, passes=["cleanup"]).model) == ["Add", "Gate_TRT", "Tanh"]


def test_metadata_and_names_survive_and_new_names_collide_with_none():
    nodes = "s = Shape<end=1>(x)  t = Concat<axis=0>(s, k)  a = Reshape(x, t)  b = Mul(a, taken)  y = Identity(b)"
    model = parsed(f"(float[n,4] x) => (float[n,2,2] y) {{ {nodes} }}", k=[2, 2], taken=3.0, ir=10)
    model.graph.initializer[-1].name = model.graph.node[3].input[1] = "a/fold-shapes"
    model.producer_name, model.doc_string = "exporter", "about it"
    helper.set_model_props(model, {"labels": "a,b"})
    scale = model.graph.node[3]
    scale.name, scale.doc_string = "scale", "a layer"
    scale.metadata_props.add(key="module", value="head")
    after = cleaned(model, DATA)
    kept = after.graph.node[-1]
    assert (after.producer_name, after.doc_string, after.metadata_props) == (
        "exporter",
        "about it",
        model.metadata_props,
    )
    assert (kept.name, kept.doc_string, kept.metadata_props) == ("scale", "a layer", scale.metadata_props)
    assert ops(after) == ["Mul", "Reshape"]
