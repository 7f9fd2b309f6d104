"""Writes the nodes of a function or a subgraph into an edit, and settles on the way what does not depend on the data.

An If with a known condition leaves its branch. A sequence is followed as the tensors in it, and a Loop that uses one is
unrolled.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from rewriter.pass_api import Edit, Node, Refused, operators
from rewriter.pass_api.internal import Array, copy_of, fresh_name, literal, subgraphs_in, type_of_info

from . import lists
from .lists import Stack, Value
from .terms import Term

Names = MutableMapping[str, Value]  # what stands for each tensor; a name that is missing stands for itself
_MOST_NODES = 20_000


def nodes_in(proto: NodeProto) -> Iterator[NodeProto]:
    """The node, and those of its subgraphs."""
    yield proto
    for graph in subgraphs_in(proto):
        for node in graph.node:
            yield from nodes_in(node)


def _with_arguments(proto: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function, with the call's attributes in place of the references to them."""
    copy = copy_of(proto)
    for node in nodes_in(copy):
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            name, source = attribute.name, given.get(attribute.ref_attr_name)
            if source is None:
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(source)
                attribute.name = name
    return copy


def schema_body(edit: Edit, call: NodeProto) -> FunctionProto | None:
    """The function by which the ONNX standard defines an operator, for the types of this call."""
    schema: Any = operators.schema(call.op_type, edit.opset)
    if schema is None or call.domain not in ("", "ai.onnx"):
        return None

    def chosen(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= edit.opset), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:
        infos = [edit.info(name) for name in call.input]
        if not all(info.dtype for name, info in zip(call.input, infos, strict=True) if name):
            raise Refused("unknown-shape", f"the types of the inputs of {call.op_type} are not known")
        types = [type_of_info(info).SerializeToString() if info.dtype else b"" for info in infos]
        body = schema.get_context_dependent_function_with_opset_version(
            chosen(versions), call.SerializeToString(), types
        )
    elif versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(chosen(versions))
    else:
        return None
    function = FunctionProto.FromString(body)
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    return function if function.node else None


