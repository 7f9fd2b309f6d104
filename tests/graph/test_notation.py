"""The text of the passes' examples: constants in place, and lines that do not depend on names."""

import numpy as np
import pytest
from onnx import numpy_helper

from rewriter.graph import notation


def constant(text):
    [tensor] = notation.parse("float[1] x", f"y = Identity({text})", 17).graph.initializer
    return numpy_helper.to_array(tensor)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2", np.int64(2)),
        ("-0.5", np.float32(-0.5)),
        ("1e-05", np.float32(1e-5)),
        ("[0,-1]", np.array([0, -1], np.int64)),
        ("[]", np.array([], np.int64)),
        ("[1.0,2.0]", np.array([1, 2], np.float32)),
        ("[9223372036854775807]", np.array([2**63 - 1], np.int64)),
        ("uint8{128}", np.uint8(128)),
        ("bool{1}", np.True_),
        ("int32[2,2]{0,1,2,3}", np.arange(4, dtype=np.int32).reshape(2, 2)),
        ("float16[8,8]{0.25}", np.full((8, 8), 0.25, np.float16)),
        ("float{-inf}", np.float32("-inf")),
    ],
)
def test_a_constant_is_read_and_is_written_so_that_it_reads_the_same(text, value):
    [(line, _)] = notation.written(notation.parse("float[1] x", f"y = Identity({text})", 17))
    for each in (text, line.removeprefix("y = Identity(").removesuffix(")")):
        np.testing.assert_array_equal(constant(each), value, strict=True)


def test_weights_are_seeded_and_a_vector_can_be_a_variance():
    weights = constant("float[8,3,3,3]")
    assert weights.shape == (8, 3, 3, 3) and weights.min() < 0 < weights.max()
    np.testing.assert_array_equal(weights, constant("float[8,3,3,3]"))
    assert constant("float[64]").min() > 0


def test_the_lines_have_neither_the_names_of_inner_tensors_nor_default_attributes():
    nodes = """wide = Conv<kernel_shape=[1,1], group=1, strides=[1,1], pads=[0,1,0,1]>(a, float[8,4,1,1])
               y1, y2 = Split<axis=1>(wide)"""
    assert notation.written(notation.parse("float[n,4,5,5] a", nodes, 17)) == [
        ("b = Conv<pads=[0,1,0,1]>(a, float[8,4,1,1])", "[n,8,5,7]"),
        ("y1, y2 = Split<axis=1>(b)", "[n,4,5,7], [n,4,5,7]"),
    ]


def test_the_lists_in_attributes_and_in_a_branch_s_types_are_no_constants():
    branch = "() => (float[1,2,3] c) { c = Constant<value=float[1,2,3] {1,2,3,4,5,6}>() }"
    nodes = f"y = If<then_branch = t {branch}, else_branch = e {branch}>(x)"
    assert not notation.parse("bool x => float[1,2,3] y", nodes, 17).graph.initializer
