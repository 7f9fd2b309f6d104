"""Each activation gets one spelling, and what only resembles one stays."""

import oracle
import pytest
from building import needs_parser, parser_error
from idioms import form, in_half, is_left, model, tidied

import rewriter

_ERF = "d = Div(x, 1.41421356); e = Erf(d); g = Add(e, 1.0)"
ERF = {
    "TorchScript and Paddle": f"{_ERF}; m = Mul(x, g); y = Mul(m, 0.5)",
    "dynamo": f"{_ERF}; h = Mul(0.5, g); y = Mul(x, h)",
    "transformers": f"{_ERF}; h = Mul(x, 0.5); y = Mul(h, g)",
    "tf2onnx": "d = Mul(x, 0.70710678); e = Erf(d); g = Add(1.0, e); h = Mul(0.5, x); y = Mul(h, g)",
    "JAX": f"{_ERF}; m = Mul(x, g); y = Div(m, 2.0)",
    "six digits": "d = Div(x, 1.41421); e = Erf(d); g = Add(e, 1.0); m = Mul(x, g); y = Mul(m, 0.5)",
    "erfc": "m = Neg(x); d = Mul(m, 0.70710678); e = Erf(d); g = Sub(1.0, e); h = Mul(0.5, x); y = Mul(h, g)",
    "distribution": "d = Div(x, 1.41421356); e = Erf(d); h = Mul(e, 0.5); g = Add(h, 0.5); y = Mul(g, x)",
}
_GATE = "t = Tanh(u); g = Add(t, 1.0)"
_TANH = f"s = Add(x, c); u = Mul(0.79788456, s); {_GATE}"
TANH = {
    "transformers": f"p = Pow(x, 3.0); c = Mul(p, 0.044715); {_TANH}; h = Mul(x, 0.5); y = Mul(h, g)",
    "TorchScript": f"q = Mul(x, x); p = Mul(x, q); c = Mul(0.044715, p); {_TANH}; m = Mul(x, g); y = Mul(0.5, m)",
    "dynamo": f"p = Pow(x, 3.0); c = Mul(0.044715, p); {_TANH}; h = Mul(0.5, g); y = Mul(x, h)",
    "tf2onnx": f"q = Mul(0.044715, x); p = Mul(x, q); c = Mul(x, p); {_TANH}; h = Mul(0.5, g); y = Mul(x, h)",
    "factored": f"""k = Mul(x, 0.79788456); q = Mul(x, 0.044715); p = Mul(q, x); s = Add(p, 1.0); u = Mul(k, s)
        {_GATE}; h = Mul(x, 0.5); y = Mul(h, g)""",
    "multiplied out": f"""q = Mul(x, x); p = Mul(q, 0.035677408); s = Add(p, 0.79788456); u = Mul(x, s)
        {_GATE}; h = Mul(x, 0.5); y = Mul(h, g)""",
}
SILU = {
    "usual": "s = Sigmoid(x); y = Mul(x, s)",
    "Paddle": "m = Mul(x, 1.0); s = Sigmoid(m); y = Mul(x, s)",
    "quotient": "m = Neg(x); e = Exp(m); d = Add(1.0, e); y = Div(x, d)",
    "reciprocal": "m = Mul(x, -1.0); e = Exp(m); d = Add(e, 1.0); s = Reciprocal(d); y = Mul(s, x)",
}
_SIX = "s = Add(x, 3.0); c = Clip(s, 0.0, 6.0)"
HARD_SIGMOID = {
    "operator": "g = HardSigmoid<alpha=0.16666667>(x)",
    "relu6": f"{_SIX}; g = Div(c, 6.0)",
    "tf2onnx": f"{_SIX}; g = Mul(c, 0.16666667)",
    "Relu and Min": "s = Add(3.0, x); r = Relu(s); c = Min(r, 6.0); g = Div(c, 6.0)",
    "line": "m = Div(x, 6.0); s = Add(m, 0.5); c = Min(s, 1.0); g = Max(c, 0.0)",
}
HARD_SWISH = {
    **{name: f"{gate}; y = Mul(x, g)" for name, gate in HARD_SIGMOID.items()},
    "Paddle": f"{_SIX}; m = Mul(x, c); y = Div(m, 6.0)",
    "sixth first": f"{_SIX}; m = Div(x, 6.0); y = Mul(c, m)",
}
GELUS = [(ERF, name, "none") for name in ERF] + [(TANH, name, "tanh") for name in TANH]
each_gelu = pytest.mark.parametrize(("family", "name", "approximate"), GELUS, ids=[f"{a} {n}" for _, n, a in GELUS])


