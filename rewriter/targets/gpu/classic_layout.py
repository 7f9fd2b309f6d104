"""Predicts the layouts that classic TensorRT chooses.

Its convolutions read and write packed tensors: channels-last, in vectors of 8. Shuffles, norms and the model's inputs
and outputs are linear. Pools, activations and the like take either. Where the two meet, it inserts a reformat. Only
Myelin sees that a packed tensor is the Transpose of a linear one.
"""

from __future__ import annotations

import math
from itertools import repeat

from rewriter.graph import arguments, operators
from rewriter.graph.change import Side
from rewriter.graph.node import Node
from rewriter.graph.operators import POINTWISE
from rewriter.targets.gpu.classic_dataflow import Dataflow
from rewriter.targets.gpu.classic_kernels import VECTOR, kernel_class
from rewriter.targets.gpu.classic_myelin import Regions, Signs
from rewriter.targets.gpu.costs import sampled

_EITHER = POINTWISE | operators.POOLS | operators.GLOBAL_POOLS | operators.RESIZES | {"Concat", "Dropout"}
_ACTIVATIONS = {"Clip", "Elu", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"}
# The parser wraps a 1D layer in reshapes. TensorRT moves them past these operators, and there they cost nothing.
_THROUGH_1D = operators.POOLS | operators.QUANTIZERS | _ACTIVATIONS | {"Add", "BatchNormalization", "Identity", "Sum"}
_PARTING = {"Split", "Slice"}
_MAY_TAKE_EITHER = _EITHER | _THROUGH_1D | _PARTING | operators.RESHAPES | operators.REDUCTIONS
_DEEPEST = 48  # nodes that a layout is traced back through


class Layouts:
    """The answers for one side of a change. They are remembered, so the side must not change meanwhile."""

    def __init__(self, side: Side, signs: Signs) -> None:
        self.side, self.flow = side, Dataflow(side)
        self.operands, self.readers = self.flow.operands, self.flow.readers
        self.myelin = Regions(self.flow, signs)
        self._packed: dict[Node, bool] = {}
        self._fused_pads: dict[Node, bool] = {}

    def retraced(self) -> Layouts:
        """Forget what comes from searches. As they are cut short, it can depend on the order of the questions."""
        self._packed, self.myelin = {}, Regions(self.flow, self.myelin.signs)
        return self

    def is_packed(self, name: str, depth: int = _DEEPEST) -> bool:
        source = self.side.producer(name)
        return source is not None and self.writes_packed(source, depth)

    def writes_packed(self, node: Node, depth: int = _DEEPEST) -> bool:
        if node not in self._packed:
            if not depth:
                return True
            if node.op in operators.CONVOLUTIONS and (conv := self.side.convolution(node)):
                kind = kernel_class(conv)
                self._packed[node] = kind != "planar depthwise" and not (
                    kind == "depthwise" and self._follows_linear_myelin(node)
                )
            elif node.op == "Pad" and self.is_fused_pad(node):
                self._packed[node] = self.writes_packed(self._behind_a_pair(node)[0])
            elif node.op == "Transpose":
                self._packed[node] = self._views(node, -1, 1) and not self.is_packed(node.inputs[0], depth - 1)
            else:
                self._packed[node] = self.takes_either(node) and self._inherits_packed(node, depth)
        return self._packed[node]

    def _follows_linear_myelin(self, node: Node) -> bool:
        """A small depthwise layer is as fast on linear data, and so needs no reformat there."""
        source = self.side.producer(node.inputs[0])
        return source is not None and self.myelin.is_linear(source)

    def _inherits_packed(self, node: Node, depth: int) -> bool:
        """Where its operands differ, its readers decide."""
        operands = self.operands(node)
        inherited = map(self.is_packed, reversed(operands), repeat(depth - 1))
        if len(operands) > 1 and not any(map(self._may_read_packed, self.readers(node.outputs[0]))):
            return all(inherited)
        return any(inherited)

    def _may_read_packed(self, node: Node) -> bool:
        return node.op in operators.CONVOLUTIONS or self.is_fused_pad(node) or self.takes_either(node)

    def reads_packed(self, node: Node) -> bool:
        if node.op == "Transpose":
            return self._views(node, 1, -1) and self.is_packed(node.inputs[0])
        if node.op == "MatMul" and node in self.myelin:  # it reads either, by its strides
            return self.is_packed(node.inputs[0])
        return self.writes_packed(node)

    def _views(self, transpose: Node, source: int, target: int) -> bool:
        """Whether it is Myelin's, and moves only one axis, from a place to another."""
        if transpose not in self.myelin or self.myelin.is_linear(transpose):
            return False
        order = list(range(len(self.side.sample(transpose.inputs[0]) or ())))
        if len(order) < 3:
            return False
        order.insert(target % len(order), order.pop(source))
        return arguments.permutation(self.side, transpose, len(order)) == order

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
        if self.myelin.is_linear(node):
            return False
        if node.op in operators.RESHAPES:  # outside Myelin, only axes of size 1 may come or go
            is_same = [n for n in data[2:] if n != 1] == [n for n in result[2:] if n != 1]
            return data[:2] == result[:2] and (is_same or node in self.myelin)
        if node in self.myelin:
            return node.op not in operators.REDUCTIONS
        if len(result) == 3:
            return node.op in _THROUGH_1D or self._is_rescaling(node)
        if node.op in _PARTING:
            return self._is_on_channels(node) or self.is_cut_by_its_copy(node)
        if node.op in operators.REDUCTIONS:  # it becomes a pool
            return node.op in operators.MEANS | operators.MAXIMA and data[:2] == result[:2]
        return node.op in _EITHER

    def _is_rescaling(self, node: Node) -> bool:
        """Whether it is a Mul or a Div by a constant, and no part of a larger activation."""
        operands = self.operands(node)
        return node.op in ("Mul", "Div") and len(operands) == 1 and self.flow.has_one_use(operands[0])

    def is_cut_by_its_copy(self, node: Node) -> bool:
        """Whether it is a Slice of a block that only Concats read. They copy the block from where it lies."""
        if node.op != "Slice" or self.side.is_output(node.outputs[0]):
            return False
        is_block = all(step == 1 for step in arguments.listed(sampled(self.side), node, "steps") or ())
        return is_block and all(reader.op == "Concat" for reader in self.readers(node.outputs[0]))

    def _is_on_channels(self, node: Node) -> bool:
        shapes = [self.side.sample(name) or () for name in (*self.operands(node), *node.outputs)]
        return all(len(shape) >= 3 for shape in shapes) and len({(shape[0], *shape[2:]) for shape in shapes}) == 1

    def is_aligned_on_channels(self, node: Node, vector: int) -> bool:
        """Whether a Concat, Split or Slice joins or parts only channels, and at whole vectors."""
        shapes = [self.side.sample(name) or () for name in (*self.operands(node), *node.outputs)]
        if not self._is_on_channels(node):
            return False
        if node.op == "Slice":
            spans = arguments.spans(sampled(self.side), node)
            return spans is not None and all(
                start is not None and start % vector == 0 and step == 1 for _, start, _, step in spans
            )
        parts = shapes[:-1] if node.op == "Concat" else shapes[1:]
        return all(shape[1] % vector == 0 for shape in parts[:-1])

    def is_fused_pad(self, node: Node) -> bool:
        """TensorRT folds a Pad of zeros into the 2D convolution that alone reads it."""
        if node.op != "Pad":
            return False
        if node not in self._fused_pads:
            self._fused_pads[node] = self._is_fused_pad(node)
        return self._fused_pads[node]

    def _behind_a_pair(self, node: Node) -> list[Node]:
        """The readers of a node, or those of the Q/DQ pair that alone reads it."""
        readers = self.readers(node.outputs[0])
        for op in ("QuantizeLinear", "DequantizeLinear"):
            if len(readers) == 1 and readers[0].op == op:
                readers = self.readers(readers[0].outputs[0])
        return readers

    def _is_fused_pad(self, node: Node) -> bool:
        side, readers = self.side, self._behind_a_pair(node)
        data, result = side.sample(node.inputs[0]) or (), side.sample(node.outputs[0]) or ()
        if len(data) != 4 or data[:2] != result[:2] or len(readers) != 1 or readers[0].op != "Conv":
            return False
        pad = arguments.padding(side, node, len(data))
        return pad.is_zeros and pad.amounts is not None

    def elements(self, name: str, packed: bool = False) -> float:
        """A tensor's size in millions of elements, with the padding that a packed layout adds to few channels."""
        shape = self.side.sample(name) or ()
        count = math.prod(shape) / 1e6
        if packed and len(shape) > 2 and 0 < shape[1] < VECTOR:
            return count * (4 if shape[1] <= 4 else VECTOR) / shape[1]
        return count
