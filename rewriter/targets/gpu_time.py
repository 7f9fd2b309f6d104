"""Estimates the time that a group of nodes takes on a GPU. It ranks alternatives; it is no measurement."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rewriter.graph import operators
from rewriter.graph.draft import Draft
from rewriter.graph.geometry import Axis, Convolution
from rewriter.graph.model import Graph
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import FLOATS, Shape
from rewriter.targets import gpu_rules as rules

View = Graph | Draft
_BYTES = {"fp16": 2, "tf32": 4, "int8": 1}
_MOVES = {"Concat", "Gather", "Pad", "Slice", "Split", "Transpose", "Where"}
_FUSED = operators.UNARY | operators.BROADCASTING | operators.QUANTIZERS | {"BatchNormalization"}
_TRIFLE_US = 0.01  # for a node that costs nothing to speak of, so that fewer nodes win a tie


@dataclass(frozen=True)
class Estimate:
    by_node: dict[str, float]  # microseconds by node id

    @property
    def total(self) -> float:
        return sum(self.by_node.values())


def _up(count: int, multiple: int) -> int:
    return count + -count % multiple


def features(conv: Convolution, precision: str) -> dict[str, float]:
    """What the rules may ask of a layer. Channels are those of one group; alignments count FP16 elements."""
    inputs, outputs = conv.inputs // conv.groups, conv.outputs // conv.groups
    scale = {"fp16": 1, "tf32": 1, "int8": 0.25}[precision]
    return {
        "inputs": inputs,
        "outputs": outputs,
        "input_alignment": math.gcd(inputs, 256) * scale,
        "output_alignment": math.gcd(outputs, 256) * scale,
        "alignment": math.gcd(inputs, outputs, 256) * scale,
        "taps": conv.taps,
        "longest": max(conv.kernel),
        "stride": max(axis.stride for axis in conv.axes),
        "rank": len(conv.axes),
        "groups": conv.groups,
        "depthwise": conv.depthwise,
        "transposed": conv.transposed,
    }


def kernel_for(conv: Convolution, precision: str) -> rules.Kernel:
    found = features(conv, precision)
    return next(k for k in rules.KERNELS if all(low <= found[name] <= high for name, (low, high) in k.bounds.items()))


def convolution_us(
    conv: Convolution, data: Shape, result: Shape, precision: str, kernel: rules.Kernel | None = None
) -> float:
    """The longest of three: the arithmetic in whole tiles, the memory traffic, and one tile's chain of steps."""
    kernel = kernel or kernel_for(conv, precision)
    depth = conv.taps * _up(conv.inputs // conv.groups, kernel.input_tile)
    width = _up(conv.outputs // conv.groups, kernel.output_tile) * conv.groups
    positions = math.prod(data if conv.transposed else result) // (conv.inputs if conv.transposed else conv.outputs)
    size = _BYTES[precision]
    arithmetic = 2 * positions * depth * width / (kernel.tflops * 1e6) * size / 2
    weights = conv.taps * conv.inputs * conv.outputs // conv.groups
    traffic = (math.prod(data) + math.prod(result) + weights) * size / rules.BYTES_PER_US
    return rules.LAUNCH_US + math.hypot(arithmetic, traffic, depth * kernel.step_us)


def _layer(view: View, node: Node) -> tuple[Convolution, Shape, Shape] | None:
    """A node with weights as a convolution, with its input and output shapes."""
    data, result = view.sample(node.inputs[0]), view.sample(node.outputs[0])
    if not data or not result or 0 in data or 0 in result:
        return None
    if node.op in operators.CONVOLUTIONS:
        conv = view.convolution(node)
        return conv and (conv, data, result)
    return Convolution(data[0 if node.attribute("transA") else -1], result[-1], 1, (Axis(),)), data, result


def _moves_data(view: View, node: Node) -> bool:
    if node.op != "Transpose":
        return node.op in _MOVES
    shape = view.sample(node.inputs[0]) or ()
    order = [axis for axis in node.attribute("perm", ()) if axis < len(shape) and shape[axis] != 1]
    return order != sorted(order)


def estimate(view: View, nodes: Sequence[Node], precision: str, engine: rules.Engine) -> Estimate | None:
    """None if the size of a layer is not known. A run of moves and reshapes counts as one copy, as TensorRT fuses it."""
    times: dict[str, float] = {}
    feeds_a_move = set[str]()
    for node in nodes:
        if _moves_data(view, node):
            source = node.inputs[0]
            while (maker := view.producer(source)) is not None and maker.op in operators.RESHAPES:
                source = maker.inputs[0]
            feeds_a_move.add(source)
    for node in nodes:
        name = node.outputs[0]
        if is_weight(view, name) or (view.info(name).dtype not in FLOATS and node.op not in operators.QUANTIZERS):
            continue
        size = sum(math.prod(view.sample(each) or ()) for each in node.outputs) * _BYTES[precision]
        time = _TRIFLE_US
        if node.op in operators.WEIGHTED:
            one_dimensional = node.op in operators.CONVOLUTIONS and view.info(node.inputs[1]).rank == 3
            layer = _layer(view, node)
            if layer is None and not one_dimensional and view.info(node.inputs[1]).static is None:
                return None
            time = (convolution_us(*layer, precision) if layer else 0) + engine.wrapper_us * one_dimensional
        elif node.op in operators.RESHAPES:
            time += engine.wrapper_us * 0.45 * (node.op != "Reshape")
        elif _moves_data(view, node):
            time += 0 if name in feeds_a_move else rules.LAUNCH_US + 2 * size / rules.COPY_BYTES_PER_US
        elif node.op not in _FUSED:
            time += rules.LAUNCH_US + 2 * size / rules.BYTES_PER_US
        elif node.op in ("Add", "Sum") and not any(is_weight(view, each) for each in node.inputs):
            time += size / rules.BYTES_PER_US
        times[node._id] = time
    return Estimate(times)
