"""Recalled inference answers as inference does."""

import numpy as np
from onnx import TensorProto, helper

from rewriter.graph.dims import symbol
from rewriter.graph.node import Node
from rewriter.graph.recall import inferred
from rewriter.graph.tensors import Info, info_of_array


def test_unknown_sizes_of_two_like_nodes_stay_apart():
    inputs = [Info(TensorProto.FLOAT, (symbol("a"),)), Info(TensorProto.FLOAT, (symbol("b"),))]
    first, second = (inferred(Node(helper.make_node("Add", ["p", "q"], [name])), inputs, 17) for name in "yz")
    assert (first[0].shape, second[0].shape) == ((symbol("y[0]"),), (symbol("z[0]"),))


def test_values_and_attributes_tell_questions_apart():
    data = Info(TensorProto.FLOAT, (2, 6))
    reshape = Node(helper.make_node("Reshape", ["x", "s"], ["y"]))
    for shape in ((3, 4), (4, 3), (3, 4)):
        assert inferred(reshape, [data, info_of_array(np.array(shape, np.int64))], 17)[0].shape == shape
    for axis, shape in ((0, (4, 6)), (1, (2, 12))):
        concat = Node(helper.make_node("Concat", ["x", "x"], ["y"], axis=axis))
        assert inferred(concat, [data, data], 17)[0].shape == shape
