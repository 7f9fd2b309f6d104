"""Finds the standard nodes that no version of their operator allows, so that no later code need expect them.

A form of another opset passes: hand-edited models have them, and TensorRT's parser takes many.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnx import AttributeProto

from rewriter.graph.node import Node, attributes_of
from rewriter.graph.operators import schema
from rewriter.text import counted

_NEWEST = 2**30  # an opset
_PLUGIN = "plugin_version"  # with this attribute, TensorRT prefers a plugin to the operator of the same name


@dataclass(frozen=True)
class _Allowed:
    inputs: range
    outputs: range
    types: dict[str, set[int]]  # by attribute
    bodies: frozenset[str]  # the attributes that hold subgraphs


@functools.cache
def _allowed(op: str) -> _Allowed:
    versions, opset = [], _NEWEST
    while found := schema(op, opset):
        versions.append(found)
        opset = found.since_version - 1
    types: dict[str, set[int]] = {}
    for version in versions:
        for name, attribute in version.attributes.items():
            types.setdefault(name, set()).add(int(attribute.type))  # type: ignore[call-overload]
    for kinds in types.values():
        if AttributeProto.FLOAT in kinds:  # GraphSurgeon writes `alpha=1` as an integer
            kinds.add(AttributeProto.INT)
    return _Allowed(
        range(min(each.min_input for each in versions), max(each.max_input for each in versions) + 1),
        range(min(each.min_output for each in versions), max(each.max_output for each in versions) + 1),
        types,
        frozenset(name for name, kinds in types.items() if AttributeProto.GRAPH in kinds),
    )


def fault_of(node: Node, opset: int) -> str:
    """What is wrong with a node; empty if nothing is, or if its operator is not a standard one."""
    attributes = attributes_of(node)
    if schema(node.op, opset) is None or _PLUGIN in attributes:
        return ""
    allowed = _allowed(node.op)
    if len(node.inputs) not in allowed.inputs:
        return f"it cannot have {counted(len(node.inputs), 'input')}"
    if "" in node.inputs[: allowed.inputs.start] and not allowed.bodies:  # a Loop may go without its first two
        return "an input that it needs is left out"
    if len(node.outputs) not in allowed.outputs:
        return f"it cannot have {counted(len(node.outputs), 'output')}"
    for name, attribute in attributes.items():
        if attribute.type and name in allowed.types and attribute.type not in allowed.types[name]:
            return f"its attribute '{name}' cannot be of the type {AttributeProto.AttributeType.Name(attribute.type)}"
    if node.op == "Transpose" and sorted(order := node.attribute("perm", [])) != list(range(len(order))):
        return f"its 'perm' {order} is no order of axes"
    for name in sorted(allowed.bodies):
        if name not in attributes or not attributes[name].HasField("g"):
            return f"it lacks the subgraph '{name}'"
        if node.op == "If" and len(attributes[name].g.output) != len(node.outputs):
            return f"its '{name}' has another number of outputs"
    return ""
