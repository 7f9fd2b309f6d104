"""Writes a model in which the chosen steps compute in a narrower type, with at most one cast for each tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from rewriter.convert.flow import SHAPE_READERS, Flow, Slot, Step, Tensor
from rewriter.convert.full_precision import KEPT_KEY, Reason
from rewriter.convert.signatures import CASTS
from rewriter.graph.arguments import fill
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, bodies_of, subgraphs_in
from rewriter.graph.serialize import copy_of, keep_only, refill
from rewriter.graph.tensors import Array, numpy_type
from rewriter.text import fresh

_LARGEST: dict[int, float] = {TensorProto.FLOAT16: (2 - 2**-10) * 2**15, TensorProto.BFLOAT16: (2 - 2**-7) * 2**127}


def narrowed(flow: Flow, steps: Collection[Step], kept: Mapping[Step, Reason]) -> ModelProto:
    """A copy of the flow's model, which must be as it was loaded. Its inputs and outputs keep their types."""
    proto = copy_of(flow.model.proto)
    _Writer(flow, steps, kept).graph(flow.model.graph, proto.graph)
    return proto


class _Writer:
    def __init__(self, flow: Flow, narrow: Collection[Step], kept: Mapping[Step, Reason]) -> None:
        self.flow, self.narrow, self.kept = flow, narrow, kept
        self.taken = set(flow.model.names)
        self.names: dict[tuple[Tensor, int], str] = {}
        self.readers = {slot: (step, place) for step in flow.steps for place, slot in enumerate(step.slots)}
        self.made = {tensor: flow.narrow for step in narrow for tensor in step.results}  # where the type changes
        self.wanted: dict[Tensor, set[int]] = defaultdict(set)  # the types in which each tensor is read
        self.added: dict[Scope, dict[str, TensorProto]] = defaultdict(dict)  # the new initializers
        self.same: dict[Tensor, Tensor] = {}  # the output of each cast that has nothing left to do, and its input
        for step in flow.steps:
            self._plan(step)
        for tensor in flow.results:
            self.wanted[tensor].add(tensor.dtype)
        for tensor, types in self.wanted.items():
            if types == {flow.narrow} != {tensor.dtype} and tensor.stored is not None:
                self.made[tensor] = flow.narrow

    def _plan(self, step: Step) -> None:
        for place, tensor in enumerate(step.inputs):
            if tensor is None or step.op in SHAPE_READERS:
                continue
            dtype = self._type_read(tensor, step.slots[place])
            self.wanted[tensor].add(dtype)
            for result in step.outputs if step.op == "Cast" else ():
                if dtype == self._type(result) == self.flow.narrow and not result.scope.is_output(result.name):
                    self.same[result] = tensor

    def _type(self, tensor: Tensor) -> int:
        return self.made.get(tensor, tensor.dtype)

    def _type_read(self, tensor: Tensor, slot: Slot) -> int:
        if slot not in self.readers:
            return tensor.dtype
        step, place = self.readers[slot]
        if step in self.narrow and place in step.tied:
            return self.flow.narrow
        takes_any = step.op in SHAPE_READERS or (step.op in CASTS and place == 0)
        return self._type(tensor) if takes_any else tensor.dtype

    def _name(self, tensor: Tensor, dtype: int) -> str:
        """A tensor keeps its name for the type in which it is made; a result of the model, for its declared type."""
        while tensor in self.same and dtype == self.flow.narrow:
            tensor = self.same[tensor]
        if dtype == (tensor.dtype if tensor in self.flow.results else self._type(tensor)):
            return tensor.name
        if (tensor, dtype) not in self.names:
            self.names[tensor, dtype] = fresh(f"{tensor.name}/{TensorProto.DataType.Name(dtype).lower()}", self.taken)
        return self.names[tensor, dtype]

    def _read(self, scope: Scope, name: str, slot: Slot) -> str:
        tensor = self.flow.tensor(scope, name)
        return self._name(tensor, self._type_read(tensor, slot))

    def _rounded(self, values: Array) -> TensorProto:
        """A finite value stays finite."""
        dtype = numpy_type(self.flow.narrow)
        most = _LARGEST[self.flow.narrow]
        limited = np.clip(values, -most, most)
        return numpy_helper.from_array(np.where(np.isinf(values), values, limited).astype(dtype))

    def _constant(self, tensor: Tensor) -> TensorProto:
        assert tensor.stored is not None
        return self._rounded(self.flow.model.storage.array(tensor.stored))

    def _twins(self, scope: Scope, names: Iterable[str]) -> list[NodeProto]:
        """The nodes that give these tensors in the other type, where that is read too. A constant needs none."""
        nodes = []
        for tensor in (self.flow.tensor(scope, name) for name in names if name):
            for dtype in self.wanted[tensor] - {self._type(tensor)}:
                name = self._name(tensor, dtype)
                if tensor.stored is None:
                    nodes.append(helper.make_node("Cast", [self._name(tensor, self._type(tensor))], [name], to=dtype))
                elif scope.takes_initializers and not scope.is_output(tensor.name):
                    self.added[scope][name] = self._constant(tensor)
                else:
                    nodes.append(helper.make_node("Constant", [], [name], value=self._constant(tensor)))
        return nodes

    def graph(self, scope: Scope, proto: GraphProto) -> None:
        """Edit `proto`, which is a copy of the scope's."""
        sparse = [each.values.name for each in proto.sparse_initializer]
        nodes = self._twins(scope, dict.fromkeys([*scope.inputs, *scope.initializers, *sparse]))
        copies = dict(zip(scope.members, proto.node, strict=True))
        for node in scope.nodes:
            if not any(self.flow.tensor(scope, name) in self.same for name in node.outputs if name):
                nodes.append(self._node(scope, node, copies[node]))
            nodes += self._twins(scope, node.outputs)
        refill(proto.node, nodes)
        for stored in proto.initializer:
            if (tensor := self.flow.tensor(scope, stored.name)) in self.made:
                stored.ClearField("float_data")
                stored.data_type, stored.raw_data = self.flow.narrow, self._constant(tensor).raw_data
        for name, constant in self.added[scope].items():
            proto.initializer.add(name=name).MergeFrom(constant)
        self._declarations(scope, proto)

    def _declarations(self, scope: Scope, proto: GraphProto) -> None:
        for value in (*proto.input, *proto.value_info):
            tensor = self.flow.tensor(scope, value.name)
            if tensor in self.made and tensor not in self.flow.results and value.type.HasField("tensor_type"):
                value.type.tensor_type.elem_type = self.flow.narrow
        for place, value in enumerate(proto.output):
            tensor = self.flow.tensor(scope, value.name)
            dtype = self._type_read(tensor, (scope, place))
            value.name = self._name(tensor, dtype)
            if dtype != tensor.dtype and value.type.HasField("tensor_type"):
                value.type.tensor_type.elem_type = dtype
        keep_only(proto.value_info, lambda value: self.flow.tensor(scope, value.name) not in self.same)

    def _node(self, scope: Scope, node: Node, proto: NodeProto) -> NodeProto:
        for body, subgraph in zip(bodies_of(node), subgraphs_in(proto), strict=True):
            self.graph(body, subgraph)
        outputs = [self.flow.tensor(scope, name) if name else None for name in node.outputs]
        proto.input[:] = [name and self._read(scope, name, (node, place)) for place, name in enumerate(node.inputs)]
        proto.output[:] = [self._name(tensor, self._type(tensor)) if tensor else "" for tensor in outputs]
        if outputs and (first := outputs[0]) and first in self.made:
            self._retype(node, proto, first)
        reason = next((self.kept[step] for step in self.flow.of_node.get(node, ()) if step in self.kept), None)
        if reason not in (None, Reason.EARLIER):
            proto.metadata_props.add(key=KEPT_KEY, value=reason.name.lower())
            proto.name = node.name  # by which a builder can be told to spare it
        if node.op == "Cast" and (result := outputs[0]) and result.scope.is_output(result.name):
            source = self.flow.tensor(scope, node.inputs[0])
            if self._type_read(source, (node, 0)) == self._type(result) == self.flow.narrow:
                proto.op_type = "Identity"
                del proto.attribute[:]
        return proto

    def _retype(self, node: Node, proto: NodeProto, result: Tensor) -> None:
        """Change the attribute that gives the node's result its type, if it has one."""
        if node.op in ("Constant", "ConstantOfShape"):
            value = self._constant(result) if node.op == "Constant" else self._rounded(fill(node))
            refill(proto.attribute, [helper.make_attribute("value", value)])
        for attribute in proto.attribute:
            if attribute.name in ("to", "output_dtype") and attribute.i == TensorProto.FLOAT:
                attribute.i = self.flow.narrow
