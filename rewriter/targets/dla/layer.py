"""A node as the rules see it, in a graph or in a change, at the sample shapes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from rewriter.graph.change import Side, scope_behind
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.operators import QUANTIZERS, RESHAPES
from rewriter.graph.tensors import Array, Info, Shape
from rewriter.targets.dla.hardware import Hardware

_ON_WEIGHTS = QUANTIZERS | RESHAPES | {"Cast", "Identity", "Transpose"}  # what exporters put after a weight


def bytes_of(view: Side, name: str, dla: Hardware) -> int:
    return math.prod(view.sample(name) or ()) * (1 if dla.int8 else 2)


def is_per_channel(shape: Shape, rank: int) -> bool:
    """Whether a shape, broadcast to a rank, varies along the channels at most."""
    full = (1,) * (rank - len(shape)) + shape
    return all(size == 1 for axis, size in enumerate(full) if axis != 1)


@dataclass(frozen=True)
class Layer:
    """It is also a source for the readers of `arguments`, and gives them what is known when the engine is built."""

    view: Side
    node: Node

    @property
    def graph(self) -> Scope:
        return scope_behind(self.view)

    def is_fixed(self, name: str, depth: int = 6) -> bool:
        """Whether a tensor is known when the engine is built.

        To TensorRT that includes an initializer that is also listed as an input, and a weight behind its quantizers.
        """
        if self.view.sample_info(name).known is not None or self.view.is_constant(name):
            return True
        source = self.view.definition(name)
        if source is None:
            return name in self.graph.owner(name).initializers
        if not depth or source.op not in _ON_WEIGHTS:
            return False
        return all(self.is_fixed(each, depth - 1) for each in source.inputs if each)

    @functools.cached_property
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

    @property
    def opset(self) -> int:
        return self.view.opset

    def info(self, name: str) -> Info:
        return self.view.sample_info(name)

    def constant(self, name: str) -> Array | None:
        known = self.info(name).known
        if known is None:
            known = self.view.constant(name)
        return self.graph.weights(name) if known is None else known

    @property
    def sources(self) -> list[Node]:
        return [node for name in self.operands if (node := self.view.producer(name))]

    @property
    def readers(self) -> list[Node]:
        return [reader for name in self.node.outputs for reader in self.view.consumers(name)]
