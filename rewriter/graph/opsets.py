"""Raises a model of opset 7 or 8 to opset 9, the oldest that passes write.

Only three operators changed their form between these. ONNX's own converter is not used, as it rewrites the declared
shapes too and refuses the BatchNormalization that MXNet exports.
"""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from rewriter.errors import InputError
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of, subgraphs_in
from rewriter.graph.serialize import copy_of
from rewriter.text import fresh

OLDEST_READ, OLDEST_WRITTEN = 7, 9
FIRST_IR_WITH_FUNCTIONS = 8
_ADVICE = f"export the model with opset {OLDEST_WRITTEN} or later"


def raised(old: Model) -> Model:
    """A model that computes the same in opset 9, with `old` as its `unconverted`."""
    if old.graph.opset < OLDEST_READ:
        raise InputError(f"opset {old.graph.opset} is too old; convert the model to opset {OLDEST_READ} or later")
    proto = copy_of(old.proto)
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = OLDEST_WRITTEN
    _convert(old.graph, proto.graph)
    model = Model(proto, old.storage, old.path)
    model.unconverted = old
    return model


def conversion_note(model: Model) -> str | None:
    """For the report, once the model is rewritten."""
    if model.unconverted is None:
        return None
    opset = model.unconverted.graph.opset
    if model.changed:
        return f"the model was converted from opset {opset} to opset {OLDEST_WRITTEN}, which the rewrites need"
    return f"the model keeps its opset {opset}; a rewrite would have converted it to opset {OLDEST_WRITTEN}"


def _drop(proto: NodeProto, attribute: str) -> None:
    for index, each in enumerate(proto.attribute):
        if each.name == attribute:
            del proto.attribute[index]
            return


def _convert(scope: Scope, graph: GraphProto) -> None:
    """Edit `graph`, which is a copy of the scope's."""
    holders: dict[int, NodeProto] = {}
    for place, (node, proto) in enumerate(zip(scope.members, graph.node, strict=True)):
        for body, subgraph in zip(bodies_of(node), subgraphs_in(proto), strict=False):
            _convert(body, subgraph)
        if node.op == "Scan":
            raise InputError(f"{node!r} has the batch axis of opset 8, which TensorRT does not take; {_ADVICE}")
        if node.op == "BatchNormalization":
            _require_per_channel(scope, node)
            _drop(proto, "spatial")
        if node.op == "Upsample" and node.attribute("scales"):
            holders[place] = _scales(scope.model, node)
            proto.input.append(holders[place].output[0])
            _drop(proto, "scales")
    for place in reversed(holders):
        graph.node.insert(place, holders[place])


def _require_per_channel(scope: Scope, node: Node) -> None:
    """MXNet writes spatial=0 with one parameter for each channel, which every runtime reads as spatial=1."""
    scale = scope.owner(node.input(1)).initializers.get(node.input(1))
    if node.attribute("spatial", 1) == 0 and (scale is None or scope.model.storage.info(scale).rank != 1):
        raise InputError(f"{node!r} has parameters for each position, which TensorRT does not take; {_ADVICE}")


def _scales(model: Model, node: Node) -> NodeProto:
    name = fresh(f"{node.name}/scales", model.names)
    values = numpy_helper.from_array(np.array(node.attribute("scales"), np.float32))
    return helper.make_node("Constant", [], [name], name, value=values)
