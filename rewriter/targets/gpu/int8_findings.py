"""The precision that each layer of a Q/DQ model is predicted to run in, and what keeps it from INT8."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

from rewriter.graph import arguments, int8, operators
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.view import flops
from rewriter.report.records import Finding
from rewriter.targets.gpu.classic_int8 import Int8Flow
from rewriter.targets.gpu.classic_layout import Layouts
from rewriter.targets.gpu.classic_myelin import Signs

_FIT = "give --fit-int8, which is lossy, or "
# By code: what is wrong, and the cure.
RULES = {
    "int8-asymmetric": (
        "its range is asymmetric or UINT8, and TensorRT runs only symmetric INT8",
        _FIT + "quantize symmetrically to INT8",
    ),
    "int8-scale-axis": (
        "TensorRT takes one scale for its data, and scales only along the output channels for its weights",
        "quantize its data per tensor and its weights per output channel; for the weights, --fit-int8 does that",
    ),
    "int8-float-weights": (
        "its weights have no Q/DQ nodes, so it runs in floating point, and the pair on its data as copies",
        _FIT + "export it with the weights' Q/DQ nodes",
    ),
    "int8-float-residual": (
        "one input of this Add is in floating point, so the layer ahead writes floats, which a copy then quantizes",
        _FIT + "quantize the residual",
    ),
    "int8-parted-sum": (
        "a Q/DQ pair parts this Add from the convolution ahead, so it runs as a kernel of its own",
        _FIT + "leave that convolution's result unquantized",
    ),
    "int8-concat-scales": (
        "the tensors of this Concat have different scales, so they are converted on their way",
        _FIT + "give them one scale",
    ),
    "int8-lone-pair": (
        "nothing reads this pair in INT8, so it only costs a copy",
        _FIT + "remove the pair",
    ),
}
_BYTES = (TensorProto.INT8, TensorProto.UINT8)


@dataclass(frozen=True)
class Prediction:
    """`layers` has each convolution and matrix product, with whether it runs in INT8 and its FLOPs."""

    layers: list[tuple[Node, bool, int]]
    findings: list[Finding]

    def to_dict(self) -> dict[str, Any]:
        total = sum(work for _, _, work in self.layers)
        listed = [
            {"node": n.name, "op": n.op, "precision": "int8" if is_int8 else "float"} for n, is_int8, _ in self.layers
        ]
        share = sum(work for _, is_int8, work in self.layers if is_int8) / total if total else None
        return {"flops_share": share, "layers": listed}


class _Reader:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._layouts = scope, Layouts(scope, Signs())
        self.flow = Int8Flow(self._layouts)

    def codes(self, node: Node) -> Iterator[str]:
        if node.op in operators.WEIGHTED:
            yield from self._of_a_layer(node)
        elif node.op == "Add":
            yield from self._of_a_sum(node)
        elif node.op == "Concat" and len(self._scales_of(node)) > 1:
            yield "int8-concat-scales"
        elif node.op in operators.QUANTIZERS and self._is_asymmetric(node):
            yield "int8-asymmetric"
        elif node.op == "QuantizeLinear" and self._stands_alone(node):
            yield "int8-lone-pair"

    def _is_asymmetric(self, node: Node) -> bool:
        """A pair is named by its Q node."""
        found, source = arguments.quantizer(self._scope, node), self._scope.definition(node.inputs[0])
        if found is None or found.dtype not in _BYTES or (source is not None and source.op == "QuantizeLinear"):
            return False
        return found.dtype == TensorProto.UINT8 or bool(found.zero.any())

    def _of_a_layer(self, node: Node) -> Iterator[str]:
        scope, data = self._scope, int8.int8_factor(self._scope, node.input(0))
        if data is None or is_weight(scope, node.inputs[0]):
            return
        if data.axis is not None or int8.has_misplaced_scales(scope, node):
            yield "int8-scale-axis"
        elif scope.is_constant(node.input(1)) and int8.has_int8_kernel(scope, node):
            yield "int8-float-weights"

    def _is_an_own_result(self, name: str) -> bool:
        """Whether an INT8 convolution makes a tensor for one reader."""
        source = self._scope.producer(name)
        if source is None or source.op != "Conv":
            return False
        return self._layouts.flow.has_one_use(name) and self.flow.runs_in_int8(source)

    def _is_a_rounded_result(self, name: str) -> bool:
        """The same, behind a pair."""
        for op in ("DequantizeLinear", "QuantizeLinear"):
            source = self._scope.producer(name)
            if source is None or source.op != op or not self._layouts.flow.has_one_use(name):
                return False
            name = source.inputs[0]
        return self._is_an_own_result(name)

    def _of_a_sum(self, node: Node) -> Iterator[str]:
        flow, names = self.flow, self._layouts.operands(node)
        if len(names) != 2 or not any(flow.scales_ahead(flow.result_of(node))):
            return
        if any(map(self._is_an_own_result, names)) and not any(map(flow.behind, names)):
            yield "int8-float-residual"
        elif any(map(self._is_a_rounded_result, names)) and all(map(flow.behind, names)):
            yield "int8-parted-sum"

    def _scales_of(self, concat: Node) -> set[float]:
        """Those of its result, and those that its inputs have for other readers or already."""
        scales = self.flow.scales_ahead(concat.outputs[0]) - {None}
        names = self._layouts.operands(concat)
        if scales or all(map(self.flow.behind, names)):
            for name in names:
                scales |= {self.flow.behind(name), *self.flow.scales_ahead(name)}
        return set(filter(None, scales))

    def _stands_alone(self, quantizer: Node) -> bool:
        """Not if another finding gives the reason: a layer that it is meant for, or a Concat."""
        flow = self._layouts.flow
        if int8.scale_of(self._scope, quantizer, quantizer.op) is None or not flow.is_data(quantizer.inputs[0]):
            return False
        pairs = flow.readers(quantizer.outputs[0])
        if not pairs or any(each.op != "DequantizeLinear" or not self.flow.converted(each) for each in pairs):
            return False
        readers = [reader for each in pairs for reader in flow.readers(each.outputs[0])]
        return not any(self.flow.takes_int8(each) or any(self.codes(each)) for each in readers)


def is_quantized(model: Model) -> bool:
    """Whether an activation is dequantized from 8-bit integers."""
    return any(
        node.op == "DequantizeLinear"
        and arguments.integer_type(scope, node) in _BYTES
        and not is_weight(scope, node.outputs[0])
        for scope in model.scopes()
        for node in scope.members
    )


def predict(model: Model) -> Prediction:
    layers: list[tuple[Node, bool, int]] = []
    places: list[tuple[str, Node]] = []
    for scope in model.scopes():
        reader = _Reader(scope)
        for node in scope.nodes:
            if node.op in operators.WEIGHTED:
                layers.append((node, reader.flow.runs_in_int8(node), flops(scope, node)))
            places += [(code, node) for code in reader.codes(node)]
    return Prediction(layers, [Finding(code, "note", node.name, *RULES[code]) for code, node in places])
