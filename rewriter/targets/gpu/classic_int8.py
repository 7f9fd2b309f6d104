"""Predicts which tensors of a Q/DQ model classic TensorRT keeps in INT8, and which Q and DQ nodes it runs as copies.

It moves each Q node back and each DQ node forward, past nodes that only pick values. A layer whose inputs all arrive
in INT8 then takes in their DQ nodes, and the Q node of its result.
"""

from __future__ import annotations

from rewriter.graph import int8, operators
from rewriter.graph.node import Node
from rewriter.graph.selections import picked_from
from rewriter.targets.gpu.classic_fusion import Fusions
from rewriter.targets.gpu.classic_layout import Layouts

_ARITHMETIC = operators.POINTWISE - operators.QUANTIZERS
_RESAMPLING = operators.MEANS | operators.RESIZES
_DEEPEST = 12  # nodes between a quantizer and the kernel that takes it in


class Int8Flow:
    """The answers are remembered, so the side must not change meanwhile."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._flow, self._side, self.fusions = layouts.flow, layouts.side, Fusions(layouts)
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
            scales = self.scales_ahead(name, depth)
            self._ahead[name] = scales.pop() if len(scales) == 1 else None
        return self._ahead[name]

    def scales_ahead(self, name: str, depth: int = _DEEPEST) -> set[float | None]:
        """Those to which its readers quantize a tensor, and None if one takes floats."""
        found: set[float | None] = set()
        for node in self._flow.readers(name):
            if int8.lets_q_pass(self._side, node):
                found.update(self.ahead(each, depth - 1) for each in node.outputs if self._is_used(each))
            else:
                found.add(int8.scale_of(self._side, node, "QuantizeLinear"))
        return found

    def _is_used(self, name: str) -> bool:
        return self._side.is_output(name) or bool(self._flow.readers(name))

    def is_int8(self, name: str) -> bool:
        """Whether a tensor takes one byte for an element."""
        source = self._side.producer(name)
        if source is not None and source.op == "QuantizeLinear":
            return True
        if self.behind(name) is not None:
            return True
        is_concat = source is not None and source.op == "Concat"
        return self.ahead(name) is not None and (is_concat or not self.left_to_quantize(name))

    def runs_in_int8(self, layer: Node) -> bool:
        if layer not in self._layers:
            side = self._side
            fits = int8.reads_int8(side, layer) and int8.has_int8_kernel(side, layer)
            self._layers[layer] = fits and not int8.has_misplaced_scales(side, layer) and self._has_a_kernel(layer)
        return self._layers[layer]

    def _has_a_kernel(self, layer: Node) -> bool:
        """Grouped and 3D convolutions have none that writes floats, and grouped transposed ones none at all."""
        conv = self._side.convolution(layer)
        if conv is None or (conv.groups == 1 and len(conv.axes) < 3):
            return True
        return not conv.transposed and self.ahead(self.result_of(layer)) is not None

    def result_of(self, node: Node, depth: int = _DEEPEST) -> str:
        """The tensor in which the pointwise nodes behind a node end. Two paths may meet again, as in a SiLU."""
        name = node.outputs[0]
        readers = self._flow.readers(name)
        if not depth or self._side.is_output(name) or len(readers) > 2:
            return name
        if any(reader.op not in _ARITHMETIC for reader in readers):
            return name
        ends = {self.result_of(reader, depth - 1) for reader in readers}
        return ends.pop() if len(ends) == 1 else name

    def writes_int8(self, layer: Node) -> bool:
        return self.is_int8(self.result_of(layer))

    def float_reads(self, node: Node) -> list[str]:
        """The floating-point tensors that the pointwise nodes of a kernel load, up to this one."""
        head, members, found = self.fusions.head(node), [node], []
        for member in members:
            for name in self._flow.operands(member) if member.op in _ARITHMETIC else ():
                source = self._side.producer(name)
                if source is not None and self.fusions.head(source) is head:
                    members += [] if source in members else [source]
                elif self.behind(name) is None:
                    found.append(name)
        return found

    def _can_write_int8(self, node: Node) -> bool:
        """Any pointwise kernel can. A layer must run in INT8, and add no floats."""
        head = self.fusions.head(node)
        if head.op in operators.WEIGHTED:
            return self.runs_in_int8(head) and not self.float_reads(node)
        if head.op in _RESAMPLING:
            return self.behind(head.inputs[0]) is not None
        return head.op in _ARITHMETIC

    def left_to_quantize(self, name: str, depth: int = _DEEPEST) -> float:
        """For a tensor that is quantized: how many million of its elements a kernel of its own must convert."""
        source, whole = self._side.producer(name), self._layouts.elements(name)
        if source is None or not depth:
            return whole
        if scale := self.behind(name):  # either that scale stays, or the kernel ahead rounds twice
            return 0 if self.scales_ahead(name) <= {scale, None} or self._flow.has_one_use(name) else whole
        if self.ahead(name) is None:
            return whole
        if not int8.lets_q_pass(self._side, source):
            return 0 if self._can_write_int8(source) else whole
        left = sum(self.left_to_quantize(each, depth - 1) for each in picked_from(source) if self._flow.is_data(each))
        return left if source.op == "Concat" else min(left, whole)

    def left_to_dequantize(self, name: str) -> float:
        """The same for the result of a DQ node."""
        return 0 if self._is_read_in_int8(name, _DEEPEST) else self._layouts.elements(name)

    def _is_read_in_int8(self, name: str, depth: int) -> bool:
        if self._side.is_output(name) or not depth:
            return False
        return all(self.takes_int8(reader, depth) for reader in self._flow.readers(name))

    def takes_int8(self, node: Node, depth: int = _DEEPEST) -> bool:
        if node.op in operators.WEIGHTED:
            return self.runs_in_int8(node)
        if int8.lets_quantizers_pass(self._side, node):
            return all(self._is_read_in_int8(name, depth - 1) for name in node.outputs)
        if node.op in _ARITHMETIC:
            is_inner = len(self._flow.operands(node)) == 1 and self.fusions.is_fused(node)
            return is_inner or (self.ahead(self.result_of(node)) is not None and self._can_write_int8(node))
        if node.op == "Concat" or node.op in _RESAMPLING:
            return self.ahead(node.outputs[0]) is not None
        return node.op == "QuantizeLinear"

    def converted(self, node: Node) -> float:
        """How many million elements a Q or a DQ node converts as a copy."""
        if node.op == "QuantizeLinear":
            return self.left_to_quantize(node.inputs[0])
        return self.left_to_dequantize(node.outputs[0])

    def is_behind_a_copy(self, name: str) -> bool:
        """Whether a tensor comes from such a copy, which gives it any layout."""
        source = self._side.producer(name)
        if source is None or source.op not in operators.QUANTIZERS:
            return False
        return bool(self.converted(source)) or (
            source.op == "DequantizeLinear" and self.is_behind_a_copy(source.inputs[0])
        )
