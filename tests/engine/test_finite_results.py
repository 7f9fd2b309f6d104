"""For a finite input, an output that was finite stays finite: no new zero weight meets an Inf or a NaN."""

import numpy as np
import oracle
import pytest
from onnx_text import noise, parsed

import rewriter
from rewriter.graph.finiteness import range_of
from rewriter.graph.load import load
from rewriter.pass_api import Candidate, Pass

CAUSAL = np.triu(np.full((8, 8), -np.inf), 1)
CONSTANTS = {
    "zero": 0.0, "one": 1.0, "two": 2.0, "eps": 1e-10, "floor": -80.0, "ninf": -np.inf, "huge": -1e9, "root": -0.5,
    "signs": [1.0, -2.0] * 4, "holes": [1.0, 0.0] * 4, "mel": abs(noise(8, 8)), "mixed": noise(8, 8), "causal": CAUSAL,
    "future": np.isinf(CAUSAL), "blind": np.triu(np.full((8, 8), -np.inf)), "last": [-1], "pads": [0, 0, 0, 1] * 2,
}  # fmt: skip
NORM = "m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)"
SCORES = "c = Greater(x, one)  s = Where(c, {}, x)  y = Softmax<axis=-1>(s)"
FINITE = {
    "log of a square and epsilon": "p = Mul(x, x)  e = Add(p, eps)  y = Log(e)",
    "log of a clipped value": "c = Clip(x, eps)  y = Log(c)",
    "log of a mel spectrum": "p = Pow(x, two)  m = MatMul(p, mel)  e = Add(m, eps)  y = Log(e)",
    "log with a floor": "p = Abs(x)  l = Log(p)  y = Max(l, floor)",
    "log of one plus a ramp": "r = Relu(x)  e = Add(one, r)  y = Log(e)",
    "log where positive": "c = Greater(x, zero)  l = Log(x)  y = Where(c, l, zero)",
    "division by a constant": "y = Div(x, signs)",
    "division unless zero": "d = Tanh(x)  q = Div(x, d)  c = Equal(d, zero)  y = Where(c, zero, q)",
    "division by a replaced zero": "c = Equal(x, zero)  d = Where(c, one, x)  y = Div(one, d)",
    "division where large": "a = Abs(x)  c = Less(a, eps)  n = Not(c)  q = Div(one, x)  y = Where(n, q, zero)",
    "division by a clipped norm": "n = ReduceL2<axes=[1]>(x)  d = Max(n, eps)  y = Div(x, d)",
    "division by a size": "s = Size(x)  n = Cast<to=1>(s)  y = Div(x, n)",
    "layer norm": f"{NORM}  e = Add(v, eps)  s = Sqrt(e)  y = Div(d, s)",
    "layer norm by a power": f"{NORM}  e = Add(v, eps)  s = Pow(e, root)  y = Mul(d, s)",
    "variance from two means": """m = ReduceMean<axes=[1]>(x)  n = Mul(m, m)  p = Mul(x, x)  q = ReduceMean<axes=[1]>(p)
        v = Sub(q, n)  e = Add(v, eps)  s = Sqrt(e)  y = Div(x, s)""",
    "spelled-out softmax": """m = ReduceMax<axes=[-1]>(x)  d = Sub(x, m)  e = Exp(d)  s = ReduceSum(e, last)
        y = Div(e, s)""",
    "spelled-out sigmoid": "n = Neg(x)  e = Exp(n)  d = Add(e, one)  y = Reciprocal(d)",
    "spelled-out elu": "c = Greater(x, zero)  e = Exp(x)  d = Sub(e, one)  y = Where(c, x, d)",
    "softmax under a causal mask": "s = Add(x, causal)  y = Softmax<axis=-1>(s)",
    "softmax of filled scores": "s = Where(future, ninf, x)  y = Softmax<axis=-1>(s)",
    "softmax under a finite mask": SCORES.format("huge"),
    "softmax whose NaN is replaced": f"{SCORES.format('ninf')[:-23]} p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p)",
}
NOT_FINITE = {
    "log of a square": "p = Mul(x, x)  y = Log(p)",
    "log of a sum that can be negative": "e = Add(x, eps)  y = Log(e)",
    "log of a sigmoid": "s = Sigmoid(x)  y = Log(s)",
    "log of mixed powers": "p = Mul(x, x)  m = MatMul(p, mixed)  e = Add(m, eps)  y = Log(e)",
    "log of padding": "p = Mul(x, x)  e = Add(p, eps)  z = Pad(e, pads)  y = Log(z)",
    "log under the wrong guard": "c = Less(x, zero)  l = Log(x)  y = Where(c, l, zero)",
    "root": "y = Sqrt(x)",
    "exponential": "y = Exp(x)",
    "division": "d = Tanh(x)  y = Div(x, d)",
    "division by a constant with zeros": "y = Div(x, holes)",
    "division guarded by another tensor": "d = Cos(x)  q = Div(x, d)  c = Equal(x, zero)  y = Where(c, zero, q)",
    "norm without epsilon": f"{NORM}  s = Sqrt(v)  y = Div(d, s)",
    "negative power": "a = Abs(x)  y = Pow(a, root)",
    "inverse tanh": "t = Tanh(x)  y = Atanh(t)",
    "mask": "c = Greater(x, one)  y = Where(c, ninf, x)",
    "mask beyond FP16": "c = Greater(x, one)  y = Where(c, huge, x)",
    "added mask": "y = Add(x, causal)",
    "padding with a mask": "y = Pad(x, pads, ninf)",
    "softmax of a row that can be masked": SCORES.format("ninf"),
    "softmax of a row that is masked": "s = Add(x, blind)  y = Softmax<axis=-1>(s)",
    "layers after a log": "a = Abs(x)  l = Log(a)  m = MatMul(l, mixed)  y = Relu(m)",
    "log in a branch": """m = ReduceMax<keepdims=0>(x)  c = Greater(m, one)
        y = If(c) <then_branch = a () => (t) { t = Log(x) }, else_branch = b () => (e) { e = Neg(x) }>""",
    "log in a loop": "y = Loop(last, , x) <body = b (i, go, v) => (on, w) { on = Identity(go)  w = Log(v) }>",
}


