"""Comparing two whole models: what must pass, what must fail, and what proves nothing."""

import json

import numpy as np
import onnx
import oracle
import pytest
from nets import BF16, FP16, FP32, NEWEST_OPSET, Net
from onnx import TensorProto, helper

import rewriter

UNCHECKED = "could not be checked"


def model_of(make, *shape, opset=22, dtype=FP32):
    """A model from `x` to `y`. Equal calls of `weight` give equal weights."""
    net = Net(opset, dtype)
    result = make(net, net.input(*(shape or (2, 3, 11)), name="x"))
    net.nodes.append(helper.make_node("Identity", [result], ["y"]))
    return net.model(net.declare("y", net.shapes[result], net.types[result]))


def outcome(first, second, *shape, inputs=None, **options):
    models = (model_of(make, *shape, **options) for make in (first, second))
    return rewriter.verify(*models, inputs=inputs).outcome


def plain(n, x):
    return x


def conv(n, x):
    return n.conv(x, 5)


def scaled(factor, make=plain):
    return lambda n, x: n.op("Mul", make(n, x), n.constant(factor))


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16, TensorProto.DOUBLE])
def test_each_type_is_compared_and_a_tenth_is_too_much(dtype):
    assert outcome(conv, scaled(1, conv), dtype=dtype) == "equivalent"
    assert outcome(conv, scaled(1.1, conv), dtype=dtype) == "different"


def test_the_tolerance_follows_the_type():
    assert outcome(conv, scaled(1 + 4e-6, conv)) == "equivalent"
    assert outcome(conv, scaled(1.001, conv)) == "different"
    assert outcome(conv, scaled(1.001, conv), dtype=FP16) == "equivalent"


def test_the_tolerance_follows_the_scale():
    assert outcome(scaled(1e-7), scaled(0)) == "different"
    assert outcome(scaled(1e9), scaled(1e9 + 1000)) == "equivalent"


def test_the_newest_opset_is_compared():
    assert outcome(conv, scaled(1, conv), opset=NEWEST_OPSET) == "equivalent"
    assert outcome(conv, scaled(1.01, conv), opset=NEWEST_OPSET) == "different"


def test_the_data_is_signed():
    assert outcome(plain, lambda n, x: n.op("Relu", x)) == "different"


def test_a_small_second_input_is_signed_too_but_stays_near_one():
    def by_setting(change):
        return lambda n, x: n.op("Mul", x, change(n, n.input(1, name="speed")))

    assert outcome(by_setting(plain), by_setting(lambda n, s: n.op("Abs", s))) == "different"
    assert (
        outcome(by_setting(plain), by_setting(lambda n, s: n.op("Clip", s, *map(n.constant, (-2, 2))))) == "equivalent"
    )


def test_the_data_includes_large_values():
    assert outcome(plain, lambda n, x: n.op("Min", x, n.constant(6))) == "different"


def test_the_data_includes_silence():
    def logarithm(floor):
        return lambda n, x: n.op("Log", n.op("Add", n.op("Abs", x), n.constant(floor)))

    assert outcome(logarithm(1e-10), logarithm(0)) == "different"


def test_dynamic_dimensions_are_above_one_and_distinct():
    shape = (2, 3), (4, 5), (6, 7)
    assert outcome(*(lambda n, x, a=a: n.op("Softmax", x, axis=a) for a in (1, 2)), *shape) == "different"
    swapped = lambda n, x: n.op("Reshape", x, n.op("Shape", n.op("Transpose", x, perm=[0, 2, 1])), shapes=n.shapes[x])  # noqa: E731
    assert outcome(plain, swapped, *shape) == "different"


def test_a_model_that_only_works_at_the_given_shape_is_caught():
    models = [
        model_of(make, 1, (8, 9))
        for make in (plain, lambda n, x: n.op("Reshape", x, n.ints([1, 8]), shapes=n.shapes[x]))
    ]
    found = rewriter.verify(*models, shapes={"x": (1, 8)})
    assert (found.outcome, "only the reference runs" in found.message) == ("different", True)


def test_a_transposed_output_differs():
    assert outcome(plain, lambda n, x: n.op("Transpose", x), 3, 4) == "different"


def test_integers_must_be_equal():
    def count(start):
        return lambda n, x: n.op("Add", n.op("ArgMax", x), n.ints(start))

    assert outcome(count(1_000_000), count(1_000_001)) == "different"


@pytest.mark.parametrize("change", ["missing", "extra", "renamed", "reordered", "retyped", "frozen input"])
def test_signatures_are_compared_first(change):
    net = Net()
    x = net.input(2, (3, 4))
    a, b, c = (net.op("Relu", x) for _ in range(3))
    half = net.op("Cast", b, to=FP16)
    outputs = {"missing": [a], "extra": [a, b, c], "renamed": [a, c], "reordered": [b, a]}
    first, second = net.model(a, b), net.model(*outputs.get(change, [a, b]))
    if change == "retyped":
        first = net.model(a, half)
        second = net.model(a, half)
        second.graph.output[1].type.tensor_type.elem_type = second.graph.node[-1].attribute[0].i = FP32
    if change == "frozen input":
        second.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    found = rewriter.verify(first, second)
    assert (found.outcome, bool(found), found.to_dict()["outputs"]) == ("different", False, [])


def not_a_number(n, x):
    return n.op("Sqrt", n.op("Sub", n.op("Neg", n.op("Abs", x)), n.constant(1)))


def infinite(n, x):
    return n.op("Div", n.op("Exp", x), n.constant(0))


