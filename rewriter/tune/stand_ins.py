"""Small layers in place of a block's neighbours, which give its tensors the layouts that they have in the model.

Without them TensorRT would give each border of the block the layout of a model's input: linear, in FP32.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from rewriter.graph import arguments, operators
from rewriter.graph.node import Node
from rewriter.graph.tensors import Array, Info, Shape, numpy_type
from rewriter.targets.gpu.classic_kernels import VECTOR
from rewriter.targets.gpu.classic_layout import Layouts

MARK = "/stand-in"  # in the name of each of their nodes and tensors
_WIDTH = 16  # channels or features on a stand-in's far side
_CONVOLUTION_RANKS = (3, 4, 5)


class StandIn(Enum):
    CONVOLUTION = "convolution"  # channels-last
    ACTIVATED = "activated convolution"  # the same, but it takes on none of the block's scales and sums
    PRODUCT = "product"  # linear, in the engine's precision
    NORM = "norm"  # linear, and compiled by Myelin with what adjoins it


def _fitting(layouts: Layouts, name: str, is_packed: bool, is_compiled: bool) -> StandIn | None:
    info = layouts.side.sample_info(name)
    shape = info.static or ()
    if info.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16) or not layouts.flow.is_data(name) or len(shape) < 2:
        return None
    if is_packed and len(shape) in _CONVOLUTION_RANKS:
        return StandIn.CONVOLUTION
    if is_compiled and shape[-1] >= VECTOR:
        return StandIn.NORM
    return None if shape[-1] % VECTOR else StandIn.PRODUCT


def ahead(layouts: Layouts, name: str, inside: Mapping[Node, None]) -> StandIn | None:
    """For an input of the block whose nodes are `inside`; None if it is an input of the model, or nothing fits."""
    source = layouts.side.producer(name)
    if source is None:
        return None
    found = _fitting(layouts, name, layouts.is_packed(name), source in layouts.myelin)
    may_fuse = any(reader in inside and reader.op in operators.POINTWISE for reader in layouts.readers(name))
    does_fuse = source.op in operators.CONVOLUTIONS and layouts.flow.has_one_use(name)
    return StandIn.ACTIVATED if found is StandIn.CONVOLUTION and may_fuse and not does_fuse else found


def behind(layouts: Layouts, name: str, inside: Mapping[Node, None]) -> StandIn | None:
    """For an output of the block."""
    readers = [reader for reader in layouts.readers(name) if reader not in inside]
    if not readers or layouts.side.is_output(name):
        return None
    is_packed, is_compiled = any(map(layouts.reads_packed, readers)), any(each in layouts.myelin for each in readers)
    return _fitting(layouts, name, is_packed, is_compiled)


class _Writer:
    """Writes one stand-in, for the tensor `name` of a block."""

    def __init__(self, model: ModelProto, name: str, info: Info) -> None:
        self._model, self._name, self._dtype = model, name, info.dtype
        self._shape: Shape = info.static or ()
        self.nodes: list[Any] = []

    def _constant(self, values: Array) -> str:
        name = f"{self._name}{MARK}/constant{len(self._model.graph.initializer)}"
        typed = values.astype(numpy_type(self._dtype)) if values.dtype.kind == "f" else values
        self._model.graph.initializer.append(numpy_helper.from_array(typed, name))
        return name

    def _weights(self, terms: int, *shape: int) -> str:
        return self._constant(np.random.default_rng(0).standard_normal(shape) / math.sqrt(terms))

    def _op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._name}{MARK}/{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _mean(self, data: str) -> str:
        if arguments.place("ReduceMean", self._model.opset_import[0].version, "axes") is None:
            return self._op("ReduceMean", data, axes=[len(self._shape) - 1])
        return self._op("ReduceMean", data, self._constant(np.array([len(self._shape) - 1], np.int64)))

    def _norm(self, data: str) -> str:
        """Spelled out, as every opset and release takes it."""
        centred = self._op("Sub", data, self._mean(data))
        variance = self._mean(self._op("Pow", centred, self._constant(np.array(2.0))))
        scaled = self._op("Div", centred, self._op("Sqrt", self._op("Add", variance, self._constant(np.array(1e-4)))))
        gain, shift = (self._constant(np.full(self._shape[-1], value)) for value in (1.5, 0.25))
        return self._op("Add", self._op("Mul", scaled, gain), shift)

    def far_shape(self, kind: StandIn) -> Shape:
        if kind is StandIn.NORM:
            return self._shape
        if kind is StandIn.PRODUCT:
            return (*self._shape[:-1], _WIDTH)
        return (self._shape[0], _WIDTH, *self._shape[2:])

    def write(self, kind: StandIn, data: str, source: Shape, result: Shape) -> str:
        if kind is StandIn.NORM:
            return self._norm(data)
        if kind is StandIn.PRODUCT:
            return self._op("MatMul", data, self._weights(source[-1], source[-1], result[-1]))
        kernel = [1] * (len(source) - 2)
        made = self._op("Conv", data, self._weights(source[1], result[1], source[1], *kernel), kernel_shape=kernel)
        return self._op("Relu", made) if kind is StandIn.ACTIVATED else made


def surround(model: ModelProto, stand_ins: Mapping[str, StandIn], infos: Mapping[str, Info]) -> None:
    """Put each stand-in ahead of the input or behind the output that it is for."""
    graph, nodes = model.graph, list(model.graph.node)
    for value in (each for each in graph.input if each.name in stand_ins):
        name, info = value.name, infos[value.name]
        writer = _Writer(model, name, info)
        far = writer.far_shape(stand_ins[name])
        value.CopyFrom(helper.make_tensor_value_info(f"{name}{MARK}", info.dtype, far))
        writer.write(stand_ins[name], value.name, far, info.static or ())
        writer.nodes[-1].output[0] = name
        nodes[:0] = writer.nodes
    for value in (each for each in graph.output if each.name in stand_ins):
        name, info = value.name, infos[value.name]
        writer = _Writer(model, name, info)
        value.name = writer.write(stand_ins[name], name, info.static or (), writer.far_shape(stand_ins[name]))
        nodes += writer.nodes
    graph.ClearField("node")
    graph.node.extend(nodes)
