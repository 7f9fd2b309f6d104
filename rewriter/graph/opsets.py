"""Raises a model's opset. Names, metadata and declared shapes stay as they are.

ONNX's own converter is not used, as it rewrites those, and refuses functions and the BatchNormalization of MXNet.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from rewriter.errors import InputError
from rewriter.graph import arguments, operators
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, attributes_of, bodies_of, subgraphs_in
from rewriter.graph.serialize import copy_of, keep_only, refill
from rewriter.graph.tensors import Array, numpy_type
from rewriter.text import fresh

OLDEST_READ, OLDEST_WRITTEN = 7, 9
FOR_REPAIRS = 17  # has all that a repair writes, and nothing that TensorRT 8 misreads
FIRST_WITH_BF16 = 13
NEWEST_RAISED = 22  # the first in which every layer takes BF16
FIRST_IR_WITH_FUNCTIONS = 8
_ADVICE = f"export the model with opset {OLDEST_WRITTEN} or later"
_OLDEST_IR = 4  # of a raised model, in which an initializer need not be an input
# Attributes that became inputs, with the name and the type of that input. None is the type of the data.
_INPUTS: dict[str, tuple[str, type | None]] = {
    **{name: (name, np.int64) for name in ("axes", "ends", "pads", "split", "starts")},
    "k": ("K", np.int64),
    "max": ("max", None),
    "min": ("min", None),
    "ratio": ("ratio", np.float32),
    "scales": ("scales", np.float32),
    "value": ("constant_value", None),
}


def set_opset(proto: ModelProto, choose: Callable[[int], int]) -> None:
    """Change the standard opset that a model and its functions declare, and none of their nodes."""
    for owner in (proto, *proto.functions):
        for entry in owner.opset_import:
            if entry.domain in ("", "ai.onnx"):
                entry.version = choose(entry.version)


def raised(old: Model, opset: int = OLDEST_WRITTEN) -> Model:
    """A model that computes the same in a later opset, with the unedited `old` as its `unconverted`."""
    if old.graph.opset < OLDEST_READ:
        raise InputError(f"opset {old.graph.opset} is too old; convert the model to opset {OLDEST_READ} or later")
    proto, taken = copy_of(old.proto), set(old.names)
    for scope, body in zip((old.graph, *old.functions), (proto.graph, *proto.functions), strict=True):
        _convert(scope, body, opset, taken)
    set_opset(proto, lambda _: opset)
    if opset > OLDEST_WRITTEN:
        if proto.ir_version < _OLDEST_IR:  # there, an input with an initializer is a constant
            keep_only(proto.graph.input, lambda value: value.name not in old.graph.initializers)
        proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    model = Model(proto, old.storage, old.path)
    model.unconverted, model.external, model.references = old.unconverted or old, old.external, old.references
    return model


def conversion_note(model: Model) -> str | None:
    """For the report, once the model is rewritten."""
    if model.unconverted is None:
        return None
    before, after = model.unconverted.graph.opset, model.graph.opset
    if model.changed:
        return f"the model was converted from opset {before} to opset {after}, which the result needs"
    return f"the model keeps its opset {before}; a rewrite would have converted it to opset {after}"


def _convert(scope: Scope, graph: GraphProto | FunctionProto, opset: int, taken: set[str]) -> None:
    """Edit `graph`, which is a copy of the scope's."""
    nodes = []
    for node, proto in zip(scope.members, graph.node, strict=True):
        for body, subgraph in zip(bodies_of(node), subgraphs_in(proto), strict=False):
            _convert(body, subgraph, opset, taken)
        step = _Step(scope, node, proto, opset, taken)
        if proto.domain in ("", "ai.onnx"):
            step.convert()
        nodes += [*step.before, copy_of(proto), *step.after]
    refill(graph.node, nodes)


