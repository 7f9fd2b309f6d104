"""Predicts the layouts and the fusions that classic TensorRT chooses.

Its convolutions read and write packed tensors: channels-last, in vectors of 8. Shuffles, norms and the model's inputs
and outputs are linear. Pools, activations and the like take either. Where the two meet, it inserts a reformat.
"""

from __future__ import annotations

import math
from itertools import repeat
from operator import attrgetter

from rewriter.graph import arguments, operators
from rewriter.graph.change import Side
from rewriter.graph.node import Node
from rewriter.graph.operators import POINTWISE
from rewriter.targets.gpu.classic_kernels import kernel_class
from rewriter.targets.gpu.costs import is_activation, sampled

VECTOR = 8  # channels
_EITHER = POINTWISE | operators.POOLS | operators.GLOBAL_POOLS | operators.RESIZES | {"Dropout"}
# The parser wraps a 1D layer in reshapes, which TensorRT then moves past these operators alone.
_THROUGH_1D = operators.POOLS | operators.QUANTIZERS | {"Add", "BatchNormalization", "Identity", "Relu"}
_ON_CHANNELS = {"Concat", "Split", "Slice"}
_MAY_TAKE_EITHER = _EITHER | _THROUGH_1D | _ON_CHANNELS | operators.RESHAPES | operators.REDUCTIONS
_FUSIBLE_READERS = POINTWISE | {"Shape"}
_op = attrgetter("op")
_DEEPEST = 48  # nodes that a layout is traced back through


class Layouts:
    """The answers for one side of a change. They are remembered, so the side must not change meanwhile."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._packed: dict[Node, bool] = {}
        self._fused_pads: dict[Node, bool] = {}
        self._data: dict[str, bool] = {}
        self._operands: dict[Node, list[str]] = {}

    def retraced(self) -> Layouts:
        """Forget the layouts alone. As a trace is cut short, they can depend on the order of the questions."""
        self._packed = {}
        return self

    def is_data(self, name: str) -> bool:
        """Whether a tensor is an activation, and not a weight or a shape."""
        found = self._data.get(name)
        if found is None:
            found = self._data[name] = bool(name) and is_activation(self.side, name)
        return found

    def operands(self, node: Node) -> list[str]:
        found = self._operands.get(node)
        if found is None:
            found = self._operands[node] = []
            for name in node.inputs:
                if self.is_data(name) and name not in found:
                    found.append(name)
        return found

    def readers(self, name: str) -> list[Node]:
        return [node for node in self.side.consumers(name) if node.op != "Shape"]

    def is_packed(self, name: str, depth: int = _DEEPEST) -> bool:
        source = self.side.producer(name)
        return source is not None and self.runs_packed(source, depth)

    def runs_packed(self, node: Node, depth: int = _DEEPEST) -> bool:
        if node not in self._packed:
            if not depth:
                return True
            if node.op in operators.CONVOLUTIONS and (conv := self.side.convolution(node)):
                self._packed[node] = kernel_class(conv) != "planar depthwise"
            elif node.op == "Pad" and self.is_fused_pad(node):
                self._packed[node] = self.runs_packed(self.readers(node.outputs[0])[0])
            else:
                inherited = map(self.is_packed, self.operands(node), repeat(depth - 1))
                self._packed[node] = self.takes_either(node) and any(inherited)
        return self._packed[node]

    def takes_either(self, node: Node) -> bool:
        """Whether a node works in the layout that its input has."""
        if node.op not in _MAY_TAKE_EITHER:
            return False
        operands = self.operands(node)
        if not operands or not node.outputs:
            return False
        data, result = self.side.sample(operands[0]) or (), self.side.sample(node.outputs[0]) or ()
        if len(data) < 3 or len(result) < 3:
            return False
        if node.op in operators.RESHAPES:  # only axes of size 1 may come or go, after the channels
            return data[:2] == result[:2] and [n for n in data[2:] if n != 1] == [n for n in result[2:] if n != 1]
        if len(result) == 3:
            return node.op in _THROUGH_1D
        if node.op in _ON_CHANNELS:
            return self._is_on_channels(node)
        return node.op in _EITHER or (node.op in operators.REDUCTIONS and data[:2] == result[:2])

    def _is_on_channels(self, node: Node) -> bool:
        shapes = [self.side.sample(name) or () for name in (*self.operands(node), *node.outputs)]
        return all(len(shape) >= 3 for shape in shapes) and len({(shape[0], *shape[2:]) for shape in shapes}) == 1

    def is_aligned_on_channels(self, node: Node) -> bool:
        """Whether a Concat, Split or Slice joins or parts only channels, and at whole vectors."""
        shapes = [self.side.sample(name) or () for name in (*self.operands(node), *node.outputs)]
        if not self._is_on_channels(node):
            return False
        if node.op == "Slice":
            spans = arguments.spans(sampled(self.side), node)
            return spans is not None and all(
                start is not None and start % VECTOR == 0 and step == 1 for _, start, _, step in spans
            )
        parts = shapes[:-1] if node.op == "Concat" else shapes[1:]
        return all(shape[1] % VECTOR == 0 for shape in parts[:-1])

    def is_fused_pad(self, node: Node) -> bool:
        """TensorRT folds a Pad of zeros into the 2D convolution that alone reads it."""
        if node.op != "Pad":
            return False
        if node not in self._fused_pads:
            self._fused_pads[node] = self._is_fused_pad(node)
        return self._fused_pads[node]

    def _is_fused_pad(self, node: Node) -> bool:
        side, readers = self.side, self.readers(node.outputs[0])
        data, result = side.sample(node.inputs[0]) or (), side.sample(node.outputs[0]) or ()
        if len(data) != 4 or data[:2] != result[:2] or len(readers) != 1 or readers[0].op != "Conv":
            return False
        pad = arguments.padding(side, node, len(data))
        return pad.is_zeros and pad.amounts is not None

    def is_fused(self, node: Node) -> bool:
        """Whether a pointwise node runs inside the kernel that makes one of its operands."""
        for name in self.operands(node):
            source = self.side.producer(name)
            if source is None or self.side.is_output(name) or self.runs_packed(source) != self.runs_packed(node):
                continue
            if self._has_epilogue(source, node) and _FUSIBLE_READERS.issuperset(map(_op, self.side.consumers(name))):
                return True
        return False

    def _has_epilogue(self, source: Node, node: Node) -> bool:
        if source.op in POINTWISE or source.op in operators.PRODUCTS:
            return True
        if source.op == "Conv" and self.runs_packed(source):
            return True
        return source.op in operators.CONVOLUTIONS and node.op in ("Relu", "BatchNormalization")

    def elements(self, name: str, packed: bool = False) -> float:
        """A tensor's size in millions of elements, with the padding that a packed layout adds to few channels."""
        shape = self.side.sample(name) or ()
        count = math.prod(shape) / 1e6
        if packed and len(shape) > 2 and 0 < shape[1] < VECTOR:
            return count * (4 if shape[1] <= 4 else VECTOR) / shape[1]
        return count
