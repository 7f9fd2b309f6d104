"""Operators that change nothing go; those that only nearly do stay."""

import numpy as np
import oracle
import pytest
from onnx_text import parsed
from tidying import cleaned, feeds, ops

END = 2**63 - 1
DATA = feeds((2, 4, 6), (3, 4, 6), (0, 4, 6))


def around(middle, result="float[n,4,6]", **options):
    return parsed(f"(float[n,4,6] x) => ({result} y) {{ a = Tanh(x)  {middle}  y = Abs(b) }}", **options)


@pytest.mark.parametrize(
    ("middle", "constants"),
    [
        ("b = Identity(a)", {}),
        ("b = Dropout(a)", {}),
        ("b, mask = Dropout(a, ratio, training)", {"ratio": 0.5, "training": False}),
        ("b = Cast<to=1>(a)", {}),
        ("b = CastLike(a, x)", {}),
        ("b = Reshape(a, s)", {"s": [-1, 4, 6]}),
        ("s = Shape(x)  b = Reshape(a, s)", {}),
        ("u = Unsqueeze(a, s)  b = Squeeze(u, s)", {"s": [1]}),
        ("b = Transpose<perm=[0,1,2]>(a)", {}),
        ("t = Transpose<perm=[2,0,1]>(a)  b = Transpose<perm=[1,2,0]>(t)", {}),
        ("b = Slice(a, s, e, axes)", {"s": [0, 0], "e": [END, 6], "axes": [0, -1]}),
        ("b = Pad(a, p)", {"p": [0] * 6}),
        ("b = Expand(a, s)", {"s": [1, 4, 1]}),
        ("b = Tile(a, s)", {"s": [1, 1, 1]}),
        ('b = Resize<mode="linear">(a, , s)', {"s": [1.0, 1.0, 1.0]}),
        ("b = Concat<axis=1>(a)", {}),
        ("none = Slice(a, s, s, s)  b = Concat<axis=1>(none, a)", {"s": [1]}),
        ("b = Split<axis=1>(a)", {}),
        ("b = Mul(c, a)", {"c": 1.0}),
        ("b = Add(a, c)", {"c": np.zeros(6)}),
        ("b = Sub(a, c)", {"c": 0.0}),
        ("b = Div(a, c)", {"c": np.ones((4, 1))}),
        ("b = Pow(a, c)", {"c": 1.0}),
    ],
)
def test_it_goes(middle, constants):
    after = cleaned(around(middle, **constants), DATA)
    assert ops(after) == ["Abs", "Tanh"]
    assert not after.graph.initializer


@pytest.mark.parametrize(
    ("middle", "constants", "result"),
    [
        ("b = Add(a, c)", {"c": 1e-10}, "float[n,4,6]"),
        ("b = Mul(a, c)", {"c": 1 + 2e-7}, "float[n,4,6]"),
        ("b = Add(a, c)", {"c": np.array([0, 0, 0, 0, 0, 1e-30])}, "float[n,4,6]"),
        ("b = Sub(c, a)", {"c": 0.0}, "float[n,4,6]"),
        ("b = Div(c, a)", {"c": 1.0}, "float[n,4,6]"),
        ("b = Mul(a, c)", {"c": np.ones((1, 1, 1, 1))}, "float[1,n,4,6]"),
        ("b = Slice(a, s, e, axes, steps)", {"s": [-1], "e": [-END], "axes": [2], "steps": [-1]}, "float[n,4,6]"),
        ("b = Slice(a, s, e, axes)", {"s": [0], "e": [2], "axes": [0]}, "float[m,4,6]"),
        ("b = Slice(a, s, e, axes, steps)", {"s": [0], "e": [END], "axes": [0], "steps": [2]}, "float[m,4,6]"),
        ("b = Pad(a, p)", {"p": [0, 0, 1, 0, 0, -1]}, "float[n,4,6]"),
        ("h = Cast<to=6>(a)  b = Cast<to=1>(h)", {}, "float[n,4,6]"),
        ("b = Expand(a, s)", {"s": [1, 1, 1, 1]}, "float[1,n,4,6]"),
    ],
)
def test_it_stays(middle, constants, result):
    model = around(middle, result, **constants)
    assert cleaned(model, DATA[:2]) == model


def test_ones_that_may_broadcast_a_dynamic_size_stay():
    model = parsed("(float[n] x) => (float[4] y) { a = Mul(x, c)  y = Abs(a) }", c=np.ones(4))
    assert cleaned(model, feeds((1,), (4,))) == model


def test_a_transpose_of_a_square_stays():
    model = parsed("(float[4,4] x) => (float[4,4] y) { a = Transpose(x)  y = Abs(a) }")
    assert cleaned(model, feeds((4, 4))) == model