class _Step:
    """Converts one node, which may need others before and after it."""

    def __init__(self, scope: Scope, node: Node, proto: NodeProto, opset: int, taken: set[str]) -> None:
        self.scope, self.node, self.proto, self.opset, self.taken = scope, node, proto, opset, taken
        self.before: list[NodeProto] = []
        self.after: list[NodeProto] = []

    def convert(self) -> None:
        changes = [
            change
            for since, ops, change in _CHANGES
            if self.scope.opset < since <= self.opset and self.proto.op_type in ops
        ]
        self._attributes_to_inputs()
        if changes:
            self._require_own_attributes()
        for change in changes:
            change(self)

    def _require_own_attributes(self) -> None:
        if self.node.op != self.proto.op_type:
            raise InputError(f"the opset cannot be raised, as {self.node!r} takes attributes from its function")

    def _attributes_to_inputs(self) -> None:
        op = self.proto.op_type
        opset = min(self.opset, OLDEST_WRITTEN) if op == "Upsample" else self.opset
        for attribute in sorted(attributes_of(self.node).keys() & _INPUTS.keys()):
            name, dtype = _INPUTS[attribute]
            if (place := arguments.place(op, opset, name)) is not None:
                self._require_own_attributes()
                value = self.node.attribute(attribute)
                self.give(place, np.array([value] if attribute == "k" else value, dtype or self.data_type()))
                self.state(**{attribute: None})

    def data_type(self) -> np.dtype[Any]:
        dtype = self.scope.info(self.node.input(0)).dtype or self.scope.info(self.node.outputs[0]).dtype
        return numpy_type(dtype) if dtype else np.dtype(np.float32)

    def name(self, what: str) -> str:
        return fresh(f"{self.node.name}/{what}", self.taken)

    def add(self, nodes: list[NodeProto], op: str, *inputs: str, **attributes: Any) -> str:
        name = self.name(op)
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Array) -> str:
        return self.add(self.before, "Constant", value=numpy_helper.from_array(value))

    def give(self, place: int, value: Array) -> None:
        self.proto.input.extend([""] * (place + 1 - len(self.proto.input)))
        self.proto.input[place] = self.constant(value)

    def state(self, **attributes: Any) -> None:
        """None removes an attribute."""
        keep_only(self.proto.attribute, lambda each: each.name not in attributes)
        self.proto.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items() if pair[1] is not None)


def _scan(step: _Step) -> None:
    raise InputError(f"{step.node!r} has the batch axis of opset 8, which TensorRT does not take; {_ADVICE}")


def _batch_normalization(step: _Step) -> None:
    """MXNet writes spatial=0 with one parameter for each channel, which every runtime reads as spatial=1."""
    scope, node = step.scope, step.node
    scale = scope.owner(node.input(1)).initializers.get(node.input(1))
    if node.attribute("spatial", 1) == 0 and (scale is None or scope.model.storage.info(scale).rank != 1):
        raise InputError(f"{node!r} has parameters for each position, which TensorRT does not take; {_ADVICE}")
    step.state(spatial=None)


def _resize(step: _Step) -> None:
    """Nearest rounds down, but up where it shrinks."""
    scales = arguments.listed(step.scope, step.node, "scales") or [1]
    step.proto.op_type = "Resize"
    step.proto.input.insert(1, "")
    step.state(coordinate_transformation_mode="asymmetric", nearest_mode="ceil" if min(scales) < 1 else "floor")
    if step.node.attribute("mode") == "bilinear":
        step.state(mode="linear")


def _scatter(step: _Step) -> None:
    step.proto.op_type = "ScatterElements"


def _softmax(step: _Step) -> None:
    """It used to work along all axes from its own on."""
    data, axis, result = step.node.inputs[0], step.node.attribute("axis", 1), step.node.outputs[0]
    step.state(axis=-1)
    if axis not in (-1, (step.scope.info(data).rank or 0) - 1):
        step.proto.input[0], step.proto.output[0] = step.add(step.before, "Flatten", data, axis=axis), step.name("flat")
        step.add(step.after, "Reshape", step.proto.output[0], step.add(step.before, "Shape", data))
        step.after[-1].output[0] = result


def _split(step: _Step) -> None:
    if not any(step.proto.input[1:]):
        step.state(num_outputs=len(step.node.outputs))


def _dft(step: _Step) -> None:
    step.give(2, np.array(step.node.attribute("axis", 1), np.int64))
    step.state(axis=None)


def _group_normalization(step: _Step) -> None:
    """It used to have a gain and a bias for each group."""
    channels, groups = (step.scope.info(step.node.input(0)).shape or (0, None))[1], step.node.attribute("num_groups")
    if not isinstance(channels, int):
        raise InputError(f"the opset cannot be raised, as the channels of {step.node!r} are not known")
    owners = step.constant(np.arange(channels) // (channels // groups))
    step.proto.input[1:] = [step.add(step.before, "Gather", name, owners) for name in step.node.inputs[1:]]


def _grid_sample(step: _Step) -> None:
    step.state(mode=step.node.attribute("mode", "").removeprefix("bi") or None)


# Each with the first opset that has the new form.
_CHANGES: list[tuple[int, Collection[str], Callable[[_Step], None]]] = [
    (9, ("Scan",), _scan),
    (9, ("BatchNormalization",), _batch_normalization),
    (11, operators.RESIZES, _resize),
    (11, ("Scatter",), _scatter),
    (13, operators.SOFTMAXES, _softmax),
    (16, ("RoiAlign",), lambda step: step.state(coordinate_transformation_mode="output_half_pixel")),
    (18, ("Split",), _split),
    (20, ("DFT",), _dft),
    (20, ("GridSample",), _grid_sample),
    (21, ("GroupNormalization",), _group_normalization),
]
