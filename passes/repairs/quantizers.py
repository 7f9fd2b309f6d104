"""Rewrites the Q/DQ nodes that TensorRT refuses: it takes only signed, symmetric types of at most 8 bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import (
    Array,
    Candidate,
    Context,
    Edit,
    Graph,
    Node,
    Pass,
    Refusal,
    Target,
    Traits,
    operators,
    value_of,
)

from ..common.releases import REQUIRED, is_older

_INTEGERS: dict[int, Any] = {
    TensorProto.INT8: np.int8,
    TensorProto.UINT8: np.uint8,
    TensorProto.INT16: np.int16,
    TensorProto.UINT16: np.uint16,
    TensorProto.INT32: np.int32,
}
_UINT8_MIDDLE = 128
_ASYMMETRIC_ON_A_DLA = (10, 11)
_OPTIONAL_ZERO_POINT = (9, 0)
_ACCEPTED = "accepted"  # the kind for a UINT8 pair on float weights, in a model that parses
_ADVICE = "for INT8 speed, quantize symmetrically (in ONNX Runtime, with ActivationSymmetric and QInt8)"


@dataclass(frozen=True)
class _Quantizer:
    """A QuantizeLinear or DequantizeLinear with constant parameters. `dtype` is that of its integers."""

    node: Node
    dtype: int
    scale: Array
    zero: Array

    @staticmethod
    def of(graph: Graph, node: Node | None, op: str) -> _Quantizer | None:
        if node is None or node.op != op or node.attribute("block_size"):
            return None
        dtype = graph.info(node.input(0) if op == "DequantizeLinear" else node.outputs[0]).dtype
        if dtype not in _INTEGERS:
            return None
        scale = graph.constant(node.input(1))
        zero = graph.constant(node.input(2)) if node.input(2) else np.zeros((), np.int64)
        if scale is None or zero is None:
            return None
        return _Quantizer(node, dtype, scale, zero.astype(np.int64))

    @property
    def is_plain_int8(self) -> bool:
        return self.dtype == TensorProto.INT8 and not self.zero.any()

    @property
    def is_centered_uint8(self) -> bool:
        return self.dtype == TensorProto.UINT8 and bool(np.all(self.zero == _UINT8_MIDDLE))

    @property
    def is_refused(self) -> bool:
        """The parser takes UINT8 with a zero point of 0, but reads it as INT8."""
        return self.dtype not in (TensorProto.INT8, TensorProto.UINT8) or bool(self.zero.any())

    @property
    def bounds(self) -> tuple[int, int]:
        limits = np.iinfo(_INTEGERS[self.dtype])
        return int(limits.min), int(limits.max)

    def parameters(self, rank: int) -> tuple[Array, Array]:
        """The scale in FP32 and the zero point, shaped to broadcast over the data."""
        shape = [1] * rank
        if self.scale.size > 1:
            shape[self.node.attribute("axis", 1)] = -1
        return self.scale.astype(np.float32).reshape(shape), self.zero.reshape(shape)


def _takes_asymmetric(target: Target) -> bool:
    return bool(target.dla_limits) and not is_older(target, _ASYMMETRIC_ON_A_DLA)


def _dequantizers(graph: Graph) -> list[_Quantizer]:
    return [found for node in graph.nodes if (found := _Quantizer.of(graph, node, "DequantizeLinear"))]


class DequantizeConstants(Pass):
    summary = "Store an INT32 bias, or other weights whose quantization TensorRT refuses, as floats"
    traits = REQUIRED
    traits_by_kind = MappingProxyType({_ACCEPTED: Traits(proven_on=(), doubt="the parser takes the original")})

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        found = _dequantizers(graph)
        is_refused = any(each.is_refused for each in found)
        for after in found:
            node = after.node
            before = _Quantizer.of(graph, graph.producer(node.input(0)), "QuantizeLinear")
            if after.is_plain_int8 or not graph.is_constant((before or after).node.input(0)):
                continue
            if _takes_asymmetric(context.target) and after.dtype in (TensorProto.INT8, TensorProto.UINT8):
                continue
            name = TensorProto.DataType.Name(after.dtype)
            if before is None and after.is_centered_uint8:
                yield Candidate([node], partial(_build_signed_weights, after), "store the UINT8 weights as INT8")
            elif after.dtype == TensorProto.INT32:
                yield Candidate([node], partial(_build_floats, before, after), "store the INT32 bias as floats")
            else:
                summary = f"store the {name} weights as floats, so their layer does not run in INT8; {_ADVICE}"
                kind = "" if is_refused or before is None else _ACCEPTED
                yield Candidate([node], partial(_build_floats, before, after), summary, kind=kind)


def _build_floats(before: _Quantizer | None, after: _Quantizer, edit: Edit) -> None:
    values = value_of(edit, (before or after).node.inputs[0])
    if before is not None:
        scale, zero = before.parameters(values.ndim)
        values = np.clip(np.rint(values.astype(np.float32) / scale) + zero, *before.bounds)
    scale, zero = after.parameters(values.ndim)
    floats = (values.astype(np.int64) - zero).astype(np.float32) * scale
    output = after.node.outputs[0]
    edit.replace(output, edit.literal(floats, output))


def _signed_zero(quantizer: _Quantizer, edit: Edit) -> str:
    return edit.store(np.zeros(quantizer.scale.shape, np.int8))


def _build_signed_weights(after: _Quantizer, edit: Edit) -> None:
    node = after.node
    values = (value_of(edit, node.inputs[0]).astype(np.int16) - _UINT8_MIDDLE).astype(np.int8)
    inputs = [edit.store(values, node.inputs[0]), node.inputs[1], _signed_zero(after, edit)]
    edit.replace(node.outputs[0], edit.clone(node, inputs)[0])


class RepairQuantizers(Pass):
    summary = "Rewrite asymmetric, unsigned and 16-bit Q/DQ pairs, which TensorRT refuses, with the same values"
    traits = REQUIRED

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not any(node.op in operators.QUANTIZERS for node in graph.nodes):
            return
        found = _dequantizers(graph)
        if is_older(context.target, _OPTIONAL_ZERO_POINT):
            for each in found:
                if each.is_plain_int8 and not each.node.input(2):
                    yield Candidate([each.node], partial(_build_zero_point, each), "state the zero point")
        # A model that parses keeps its UINT8 pairs, so that its engine computes what it did.
        if _takes_asymmetric(context.target) or not any(each.is_refused for each in found):
            return
        for after in found:
            before = _Quantizer.of(graph, graph.producer(after.node.input(0)), "QuantizeLinear")
            if before is None or graph.is_constant(before.node.input(0)):
                continue
            if not (before.is_plain_int8 and after.is_plain_int8):
                yield _pair(before, after)


def _pair(before: _Quantizer, after: _Quantizer) -> Candidate | Refusal:
    nodes = [after.node, before.node]
    if before.is_centered_uint8 and after.is_centered_uint8:
        return Candidate(nodes, partial(_build_signed_pair, before, after), "quantize to INT8 in place of UINT8")
    if before.scale.size > 1 or after.scale.size > 1:
        return Refusal(after.node, "per-channel-activation", "the asymmetric Q/DQ pair has a scale for each channel")
    summary = f"round and clip in floating point, so the layers behind the Q/DQ pair do not run in INT8; {_ADVICE}"
    return Candidate(nodes, partial(_build_arithmetic, before, after), summary)


def _build_zero_point(quantizer: _Quantizer, edit: Edit) -> None:
    node = quantizer.node
    edit.replace(node.outputs[0], edit.clone(node, [*node.inputs[:2], _signed_zero(quantizer, edit)])[0])


def _build_signed_pair(before: _Quantizer, after: _Quantizer, edit: Edit) -> None:
    [data] = edit.clone(before.node, [*before.node.inputs[:2], _signed_zero(before, edit)], output_dtype=None)
    [data] = edit.clone(after.node, [data, after.node.inputs[1], _signed_zero(after, edit)])
    edit.replace(after.node.outputs[0], data)


def _build_arithmetic(before: _Quantizer, after: _Quantizer, edit: Edit) -> None:
    """The steps of the two operators, in FP32, with the zero point moved into the bounds."""

    def scalar(value: float) -> str:
        return edit.store(np.array(value, np.float32))

    data, output = before.node.inputs[0], after.node.outputs[0]
    if edit.info(data).dtype != TensorProto.FLOAT:
        data = edit.op("Cast", data, to=TensorProto.FLOAT)
    zero = before.zero.item()
    steps = edit.op("Round", edit.op("Div", data, scalar(before.scale.item())))
    low, high = (scalar(bound - zero) for bound in before.bounds)
    steps = edit.op("Clip", steps, low, high)
    if edit.graph.can_be_nan(before.node.inputs[0]):  # a Clip lets it through; ONNX Runtime quantizes it to the least
        steps = edit.op("Where", edit.op("Greater", steps, low), steps, low)
    if zero != after.zero.item():
        steps = edit.op("Add", steps, scalar(zero - after.zero.item()))
    result = edit.op("Mul", steps, scalar(after.scale.item()))
    if edit.info(output).dtype not in (0, TensorProto.FLOAT):
        result = edit.op("Cast", result, to=edit.info(output).dtype)
    edit.replace(output, result)