def test_a_dropout_that_trains_or_gives_its_mask_stays():
    training = around("b = Dropout(a, ratio, training)", ratio=0.5, training=True)
    masking = around("d, mask = Dropout(a)  b = Where(mask, d, x)")
    assert [oracle.forced(model, "cleanup") for model in (training, masking)] == [training, masking]


def test_outputs_keep_their_names_and_order():
    model = parsed(
        """(float[2,4] x) => (float[2,4] z, float[2,4] t, float[2,4] y, float[2,4] same, float[2,4] u) {
            t = Tanh(x)  a = Abs(t)  y = Identity(a)  z = Identity(a)  same = Identity(x)  n = Neg(a)  u = Cast<to=1>(n)
        }"""
    )
    assert ops(cleaned(model, feeds((2, 4)))) == ["Abs", "Identity", "Identity", "Neg", "Tanh"]


def test_one_of_several_results_takes_over_the_name_of_an_output():
    model = parsed("(float[4] x) => (float[2] y, float[2] z) { a, b = Split(x)  y = Identity(b)  z = Add(a, b) }")
    assert ops(cleaned(model, feeds((4,)))) == ["Add", "Split"]


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_unsqueezes_merge_in_the_form_of_the_opset(opset):
    nodes = "a = Unsqueeze(x, p)  y = Unsqueeze(a, q)"
    constants = {"p": [-1], "q": [0, 2]}
    if opset < 13:
        nodes, constants = "a = Unsqueeze<axes=[-1]>(x)  y = Unsqueeze<axes=[0,2]>(a)", {}
    model = parsed(f"(float[n,t] x) => (float[1,n,1,t,1] y) {{ {nodes} }}", opset, **constants)
    assert ops(cleaned(model, feeds((2, 3), (1, 5)))) == ["Unsqueeze"]


def test_a_run_of_reshapes_becomes_one():
    nodes = "a = Flatten(x)  b = Reshape(a, p)  c = Unsqueeze(b, axes)  y = Reshape(c, q)"
    model = parsed(f"(float[n,4,6] x) => (float[n,8,3] y) {{ {nodes} }}", p=[0, 2, 12], axes=[1], q=[0, 8, 3])
    assert ops(cleaned(model, DATA[:2])) == ["Reshape"]


def test_a_zero_in_the_second_shape_means_an_axis_of_the_tensor_between():
    model = parsed(
        "(float[n,t,6] x) => (float[m,2,3] y) { a = Reshape(x, p)  y = Reshape(a, q) }", p=[-1, 6], q=[0, 2, 3]
    )
    assert ops(cleaned(model, feeds((2, 5, 6), (3, 1, 6)))) == ["Reshape"]


def test_a_reshape_that_another_node_reads_stays():
    nodes = "z = Reshape(x, p)  y = Reshape(z, q)"
    model = parsed(f"(float[2,12] x) => (float[6,4] y, float[3,8] z) {{ {nodes} }}", p=[3, 8], q=[6, 4])
    assert cleaned(model, feeds((2, 12))) == model


def test_two_transposes_become_one():
    nodes = "a = Transpose<perm=[1,0,2]>(x)  y = Transpose<perm=[0,2,1]>(a)"
    assert ops(cleaned(parsed(f"(float[n,4,6] x) => (float[4,6,n] y) {{ {nodes} }}"), DATA)) == ["Transpose"]


@pytest.mark.parametrize(
    ("condition", "stays"), [([True] * 6, False), ([False] * 6, True), ([True] * 5 + [False], True)]
)
def test_a_where_goes_if_it_always_picks_a_tensor_of_its_own_shape(condition, stays):
    model = around("r = ReduceMax<axes=[1]>(a)  b = Where(c, a, r)", c=condition)
    assert ("Where" in ops(cleaned(model, DATA[:2]))) == stays


@pytest.mark.parametrize(("shift", "slices"), [(1, 1), (3, 2)])
def test_the_slice_behind_a_shift_stays_if_a_short_input_needs_it(shift, slices):
    model = parsed(
        """(float[n] x) => (float[?] y) { c = Slice(x, zero, end)  p = Pad(c, pads)  t = Tanh(p)  s = Shape(x)
        b = Slice(t, zero, s)  y = Abs(b) }""",
        zero=[0], end=[-shift], pads=[shift, 0],
    )  # fmt: skip
    assert ops(cleaned(model, feeds((1,), (2,), (9,)))).count("Slice") == slices


def test_a_spelled_out_norm_keeps_the_neutral_gain_and_bias_by_which_tensorrt_knows_it():
    norm = """m = ReduceMean<axes=[2]>(a)  d = Sub(a, m)  p = Pow(d, two)  v = ReduceMean<axes=[2]>(p)  e = Add(v, eps)
        s = Sqrt(e)  n = Div(d, s)  g = Mul(n, ones)  b = Add(g, zeros)"""
    model = around(norm, opset=13, two=2.0, eps=1e-5, ones=np.ones(6), zeros=np.zeros(6))
    assert cleaned(model, DATA[:2]) == model
