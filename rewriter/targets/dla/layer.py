"""A node as the rules see it, in a graph or in a change, at the sample shapes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from rewriter.graph.change import Change
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.operators import PRODUCTS, QUANTIZERS, RESHAPES
from rewriter.graph.tensors import Shape
from rewriter.targets.dla.hardware import Hardware

View = Scope | Change
_ON_WEIGHTS = QUANTIZERS | RESHAPES | {"Cast", "Identity", "Transpose"}  # what exporters put after a weight


def bytes_of(view: View, name: str, dla: Hardware) -> int:
    return math.prod(view.sample(name) or ()) * (1 if dla.int8 else 2)


def is_per_channel(shape: Shape, rank: int) -> bool:
    """Whether a shape, broadcast to a rank, varies along the channels at most."""
    full = (1,) * (rank - len(shape)) + shape
    return all(size == 1 for axis, size in enumerate(full) if axis != 1)


@dataclass(frozen=True)
class Layer:
    view: View
    node: Node

    @property
    def graph(self) -> Scope:
        return self.view.scope if isinstance(self.view, Change) else self.view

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

    def values(self, index: int, attribute: str = "") -> list[Any] | None:
        """A short list held in an input or an attribute: empty if absent, None if it is computed from data."""
        name = self.node.input(index)
        if not name:
            value = self.node.attribute(attribute, [])
            return value if isinstance(value, list) else [value]
        known = self.view.sample_info(name).known
        if known is None:
            known = self.view.constant(name)
        if known is None and (stored := self.graph.owner(name).initializers.get(name)) is not None:
            known = self.graph.model.storage.array(stored)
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
        if self.node.op in PRODUCTS and self.data and self.result:
            return 2 * math.prod(self.result) * self.data[0 if self.node.attribute("transA") else -1]
        return 0
