"""Keeps a tensor folded through the layers that follow it, so that no copy lies between them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rewriter.pass_api import Convolution, Edit, Graph, Node, operators
from rewriter.pass_api.internal import Array, Size, has_weights

from ..common import pointwise
from ..common.marks import FOLDED
from ..common.polyphase import Fold, output_length
from ..common.refold import Layout, refolded
from ..common.tensors import has_fixed_pads, sees_its_input

Block = tuple[int, ...]  # the positions that are folded into the channels, along each spatial axis

THIN = 8  # channels, up to which shuffling a tensor can cost less than computing it in blocks saves
_WIDEST_BLOCK = 64  # channels of a block of thin outputs
_MOST_POSITIONS = 32  # in such a block
_LONGEST_STEP = 96  # nodes


@dataclass(frozen=True)
class Stage:
    """Nodes that lead from one tensor to another, in order. Their convolutions compute `block` positions at a time.

    `pool` is a MaxPool that follows them, whose windows lie side by side within a block.
    """

    nodes: tuple[Node, ...]
    block: Block
    pool: Node | None = None

    @property
    def members(self) -> tuple[Node, ...]:
        return (*self.nodes, self.pool) if self.pool else self.nodes

    @property
    def output(self) -> str:
        return self.members[-1].outputs[0]


def foldable(graph: Graph, node: Node) -> Convolution | None:
    """The geometry of a convolution that can work between folded layouts, and does not yet."""
    conv = graph.convolution(node)
    if conv is None or conv.groups > 1 or FOLDED in node.marks or not has_weights(graph, node):
        return None
    return conv if has_fixed_pads(conv) and sees_its_input(conv) else None


def _operands(graph: Graph, node: Node, convolutions: bool) -> Sequence[str] | None:
    if node.op in operators.CONVOLUTIONS:
        return node.inputs[:1] if convolutions and foldable(graph, node) else None
    if node.op == "Cast" or node.op in operators.COMPARISONS:
        return None
    return pointwise.operands(graph, node)


def step(graph: Graph, name: str, convolutions: bool = True) -> tuple[Node, ...]:
    """The fewest foldable nodes that lead from a tensor to one other, with nothing else reading anything between.

    That is one layer, or a diamond such as a SiLU or a residual block. Empty if there is no such way.
    """
    nodes: list[Node] = []
    known = {name}
    waiting = dict.fromkeys(graph.consumers(name))
    while waiting and not graph.is_output(name) and len(nodes) < _LONGEST_STEP:
        operands = [_operands(graph, node, convolutions) for node in waiting]
        ready = [node for node, names in zip(waiting, operands, strict=True) if names and known.issuperset(names)]
        if None in operands or not ready:
            break
        nodes.append(ready[0])
        del waiting[ready[0]]
        if not waiting:
            return tuple(nodes)
        name = ready[0].outputs[0]
        known.add(name)
        waiting.update(dict.fromkeys(graph.consumers(name)))
    return ()


def activations(graph: Graph, name: str) -> tuple[Node, ...]:
    """The pointwise nodes that follow a tensor, as far as they lead to a single one."""
    nodes: tuple[Node, ...] = ()
    while further := step(graph, name, convolutions=False):
        nodes += further
        name = further[-1].outputs[0]
    return nodes


def layer(graph: Graph, node: Node) -> tuple[Node, ...]:
    """A convolution and its activations."""
    return node, *activations(graph, node.outputs[0])


def divides(graph: Graph, name: str, block: Block) -> bool:
    """Whether a tensor consists of whole blocks, for every input of the model."""
    shape = graph.info(name).shape
    return shape is not None and all(length % factor == 0 for length, factor in zip(shape[2:], block, strict=True))


def label(block: Block) -> str:
    return "x".join(map(str, block))


def thin_blocks(graph: Graph, node: Node, conv: Convolution, least: Block) -> Iterator[Block]:
    """Ever larger blocks for a layer with thin outputs, from `least` on.

    Each doubles the last along one axis: if possible one that leaves nothing to cut off, and the one along which the
    outputs share the most inputs.
    """
    shape = graph.info(node.outputs[0]).shape

    def merit(block: Block) -> tuple[bool, int, Block]:
        spans = [(factor - 1) * axis.stride + axis.span for factor, axis in zip(block, conv.axes, strict=True)]
        return divides(graph, node.outputs[0], block), -math.prod(spans), block[::-1]

    def fits(block: Block) -> bool:
        lengths = () if shape is None else shape[2:]
        return not any(isinstance(length, int) and length < n for length, n in zip(lengths, block, strict=False))

    options = [least]
    while options and math.prod(options[0]) <= min(_MOST_POSITIONS, _WIDEST_BLOCK // conv.outputs):
        block = max(options, key=merit)
        yield block
        doubled = [(*block[:i], 2 * block[i], *block[i + 1 :]) for i in range(len(block))]
        options = list(filter(fits, doubled))


@dataclass(frozen=True)
class Held:
    """A folded tensor. `lengths` are the plain ones, where the last blocks may not be full."""

    name: str
    layout: Layout
    lengths: Sequence[Size] = ()


def _convolved(edit: Edit, node: Node, conv: Convolution, data: Held, block: Block, positions: Array) -> Held:
    kept = Layout.of(block, conv.outputs).places.reshape(-1, conv.outputs)[positions].reshape(-1)
    name = refolded(edit, node, conv, data.name, data.layout, block, kept)
    blocks = edit.sizes(data.name, len(block) + 2)[2:]
    sides = zip(conv.axes, blocks, data.layout.factors, strict=True)
    lengths = [output_length(axis, count * factor, conv.transposed) for axis, count, factor in sides]
    return Held(name, Layout.of(positions.shape, conv.outputs), lengths)


def _emitted(edit: Edit, stage: Stage, source: str, data: Held, positions: Array) -> Held:
    """The stage's nodes, for some `positions` of each block."""
    held = {source: data}
    for node in stage.nodes:
        if conv := edit.graph.convolution(node):
            result = _convolved(edit, node, conv, held[node.inputs[0]], stage.block, positions)
        else:
            first = next(held[name] for name in node.inputs if name in held)
            twin = pointwise.emit(edit, node, first.layout, lambda name: held[name].name)
            result = Held(twin, first.layout, first.lengths)
        held[node.outputs[0]] = result
    return held[stage.nodes[-1].outputs[0]]


