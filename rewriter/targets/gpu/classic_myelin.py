"""Predicts which nodes classic TensorRT hands to Myelin, its compiler for norms and attention.

A region starts at a norm, a Softmax of a product, or a Gather of rows for a product. It takes in all that it can reach
without crossing a convolution, a pool or a Resize. Inside it, most reshapes, Transposes and activations cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from rewriter.graph import operators
from rewriter.graph.change import Side
from rewriter.graph.node import Node
from rewriter.pass_api.layers import round_up
from rewriter.targets.gpu.classic_dataflow import Dataflow
from rewriter.targets.gpu.classic_kernels import VECTOR
from rewriter.targets.gpu.costs import RATES, Layer, is_activation

_RATE = RATES["tensorrt"]["myelin"]
_TAKEN = operators.POINTWISE | operators.NORMS | operators.PRODUCTS | operators.SOFTMAXES | operators.REDUCTIONS
_TAKEN |= operators.RESHAPES | {"Concat", "Slice", "Split", "Transpose"}
_TAKEN -= {"LeakyRelu", "PRelu"}
_MOST_NODES = 48  # that are searched for a region's start
_NEAR = 4  # nodes between a Softmax and its product, or a root and its mean


def _comes_from(side: Side, name: str, ops: frozenset[str]) -> bool:
    """Whether one of these operators makes the tensor, perhaps through some pointwise nodes."""
    ring = [name]
    for _ in range(_NEAR):
        sources = [source for source in map(side.producer, ring) if source]
        if any(source.op in ops for source in sources):
            return True
        ring = [each for source in sources if source.op in operators.POINTWISE for each in source.inputs]
    return False


def gathers_taps(side: Side, node: Node) -> bool:
    """Whether it is a Gather of stored rows of an activation, which a reshape then lines up for a MatMul."""
    if node.op != "Gather" or not is_activation(side, node.inputs[0]) or not side.is_constant(node.inputs[1]):
        return False
    reshapes = [reader for reader in side.consumers(node.outputs[0]) if reader.op == "Reshape"]
    return any(reader.op == "MatMul" for reshape in reshapes for reader in side.consumers(reshape.outputs[0]))


def starts_a_region(side: Side, node: Node) -> bool:
    if node.op == "Gather":
        return gathers_taps(side, node)
    if node.op == "Div":  # a norm that is spelled out
        root = side.producer(node.input(1))
        return root is not None and root.op == "Sqrt" and _comes_from(side, root.inputs[0], operators.MEANS)
    if node.op == "Softmax":
        return _comes_from(side, node.inputs[0], operators.PRODUCTS)
    return node.op in operators.SELF_NORMS


def _sums_tokens(side: Side, node: Node) -> bool:
    """Whether it adds two activations of rank 3, as a residual connection between tokens does.

    A sum whose taps are then gathered leaves the region's borders packed.
    """
    if node.op != "Add" or any(gathers_taps(side, reader) for reader in side.consumers(node.outputs[0])):
        return False
    first, second = map(side.sample, node.inputs)
    return first == second and len(first or ()) == 3 and all(is_activation(side, name) for name in node.inputs)


class Signs(NamedTuple):
    """What a side may have. What it is known to lack is not searched for."""

    regions: bool = False
    tokens: bool = False

    def with_those_in(self, side: Side, nodes: Collection[Node]) -> Signs:
        regions = self.regions or any(starts_a_region(side, node) for node in nodes)
        return Signs(regions, self.tokens or any(_sums_tokens(side, node) for node in nodes))


def waste_of(product: Layer) -> float:
    """Data of rank 4 or more is multiplied one matrix at a time, and each is filled up to whole tiles of rows."""
    matrices, rows, tile = math.prod(product.data[:-2]), math.prod(product.data[-2:-1]), _RATE["row_tile"]
    empty = matrices * round_up(rows, tile) / round_up(matrices * rows, tile) - 1 if len(product.data) > 3 else 0
    is_aligned = product.conv.inputs % VECTOR == product.conv.outputs % VECTOR == 0
    return float((1 + empty * _RATE["empty_row"]) * (1 if is_aligned else _RATE["unaligned"]))


def unaligned_heads_us(side: Side, node: Node, product: Layer) -> float:
    """What one of attention's two products takes longer if the size of its heads is no multiple of a vector."""
    is_second = _comes_from(side, node.inputs[0], operators.SOFTMAXES)
    scores, heads = (product.data, product.result) if is_second else (product.result, product.data)
    return float(math.prod(scores) / 1e6 * _RATE["unaligned_head"]) if heads[-1] % VECTOR else 0.0


class Regions:
    def __init__(self, flow: Dataflow, signs: Signs) -> None:
        self._flow, self.signs = flow, signs
        self._members: dict[Node, bool] = {}
        self._linear: dict[Node, bool] = {}

    def __contains__(self, node: Node) -> bool:
        if not self.signs.regions or not self._may_take(node):
            return False
        return self._reaches(node, self._members, starts_a_region)

    def _may_take(self, node: Node) -> bool:
        return node.op in _TAKEN or gathers_taps(self._flow.side, node)

    def is_linear(self, node: Node) -> bool:
        """Whether it is in a region that takes only linear tensors, as a residual stream of rank 3 runs through it."""
        return node in self and self.signs.tokens and self._reaches(node, self._linear, _sums_tokens)

    def _reaches(self, first: Node, known: dict[Node, bool], is_wanted: Callable[[Side, Node], bool]) -> bool:
        """Breadth first. All the nodes that it meets share the answer."""
        if first in known:
            return known[first]
        met, found = [first], False
        for node in met:
            found = known.get(node) or is_wanted(self._flow.side, node)
            if found or len(met) > _MOST_NODES:
                break
            met += [other for other in self._neighbours(node) if self._may_take(other) and other not in met]
        for node in met:
            known.setdefault(node, found)
        return found

    def _neighbours(self, node: Node) -> Iterator[Node]:
        flow = self._flow
        yield from filter(None, map(flow.side.producer, flow.operands(node)))
        for name in filter(flow.is_data, node.outputs):
            yield from flow.readers(name)
