"""Operators that are computed without ONNX's reference implementation, to spare its import, agree with it."""

import numpy as np
import pytest
from onnx import helper

from rewriter.graph import evaluate
from rewriter.graph.node import Node

DATA = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "opset", "values", "attributes"),
    [
        ("Exp", 13, [DATA], {}),
        ("Range", 11, [np.array(n) for n in (9, -2, -3)], {}),
        ("Range", 11, [np.array(n, np.float32) for n in (0.5, 3, 0.75)], {}),
        ("ReduceL2", 13, [DATA], {"axes": [0, -1], "keepdims": 0}),
        ("ReduceL2", 18, [DATA, np.array([1])], {}),
        ("ReduceL2", 18, [DATA], {}),
    ],
)
def test_a_rule_agrees_with_the_reference(op, opset, values, attributes):
    node = Node(helper.make_node(op, [f"x{i}" for i in range(len(values))], ["y"], **attributes))
    [expected] = evaluate._reference(node, values, opset)
    [found] = evaluate.evaluate(node, values, [helper.np_dtype_to_tensor_dtype(values[0].dtype)], opset)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
