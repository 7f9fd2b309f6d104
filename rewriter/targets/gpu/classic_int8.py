"""Predicts which tensors of a Q/DQ model classic TensorRT keeps in INT8, and which Q and DQ nodes it runs as copies.

It moves each Q node back and each DQ node forward, past nodes that only pick values. A kernel whose inputs all arrive
in INT8 then takes in their DQ nodes, and the Q node of its result.
"""

from __future__ import annotations

import math

from rewriter.graph import int8, operators
from rewriter.graph.node import Node
from rewriter.graph.selections import picked_from
from rewriter.targets.gpu.classic_dataflow import Dataflow

_ARITHMETIC = operators.POINTWISE - operators.QUANTIZERS
_DEEPEST = 12  # nodes between a quantizer and the kernel that takes it in


class Int8Flow:
    """The answers are remembered, so the side must not change meanwhile."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._side = flow, flow.side
        self._ahead: dict[str, float | None] = {}
        self._behind: dict[str, float | None] = {}
        self._layers: dict[Node, bool] = {}

    def behind(self, name: str) -> float | None:
        """The scale with which a tensor arrives in INT8."""
        if name not in self._behind:
            self._behind[name] = int8.scale_behind(self._side, name)
        return self._behind[name]

    def ahead(self, name: str, depth: int = _DEEPEST) -> float | None:
        """The scale to which all readers of a tensor quantize it."""
        if name not in self._ahead:
            if not depth or self._side.is_output(name):
                return None
            scales = {scale for node in self._flow.readers(name) for scale in self._wanted_by(node, depth)}
            self._ahead[name] = scales.pop() if len(scales) == 1 else None
        return self._ahead[name]

    def _wanted_by(self, node: Node, depth: int) -> list[float | None]:
        if self._picks(node):
            return [self.ahead(name, depth - 1) for name in node.outputs if self._is_used(name)]
        return [int8.scale_of(self._side, node, "QuantizeLinear")]

    def _picks(self, node: Node) -> bool:
        return node.op == "Concat" or int8.lets_quantizers_pass(self._side, node)

    def _is_used(self, name: str) -> bool:
        return self._side.is_output(name) or bool(self._flow.readers(name))

    def is_int8(self, name: str) -> bool:
        """Whether a tensor takes one byte for an element."""
        source = self._side.producer(name)
        if source is not None and source.op == "QuantizeLinear":
            return True
        return self.behind(name) is not None or (self.ahead(name) is not None and not self.left_to_quantize(name))

    def runs_in_int8(self, layer: Node) -> bool:
        """A 3D convolution has INT8 kernels only with an INT8 result."""
        if layer not in self._layers:
            side, conv = self._side, self._side.convolution(layer)
            fits = int8.reads_int8(side, layer) and int8.has_int8_kernel(side, layer)
            is_3d = conv is not None and len(conv.axes) > 2
            self._layers[layer] = (
                fits and not int8.has_misplaced_scales(side, layer) and (not is_3d or self.ends_in_a_quantizer(layer))
            )
        return self._layers[layer]

    def last_of_its_kernel(self, node: Node, depth: int = _DEEPEST) -> Node:
        """Follows the pointwise nodes behind a node. The last reader is where a SiLU's paths meet again."""
        readers = self._flow.readers(node.outputs[0])
        if not depth or not readers or self._side.is_output(node.outputs[0]):
            return node
        if any(reader.op not in _ARITHMETIC for reader in readers):
            return node
        ends = {self.last_of_its_kernel(reader, depth - 1) for reader in readers[:2]} if len(readers) < 3 else set()
        return ends.pop() if len(ends) == 1 else node

    def ends_in_a_quantizer(self, node: Node) -> bool:
        return self.ahead(self.last_of_its_kernel(node).outputs[0]) is not None

    def writes_int8(self, layer: Node) -> bool:
        result = self.last_of_its_kernel(layer).outputs[0]
        return self.ahead(result) is not None and not self.left_to_quantize(result)

    def _sources(self, node: Node, depth: int = _DEEPEST) -> set[Node | None]:
        """What a pointwise kernel computes from, beside INT8 tensors: the nodes that make those operands."""
        found: set[Node | None] = set()
        for name in self._flow.operands(node):
            if self.behind(name) is not None:
                continue
            source = self._side.producer(name)
            is_inside = source is not None and self.last_of_its_kernel(source) is not source
            if source is not None and is_inside and source.op in _ARITHMETIC and depth:
                found |= self._sources(source, depth - 1)
            else:
                found.add(source if is_inside else None)
        return found

    def computes_in_int8(self, node: Node) -> bool:
        """Whether the kernel that a node ends has only INT8 inputs."""
        if node.op in operators.WEIGHTED:
            return self.runs_in_int8(node)
        if node.op in _ARITHMETIC:
            sources = self._sources(node)
            return len(sources) < 2 and all(each is not None and self.computes_in_int8(each) for each in sources)
        return node.op in operators.MEANS and self.behind(node.inputs[0]) is not None

    def left_to_quantize(self, name: str, depth: int = _DEEPEST) -> float:
        """For a tensor that is quantized: how many million of its elements a kernel of its own must convert."""
        source, whole = self._side.producer(name), math.prod(self._side.sample(name) or ()) / 1e6
        if source is None or not depth:
            return whole
        if source.op == "DequantizeLinear":
            return 0 if self._is_requantized_freely(source) else whole
        if self.ahead(name) is None:
            return whole
        if not self._picks(source):
            return 0 if self.computes_in_int8(source) else whole
        if self.behind(name) == self.ahead(name):
            return 0
        left = sum(self.left_to_quantize(each, depth - 1) for each in picked_from(source) if self._flow.is_data(each))
        return left if source.op in ("Concat", "MaxPool") else min(left, whole)

    def _is_requantized_freely(self, dequantizer: Node) -> bool:
        """Either the scale stays, or the kernel ahead rounds twice."""
        name = dequantizer.outputs[0]
        later = (scale for node in self._flow.readers(name) for scale in self._wanted_by(node, _DEEPEST))
        return self.behind(name) in later or (self._flow.has_one_use(name) and self.ahead(name) is not None)

    def is_read_in_int8(self, name: str, depth: int = _DEEPEST) -> bool:
        """For the result of a DQ node: whether no kernel has to convert it."""
        if self._side.is_output(name) or not depth:
            return False
        return all(self.takes_int8(reader, depth) for reader in self._flow.readers(name))

    def takes_int8(self, node: Node, depth: int = _DEEPEST) -> bool:
        if node.op in operators.WEIGHTED:
            return self.runs_in_int8(node)
        if int8.lets_quantizers_pass(self._side, node):
            return all(self.is_read_in_int8(name, depth - 1) for name in node.outputs)
        if node.op in _ARITHMETIC:
            last = self.last_of_its_kernel(node)
            return self.ends_in_a_quantizer(node) and self.computes_in_int8(last)
        if node.op == "Concat" or node.op in operators.MEANS:
            return self.ahead(node.outputs[0]) is not None
        return node.op == "QuantizeLinear"
