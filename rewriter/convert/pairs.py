"""Writes symmetric INT8 Q/DQ nodes into a model that has none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from rewriter.convert.pair_places import Places
from rewriter.graph import weight_grids
from rewriter.graph.inference import derived
from rewriter.graph.model import Model
from rewriter.graph.node import Node, bodies_of, proto_of
from rewriter.graph.serialize import copy_of, keep_only, refill
from rewriter.graph.tensors import Array, numpy_type
from rewriter.text import fresh


@dataclass(frozen=True)
class Quantized:
    """`rounded` is the number of layers whose weights lay on no INT8 grid, and so have changed."""

    model: Model
    rounded: int


class _Writer:
    def __init__(self, model: Model, places: Places) -> None:
        self._graph, self._places, self._scales = model.graph, places, places.shared_scales()
        self._taken = set(model.names)
        self._twins: dict[str, str] = {}
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.rounded = 0
        for node in self._graph.nodes:
            self._copy(node)

    def _copy(self, node: Node) -> None:
        proto = copy_of(proto_of(node))
        proto.input[:] = [self._pair(n) if node in self._places.readers.get(n, ()) else n for n in node.inputs]
        if node in self._places.layers and (weights := self._graph.weights(node.inputs[1])) is not None:
            proto.input[1] = self._weights(node.inputs[1], weights, weight_grids.scale_axis(self._graph, node))
        self.nodes.append(proto)

    def _store(self, stem: str, value: Array) -> str:
        name = fresh(stem, self._taken)
        self.constants[name] = value
        return name

    def _parameters(self, stem: str, scales: Array) -> list[str]:
        return [self._store(f"{stem}/scale", scales), self._store(f"{stem}/zero", np.zeros(scales.shape, np.int8))]

    def _add(self, stem: str, op: str, inputs: list[str], **attributes: Any) -> str:
        result = fresh(f"{stem}/{op}", self._taken)
        self.nodes.append(helper.make_node(op, inputs, [result], result, **attributes))
        return result

    def _pair(self, name: str) -> str:
        if name not in self._twins:
            dtype = numpy_type(self._graph.info(name).dtype)
            parameters = self._parameters(name, np.array(self._scales[name], dtype))
            steps = self._add(name, "QuantizeLinear", [name, *parameters])
            self._twins[name] = self._add(name, "DequantizeLinear", [steps, *parameters])
        return self._twins[name]

    def _weights(self, name: str, weights: Array, axis: int | None) -> str:
        """Each layer gets a DQ node of its own, as TensorRT fuses one into a single reader."""
        scales = weight_grids.grid_scales(weights, axis)
        if scales is None:
            scales = weight_grids.peak_scales(weights, axis)
            self.rounded += 1
        steps = self._store(f"{name}/int8", weight_grids.integers_of(weights, scales, axis))
        return self._add(name, "DequantizeLinear", [steps, *self._parameters(name, scales)], axis=axis)


def with_quantizers(model: Model, places: Places) -> Quantized:
    """Convert an unedited model."""
    graph, written, proto = model.graph, _Writer(model, places), copy_of(model.proto)
    read = {name for node in written.nodes for name in node.input}
    read.update(graph.outputs, (name for node in graph.nodes for body in bodies_of(node) for name in body.captures()))
    gone = {layer.inputs[1] for layer in places.layers if graph.weights(layer.inputs[1]) is not None} - read
    refill(proto.graph.node, [node for node in written.nodes if not gone.issuperset(node.output)])
    for values in (proto.graph.initializer, proto.graph.input, proto.graph.value_info):
        keep_only(values, lambda value: value.name not in gone)
    proto.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in written.constants.items())
    return Quantized(derived(model, proto), written.rounded)