def _through(edit: Edit, stage: Stage, source: str, data: Held) -> Held:
    positions = np.arange(math.prod(stage.block)).reshape(stage.block)
    if stage.pool is None:
        return _emitted(edit, stage, source, data, positions)
    # A copy of the layer for each place in the pool's window, since slicing the channels of one would cost copies.
    kernel, strides = stage.pool.attribute("kernel_shape"), stage.pool.attribute("strides")
    window = [size if factor > 1 else 1 for size, factor in zip(kernel, stage.block, strict=True)]
    parts = []
    for place in itertools.product(*map(range, window)):
        chosen = positions[tuple(slice(start, None, size) for start, size in zip(place, window, strict=True))]
        parts.append(_emitted(edit, stage, source, data, chosen))
    name = functools.reduce(functools.partial(edit.op, "Max"), [part.name for part in parts])
    kernel, strides = ([n // size for n, size in zip(each, window, strict=True)] for each in (kernel, strides))
    if max(*kernel, *strides) > 1:
        [name] = edit.clone(stage.pool, [name], kernel_shape=kernel, strides=strides)
    return Held(name, parts[0].layout)


def carry(edit: Edit, source: str, data: Held, stages: Sequence[Stage]) -> None:
    """Rewrite the stages that follow the tensor `source`, which `data` holds. A shuffle unfolds what is left folded."""
    for stage in stages:
        data, source = _through(edit, stage, source, data), stage.output
    block = data.layout.factors
    plain = Fold(block, 1).unfold(edit, data.name, data.layout.channels)
    if max(block) > 1 and not divides(edit.graph, source, block):
        plain = edit.slice(plain, {i + 2: (0, data.lengths[i]) for i, factor in enumerate(block) if factor > 1})
    edit.replace(source, edit.requantized(source, plain))
