"""Where one node is predicted to run, and why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rewriter.graph.node import Node, bodies_of
from rewriter.graph.operators import CONVOLUTIONS, PRODUCTS, QUANTIZERS, RESHAPES
from rewriter.graph.tensors import FLOATS
from rewriter.graph.view import flops
from rewriter.targets.dla import convolutions
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer
from rewriter.targets.dla.operators import CHECKS, COMPARISONS
from rewriter.targets.dla.rules import Obstacle

# "constant": computed at build time. "alias": passes its input on. "border": an output's view of a DLA tensor.
Place = Literal["dla", "gpu", "constant", "alias", "border"]


@dataclass(frozen=True)
class Prediction:
    node: Node
    place: Place
    obstacles: tuple[Obstacle, ...] = ()
    flops: int = 0
    alone: bool = False  # whether TensorRT's own reshapes part it from its neighbours

    @property
    def repairable(self) -> bool:
        """Whether it falls back only for reasons that a pass is sure to remove."""
        return self.place == "gpu" and all(obstacle.steps for obstacle in self.obstacles)


def _is_border(layer: Layer) -> bool:
    """Whether a node only drops the trailing ones of an NCHW tensor, on the way out of the model."""
    data, result = layer.data, layer.result
    trims = len(result) < len(data) == 4 and data == result + (1,) * (4 - len(result))
    return layer.node.op in RESHAPES and trims and not layer.readers


def _is_fully_connected(layer: Layer, node: Node, dla: Hardware) -> bool:
    """Whether a neighbour is a matrix product that stays on the DLA."""
    return node.op in PRODUCTS and predict(Layer(layer.view, node), dla).place == "dla"


def _is_absorbed(layer: Layer, dla: Hardware) -> bool:
    """Whether a node only drops the ones of (N, C, 1, 1) for fully connected layers, which would put them back."""
    if layer.node.op not in RESHAPES or layer.data != (*layer.result, 1, 1) or len(layer.result) != 2:
        return False
    readers = layer.readers
    return bool(readers) and all(_is_fully_connected(layer, reader, dla) for reader in readers)


def _is_bias(layer: Layer, dla: Hardware) -> bool:
    """Whether a node adds a constant to the result of a fully connected layer."""
    if layer.node.op != "Add" or len(layer.result) != 2 or len(layer.operands) != 1:
        return False
    return any(_is_fully_connected(layer, source, dla) for source in layer.sources)


def depends_on_neighbours(node: Node) -> bool:
    """Whether a node's place can change while the node itself stays."""
    return node.op in RESHAPES or node.op in COMPARISONS or node.op in ("Add", "Cast")


def doubts(layer: Layer, each: Prediction, dla: Hardware) -> Iterator[Obstacle]:
    """What a real build may hold against a node that is predicted to cause no fallback."""
    if each.place == "border":
        yield Obstacle("border-reshape", "it only trims an output's shape, so it is not counted as a fallback")
    elif each.place == "dla" and len(layer.result) == 2 and not layer.readers:
        yield Obstacle("border-reshape", "TensorRT adds a reshape after it, which runs on the GPU")
    elif each.place == "dla":
        yield from convolutions.doubts(layer, dla)


def _general(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    """The limits that hold for every operator."""
    node, limits, convolution = layer.node, dla.limits, layer.node.op in CONVOLUTIONS
    shapes = [layer.view.sample(name) for name in layer.tensors]
    ranks = [len(shape) for shape in shapes if shape is not None and len(shape) != 4]
    if ranks and not convolution and node.op not in PRODUCTS:
        yield Obstacle("rank", f"a tensor of rank {ranks[0]}; the DLA takes rank 4")
        return
    if None in shapes:
        yield Obstacle("dynamic-shape", "the shape of one of its tensors is not known")
    compared = node.op in COMPARISONS or (node.op == "Cast" and any(n.op in COMPARISONS for n in layer.sources))
    floating = all(layer.view.info(name).dtype in FLOATS for name in layer.tensors)
    if not floating and not compared and node.op not in QUANTIZERS:
        yield Obstacle("type", "it works on integers or booleans; the DLA takes floating-point or quantized data")
    if (batch := max((s[0] for s in shapes if s), default=0)) > limits["batch"]:
        yield Obstacle("batch", f"batch {batch} > {limits['batch']}")
    first = 2 if convolution else 1  # a convolution's channels have a rule of their own
    if (size := max((n for s in shapes if s for n in s[first:]), default=0)) > limits["dimension"]:
        yield Obstacle("dimension", f"dimension {size} > {limits['dimension']}")


def predict(layer: Layer, dla: Hardware) -> Prediction:
    """The verdict at the sample shapes, as if they were frozen, and with no limit on subgraphs."""
    node, view = layer.node, layer.view
    if node.op == "Constant" or all(layer.is_fixed(name) for name in node.outputs if name):
        return Prediction(node, "constant")
    same_type = node.op == "Cast" and {view.info(name).dtype for name in layer.tensors} <= FLOATS
    if node.op in ("Identity", "Dropout") or same_type:
        return Prediction(node, "alias")
    if layer.graph is not layer.graph.model.graph or bodies_of(node) or layer.graph.model.callee(node):
        why = Obstacle("control-flow", "it is, or is inside, a branch, a loop or a local function")
        return Prediction(node, "gpu", (why,), flops(view, node))
    if _is_border(layer):
        return Prediction(node, "border")
    if _is_absorbed(layer, dla):
        return Prediction(node, "alias")
    if _is_bias(layer, dla):
        return Prediction(node, "dla")
    check = convolutions.obstacles if node.op in CONVOLUTIONS else CHECKS.get(node.op)
    if check is None:
        return Prediction(node, "gpu", (Obstacle("operator", f"the DLA has no {node.op}"),))
    found = list(check(layer, dla))
    if not found or node.op in CONVOLUTIONS:
        found += _general(layer, dla)
    alone = node.op in CONVOLUTIONS and len(layer.data) == 3
    return Prediction(node, "gpu" if found else "dla", tuple(found), flops(view, node), alone)
