"""Constants are folded without growing the file, and computed shapes without fixing a dynamic size."""

import numpy as np
import onnx
import oracle
import pytest
from nets import BF16, FP16, Net
from onnx import TensorProto, helper
from onnx_text import noise, parsed
from tidying import cleaned, feeds, ops

import rewriter

ROWS = feeds((2, 128))
SIZES = "s = Shape(x)  n = Gather(s, i0)  t = Gather(s, i1)"


def product(nodes, **constants):
    return parsed(f"(float[2,128] x) => (float[2,128] y) {{ {nodes} }}", **constants)


def test_computed_weights_are_stored_under_their_own_name():
    model = product("t = Transpose(v)  w = Mul(t, g)  y = MatMul(x, w)", v=(128, 128), g=(128,))
    after = cleaned(model, ROWS)
    assert (ops(after), list(oracle.stored(after))) == (["MatMul"], ["w"])


def test_constant_nodes_become_initializers_but_for_an_output():
    nodes = "c = Constant<value_float=2.5>()  y = Mul(x, c)  z = Constant<value_ints=[1,2]>()  w = Neg(z)"
    model = parsed(f"(float[4] x) => (float[4] y, int64[2] z, int64[2] w) {{ {nodes} }}")
    after = cleaned(model, feeds((4,)))
    assert ops(after) == ["Constant", "Identity", "Mul"]
    assert "c" in [tensor.name for tensor in after.graph.initializer]


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("w = Expand(v, s)  y = MatMul(x, w)", {"v": (128,), "s": [128, 128]}),
        ("w = Tile(v, s)  y = MatMul(x, w)", {"v": (1, 128), "s": [128, 1]}),
        ("w = ConstantOfShape<value=float[1]{0.5}>(s)  y = MatMul(x, w)", {"s": [128, 128]}),
        ("w = Mul(u, v)  y = MatMul(x, w)", {"u": (128, 1), "v": (128,)}),
        ("w = Cast<to=1>(v)  y = MatMul(x, w)", {"v": noise(128, 128).astype(np.float16)}),
        ("w = Transpose(v)  h = MatMul(x, v)  y = MatMul(h, w)", {"v": (128, 128)}),
        ("w = Transpose(v)  u = Neg(v)  h = MatMul(x, u)  y = MatMul(h, w)", {"v": (128, 128)}),
    ],
    ids=["Expand", "Tile", "ConstantOfShape", "broadcast", "wider", "tied", "two-forms"],
)
def test_no_fold_grows_the_file(nodes, constants):
    model = product(nodes, **constants)
    assert oracle.forced(model, "cleanup") == model


def test_shared_weights_behind_an_identity_are_stored_once():
    after = cleaned(product("w = Identity(v)  h = MatMul(x, v)  y = MatMul(h, w)", v=(128, 128)), ROWS)
    assert (ops(after), list(oracle.stored(after))) == (["MatMul", "MatMul"], ["v"])


def test_a_small_result_of_a_large_constant_is_stored():
    nodes = "w = Expand(v, s)  b = ReduceMax<axes=[0]>(w)  y = Add(x, b)"
    assert ops(cleaned(product(nodes, v=(128,), s=[256, 128]), ROWS)) == ["Add"]


def test_a_long_chain_of_constants_is_folded():
    chain = " ".join(f"c{i + 1} = Neg(c{i})" for i in range(700))
    assert ops(cleaned(product(f"{chain}  y = Add(x, c700)", c0=(128,)), ROWS)) == ["Add"]


@pytest.mark.parametrize("stored", [True, False])
def test_nothing_is_folded_through_quantizers(stored):
    net = Net()
    weights = net.op("Transpose", net.quantized_weight((4, 4), axis=0, stored=stored))
    model = net.model(net.op("MatMul", net.qdq(net.input(2, 4)), weights))
    assert oracle.forced(model, "cleanup") == model


def test_an_initializer_that_is_also_an_input_is_neither_folded_nor_dropped():
    text = "(float[4] x, float[4] v, float[4] one, float[4] idle) => (float[4] y) { w = Neg(v)  a = Mul(x, one)"
    model = parsed(text + "  y = Add(a, w) }", v=(4,), one=np.ones(4), idle=(4,))
    assert oracle.forced(model, "cleanup") == model