@pytest.mark.parametrize("make", [not_a_number, infinite])
def test_a_reference_that_is_not_finite_proves_nothing(make):
    assert outcome(make, make) == UNCHECKED
    assert outcome(plain, make) == "different"


def test_a_model_that_needs_positive_data_gets_it():
    assert outcome(*[lambda n, x: n.op("Log", x)] * 2) == "equivalent"


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda n, x: n.listed("Slice", x, {"starts": [0], "ends": [0], "axes": [1]}), "empty"),
        (scaled(0, lambda n, x: n.op("Abs", x)), "the same for every input"),
        (lambda n, x: n.op("Strange_TRT", x, shapes=n.shapes[x]), "cannot load"),
        (lambda n, x: n.op("Sin", scaled(1e7, conv)(n, x)), None),
    ],
    ids=["empty", "constant", "plugin", "chaotic"],
)
def test_what_proves_nothing_is_not_a_pass(make, reason):
    other = make if reason else lambda n, x: n.op("Sin", scaled(1e7 + 10, conv)(n, x))
    found = rewriter.verify(model_of(make), model_of(other))
    assert (found.outcome, bool(found)) == (UNCHECKED, False)
    assert (reason or "rounding noise") in found.message
    assert "--inputs" in found.message


@pytest.mark.parametrize("opset", [9, 22])
@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike", "RandomNormal", "RandomUniform"])
def test_both_models_draw_the_same_random_numbers(op, opset):
    def noisy(n, x):
        source = ([x], {}) if op.endswith("Like") else ([], {"shape": n.shape(x)})
        return conv(n, n.op("Add", x, n.op(op, *source[0], **source[1])))

    assert outcome(noisy, scaled(1, noisy), opset=opset) == "equivalent"
    assert outcome(noisy, scaled(1.01, noisy), opset=opset) == "different"


@pytest.mark.parametrize("weights", [lambda n: n.weight(5, 3, 2), lambda n: n.quantized_weight((5, 3, 2))])
def test_same_padding_with_dilation_is_compared(weights):
    def dilated(**padding):
        return lambda n, x: n.op("Conv", x, weights(n), dilations=[3], **padding)

    assert outcome(dilated(auto_pad="SAME_UPPER"), dilated(pads=[1, 2])) == "equivalent"
    assert outcome(dilated(auto_pad="SAME_LOWER"), dilated(pads=[1, 2])) == "different"


def test_the_runtime_does_not_optimize_and_nothing_is_printed(monkeypatch, capfd):
    levels, session = [], oracle.onnxruntime.InferenceSession

    def spy(source, options, *arguments, **keywords):
        levels.append(options.graph_optimization_level)
        return session(source, options, *arguments, **keywords)

    monkeypatch.setattr(oracle.onnxruntime, "InferenceSession", spy)
    assert outcome(conv, scaled(1e30, conv), opset=17) == "different"
    assert set(levels) == {oracle.onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL}
    assert capfd.readouterr() == ("", "")


def write_inputs(path, feed):
    if path.suffix == ".npz":
        np.savez(path, **feed)
    else:
        from polygraphy.json import save_json

        save_json([feed], str(path))
    return path


@pytest.mark.parametrize("name", ["inputs.npz", "inputs.json"])
def test_given_inputs_find_what_generated_ones_miss(tmp_path, name):
    def capped(n, x):
        return n.op("Min", x, n.constant(1000))

    path = write_inputs(tmp_path / name, {"x": np.full((2, 3, 11), 2000, np.float32)})
    assert outcome(plain, capped) == "equivalent"
    assert outcome(plain, capped, inputs=path) == "different"
    assert outcome(capped, capped, inputs=path) == "equivalent"


def test_given_inputs_serve_where_generated_ones_are_out_of_range():
    def shifted(n, x):
        return n.op("Log", n.op("Sub", x, n.constant(100)))

    assert outcome(shifted, shifted) == UNCHECKED
    assert outcome(shifted, shifted, inputs={"x": np.full((2, 3, 11), 200.0)}) == "equivalent"


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"z": np.zeros((2, 3, 11))}, "unknown input 'z'"),
        ({}, "lack 'x'"),
        ({"x": np.zeros((2, 3))}, "the model takes 2x3x11"),
        ({"x": np.full((2, 3, 11), "a")}, "the model takes float32"),
    ],
)
def test_inputs_that_do_not_fit_are_named(feed, message):
    with pytest.raises(rewriter.InputError, match=message):
        outcome(plain, plain, inputs=feed)


@pytest.mark.parametrize("kind", ["text", "list", "pickle", "missing"])
def test_a_file_that_holds_no_inputs_is_named(tmp_path, kind):
    path = tmp_path / ("inputs.npz" if kind == "pickle" else "inputs.json")
    if kind == "pickle":
        np.savez(path, x=np.array([{}], object))
    elif kind != "missing":
        path.write_text("no JSON" if kind == "text" else json.dumps([1, 2]))
    with pytest.raises(rewriter.InputError, match=path.name):
        outcome(plain, plain, inputs=path)


@pytest.mark.parametrize(("other", "status"), [(scaled(1, conv), 0), (scaled(2, conv), 1), (None, 3)])
def test_the_command_has_a_status_for_each_outcome(tmp_path, other, status):
    from rewriter.commands import main

    paths = [str(tmp_path / name) for name in ("a.onnx", "b.onnx")]
    for path, make in zip(paths, (conv, other) if other else (infinite, infinite), strict=True):
        onnx.save(model_of(make), path)
    assert main(["verify", *paths]) == status
