"""Which inputs and outputs of a node change their type with it, by the type constraints of its ONNX schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx import TensorProto
from onnx.defs import OpSchema

from rewriter.graph.node import Node, bodies_of
from rewriter.graph.operators import schema

CASTS = frozenset({"Cast", "CastLike"})
# The type of their output is that of an attribute or of a scale, which the writer changes.
_TYPED_OTHERWISE = frozenset({"Cast", "ConstantOfShape", "DequantizeLinear"})
# These inputs have a type of their own, and hold coordinates or indices.
_APART = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (0, 1)}


class Signature(NamedTuple):
    """The type variable of each input and of each output that is given, and those that may be narrow."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    narrowable: frozenset[str] = frozenset()


def _variables(formals: Sequence[OpSchema.FormalParameter], count: int) -> list[str]:
    return [formals[min(place, len(formals) - 1)].type_str if formals else "" for place in range(count)]


def _required(found: OpSchema) -> list[int]:
    optional = OpSchema.FormalParameterOption.Optional
    return [place for place, formal in enumerate(found.inputs) if formal.option != optional]


def signature(node: Node, opset: int, narrow: int) -> Signature | None:
    """None for a node that has no schema or does not fit it, and for one whose subgraphs decide its types."""
    found = None if bodies_of(node) else schema(node.op, opset)
    if found is None or not any(node.outputs) or not all(node.input(place) for place in _required(found)):
        return None
    inputs, outputs = _variables(found.inputs, len(node.inputs)), _variables(found.outputs, len(node.outputs))
    outputs = [variable for variable, name in zip(outputs, node.outputs, strict=True) if name]
    wanted = f"tensor({TensorProto.DataType.Name(narrow).lower()})"
    allowed = {each.type_param_str for each in found.type_constraints if wanted in each.allowed_type_strs}
    if node.op not in _TYPED_OTHERWISE:
        allowed.intersection_update(inputs)
    allowed.difference_update(inputs[place] for place in _APART.get(node.op, ()) if place < len(inputs))
    return Signature(inputs, outputs, frozenset(allowed))