def test_under_ir_version_3_constants_stay_nodes():
    nodes = "c = Constant<value=float[1]{2}>()  d = Neg(c)  y = Mul(x, d)"
    after = cleaned(parsed(f"(float[4] x) => (float[4] y) {{ {nodes} }}", opset=9, ir=3), feeds((4,)))
    assert (ops(after), len(after.graph.initializer)) == (["Constant", "Mul"], 0)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_folded_constant_keeps_its_type(dtype):
    net = Net(22, dtype, "subgraph")
    after = oracle.checked(net, net.conv(net.input(1, 3, 5, 5), 4), "cleanup")
    assert ops(after) == ["Conv"]
    assert {tensor.data_type for tensor in after.graph.initializer} == {dtype}


def test_integer_division_rounds_toward_zero():
    model = parsed(
        "(float[2] x) => (float[2] y) { q = Div(a, b)  c = Cast<to=1>(q)  y = Mul(x, c) }", a=[-7, 7], b=[2, 2]
    )
    assert oracle.stored(cleaned(model, feeds((2,))))["c"].tolist() == [-3, 3]


def test_random_numbers_are_not_folded():
    model = parsed("(float[4] x) => (float[4] y) { r = RandomNormalLike(c)  y = Add(x, r) }", c=(4,))
    assert oracle.forced(model, "cleanup") == model


def reshaped(parts, result, nodes="", attributes="", **constants):
    shape = f"shape = Concat<axis=0>({parts})  y = Reshape{attributes}(x, shape)"
    text = f"(float[n,t,6] x) => (float[{result}] y) {{ {SIZES}  {nodes}  {shape} }}"
    return parsed(text, i0=[0], i1=[1], **constants)


@pytest.mark.parametrize("attributes", ["", "<allowzero=1>"])
@pytest.mark.parametrize(
    ("parts", "result", "nodes", "constants", "shape"),
    [
        ("n, t, c", "n,t,2,3", "", {"c": [2, 3]}, [0, 0, 2, 3]),
        ("m, c", "m,6", "m = Mul(n, t)", {"c": [6]}, [-1, 6]),
        ("c, m", "3,m", "k = Mul(n, t)  m = Add(k, k)", {"c": [3]}, [3, -1]),
        ("n, c", "n,m,3", "", {"c": [-1, 3]}, [0, -1, 3]),
        ("m, c", "m,6", "k = Mul(n, t)  m = Abs(k)", {"c": [6]}, [-1, 6]),
    ],
)
def test_a_computed_shape_becomes_a_constant(parts, result, nodes, constants, shape, attributes):
    data = feeds((2, 5, 6), (1, 3, 6), (4, 4, 6))
    after = cleaned(reshaped(parts, result, nodes, attributes, **constants), data)
    assert ops(after) == ["Reshape"]
    assert [value.tolist() for value in oracle.stored(after).values()] == [shape]
    assert not oracle.attribute(after.graph.node[0], "allowzero")


@pytest.mark.parametrize("attributes", ["", "<allowzero=1>"])
def test_a_constant_shape_serves_empty_tensors(attributes):
    cleaned(reshaped("n, t, c", "n,t,2,3", "", attributes, c=[2, 3]), feeds((0, 5, 6), (2, 0, 6)))
    cleaned(reshaped("m, c", "m,6", "m = Mul(n, t)", attributes, c=[6]), feeds((0, 5, 6)))


@pytest.mark.parametrize(
    ("parts", "result", "nodes"),
    [("t, n, c", "t,n,6", ""), ("n, m", "n,m", "m = Mul(t, c)")],
    ids=["two-sizes-move", "no-quotient-if-empty"],
)
def test_a_shape_that_no_constant_says_stays_computed(parts, result, nodes):
    model = reshaped(parts, result, nodes, "<allowzero=1>", c=[6])
    assert cleaned(model, feeds((2, 5, 6), (0, 3, 6))) == model


def test_only_the_static_sizes_are_folded_whatever_the_sample():
    nodes = f"{SIZES}  a = Cast<to=1>(n)  b = Cast<to=1>(t)  c = Mul(x, a)  y = Mul(c, b)"
    model = parsed(f"(float[n,6] x) => (float[n,6] y) {{ {nodes} }}", i0=[0], i1=[1])
    after = rewriter.optimize(model, passes=["cleanup"], shapes={"x": (2, 6)}).model
    assert ops(after) == ["Cast", "Gather", "Mul", "Mul", "Shape"]
    oracle.assert_equivalent(model, after, feeds((2, 6), (5, 6)))


def test_a_stale_declaration_fixes_no_size():
    nodes = "a = Tanh(x)  p = Gate_TRT(a)  s = Shape(a)  t = Shape(p)  y = Concat<axis=0>(s, t)"
    model = parsed(f"(float[n,6] x) => (int64[4] y) {{ {nodes} }}")
    model.graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 6]) for name in "ap")
    assert oracle.forced(model, "cleanup") == model


