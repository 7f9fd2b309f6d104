"""The FP16 file is valid, has few casts and builds, whatever the model is made of."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest
from building import needs_parser
from half_models import all_nodes, build_errors, casts, converted, in_half, true_error
from onnx import TensorProto, helper
from onnx_text import noise, parsed

import rewriter
from rewriter.convert.fp16 import to_fp16

X = noise(1, 8, 6, 6)


def between(middle, opset=17, outputs="", ir=8, **constants):
    """Nodes from `c` to `n`, between two convolutions."""
    text = f"(float[1,8,6,6] x) => (float[1,8,H,W] y {outputs}) {{ c = Conv(x, u)  {middle}  y = Conv(n, v) }}"
    return parsed(text, opset, ir=ir, u=(8, 8, 1, 1), v=(8, 8, 1, 1), **constants)


def with_functions():
    model = between("a = local.scaled<by=2.0>(c)  n = local.scaled<by=0.5>(a)")
    function = """<domain: "local", opset_import: ["" : 17]> scaled <by> (p) => (q) {
        k = Constant<value_float: float = @by>()  q = Mul(p, k) }"""
    model.functions.append(onnx.parser.parse_function(function))
    model.opset_import.add(domain="local", version=1)
    return model


def with_listed_weights(ir):
    model = between("n = Relu(c)", opset=9, ir=ir)
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    return model


def quantized(opset, scale=0.001):
    weights = (noise(8, 8, 1, 1) * 30).astype(np.int8)
    return between(
        """q = QuantizeLinear(c, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(wq, ws, z)  e = Conv(d, w)
        r = Relu(e)  p = QuantizeLinear(r, t, z)  o = DequantizeLinear(p, t, z)  n = Tanh(o)""",
        opset, ir=9, s=0.04, t=scale * 4, ws=scale, z=np.int8(0), wq=weights,
    )  # fmt: skip


BRANCHES = """total = ReduceMax<keepdims=0>(c)  yes = Greater(total, zero)
    n = If(yes) <then_branch = t () => (float[1,8,6,6] i) { i = Conv(c, u) },
    else_branch = f () => (float[1,8,6,6] j) { h = Neg(c)  j = Add(h, x) }>"""
LOOP = """n, each = Loop(three, true, c) <body = b (int64 i, bool go, float[1,8,6,6] s) =>
    (bool on, float[1,8,6,6] t, float seen) { on = Identity(go)  a = Conv(s, u)  t = Tanh(a)
    seen = ReduceMax<keepdims=0>(t) }>"""
SCAN = """first = ReduceMax<axes=[1], keepdims=0>(c)  last, n = Scan(first, c) <num_scan_inputs=1, scan_input_axes=[1],
    scan_output_axes=[1], body = b (float[1,6,6] s, float[1,6,6] row) => (float[1,6,6] t, float[1,6,6] out) {
    a = MatMul(row, w)  t = Add(s, a)  out = Tanh(t) }>"""
RECURRENT = """d = Conv(c, u)  r = Reshape(d, rows)  a = LSTM<hidden_size=6>(r, wi, wh, , {})  n = Reshape(a, back)"""
_RECURRENT = {"rows": [8, 6, 6], "back": [1, 8, 6, 6], "wi": (1, 24, 6), "wh": (1, 24, 6)}
MODELS = {
    "constants": between("""a = Constant<value_float=2.0>()  b = Constant<value=float[1] {0.5}>()  s = Shape(c)
        z = ConstantOfShape(s)  o = ConstantOfShape<value=float[1] {1.5}>(s)  d = Mul(c, a)  e = Sum(d, z, o)
        n = Add(e, b)"""),
    "casts": between("a = Cast<to=1>(c)  m = Greater(a, zero)  f = Cast<to=1>(m)  n = Mul(a, f)", zero=0.0),
    "cast like": between("k = CastLike(two, c)  n = Mul(c, k)", two=np.int64(2)),
    "scales": between("n = Resize(c, , scales)", scales=[1.0, 1.0, 2.0, 2.0]),
    "computed sizes": between(
        "s = Shape(c)  f = Cast<to=1>(s)  m = Mul(f, k)  l = Floor(m)  z = Cast<to=7>(l)  n = Resize(c, , , z)",
        k=[1.0, 1.0, 2.0, 2.0],
    ),
    "opset 9": between(
        """a = Clip<min=0.0, max=3.4e38>(c)  b = Pad<pads=[0,0,1,1,0,0,1,1], value=1.0>(a)  d = Dropout(b)
        n = Upsample(d, scales)""", 9, scales=[1.0, 1.0, 2.0, 2.0],
    ),
    "range": between("r = Range(zero, six, one)  n = Add(c, r)", zero=0.0, six=6.0, one=1.0),
    "branches": between(BRANCHES, zero=0.0),
    "unaligned channels ahead of a branch": between(
        """a = Conv(c, thin)  b = Conv(a, pointwise)  total = ReduceMax<keepdims=0>(x)  yes = Greater(total, zero)
        e = If(yes) <then_branch = t () => (float[1,3,6,6] i) { d = Conv<pads=[1,1,1,1]>(b, k)  r = Relu(d)
        i = Add(r, b) }, else_branch = f () => (float[1,3,6,6] j) { j = Relu(b) }>  n = Conv(e, back)""",
        zero=0.0, thin=(3, 8, 1, 1), pointwise=(3, 3, 1, 1), k=(3, 3, 3, 3), back=(8, 3, 1, 1),
    ),
    "loop": between(LOOP, outputs=", float[3] each", three=np.int64(3), true=True),
    "scan": between(SCAN, w=(6, 6)),
    "sequence": between("s = SplitToSequence<axis=1>(c)  n = ConcatFromSequence<axis=1>(s)"),
    "functions": with_functions(),
    "output read inside": between("n = Relu(c)", outputs=", float[1,8,6,6] c, float[1,8,6,6] n"),
    "shared weights": between("a = Mul(c, k)  s = CumSum(k, axis)  n = Add(a, s)", k=(6,), axis=np.int64(0)),
    "declared types": onnx.shape_inference.infer_shapes(between("a = Cast<to=1>(c)  n = Relu(a)")),
    "weights as inputs": with_listed_weights(8),
    "IR 3": with_listed_weights(3),
    "partly converted": between(
        "h = Cast<to=10>(c)  a = Conv(h, w)  n = Cast<to=1>(a)", w=noise(8, 8, 1, 1).astype(np.float16)
    ),
    "recurrent": between(RECURRENT.format(""), **_RECURRENT),
    "recurrent with lengths": between(RECURRENT.format("lengths"), **_RECURRENT, lengths=np.int32([8] * 6)),
    "quantized, opset 17": quantized(17),
    "quantized, opset 19": quantized(19),
    "quantized with tiny scales": quantized(19, 1e-6),
    "quantized weights": between(
        "w = DequantizeLinear(q, s)  n = Conv(c, w)", q=(noise(8, 8, 1, 1) * 30).astype(np.int8), s=0.01
    ),
}  # fmt: skip
# ONNX's evaluator lacks Upsample 9, Scan's axes and DequantizeLinear 13, and joins a Loop's results wrongly.
NOT_EVALUATED = {"opset 9", "scan", "loop", "quantized, opset 17", "quantized weights"}


@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_valid_and_close_and_converts_to_itself(name):
    model = MODELS[name]
    half, _ = converted(model, verify=False)
    assert all(in_half(half, "Conv")[place] for place in (0, -1))
    assert [value for value in half.graph.input if value.name == "x"] == [model.graph.input[0]]
    assert half.graph.output == model.graph.output
    if name not in NOT_EVALUATED:
        assert true_error(model, half, x=X) < 0.02
    assert "relative L2 error" in converted(model)[1]
    again, notes = converted(half)
    assert again == half and "changed nothing" in notes


@needs_parser
def test_what_built_before_builds_in_fp16():
    pairs = [each.SerializeToString() for model in MODELS.values() for each in (model, to_fp16(model))]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        errors = pool.submit(build_errors, pairs).result()
    after = {name: error for name, before, error in zip(MODELS, errors[::2], errors[1::2], strict=True) if not before}
    assert len(after) >= len(MODELS) - 4
    assert after == dict.fromkeys(after, "")


@pytest.mark.parametrize(
    ("name", "count"),
    [("constants", 2), ("casts", 3), ("scales", 2), ("branches", 2), ("loop", 3), ("scan", 2), ("partly converted", 2)],
)
def test_casts_stand_only_at_the_borders(name, count):
    half = to_fp16(MODELS[name])
    assert casts(half) == count and all(in_half(half, "Conv") + in_half(half, "MatMul"))


def test_moves_between_fp32_nodes_need_no_casts():
    model = between("a = LRN<size=3>(c)  t = Transpose<perm=[0,1,3,2]>(a)  n = LRN<size=3>(t)")
    assert casts(to_fp16(model)) == 4


def test_a_shared_weight_is_stored_in_both_types():
    half = to_fp16(MODELS["shared weights"])
    assert {tensor.name: tensor.data_type for tensor in half.graph.initializer}["k"] == TensorProto.FLOAT
    assert not any(node.op_type == "Cast" and node.input[0] == "k" for node in half.graph.node)


@pytest.mark.parametrize(
    ("name", "is_half"),
    [("quantized, opset 17", False), ("quantized, opset 19", True), ("quantized with tiny scales", False)],
)
def test_no_cast_comes_between_a_quantizer_and_its_layer(name, is_half):
    half = to_fp16(MODELS[name])
    makers = {node.output[0]: node for node in half.graph.node}
    assert [makers[each].op_type for each in makers["e"].input] == ["DequantizeLinear"] * 2
    assert makers["r"].input == ["e"] and makers["p"].input[0] == "r"
    assert in_half(half, "Conv") == [True, is_half, True]


def test_random_numbers_are_drawn_as_before():
    half, _ = converted(between("r = RandomNormalLike(c)  s = RandomUniform<shape=[6]>()  n = Sum(c, r, s)"))
    assert in_half(half, "RandomNormalLike") + in_half(half, "RandomUniform") == [False, False]


def test_a_custom_operator_keeps_its_types():
    model = between("n = other.Plugin(c, k)", k=(6,))
    model.opset_import.add(domain="other", version=1)
    half, _ = converted(model, verify=False)
    makers = {node.output[0]: node for node in all_nodes(half.graph)}
    assert makers[makers["n"].input[0]].attribute[0].i == TensorProto.FLOAT and makers["n"].input[1] == "k"
    assert {tensor.name: tensor.data_type for tensor in half.graph.initializer} == {"u": 10, "v": 10, "k": 1}


def test_boxes_reach_the_suppression_in_fp32():
    text = """(float[1,20,8] x) => (int64[N,3] y) { b = MatMul(x, u)  s = MatMul(x, v)  t = Transpose<perm=[0,2,1]>(s)
        y = NonMaxSuppression(b, t, most, overlap) }"""
    half, _ = converted(parsed(text, u=(8, 4), v=(8, 2), most=[5], overlap=[0.5]), verify=False)
    assert in_half(half, "MatMul") == [True, True] and casts(half) == 3


def test_external_data_stays_external(tmp_path):
    model = parsed("(float[1,64,8] x) => (float[1,64,8] y) { y = Conv(x, w) }", w=(64, 64, 1))
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m.onnx", save_as_external_data=True)
    result = rewriter.optimize(tmp_path / "m.onnx", passes=[], to_fp16=True)
    [data] = result.save(tmp_path / "half.onnx")
    assert data.stat().st_size == 64 * 64 * 2
    assert true_error(model, onnx.load(tmp_path / "half.onnx"), x=noise(1, 64, 8)) < 0.002
