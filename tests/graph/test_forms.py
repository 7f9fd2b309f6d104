"""Nodes share their attributes with their copies, and get a message of their own only when it is asked for."""

import numpy as np
from onnx import AttributeProto, helper

from rewriter.graph.node import Node, attributes_of, form_of, proto_of, record_maker, rewired


def _node():
    proto = helper.make_node("Gemm", ["a", "b"], ["y"], "gemm", "a remark", alpha=2.0, transB=1)
    proto.metadata_props.add(key="source", value="model.py")
    return Node(proto)


def test_a_copy_keeps_all_that_it_does_not_change():
    node = _node()
    form = form_of(node).altered("", {"alpha": None, "transA": 1})
    expected = helper.make_node("Gemm", ["c", "d"], ["z"], "gemm", "a remark", transB=1)
    expected.attribute.append(helper.make_attribute("transA", 1))
    expected.metadata_props.add(key="source", value="model.py")
    assert proto_of(rewired(node, ["c", "d"], ["z"], form=form)) == expected
    assert proto_of(node) == proto_of(_node())


def test_equal_numbers_of_different_types_give_different_attributes():
    node, types = _node(), []
    for number in (1, 1.0, np.int64(1), np.float32(1), [1], [1.0]):
        twin = rewired(node, node.inputs, node.outputs, form=form_of(node).altered("", {"beta": number}))
        types.append(AttributeProto.AttributeType.Name(attributes_of(twin)["beta"].type))
    assert types == ["INT", "FLOAT", "INT", "FLOAT", "INTS", "FLOATS"]


def test_a_maker_is_recorded_in_one_node_and_inherited_by_later_copies():
    node = _node()
    earlier = rewired(node, node.inputs, ["z"])
    record_maker(node, "mine", ["folded"])
    later = rewired(node, node.inputs, ["z"])
    assert (earlier.made_by, len(proto_of(earlier).metadata_props)) == ((), 1)
    assert (later.made_by, later.marks) == (node.made_by, node.marks) == (("mine",), ("folded",))
    assert len(proto_of(later).metadata_props) == 3