@each_gelu
def test_a_gelu_gets_the_first_spelling_of_its_family(family, name, approximate):
    assert form(tidied(model(family[name]), "unify-gelu")) == form(model(next(iter(family.values()))))


@each_gelu
def test_a_gelu_becomes_the_operator(family, name, approximate):
    [node] = tidied(model(family[name], opset=20), tensorrt_version="10.0").graph.node
    assert (node.op_type, oracle.attribute(node, "approximate")) == ("Gelu", approximate.encode())


@pytest.mark.parametrize(
    ("opset", "options", "is_fused"),
    [
        (20, {}, False),
        (20, {"tensorrt_version": "8.6"}, False),
        (19, {"tensorrt_version": "10.3"}, False),
        (20, {"target": "orin-dla"}, False),
        (20, {"target": "tensorrt-rtx"}, True),
    ],
)
def test_gelu_is_written_only_where_it_is_known_to_be_taken(opset, options, is_fused):
    assert ("Gelu" in oracle.counts(tidied(model(ERF["dynamo"], opset=opset), **options))) == is_fused


def test_spelled_out_tensors_keep_their_int8_scales():
    assert is_left(model(ERF["dynamo"]), "unify-gelu", precision="int8")


def test_a_model_that_has_the_operator_gets_it_throughout():
    before = model(f'{ERF["dynamo"]}; y2 = Gelu<approximate="tanh">(x)', opset=20)
    assert oracle.counts(tidied(before)) == {"Gelu": 2}


@pytest.mark.parametrize(("family", "approximate"), [(ERF, "none"), (TANH, "tanh")])
def test_the_repair_for_an_old_release_writes_the_same_spelling(family, approximate):
    before = model(f'y = Gelu<approximate="{approximate}">(x)', opset=20)
    after = tidied(before, "cleanup", "spell-out-operators", tensorrt_version="8.6")
    assert form(after) == form(model(next(iter(family.values()))))


@pytest.mark.parametrize("name", SILU)
def test_silu(name):
    assert form(tidied(model(SILU[name]), "unify-silu")) == form(model(SILU["usual"]))


def test_the_operator_swish_is_a_silu_unless_it_has_a_slope():
    after = oracle.forced(model("y = Swish(x)", opset=24), "unify-silu")
    assert form(after) == form(model(SILU["usual"]))
    assert is_left(model("y = Swish<alpha=1.702>(x)", opset=24), "cleanup")


@pytest.mark.parametrize("name", HARD_SWISH)
@pytest.mark.parametrize(("opset", "expected"), [(13, HARD_SWISH["operator"]), (14, "y = HardSwish(x)")])
def test_hard_swish(name, opset, expected):
    assert form(tidied(model(HARD_SWISH[name], opset=opset))) == form(model(expected))


@pytest.mark.parametrize(
    ("nodes", "opset", "slope"),
    [
        *((f"{gate}; y = Relu(g)", 17, 1 / 6) for gate in HARD_SIGMOID.values()),
        ("s = Add(x, 3.0); c = Clip<min=0.0, max=6.0>(s); g = Div(c, 6.0); y = Relu(g)", 10, 1 / 6),
        ("m = Mul(x, 0.2); s = Add(m, 0.5); g = Clip(s, 0.0, 1.0); y = Relu(g)", 17, 0.2),
    ],
)
def test_hard_sigmoid(nodes, opset, slope):
    gate, _ = tidied(model(nodes, opset=opset), "unify-hard-sigmoid").graph.node
    assert (gate.op_type, oracle.attribute(gate, "alpha")) == ("HardSigmoid", pytest.approx(slope))


