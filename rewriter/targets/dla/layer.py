"""A node as the rules see it, in a graph or in a change, at the sample shapes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from rewriter.graph.change import Change
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import Shape

View = Scope | Change


@dataclass(frozen=True)
class Layer:
    view: View
    node: Node

    @property
    def graph(self) -> Scope:
        return self.view.scope if isinstance(self.view, Change) else self.view

    def is_fixed(self, name: str) -> bool:
        """Whether a tensor is known when the engine is built."""
        return self.view.sample_info(name).known is not None or is_weight(self.view, name)

    @property
    def operands(self) -> list[str]:
        """The inputs that carry data at run time."""
        return [name for name in self.node.inputs if name and not self.is_fixed(name)]

    @property
    def tensors(self) -> list[str]:
        return self.operands + [name for name in self.node.outputs if name]

    @property
    def data(self) -> Shape:
        return self.view.sample(self.node.input(0)) or ()

    @property
    def result(self) -> Shape:
        return self.view.sample(self.node.outputs[0]) or ()

    def values(self, index: int, attribute: str = "") -> list[Any] | None:
        """A short list held in an input or an attribute: empty if absent, None if it is computed from data."""
        name = self.node.input(index)
        if not name:
            value = self.node.attribute(attribute, [])
            return value if isinstance(value, list) else [value]
        known = self.view.sample_info(name).known
        known = self.view.constant(name) if known is None else known
        return None if known is None else list(known.reshape(-1).tolist())

    @property
    def sources(self) -> list[Node]:
        return [node for name in self.operands if (node := self.view.producer(name))]

    @property
    def readers(self) -> list[Node]:
        return [reader for name in self.node.outputs for reader in self.view.consumers(name)]

    @property
    def flops(self) -> int:
        """Multiplications and additions of a convolution or a matrix product; 0 for anything else."""
        if conv := self.view.convolution(self.node):
            return conv.flops(self.data, self.result)
        if self.node.op in ("Gemm", "MatMul") and self.data and self.result:
            return 2 * math.prod(self.result) * self.data[0 if self.node.attribute("transA") else -1]
        return 0
