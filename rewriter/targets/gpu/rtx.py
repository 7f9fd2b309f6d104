"""The cost model of TensorRT for RTX, whose compiler fuses runs of copies and has fewer fast convolution kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rewriter.graph import int8, operators
from rewriter.graph.change import Change, Side
from rewriter.graph.node import Node, id_of
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import FLOATS
from rewriter.targets.gpu.costs import BYTES, TRIFLE_US, Costs, Work, has_unknown_size, is_unknown, layer_of, reorders
from rewriter.targets.gpu.rtx_kernels import FIXED, layer_us

_MOVES = {"Concat", "Gather", "Pad", "Slice", "Split", "Where"}


def copy_us(size: float) -> float:
    """Of `size` bytes."""
    return FIXED["launch_us"] + 2 * size / FIXED["copy_bytes_per_us"]


def _moves_data(side: Side, node: Node) -> bool:
    return reorders(side, node) if node.op == "Transpose" else node.op in _MOVES


def _source(side: Side, name: str) -> Node | None:
    """The node that makes a tensor's data, looking through reshapes; None for an input."""
    node = side.producer(name)
    for _ in range(8):
        if node is not None and node.op in operators.RESHAPES:
            node = side.producer(node.inputs[0])
    return node


def _activations(side: Side, nodes: Sequence[Node]) -> dict[Node, bool]:
    """The nodes that work on data at run time, each with whether it has a constant operand."""
    found: dict[Node, bool] = {}
    constants: set[str] = set()
    for node in nodes:
        name = node.outputs[0]
        is_numeric = side.info(name).dtype in FLOATS or node.op in operators.QUANTIZERS
        fixed = [each in constants or is_weight(side, each) for each in node.inputs if each]
        if node.inputs and all(fixed):
            constants.update(node.outputs)
        elif is_numeric and node.op != "Identity" and not is_weight(side, name):
            found[node] = any(fixed)
    return found


class Rtx:
    launch_us = FIXED["launch_us"]

    def __init__(self, precision: str) -> None:
        self._precision = precision

    def _bytes(self, side: Side, names: Sequence[str]) -> int:
        return sum(math.prod(side.sample(name) or ()) for name in names) * BYTES[self._precision]

    def _precision_of(self, side: Side, layer: Node) -> str:
        """Quantized data alone does not make a layer INT8."""
        has_float_weights = int8.scale_behind(side, layer.inputs[0]) and not int8.reads_int8(side, layer)
        return "fp16" if self._precision == "int8" and has_float_weights else self._precision

    def costs(self, side: Side, nodes: Sequence[Node]) -> Costs | None:
        """A run of moves and reshapes is one copy."""
        costs: Costs = {}
        members = set(nodes)
        feed_a_move = {_source(side, node.inputs[0]) for node in nodes if _moves_data(side, node)}
        for node, has_constant in _activations(side, nodes).items():
            identity, size = id_of(node), self._bytes(side, node.outputs)
            if node.op in operators.WEIGHTED:
                layer = layer_of(side, node)
                if layer is None and has_unknown_size(side, node):
                    return None
                costs[identity, Work.LAYERS] = layer_us(layer, self._precision_of(side, node)) if layer else 0
                if node.op in operators.CONVOLUTIONS and side.info(node.inputs[1]).rank == 3:
                    costs[identity, Work.COPIES] = FIXED["wrapper_us"]
                if layer and node.op in operators.CONVOLUTIONS and _source(side, node.inputs[0]) is None:
                    costs[identity, Work.REFORMATS] = copy_us(self._bytes(side, node.inputs[:1]))  # to channels-last
            elif node.op in operators.RESHAPES:
                costs[identity, Work.COPIES] = TRIFLE_US if node.op == "Reshape" else TRIFLE_US + FIXED["border_us"]
            elif _moves_data(side, node):
                earlier = _source(side, node.inputs[0])
                joins_one = earlier is not None and earlier not in members and earlier.op == "Transpose" == node.op
                time = copy_us(size)
                if node in feed_a_move or joins_one:
                    time = (time - FIXED["launch_us"]) * FIXED["pad_share"] if node.op == "Pad" else 0
                costs[identity, Work.COPIES] = TRIFLE_US + time
            elif not is_unknown(side, node):
                costs[identity, Work.OTHER] = TRIFLE_US + _other_us(side, node, size, has_constant)
        return costs

    def affected(self, change: Change) -> list[Node]:
        """The activations and sums that a new reshape parts from their layer, with nothing else to fuse into."""
        readers = [
            reader for name in change.replaced for reader in change.consumers(name) if reader.op in operators.POINTWISE
        ]
        staying = [node for node in dict.fromkeys(readers) if node in change.scope.members]
        return [node for node in staying if _is_parted(change, node) != _is_parted(change.scope, node)]

    def is_doubtful(self, gain: float, before: Costs, after: Costs, margin: float) -> bool:
        return gain <= margin * sum(before.values())


def _is_parted(side: Side, node: Node) -> bool:
    """Whether only a Reshape lies between a pointwise node and the convolution that it would be fused into."""
    for name in node.inputs:
        reshape = side.producer(name)
        if reshape is not None and reshape.op == "Reshape":
            source = side.producer(reshape.inputs[0])
            if source is not None and source.op == "Conv":
                return True
    return False


def _other_us(side: Side, node: Node, size: int, has_constant: bool) -> float:
    alone = FIXED["launch_us"] + 2 * size / FIXED["bytes_per_us"]
    if node.op not in operators.POINTWISE:
        return alone
    second_read = size / FIXED["bytes_per_us"] if node.op in ("Add", "Sum") and not has_constant else 0
    return second_read + (alone if _is_parted(side, node) else 0)