def test_a_gate_that_is_divided_after_its_product():
    after = tidied(model(f"{_SIX}; t = Tanh(x); m = Mul(t, c); y = Div(m, 6.0)"))
    assert oracle.counts(after) == {"Tanh": 1, "HardSigmoid": 1, "Mul": 1}


def test_data_that_is_a_product_itself():
    after = tidied(model(f"x = Mul(z, 0.5); {ERF['dynamo']}", "float[n,8] z", 20), target="tensorrt-rtx")
    assert oracle.counts(after) == {"Mul": 1, "Gelu": 1}


@pytest.mark.parametrize("nodes", [ERF["tf2onnx"], TANH["factored"], TANH["dynamo"], HARD_SWISH["tf2onnx"]])
@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_constants_that_were_rounded_to_a_half_type(nodes, target, kind):
    before = model(in_half(nodes).replace("float16", kind), f"{kind}[n,4,5,6] x", 22)
    result = rewriter.optimize(before, passes=["cleanup"], target=target)
    assert result.report.to_dict()["verification"]["outcome"] == "equivalent"
    assert form(result.model) != form(before)


_QDQ = "q = QuantizeLinear(g, 0.02, int8{0}); k = DequantizeLinear(q, 0.02, int8{0})"
NEAR_MISSES = {
    "another slope": ERF["dynamo"].replace("1.41421356", "1.4142"),
    "another share": ERF["dynamo"].replace("0.5", "0.51"),
    "another cubic": TANH["dynamo"].replace("0.044715", "0.0447"),
    "a square": TANH["dynamo"].replace("3.0", "2.0"),
    "a gate for other data": f"{_ERF}; r = Relu(x); h = Mul(0.5, g); y = Mul(r, h)",
    "a shared gate": f"{ERF['dynamo']}; y2 = Relu(g)",
    "a shared product": f"{ERF['dynamo']}; y2 = Relu(h)",
    "a constant of more axes": ERF["dynamo"].replace("0.5", "float[1,1,1,1,1]{0.5}"),
    "a quantized gate": f"{_ERF}; {_QDQ}; h = Mul(0.5, k); y = Mul(x, h)",
    "a steeper SiLU": SILU["Paddle"].replace("1.0", "1.702"),
    "Keras's slope": "g = HardSigmoid(x); y = Mul(x, g)",
    "another offset": HARD_SWISH["Paddle"].replace("3.0", "2.0"),
    "another bound": HARD_SWISH["Paddle"].replace("0.0, 6.0", "0.0, 5.0"),
}
_ALL = ("unify-gelu", "unify-silu", "unify-hard-swish", "unify-hard-sigmoid")


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name):
    assert is_left(model(NEAR_MISSES[name], opset=20), *_ALL, target="tensorrt-rtx")


def test_integers_stay():
    assert is_left(model("s = Add(x, 3); c = Clip(s, 0, 6); m = Mul(x, c); y = Div(m, 6)", "int64[8] x"), *_ALL)


@pytest.mark.parametrize("nodes", [HARD_SWISH["Paddle"], "y = HardSwish(x)", TANH["dynamo"]])
def test_the_dla_keeps_its_own_spellings(nodes):
    nodes = f"x = Conv(z, float[4,4,1,1]); {nodes.replace('y =', 'o =')}; y = Conv(o, float[4,4,1,1])"
    report = rewriter.optimize(model(nodes, "float[1,4,8,8] z"), target="orin-dla").report.to_dict()
    assert report["dla"]["subgraphs"] == [2, 1]


@needs_parser
@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("nodes", [ERF["dynamo"], TANH["tf2onnx"], HARD_SWISH["Paddle"]])
def test_the_result_parses(nodes, opset):
    assert parser_error(tidied(model(nodes, opset=opset), target="tensorrt-rtx")) is None