def ending_in(body):
    return parsed(f"(float[1,8,8,8] x) => (float[1,8,8,n] y) {{ {body} }}", **CONSTANTS)


@pytest.mark.parametrize("name", FINITE)
def test_guarded_values_are_finite(name):
    model = ending_in(FINITE[name])
    assert range_of(load(model).graph, "y").is_finite
    feeds = [{"x": (noise(1, 8, 8, 8) * size).astype(np.float32)} for size in (0, 1, 1000)]
    assert all(np.isfinite(y).all() for [y] in oracle.run(model, feeds))


@pytest.mark.parametrize("name", NOT_FINITE)
def test_poles_and_masks_are_not_and_their_cause_is_known(name):
    found = range_of(load(ending_in(NOT_FINITE[name])).graph, "y")
    assert not found.is_finite and found.cause


def shuffle_unit(head):
    return parsed(
        f"""(float[32,128,32,32] x) => (float[32,128,32,32] y) {{ {head}  a, b = Split<axis=1>(l)  c = Conv(b, w)
        r = Relu(c)  j = Concat<axis=1>(a, r)  f = Reshape(j, five)  t = Transpose<perm=[0,2,1,3,4]>(f)
        y = Reshape(t, four) }}""",
        w=(64, 64, 1, 1), five=[32, 2, 64, 32, 32], four=[32, 128, 32, 32], eps=1e-6,
    )  # fmt: skip


def causal_layer(head, is_padded_apart=False):
    layer = "z = Pad(l, pads)  y = Conv<dilations=[1,2]>(z, w)"
    if not is_padded_apart:
        layer = "y = Conv<dilations=[1,2], pads=[0,4,0,0]>(l, w)"
    text = f"(float[1,16,1,64] x) => (float[1,16,1,64] y) {{ {head}  {layer} }}"
    return parsed(text, w=(16, 16, 1, 3), pads=[0, 0, 0, 4, 0, 0, 0, 0], eps=1e-6)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("make", "target"),
    [
        (shuffle_unit, "tensorrt"),
        (shuffle_unit, "orin-dla"),
        (causal_layer, "orin-dla"),
        (lambda head: causal_layer(head, True), "orin-dla"),
    ],
)
def test_one_silent_sample_spoils_no_more_than_it_did(make, target, force):
    model = make("p = Mul(x, x)  l = Log(p)")
    result = rewriter.optimize(model, target=target, force=force, verify=False)
    x = noise(*load(model).graph.info("x").static).astype(np.float32)
    x[0, 0, 0, 20] = 0
    [[before]], [[after]] = (oracle.run(each, [{"x": x}]) for each in (model, result.model))
    assert not np.isfinite(before).all() and np.isfinite(after[np.isfinite(before)]).all()
    assert any(each.code == "not-finite" and "Log 'l'" in each.message for each in result.report.remarks)


