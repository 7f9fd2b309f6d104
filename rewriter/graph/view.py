"""Ways to read a scope: as it is, or as a rewrite would leave it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Protocol

from rewriter.graph.geometry import Convolution
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.operators import CONVOLUTIONS, PRODUCTS, WEIGHTED
from rewriter.graph.tensors import Array, Info, Shape


class View(Protocol):
    """What scopes, drafts, changes and the objects that passes get can all answer."""

    @property
    def opset(self) -> int: ...

    def info(self, name: str) -> Info: ...

    def sample(self, name: str) -> Shape | None: ...

    def is_constant(self, name: str) -> bool: ...

    def constant(self, name: str) -> Array | None: ...

    def producer(self, name: str) -> Node | None: ...

    def definition(self, name: str) -> Node | None: ...

    def convolution(self, node: Node) -> Convolution | None: ...


class Overlay:
    """Reads like `scope` with new tensors laid over it."""

    scope: Scope
    infos: Mapping[str, Info]
    samples: Mapping[str, Info]
    constants: Mapping[str, Array]
    made: Mapping[str, Node]

    @property
    def opset(self) -> int:
        return self.scope.opset

    def info(self, name: str) -> Info:
        return self.infos[name] if name in self.infos else self.scope.info(name)

    def sample_info(self, name: str) -> Info:
        return self.samples[name] if name in self.samples else self.scope.sample_info(name)

    def sample(self, name: str) -> Shape | None:
        return (self.samples[name] if name in self.samples else self.scope.sample_info(name)).static

    def is_constant(self, name: str) -> bool:
        if name in self.infos:
            return name in self.constants or self.infos[name].known is not None
        return self.scope.is_constant(name)

    def constant(self, name: str) -> Array | None:
        if name in self.infos:
            return self.constants.get(name, self.infos[name].known)
        return self.scope.constant(name)

    def producer(self, name: str) -> Node | None:
        return self.made[name] if name in self.made else self.scope.producers.get(name)

    def definition(self, name: str) -> Node | None:
        return self.made[name] if name in self.made else self.scope.definition(name)

    def convolution(self, node: Node) -> Convolution | None:
        if node.op not in CONVOLUTIONS:
            return None
        return Convolution.of(node, self.info(node.input(0)), self.info(node.input(1)))


def flops(view: View, node: Node) -> int:
    """Multiplications and additions of a convolution or a matrix product at the sample shapes; 0 for anything else."""
    if node.op not in WEIGHTED:
        return 0
    data, result = view.sample(node.input(0)) or (), view.sample(node.outputs[0]) or ()
    if conv := view.convolution(node):
        return conv.flops(data, result)
    if node.op in PRODUCTS and data and result:
        return 2 * math.prod(result) * data[0 if node.attribute("transA") else -1]
    return 0