def test_a_value_that_grows_in_a_loop_keeps_its_dynamic_size():
    body = """body = grow (int64 i, bool go, float[1] v) => (bool on, float[k] w) {
        on = Identity(go)  s = Shape(v)  f = Cast<to=1>(s)  w = Concat<axis=0>(v, f) }"""
    model = parsed(f"(float[1] x) => (float[k] y) {{ y = Loop<{body}>(count, yes, x) }}", count=3, yes=True)
    assert "Shape" in ops(oracle.forced(model, "cleanup"))


def test_external_weights_stay_external_and_none_is_orphaned(tmp_path):
    model = product("w = Transpose(v)  h = MatMul(x, w)  y = MatMul(h, u)", v=(128, 128), u=(128, 128), idle=(128, 128))
    expected = oracle.run(model, ROWS)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "out").mkdir()
    [data] = rewriter.optimize(tmp_path / "m.onnx", passes=["cleanup"]).save(tmp_path / "out" / "m.onnx")
    after = onnx.load(tmp_path / "out" / "m.onnx")
    assert sorted(oracle.stored(after)) == ["u", "w"]
    assert data.stat().st_size < 2.5 * 128 * 128 * 4
    assert oracle.difference(expected[0], oracle.run(after, ROWS)[0]) < 1e-6


def test_the_sizes_of_pytorchs_expand_are_known_not_to_be_minus_one():
    model = parsed(
        """(float[n,1,6] x) => (float[n,4,6] y) { s = Shape<end=1>(x)  c = Concat<axis=0>(s, rest)  q = Equal(c, minus)
        w = Where(q, ones, c)  e = Expand(x, w)  t = Shape(e)  r = Reshape(e, t)  y = Abs(r) }""",
        rest=[4, 6], minus=[-1] * 3, ones=[1] * 3,
    )  # fmt: skip
    assert ops(cleaned(model, feeds((2, 1, 6), (5, 1, 6), (0, 1, 6)))) == ["Abs", "Concat", "Expand", "Shape"]


@pytest.mark.parametrize(("offset", "other"), [(0, 0), (0, 3), (-4, -1)])
def test_a_comparison_that_some_size_meets_stays(offset, other):
    model = parsed(
        "(float[n] x) => (float[1] y) { s = Shape(x)  a = Add(s, offset)  q = Equal(a, other)  y = Cast<to=1>(q) }",
        offset=[offset], other=[other],
    )  # fmt: skip
    assert "Equal" in ops(cleaned(model, feeds((0,), (3,), (7,))))


def _loop(declared, body, given="x"):
    """Its body carries u and v, and gives the size of u as its last result."""
    return parsed(
        f"""(float[n] x) => (float[?,1] y) {{ p, q, y = Loop(turns, go, {given}, {given}) <body = b
        (int64 i, bool c, float[{declared}] u, float[{declared}] v) => (bool d, float[?] u2, float[?] v2, float[1] f)
        {{ d = Identity(c)  s = Shape(u)  t = Shape(x)  e = Sub(s, {"t" if declared == "n" else "zero"})
        f = Cast<to=1>(e)  {body} }}> }}""",
        turns=4, go=True, zero=[0], four=(4,),
    )  # fmt: skip


@pytest.mark.parametrize(
    "model",
    [
        _loop("4", "u2 = Neg(u)  v2 = Neg(v)"),
        _loop("4", "u2 = Concat<axis=0>(u, x)  v2 = Neg(v)", given="four"),
        _loop("4", "u2 = Neg(v)  v2 = Concat<axis=0>(v, four)", given="four"),
        _loop("n", "u2 = Concat<axis=0>(u, x)  v2 = Neg(v)"),
        parsed(
            """(float[n] x) => (float[?,1] y) { r = Unsqueeze(x, zero)  y = Scan(r) <num_scan_inputs = 1,
            body = b (float[4] u) => (float[1] f) { s = Shape(u)  f = Cast<to=1>(s) }> }""",
            zero=[0],
        ),
    ],
    ids=["made-dynamic", "grows", "takes-what-grows", "named", "scan"],
)
def test_a_stale_size_that_a_body_declares_is_not_folded(model):
    after, data = rewriter.optimize(model, verify=False).model, feeds((4,), (3,))
    np.testing.assert_equal(oracle.run(after, data), oracle.run(model, data))
