"""Rewrites the Q/DQ nodes that TensorRT refuses: it takes only signed, symmetric types of at most 8 bits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import (
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Pass,
    Refusal,
    Target,
    arguments,
    is_weight,
    operators,
    value_of,
)
from rewriter.pass_api.internal import refused_forms, takes

from ..common.builds import replacing
from ..common.releases import REQUIRED, is_older
from ..common.rounding import as_arithmetic, bounds_of

Quantizer = arguments.Quantizer
_INTEGERS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16, TensorProto.INT32)
_UINT8_MIDDLE = 128
_OPTIONAL_ZERO_POINT = (9, 0)
_ADVICE = "for INT8 speed, give --fit-int8, or quantize symmetrically"


def _read(graph: Graph, node: Node | None, op: str) -> Quantizer | None:
    found = arguments.quantizer(graph, node, op)
    return found if found and found.dtype in _INTEGERS and not found.has_blocks else None


def _is_centered_uint8(quantizer: Quantizer) -> bool:
    return quantizer.dtype == TensorProto.UINT8 and bool(np.all(quantizer.zero == _UINT8_MIDDLE))


def _takes_asymmetric(target: Target) -> bool:
    return takes("quantizer/asymmetric", target)


def _dequantizers(graph: Graph) -> list[Quantizer]:
    return [found for node in graph.nodes if (found := _read(graph, node, "DequantizeLinear"))]


class DequantizeConstants(Pass):
    """TensorRT's Q/DQ layers take only signed, symmetric types of at most 8 bits. An INT32 bias, which ONNX Runtime's
    quantizer writes, becomes a float bias, and UINT8 weights with a zero point of 128 become INT8: the layer stays in
    INT8. Other unsigned, asymmetric or 16-bit weights become floats, and their layer no longer runs in INT8. So do
    weights whose scales run along another axis than the output channels, and those of a layer that has no INT8 kernel.
    """

    summary = "Store an INT32 bias, or other weights whose quantization TensorRT refuses, as floats"
    traits = REQUIRED
    example = Example(
        "float[1,16,8,8] x",
        before="a = DequantizeLinear(int32[32], 0.01); y = Conv(x, float[32,16,1,1], a)",
        after="y = Conv(x, float[32,16,1,1], float[32])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for after in _dequantizers(graph):
            node = after.node
            before = _read(graph, graph.producer(node.input(0)), "QuantizeLinear")
            if after.is_symmetric_int8 or not graph.is_constant((before or after).node.input(0)):
                continue
            if _takes_asymmetric(context.target) and after.dtype in (TensorProto.INT8, TensorProto.UINT8):
                continue
            name = TensorProto.DataType.Name(after.dtype)
            if before is None and _is_centered_uint8(after):
                yield Candidate([node], partial(_build_signed_weights, after), "store the UINT8 weights as INT8")
            elif after.dtype == TensorProto.INT32:
                yield Candidate([node], partial(_build_floats, before, after), "store the INT32 bias as floats")
            else:
                summary = f"store the {name} weights as floats, so their layer does not run in INT8; {_ADVICE}"
                yield Candidate([node], partial(_build_floats, before, after), summary)
        for node in graph.nodes:
            if node.op in operators.WEIGHTED:
                yield from _unusable_weights(graph, node, context.target)


def _unusable_weights(graph: Graph, layer: Node, target: Target) -> Iterator[Candidate]:
    after = _read(graph, graph.producer(layer.input(1)), "DequantizeLinear")
    if after is None or not is_weight(graph, layer.inputs[1]):
        return
    if reasons := [why for key, why in refused_forms(graph, layer, target).items() if key.startswith("weights/")]:
        before = _read(graph, graph.producer(after.node.input(0)), "QuantizeLinear")
        summary = f"store the weights as floats, so their layer does not run in INT8: {reasons[0]}"
        yield Candidate([after.node, layer], partial(_build_floats, before, after), summary)


def _build_floats(before: Quantizer | None, after: Quantizer, edit: Edit) -> None:
    values = value_of(edit, (before or after).node.inputs[0])
    if before is not None:
        scale, zero = before.parameters(values.ndim)
        values = np.clip(np.rint(values.astype(np.float32) / scale) + zero, *bounds_of(before))
    scale, zero = after.parameters(values.ndim)
    floats = (values.astype(np.int64) - zero).astype(np.float32) * scale
    output = after.node.outputs[0]
    edit.replace(output, edit.literal(floats, output))


def _signed(edit: Edit, node: Node, /, data: str, **attributes: None) -> str:
    """A quantizer on `data`, with a zero point of 0 in INT8."""
    zero = edit.store(np.zeros(value_of(edit, node.inputs[1]).shape, np.int8))
    return edit.clone(node, [data, node.inputs[1], zero], "", **attributes)[0]


def _build_signed_weights(after: Quantizer, edit: Edit) -> None:
    node = after.node
    values = (value_of(edit, node.inputs[0]).astype(np.int16) - _UINT8_MIDDLE).astype(np.int8)
    edit.replace(node.outputs[0], _signed(edit, node, edit.store(values, node.inputs[0])))


class RepairQuantizers(Pass):
    """A UINT8 pair with a zero point of 128 becomes an INT8 pair. Any other unsigned, asymmetric or 16-bit pair
    becomes Div, Round, Clip and Mul in FP32, so its layers no longer run in INT8; for speed, quantize symmetrically.
    That includes UINT8 with a zero point of 0, which TensorRT builds and clips as INT8. Asymmetric 8-bit pairs stay
    for a DLA from TensorRT 10.11 on. For TensorRT 8, a missing zero point is stated.
    """

    summary = "Rewrite asymmetric, unsigned and 16-bit Q/DQ pairs, which TensorRT refuses, with the same values"
    traits = REQUIRED
    example = Example(
        "float[1,16,8,8] x",
        before="a = QuantizeLinear(x, 0.1, uint8{128}); y = DequantizeLinear(a, 0.1, uint8{128})",
        after="a = QuantizeLinear(x, 0.1, int8{0}); y = DequantizeLinear(a, 0.1, int8{0})",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not any(node.op in operators.QUANTIZERS for node in graph.nodes):
            return
        found = _dequantizers(graph)
        if is_older(context.target, _OPTIONAL_ZERO_POINT):
            for each in found:
                if each.is_symmetric_int8 and not each.node.input(2):
                    yield Candidate(
                        [each.node], replacing(each.node, _signed, each.node.inputs[0]), "state the zero point"
                    )
        if _takes_asymmetric(context.target):
            return
        for after in found:
            before = _read(graph, graph.producer(after.node.input(0)), "QuantizeLinear")
            if before is None or graph.is_constant(before.node.input(0)):
                continue
            if not (before.is_symmetric_int8 and after.is_symmetric_int8):
                yield from _pair(before, after)


def _pair(before: Quantizer, after: Quantizer) -> Iterator[Candidate]:
    nodes = [after.node, before.node]
    if _is_centered_uint8(before) and _is_centered_uint8(after):
        yield Candidate(nodes, partial(_build_signed_pair, before, after), "quantize to INT8 in place of UINT8")
    elif before.scale.size == after.scale.size == 1:
        summary = f"round and clip in floating point, so the layers behind the Q/DQ pair do not run in INT8; {_ADVICE}"
        yield Candidate(nodes, partial(_build_arithmetic, before, after), summary)


def _build_signed_pair(before: Quantizer, after: Quantizer, edit: Edit) -> None:
    data = _signed(edit, before.node, before.node.inputs[0], output_dtype=None)
    edit.replace(after.node.outputs[0], _signed(edit, after.node, data))


def _build_arithmetic(before: Quantizer, after: Quantizer, edit: Edit) -> None:
    edit.replace(after.node.outputs[0], as_arithmetic(edit, before.node.inputs[0], before, after))
