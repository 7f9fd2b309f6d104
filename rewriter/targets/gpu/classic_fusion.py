"""Predicts which pointwise nodes classic TensorRT runs inside another node's kernel.

A convolution takes on scales, then one sum, then an activation of its own result. Other pointwise nodes run as one
kernel with their like. A tensor that is read elsewhere too must be stored, and so ends the kernel.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from rewriter.graph import operators
from rewriter.graph.node import Node
from rewriter.graph.operators import POINTWISE
from rewriter.targets.gpu.classic_layout import Layouts

_SCALES = {"Add", "BatchNormalization", "Div", "Mul", "Sub"}
_BUILT_IN = {"Clip", "Relu"}  # every convolution kernel has these; other activations are compiled for some
_DEEPEST = 24  # pointwise nodes that a kernel is traced back through
_LONGEST_DETOUR = 6  # nodes on a path that rejoins its source, as in a GELU


class _Stage(Enum):
    """How far a kernel has come, which decides what it can still take on."""

    LINEAR = auto()
    SUMMED = auto()
    ACTIVATED = auto()
    CLOSED = auto()
    FREE = auto()  # it is no convolution, and takes any pointwise node


class _Kernel(NamedTuple):
    head: Node
    stage: _Stage


class Fusions:
    def __init__(self, layouts: Layouts) -> None:
        self._layouts, self._flow, self._side = layouts, layouts.flow, layouts.side
        self._kernels: dict[Node, _Kernel] = {}

    def is_fused(self, node: Node) -> bool:
        """Whether a pointwise node runs inside the kernel that makes one of its operands."""
        return self._kernel(node).head is not node

    def head(self, node: Node) -> Node:
        """The first node of the kernel that a node runs in."""
        return self._kernel(node).head

    def further_reads(self, node: Node) -> list[str]:
        """The operands of a fused node that its kernel has to load."""
        head, operands = self.head(node), self._flow.operands(node)
        if len(operands) < 2:
            return []
        loaded = [name for name in operands if name not in head.inputs]
        return [
            name for name in loaded if (source := self._source(node, name)) is None or self.head(source) is not head
        ]

    def _kernel(self, node: Node, depth: int = _DEEPEST) -> _Kernel:
        if node not in self._kernels:
            self._kernels[node] = (depth and self._joined(node, depth)) or self._begun(node)
        return self._kernels[node]

    def _begun(self, node: Node) -> _Kernel:
        if node.op in operators.CONVOLUTIONS:
            return _Kernel(node, _Stage.LINEAR)
        if node.op in operators.QUANTIZERS:
            return _Kernel(node, _Stage.CLOSED)
        is_open = node.op in POINTWISE or node.op in operators.PRODUCTS or node in self._layouts.myelin
        return _Kernel(node, _Stage.FREE if is_open else _Stage.CLOSED)

    def _source(self, node: Node, name: str) -> Node | None:
        """The node that computes an operand. Myelin sees through reshapes and Transposes."""
        source, myelin = self._side.producer(name), self._layouts.myelin
        if node in myelin:
            while source is not None and source.op in operators.MOVES and source in myelin:
                source = self._side.producer(source.inputs[0])
        return source

    def _joined(self, node: Node, depth: int) -> _Kernel | None:
        if node.op not in POINTWISE:
            return None
        layouts, operands = self._layouts, self._flow.operands(node)
        sources = {name: self._source(node, name) for name in operands}
        kernels = {name: self._kernel(source, depth - 1) for name, source in sources.items() if source}
        for name, (head, stage) in kernels.items():
            if node in layouts.myelin and head in layouts.myelin:
                return _Kernel(head, _Stage.FREE)
            if layouts.is_packed(name) != layouts.reads_packed(node) or not self._need_not_be_stored(name):
                continue
            others = [each for each in operands if each not in kernels or kernels[each].head is not head]
            if sources[name] is self._side.producer(name) and (following := self._after(head, stage, node, others)):
                return _Kernel(head, following)
        return None

    def _after(self, head: Node, stage: _Stage, node: Node, others: list[str]) -> _Stage | None:
        """The stage of a kernel once it has taken on a node, which also reads `others`; None if it cannot."""
        if stage is _Stage.FREE:
            return stage
        if stage is _Stage.CLOSED:
            return None
        if node.op in operators.QUANTIZERS:  # a pair inside an epilogue; no sum can follow it
            return _Stage.SUMMED
        is_dense = self._is_dense(head)
        if others:
            is_whole = all(self._side.sample(name) == self._side.sample(head.outputs[0]) for name in node.inputs)
            is_sum = node.op in ("Add", "Sum") and len(others) == 1 and is_whole
            return _Stage.SUMMED if is_sum and is_dense and stage is _Stage.LINEAR else None
        if stage is _Stage.LINEAR and node.op in _SCALES and len(self._flow.operands(node)) == 1:
            return stage
        if stage is not _Stage.ACTIVATED and node.op in _BUILT_IN:
            return _Stage.CLOSED
        return _Stage.ACTIVATED if is_dense and not self._reads_a_vector(node) else None

    def _reads_a_vector(self, node: Node) -> bool:
        """Whether it has a constant for each channel, as a PRelu or a norm has."""
        constants = (name for name in node.inputs if name and not self._flow.is_data(name))
        return any((self._side.sample_info(name).size or 0) > 1 for name in constants)

    def _is_dense(self, head: Node) -> bool:
        conv = self._side.convolution(head)
        return conv is not None and not conv.transposed and not conv.depthwise

    def _need_not_be_stored(self, name: str) -> bool:
        """Whether a tensor has one reader, or only pointwise readers whose paths meet again."""
        readers = self._flow.readers(name)
        if self._side.is_output(name) or len(readers) > 3:
            return False
        return len(readers) == 1 or bool(readers and set.intersection(*map(self._path_from, readers)))

    def _path_from(self, node: Node) -> set[Node]:
        path: set[Node] = set()
        while node.op in POINTWISE and len(path) < _LONGEST_DETOUR:
            path.add(node)
            if not self._flow.has_one_use(node.outputs[0]):
                break
            (node,) = self._flow.readers(node.outputs[0])
        return path
