"""From a Q/DQ model to a plain one: what quantizers write, and what is refused."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_text import noise, parsed
from oracle import counts, run, stored

from rewriter.convert.calibration_cache import cache_text, version_number
from rewriter.convert.qdq import without_quantizers
from rewriter.errors import InputError
from rewriter.graph.load import load
from rewriter.graph.save import to_proto

IO = "(float[1,4,6,6] x) => (float[1,4,6,6] y)"
FEEDS = [{"x": noise(1, 4, 6, 6).astype(np.float32)}]


def pair(source, result, scale="s", zero="z"):
    rest = f"{scale}, {zero}"
    return f" {result}q = QuantizeLinear({source}, {rest}) {result} = DequantizeLinear({result}q, {rest}) "


def converted(model):
    plain = without_quantizers(load(model))
    proto = to_proto(plain.model)
    onnx.checker.check_model(proto, full_check=True)
    assert not {"QuantizeLinear", "DequantizeLinear"} & counts(proto).keys()
    return proto, plain.scales


def distance(first, second):
    return np.abs(run(first, FEEDS)[0][0] - run(second, FEEDS)[0][0]).max()


@pytest.mark.parametrize(
    ("zero", "steps"), [(np.int8(0), 127), (np.uint8(128), 127), (np.int8(-100), 227), (np.uint8(200), 199)]
)
def test_the_scale_covers_the_quantizers_range(zero, steps):
    proto, scales = converted(parsed(f"{IO} {{ n = Neg(x) {pair('n', 'y')} }}", s=0.037, z=zero))
    assert scales == {"y": pytest.approx(0.037 * steps / 127)}
    assert counts(proto) == {"Neg": 1} and not proto.graph.initializer


def test_weights_and_biases_keep_their_quantized_values():
    integers, steps = np.arange(-8, 8, dtype=np.int8).reshape(4, 4, 1, 1), np.array([0.1, 0.2, 0.3, 0.4])
    text = f"""{IO} {{ {pair("x", "d")} w = DequantizeLinear<axis=0>(i, r, o) b = DequantizeLinear(j, s)
        y = Conv(d, w, b) }}"""
    zeros, bias = np.int8([0, 1, 2, 3]), np.int32([1000, -1000, 0, 5])
    proto, _ = converted(parsed(text, s=0.05, z=np.int8(0), i=integers, r=steps, o=zeros, j=bias))
    assert stored(proto).keys() == {"w", "b"}
    np.testing.assert_allclose(
        stored(proto)["w"][:, :, 0, 0], (integers[:, :, 0, 0] - zeros[:, None]) * steps[:, None], 1e-6
    )
    np.testing.assert_allclose(stored(proto)["b"], bias * 0.05, 1e-6)


def test_float_weights_are_rounded_and_saturated_as_their_pair_did():
    text = f"{IO} {{ {pair('x', 'd')} {pair('k', 'w')} y = Conv(d, w) }}"
    proto, scales = converted(parsed(text, s=0.5, z=np.int8(0), k=np.resize([0.2, 0.3, 100, -100], (4, 4, 1, 1))))
    assert stored(proto)["w"][0].ravel().tolist() == [0, 0.5, 63.5, -64] and scales == {"x": 0.5}


@pytest.mark.parametrize("opset", [10, 17])
@pytest.mark.parametrize(
    ("step", "zero", "op"),
    [
        (0.0371, np.uint8(0), "Relu"),
        (0.0371, np.int8(-128), "Relu"),
        (6 / 255, np.int8(-128), "Clip"),
        (2 / 255, np.uint8(128), "Clip"),
    ],
)
def test_an_absorbed_clamp_comes_back(step, zero, op, opset):
    model = parsed(f"{IO} {{ m = Mul(x, k) {pair('m', 'd')} y = Neg(d) }}", opset, s=step, z=zero, k=3.0)
    proto, scales = converted(model)
    assert [(node.op_type, node.output[0]) for node in proto.graph.node][1] == (op, "m")
    assert distance(model, proto) < step and scales.keys() == {"m"}


@pytest.mark.parametrize("op", ["Sigmoid", "Relu", "Softmax", "Abs"])
def test_no_relu_follows_what_cannot_be_negative(op):
    text = f"{IO} {{ a = {op}(x) {pair('a', 'b')} c = MaxPool<kernel_shape=[1,1]>(b) e = Add(c, b) {pair('e', 'y')} }}"
    assert counts(converted(parsed(text, s=0.0371, z=np.uint8(0)))[0]) == {op: 1, "MaxPool": 1, "Add": 1}


def test_a_restored_relu_is_not_seen_by_the_tensors_other_readers():
    model = parsed(f"{IO} {{ n = Neg(x) {pair('n', 'a')} {pair('n', 'b')} y = Sum(a, b, n) }}", s=0.0371, z=np.uint8(0))
    proto, _ = converted(model)
    assert counts(proto)["Relu"] == 1 and distance(model, proto) < 0.04


def test_of_several_pairs_on_a_tensor_the_widest_counts():
    text = f"{IO} {{ {pair('x', 'a')} {pair('x', 'b', 'r')} {pair('a', 'c')} y = Add(b, c) }}"
    assert converted(parsed(text, s=0.125, r=0.25, z=np.int8(0)))[1] == {"x": 0.25}


def test_outputs_keep_their_names():
    text = f"""(float[1,4,6,6] x) => (float[1,4,6,6] y, float[1,4,6,6] u, float[1,4,6,6] v) {{
        n = Neg(x) {pair("n", "y")} {pair("n", "u")} {pair("x", "v")} }}"""
    proto, scales = converted(parsed(text, s=0.125, z=np.int8(0)))
    assert scales == dict.fromkeys("xyuv", 0.125)
    np.testing.assert_array_equal(run(proto, FEEDS)[0], [-FEEDS[0]["x"], -FEEDS[0]["x"], FEEDS[0]["x"]])


def test_casts_and_moves_of_the_integers_are_carried_over():
    text = f"""{IO} {{ q = QuantizeLinear(x, s, z) c = Cast<to=3>(q) t = Transpose<perm=[0,1,3,2]>(c)
        y = DequantizeLinear(t, s, z) }}"""
    model = onnx.shape_inference.infer_shapes(parsed(text, s=0.05, z=np.int8(0)))
    proto, scales = converted(model)
    assert counts(proto) == {"Transpose": 1} and scales.keys() == {"x", "y"} and distance(model, proto) < 0.03


def test_a_subgraph_still_finds_the_tensor_that_it_reads():
    branch = "b () => (float[1,4,6,6] {0}) {{ {0} = Neg(d) }}"
    text = f"{IO} {{ {pair('x', 'd')} y = If<then_branch={branch.format('t')}, else_branch={branch.format('e')}>(c) }}"
    model = parsed(text, s=0.05, z=np.int8(0), c=True)
    assert distance(model, converted(model)[0]) < 0.03


def test_quantizers_parameters_may_be_listed_as_inputs():
    model = parsed(f"(float[4] x, float s) => (float[4] y) {{ n = Neg(x) {pair('n', 'y')} }}", s=0.125, z=np.int8(0))
    assert [value.name for value in converted(model)[0].graph.input] == ["x"]


FP8 = np.zeros((), helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN))
REFUSED = {
    "no Q/DQ": ("y = Neg(x)", {}),
    "QOperator": (
        "q = QuantizeLinear(x, s, z) m = QLinearMatMul(q, s, z, q, s, z, s, z) y = DequantizeLinear(m, s, z)",
        {},
    ),
    "run time": ("q, a, b = DynamicQuantizeLinear(x) y = DequantizeLinear(q, a, b)", {}),
    "FLOAT8E4M3FN": (pair("x", "y"), {"z": FP8}),
    "INT16": (pair("x", "y"), {"z": np.int16(0)}),
    "blocks": (
        pair("x", "d") + "w = DequantizeLinear<axis=1, block_size=3>(i, r) y = MatMul(d, w)",
        {"i": np.ones((6, 6), np.int8), "r": np.ones((6, 2))},
    ),
    "per channel": (pair("x", "y"), {"s": np.ones(4), "z": np.zeros(4, np.int8)}),
    "only its weights": ("w = DequantizeLinear(i, s, z) y = MatMul(x, w)", {"i": np.ones((6, 6), np.int8)}),
    "positive number": (pair("x", "y"), {"s": 0.0}),
    "computed at run time": ("m = ReduceMax<keepdims=0>(x)" + pair("x", "y", "m"), {}),
    "another scale": ("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, r, z)", {"r": 2.0}),
    "computes on quantized": ("q = QuantizeLinear(x, s, z) y = Cast<to=1>(q)", {}),
    "no QuantizeLinear makes": ("q = Cast<to=3>(x) y = DequantizeLinear(q, s, z)", {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_cache_cannot_hold_is_refused(cause):
    body, constants = REFUSED[cause]
    with pytest.raises(InputError, match=cause):
        converted(parsed(f"{IO} {{ {body} }}", 21, **{"s": 0.05, "z": np.int8(0), **constants}))


def test_an_integer_output_is_refused():
    with pytest.raises(InputError, match="'y' is an integer tensor"):
        converted(parsed("(float[4] x) => (int8[4] y) { y = QuantizeLinear(x, s, z) }", s=0.05, z=np.int8(0)))


def test_the_cache_has_tensorrts_format():
    assert [version_number(8, 5, 2), version_number(8, 6), version_number(10, 3)] == [8502, 8600, 100300]
    text = cache_text({"input:0": 1 / 127, "a b: c": 1.0, "tiny": 2.0**-100}, 8600)
    assert text == "TRT-8600-EntropyCalibration2\ninput:0: 3c010204\na b: c: 3f800000\ntiny: 0d800000\n"
    with pytest.raises(InputError, match="line break"):
        cache_text({"a\nb": 1.0}, 8600)
