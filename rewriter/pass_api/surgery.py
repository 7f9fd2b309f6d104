"""Lets a pass edit its region as a GraphSurgeon graph, and splices the result back through the editor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, helper, numpy_helper

from rewriter.graph.draft import BrokenEditError, Refused
from rewriter.graph.node import Node, bodies_of, in_order, place_of, proto_of
from rewriter.graph.tensors import Info, info_of_type, type_of_info
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.layers import value_of

_PLUGINS = "trt.plugins"  # the domain of an operator that has none and that ONNX does not know


def surgery(nodes: Iterable[Node], change: Callable[[Any], object]) -> Callable[[Edit], None]:
    """A candidate's `build` that gives `nodes` to `change` as an `onnx_graphsurgeon.Graph`, to be edited in place.

    The graph's inputs are what the nodes read, with constants as `gs.Constant`. Its outputs are what the rest of the
    model reads of theirs, and must keep their number and order. There is no need to clean up or sort.
    """
    return partial(_operate, list(dict.fromkeys(nodes)), change)


def _operate(nodes: Sequence[Node], change: Callable[[Any], object], edit: Edit) -> None:
    import onnx_graphsurgeon as gs

    ordered = in_order(sorted(nodes, key=place_of), {name: node for node in nodes for name in node.outputs})
    before = _region(edit, ordered)
    region = gs.import_onnx(helper.make_model(before, opset_imports=[helper.make_opsetid("", edit.opset)]))
    # GraphSurgeon's exporter alters some attributes, so an edit shows only against the export of the unedited nodes.
    members = list(region.nodes)
    exported = gs.export_onnx(region, do_type_check=False).graph.node
    originals = {id(member): pair for member, *pair in zip(members, ordered, exported, strict=True)}
    change(region)
    if len(region.outputs) != len(before.output):
        raise BrokenEditError(f"it leaves its region {len(region.outputs)} outputs in place of {len(before.output)}")
    region.cleanup().toposort()
    after = gs.export_onnx(region, do_type_check=False).graph
    _Splice(edit, before, after).run([originals.get(id(member)) for member in region.nodes])


def _value(name: str, info: Info) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_of_info(info))


def _region(edit: Edit, nodes: Sequence[Node]) -> GraphProto:
    for node in nodes:
        if bodies_of(node):
            raise Refused("has-subgraph", f"{node!r} has a subgraph, which a GraphSurgeon region cannot hold")
    graph, inside = edit.graph, set(nodes)
    made = dict.fromkeys(name for node in nodes for name in node.outputs if name)
    read = dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in made)
    results = [name for name in made if graph.is_output(name) or not inside.issuperset(graph.consumers(name))]
    return helper.make_graph(
        [proto_of(node) for node in nodes],
        "region",
        [_value(name, edit.info(name)) for name in read if not edit.is_constant(name)],
        [_value(name, edit.info(name)) for name in results],
        [numpy_helper.from_array(value_of(edit, name), name) for name in read if edit.is_constant(name)],
        value_info=[_value(name, edit.info(name)) for name in made if name not in results],
    )


def _attributes(proto: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}


class _Splice:
    """Writes the edited region into the edit. A node that is as it was, and reads what it read, stays in the model."""

    def __init__(self, edit: Edit, before: GraphProto, after: GraphProto) -> None:
        self._edit, self._after = edit, after
        self._pairs = [(old.name, new.name) for old, new in zip(before.output, after.output, strict=True)]
        self._declared = {value.name: info_of_type(value.type, value.name) for value in after.value_info}
        self._names = {value.name: value.name for value in before.input}  # from the edited region's to the model's
        unchanged = {tensor.name: tensor for tensor in before.initializer}
        for tensor in after.initializer:
            array, old = numpy_helper.to_array(tensor), unchanged.get(tensor.name)
            is_same = old is not None and numpy_helper.from_array(array, tensor.name) == old
            self._names[tensor.name] = tensor.name if is_same else edit.store(array, tensor.name)

    def run(self, originals: Sequence[Sequence[Any] | None]) -> None:
        """`originals` has, for each edited node that the model had, that node and its unedited export."""
        for proto, original in zip(self._after.node, originals, strict=True):
            inputs = [self._name(name) for name in proto.input]
            if original and _is_same_operator(original[1], proto):
                outputs = self._kept(original[0], _attributes(original[1]), proto, inputs)
            else:
                outputs = self._added(proto, inputs)
            self._names.update(zip(proto.output, outputs, strict=True))
        replaced = [(old, self._name(new)) for old, new in self._pairs if self._name(new) != old]
        if not replaced:
            raise Refused("unchanged", "the GraphSurgeon edit changed nothing")
        for old, new in replaced:
            self._edit.replace(old, new)

    def _name(self, name: str) -> str:
        if name and name not in self._names:
            raise BrokenEditError(f"its region reads '{name}', which is none of its inputs and which nothing makes")
        return name and self._names[name]

    def _kept(self, node: Node, had: Mapping[str, Any], proto: NodeProto, inputs: list[str]) -> Sequence[str]:
        has = _attributes(proto)
        changed: dict[str, Any] = {
            name: has.get(name) for name in sorted({*had, *has}) if had.get(name) != has.get(name)
        }
        results = dict(self._pairs)
        gives_up_a_result = any(
            results.get(old, new) != new for old, new in zip(node.outputs, proto.output, strict=True)
        )
        if changed or gives_up_a_result or inputs != list(node.inputs):
            return self._edit.clone(node, inputs, **changed)
        return node.outputs

    def _added(self, proto: NodeProto, inputs: list[str]) -> list[str]:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        if not domain and not onnx.defs.has(proto.op_type):
            domain = _PLUGINS
        op = f"{domain}::{proto.op_type}" if domain else proto.op_type
        outputs = self._edit.node(op, inputs, len(proto.output), _attributes(proto))
        for name, output in zip(proto.output, outputs, strict=True):
            declared = self._declared.get(name, Info())
            if domain and declared.static is not None:
                self._edit.declare(output, declared.static, declared.dtype)
        return outputs


def _is_same_operator(old: NodeProto, new: NodeProto) -> bool:
    return (old.op_type, old.domain, len(old.output)) == (new.op_type, new.domain, len(new.output))
