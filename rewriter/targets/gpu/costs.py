"""What an engine's cost model answers, and the readings of a graph that all of them need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol

from rewriter.files import parse_toml
from rewriter.graph import operators
from rewriter.graph.arguments import Given, permutation
from rewriter.graph.change import Change, Side
from rewriter.graph.geometry import Axis, Convolution
from rewriter.graph.node import Node, reads_of
from rewriter.graph.operators import Kind
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import FLOATS, Shape

RATES = parse_toml(Path(__file__).with_name("rates.toml").read_text("utf-8"))
BYTES = {"fp16": 2, "tf32": 4, "int8": 1}
TRIFLE_US = 0.01  # for a node that costs nothing to speak of, so that fewer nodes win a tie
NOTHING_US = 0.05
_PRICED = operators.where(lambda operator: operator.kind not in (Kind.OTHER, Kind.RANDOM))
_PRICED |= {"CastLike", "Concat", "Constant", "ConstantOfShape", "Dropout", "Pad", "Range", "Shape", "Size"}


class Work(str, Enum):
    LAYERS = "convolutions and matrix products"
    COPIES = "shuffles, pads, slices and other copies"
    REFORMATS = "reformats between tensor layouts"
    QUANTIZERS = "Q and DQ nodes that run as copies"
    OTHER = "activations, pools, norms and other kernels"


# Microseconds by a node's id and the kind of work.
Costs = dict[tuple[str, Work], float]


class Engine(Protocol):
    """The cost model of one engine, in one precision."""

    launch_us: float  # no layer takes less

    def costs(self, side: Side, nodes: Sequence[Node]) -> Costs | None:
        """None if the size of a layer is not known. A node that `is_unknown` has no time of its own."""

    def affected(self, change: Change) -> list[Node]:
        """The nodes that stay, but whose fusions or formats the change may alter."""

    def is_doubtful(self, gain: float, before: Costs, after: Costs, margin: float) -> bool:
        """Whether an estimated gain is within the error of the estimate."""


class Layer(NamedTuple):
    """A node with weights as a convolution, with its input and output shapes.

    `waste` is the factor by which unfilled tiles add to its arithmetic.
    """

    conv: Convolution
    data: Shape
    result: Shape
    waste: float = 1.0

    @property
    def positions(self) -> int:
        """The places at which the kernel is applied."""
        if self.conv.transposed:
            return math.prod(self.data) // self.conv.inputs
        return math.prod(self.result) // self.conv.outputs

    @property
    def weights(self) -> int:
        conv = self.conv
        return conv.taps * conv.inputs * conv.outputs // conv.groups

    @property
    def elements(self) -> int:
        """All that it reads and writes."""
        return math.prod(self.data) + math.prod(self.result) + self.weights


def layer_of(side: Side, node: Node) -> Layer | None:
    data, result = side.sample(node.input(0)), side.sample(node.outputs[0])
    if not data or not result or 0 in data or 0 in result:
        return None
    if node.op in operators.CONVOLUTIONS:
        conv = side.convolution(node)
        return None if conv is None else Layer(conv, data, result)
    inputs = data[0] if node.attribute("transA") else data[-1]
    return Layer(Convolution(inputs, result[-1], 1, (Axis(),)), data, result)


def has_unknown_size(side: Side, node: Node) -> bool:
    """Whether not even the shape of a layer's weights is known. A 1D convolution can be lifted without it."""
    weights = side.info(node.input(1))
    is_1d = node.op in operators.CONVOLUTIONS and weights.rank == 3
    return weights.static is None and not is_1d


def is_activation(side: Side, name: str) -> bool:
    """Whether a tensor is data that flows at run time, and not a weight or a shape."""
    if side.info(name).dtype not in FLOATS:
        source = side.producer(name)
        if source is None or source.op != "QuantizeLinear":
            return False
    return not is_weight(side, name) and side.sample_info(name).known is None


def is_unknown(side: Side, node: Node) -> bool:
    """Whether a node works on activations, and no rate covers its operator."""
    return node.op not in _PRICED and any(is_activation(side, name) for name in (*reads_of(node), *node.outputs))


def sampled(side: Side) -> Given:
    """For reading arguments as they are at the sample shapes."""
    return Given(side.opset, side.sample_info)


def reorders(side: Side, transpose: Node) -> bool:
    """Whether a Transpose moves data, and not only axes of size 1."""
    shape = side.sample(transpose.inputs[0]) or ()
    order = [axis for axis in permutation(side, transpose, len(shape)) if axis < len(shape) and shape[axis] != 1]
    return order != sorted(order)


def differing(costs: Costs, others: Costs) -> Costs:
    """The work that the other side does not have in the same form. What both share cancels."""
    return {key: time for key, time in costs.items() if time != others.get(key)}