class Splicer:
    def __init__(self, edit: Edit) -> None:
        self.edit, self._count = edit, 0
        self._captured: set[str] = set()  # what the subgraphs that stay may read

    def call(self, function: FunctionProto, call: NodeProto) -> list[Term | None]:
        """The results of a function, for a call whose inputs are tensors of the edit."""
        given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        names: Names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, call.input, strict=False))
        for node in function.node:
            self.node(_with_arguments(node, given), names)
        return [self.result(names[name]) if name in names else None for name in function.output]

    def result(self, value: Value) -> Term:
        """The tensor is about to take over another name, which a subgraph that reads it would not follow."""
        tensor = lists.tensor(self.edit, value)
        return tensor.op("Identity") if tensor.name in self._captured else tensor

    def node(self, proto: NodeProto, names: Names) -> None:
        self._count += 1
        if self._count > _MOST_NODES:
            raise Refused("too-large", f"it would unroll into more than {_MOST_NODES:,} nodes")
        results = self._results(proto, [names.get(name, name) for name in proto.input], names)
        names.update((name, value) for name, value in zip(proto.output, results, strict=False) if name)

    def _known(self, value: Value) -> Array | None:
        return self.edit.constant(value) if isinstance(value, str) and value else None

    def _graph(self, graph: GraphProto, arguments: Sequence[Value], outer: Names) -> list[Value]:
        names = ChainMap(dict(zip((each.name for each in graph.input), arguments, strict=False)), outer)
        for tensor in graph.initializer:
            names[tensor.name] = self.edit.store(numpy_helper.to_array(tensor), tensor.name)
        for node in graph.node:
            self.node(node, names)
        return [names.get(each.name, each.name) for each in graph.output]

    def _results(self, proto: NodeProto, inputs: list[Value], names: Names) -> Sequence[Value]:
        node = Node(proto)
        if node.op == "Identity":
            return inputs
        if node.op == "Constant":
            stored = literal(node)
            if stored is not None:
                return [self.edit.store(numpy_helper.to_array(stored) if isinstance(stored, TensorProto) else stored)]
        if node.op in lists.OPERATORS:
            return [lists.OPERATORS[node.op](self.edit, node, inputs)]
        if node.op == "SequenceMap":
            return self._mapped(node, inputs, names)
        if node.op == "If" and (condition := self._known(inputs[0])) is not None:
            return self._graph(node.attribute("then_branch" if condition.item() else "else_branch"), (), names)
        if node.op == "Loop" and any(each.op_type in lists.OPERATORS for each in nodes_in(proto)):
            return self._loop(proto, inputs, names)
        return self._kept(proto, inputs, names)

    def _kept(self, proto: NodeProto, inputs: Sequence[Value], names: Names) -> list[str]:
        edit, op = self.edit, f"{proto.domain}::{proto.op_type}" if proto.domain else proto.op_type
        operands = [lists.tensor(edit, each).name for each in inputs]
        if op == "CastLike" and (dtype := edit.info(operands[1]).dtype):
            return [self._settled(edit.cast(operands[0], dtype))]
        while operands and not operands[-1]:
            operands.pop()
        attributes = {
            each.name: self._renamed(each.g, names) if each.HasField("g") else helper.get_attribute_value(each)
            for each in proto.attribute
        }
        count = max(place for place, name in enumerate(proto.output, 1) if name)
        return [self._settled(name) for name in edit.node(op, operands, count, attributes)]

    def _settled(self, name: str) -> str:
        known = self.edit.info(name).known
        return name if known is None else self.edit.store(known)

    def _renamed(self, original: GraphProto, outer: Names) -> GraphProto:
        """A subgraph that stays, with new names for its own tensors."""
        graph = copy_of(original)
        own = [each.name for each in (*graph.input, *graph.initializer)]
        own += [name for node in graph.node for name in node.output if name]
        names: Names = ChainMap({name: fresh_name(self.edit, name) for name in own}, outer)

        def renamed(name: str) -> str:
            self._captured.add(new := lists.tensor(self.edit, names.get(name, name)).name)
            return new

        del graph.value_info[:]
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = renamed(value.name)
        for node in graph.node:
            node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
            node.name = next(filter(None, node.output), "")
            for subgraph in subgraphs_in(node):
                subgraph.CopyFrom(self._renamed(subgraph, names))
        return graph

    def _mapped(self, node: Node, inputs: list[Value], names: Names) -> list[Value]:
        columns = [each if isinstance(each, str) else lists.elements(each) for each in inputs]
        rows = [[each if isinstance(each, str) else each[i] for each in columns] for i in range(len(columns[0]))]
        results = [self._graph(node.attribute("body"), row, names) for row in rows]
        return [[lists.tensor(self.edit, each[i]).name for each in results] for i in range(len(node.outputs))]

    def _loop(self, proto: NodeProto, inputs: list[Value], names: Names) -> Sequence[Value]:
        [body], (limit, going, *carried) = subgraphs_in(proto), inputs
        count = self._known(limit) if limit else np.array(_MOST_NODES)
        appended = lists.appended(body, carried)
        if count is None or (going and self._known(going) is None):
            return self._gathering(proto, inputs, appended, names)
        going = going or self.edit.store(np.array(True))
        scanned: list[list[str]] = [[] for _ in body.output[1 + len(carried) :]]
        for turn in range(count.item()):
            if (condition := self._known(going)) is None or (appended and self._count > _MOST_NODES // 2):
                return self._gathering(proto, inputs, appended, names)
            if not condition.item():
                break
            going, *results = self._graph(body, [self.edit.store(np.array(turn, np.int64)), going, *carried], names)
            carried = results[: len(carried)]
            for column, value in zip(scanned, results[len(carried) :], strict=True):
                column.append(lists.tensor(self.edit, value).name)
        return [*carried, *(lists.stacked(self.edit, column, 0).name for column in scanned)]

    def _gathering(
        self, proto: NodeProto, inputs: list[Value], appended: Mapping[int, NodeProto], names: Names
    ) -> list[Value]:
        """The Loop itself, in which each list that only grows is a scan output."""
        loop = copy_of(proto)
        [body] = subgraphs_in(loop)
        for place in sorted(appended, reverse=True):
            body.node.remove(appended[place])
            del body.input[2 + place], body.output[1 + place], loop.output[place]
        for place, insertion in appended.items():
            body.output.add(name=insertion.input[1])
            loop.output.append(proto.output[place])
        if any(each.op_type in lists.OPERATORS for each in nodes_in(loop)):
            raise Refused("dynamic-sequence", "the number of its turns varies, and it does more than append to a list")
        staying = [each for place, each in enumerate(inputs) if place - 2 not in appended]
        results: dict[str, Value] = dict(zip(loop.output, self._kept(loop, staying, names), strict=False))
        for name in (proto.output[place] for place in appended):
            results[name] = Stack(self._scanned(lists.tensor(self.edit, results[name])), 0, is_kept=False)
        return [results.get(name, "") for name in proto.output]

    def _scanned(self, output: Term) -> Term:
        """A scan output of a new Loop, with the shape that its body tells."""
        edit, loop = self.edit, self.edit.producer(output.name)
        assert loop is not None
        body = edit.graph.subgraph(loop, "body")
        shape = body.info(body.outputs[1 + loop.outputs.index(output.name)]).shape
        if shape is not None:
            pairs = zip((None, *shape), edit.sizes(output.name, len(shape) + 1), strict=True)
            edit.declare(output.name, [known if isinstance(known, int) else size for known, size in pairs])
        return output
