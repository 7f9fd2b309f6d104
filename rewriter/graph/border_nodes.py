"""Gives a model another interface, with plain nodes ahead of its inputs and behind its outputs."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from rewriter.graph.borders import RECORD, TO_NCHW, TO_NHWC, Borders, Frame, recorded
from rewriter.graph.inference import derived
from rewriter.graph.model import Model
from rewriter.graph.node import Node, proto_of, record_maker, subgraphs_in
from rewriter.graph.serialize import copy_of, keep_only, refill
from rewriter.graph.tensors import Array, numpy_type
from rewriter.text import fresh

BORDER = "border"  # the maker of each node that prepares an input


def _rename(graph: GraphProto, old: str, new: str) -> None:
    """Wherever nodes make or read a tensor, unless a subgraph has one of its own by that name."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for subgraph in subgraphs_in(node):
            own = [each.name for each in (*subgraph.input, *subgraph.initializer)]
            if old not in (*own, *(name for inner in subgraph.node for name in inner.output)):
                _rename(subgraph, old, new)
                for value in subgraph.output:
                    value.name = new if value.name == old else value.name


class _Chain:
    """Nodes in a row, which begins at the tensor `name`."""

    def __init__(self, name: str, taken: set[str]) -> None:
        self.stem, self.last, self.taken = name, name, taken
        self.nodes: list[NodeProto] = []

    def add(self, op: str, constant: Array | None = None, **attributes: Any) -> None:
        name, inputs = fresh(f"{self.stem}/{BORDER}/{op}", self.taken), [self.last]
        if constant is not None:
            inputs.append(fresh(f"{name}/value", self.taken))
            self.nodes.append(helper.make_node("Constant", [], inputs[1:], value=numpy_helper.from_array(constant)))
        node = Node(helper.make_node(op, inputs, [name], name, **attributes))
        record_maker(node, BORDER, ())
        self.nodes.append(proto_of(node))
        self.last = name


def _preparing(value: ValueInfoProto, frame: Frame, taken: set[str]) -> _Chain:
    """The Transpose comes last, where TensorRT joins it with the reformat for the first layer."""
    chain, tensor = _Chain(value.name, taken), value.type.tensor_type
    old, rank = tensor.elem_type, len(tensor.shape.dim)
    axis = rank - 1 if frame.is_nhwc else frame.axis
    wide = TensorProto.FLOAT if frame.dtype == TensorProto.UINT8 and old != TensorProto.FLOAT16 else old

    def by_channel(numbers: Any) -> Array:
        return np.array(numbers, numpy_type(wide)).reshape([-1] + [1] * (rank - 1 - axis))

    if frame.dtype != wide:
        chain.add("Cast", to=wide)
    if frame.is_bgr:
        chain.add("Gather", np.array([2, 1, 0], np.int64), axis=axis)
    if frame.mean:
        chain.add("Sub", by_channel(frame.mean))
    if frame.std:
        chain.add("Div", by_channel(frame.std))
    if frame.is_nhwc:
        chain.add("Transpose", perm=list(TO_NCHW))
        refill(tensor.shape.dim, [copy_of(tensor.shape.dim[place]) for place in TO_NHWC])
    if wide != old:
        chain.add("Cast", to=old)
    tensor.elem_type = frame.dtype
    return chain


def with_borders(model: Model, borders: Borders) -> Model:
    """Of an unedited model. Its inputs and outputs keep their names."""
    proto, taken = copy_of(model.proto), set(model.names)
    graph, ahead = proto.graph, []
    for value in graph.input:
        if value.name in borders.inputs:
            chain = _preparing(value, borders.inputs[value.name], taken)
            _rename(graph, value.name, chain.last)
            ahead += chain.nodes
    for value in graph.output:
        if dtype := borders.outputs.get(value.name):
            inner = fresh(f"{value.name}/{BORDER}", taken)
            _rename(graph, value.name, inner)
            for tensor in graph.initializer:
                tensor.name = inner if tensor.name == value.name else tensor.name
            graph.node.append(helper.make_node("Cast", [inner], [value.name], fresh(f"{inner}/Cast", taken), to=dtype))
            value.type.tensor_type.elem_type = dtype
    for node in reversed(ahead):
        graph.node.insert(0, node)
    keep_only(graph.value_info, lambda value: value.name not in borders.inputs and value.name not in borders.outputs)
    if borders.inputs:
        frames = recorded(model) | {name: frame.record() for name, frame in borders.inputs.items()}
        keep_only(proto.metadata_props, lambda entry: entry.key != RECORD)
        proto.metadata_props.add(key=RECORD, value=json.dumps(frames))
    result = derived(model, proto)
    result.unconverted = model.unconverted
    return result