def test_with_an_epsilon_the_rewrite_stays():
    report = rewriter.optimize(shuffle_unit("p = Mul(x, x)  e = Add(p, eps)  l = Log(e)"), verify=False).report
    assert [step["pass"] for step in report.to_dict()["rewrites"]] == ["absorb-shuffles"]


def test_pruned_weights_that_are_only_moved_are_no_new_zeros():
    weights = noise(8, 8, 3) * (noise(8, 8, 3, seed=2) > 0)
    model = parsed("(float[1,8,32] x) => (float[1,8,30] y) { l = Log(x)  y = Conv(l, w) }", w=weights)
    assert oracle.weight_shapes(oracle.forced(model, "conv1d-to-conv2d")) == [(8, 8, 3, 1)]


@pytest.mark.parametrize(("op", "guards"), [("Sqrt", 1), ("Tanh", 0)])
def test_a_spelled_out_quantizer_stops_a_nan_as_the_real_one_does(op, guards):
    text = f"(float[n] x) => (float[n] y) {{ r = {op}(x) q = QuantizeLinear(r, s, z) y = DequantizeLinear(q, s, z) }}"
    model = parsed(text, s=0.02, z=np.uint8(100))
    after = rewriter.optimize(model).model
    assert (oracle.counts(after)["Round"], oracle.counts(after)["Where"]) == (1, guards)
    oracle.assert_equivalent(model, after, [{"x": noise(64).astype(np.float32)}])


@pytest.mark.parametrize(("bounds", "codes"), [(", two", {"not-finite"}), ("floor, two", {"forced"})])
@pytest.mark.parametrize("source", ["m = Add(x, causal)", "m = Log(x)"], ids=["Inf", "Inf or NaN"])
def test_a_clip_with_an_open_end_stays_where_it_stops_an_inf(source, bounds, codes):
    model = ending_in(f"{source}  y = Clip(m, {bounds})")
    _, outcome = oracle.rewrite(model, "lower-activations", target="orin-dla")
    assert {remark.code for remark in outcome.remarks} == codes


class MaskByProduct(Pass):
    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "Where":

                def build(edit, node=node):
                    edit.replace(node.outputs[0], edit.op("Mul", node.inputs[1], edit.op("Cast", node.inputs[0], to=1)))

                yield Candidate([node], build, "multiply by the mask")


@pytest.mark.parametrize(("op", "codes"), [("Log", ["not-finite"]), ("Tanh", ["forced"])])
def test_an_outside_pass_is_held_to_it_too(op, codes):
    model = ending_in(f"a = Abs(x)  l = {op}(a)  c = Greater(x, one)  y = Where(c, l, zero)")
    result = rewriter.optimize(model, passes=[MaskByProduct()], force=True, verify=False)
    assert [remark.code for remark in result.report.remarks] == codes


@pytest.mark.parametrize("head", ["p = Mul(x, x)  l = Log(p)", "l = Reciprocal(x)"])
def test_the_verifier_sees_zero_weights_spread_what_silence_makes(head):
    text = "(float[1,4,200] x) => (float[1,4,196] y) {{ {}  y = Conv<dilations=[{}]>(l, w) }}"
    taps, filled = noise(4, 4, 3), np.zeros((4, 4, 5))
    filled[:, :, ::2] = taps
    assert rewriter.verify(parsed(text.format(head, 2), w=taps), parsed(text.format(head, 1), w=filled)).outcome == (
        "different"
    )
    assert rewriter.verify(parsed(text.format("l = Abs(x)", 2), w=taps), parsed(text.format("l = Abs(x)", 1), w=filled))
