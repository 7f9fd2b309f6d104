"""Estimates the time that a group of nodes takes on a GPU. It ranks alternatives; it is no measurement."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rewriter.graph import operators
from rewriter.graph.geometry import Axis, Convolution
from rewriter.graph.node import Node, id_of
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import FLOATS, Shape
from rewriter.graph.view import View
from rewriter.targets import gpu_rules as rules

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
    """What the rules may ask of a layer. Channels are those of one group; INT8 needs four times the alignment."""
    inputs, outputs = conv.inputs // conv.groups, conv.outputs // conv.groups
    scale = 0.25 if precision == "int8" else 1
    return {
        "inputs": inputs,
        "outputs": outputs,
        "input_alignment": math.gcd(inputs, 256) * scale,
        "output_alignment": math.gcd(outputs, 256) * scale,
        "alignment": math.gcd(inputs, outputs, 256) * scale,
        "longest": max(conv.kernel),
        "span": max(axis.span for axis in conv.axes),
        "rank": len(conv.axes),
        "groups": conv.groups,
        "depthwise": conv.depthwise,
        "transposed": conv.transposed,
    }


def kernel_for(conv: Convolution, precision: str) -> rules.Kernel:
    found = features(conv, precision)
    return next(k for k in rules.KERNELS if all(low <= found[name] <= high for name, (low, high) in k.bounds.items()))


def work_of(conv: Convolution, data: Shape, result: Shape, precision: str, kernel: rules.Kernel) -> tuple[float, ...]:
    """A layer's arithmetic in whole tiles (MFLOP), its memory traffic (microseconds), and the length of its sums."""
    depth = conv.taps * _up(conv.inputs // conv.groups, kernel.input_tile)
    width = _up(conv.outputs // conv.groups, kernel.output_tile) * conv.groups
    positions = math.prod(data if conv.transposed else result) // (conv.inputs if conv.transposed else conv.outputs)
    weights, size = conv.taps * conv.inputs * conv.outputs // conv.groups, _BYTES[precision]
    traffic = (math.prod(data) + math.prod(result) + weights) * size / rules.BYTES_PER_US
    return positions * depth * width * size / 1e6, traffic, depth


def convolution_us(conv: Convolution, data: Shape, result: Shape, precision: str) -> float:
    """Whichever is largest of arithmetic, traffic and waiting sets the time."""
    kernel = kernel_for(conv, precision)
    arithmetic, traffic, depth = work_of(conv, data, result, precision, kernel)
    return rules.LAUNCH_US + math.hypot(arithmetic / kernel.tflops, traffic * kernel.traffic, depth * kernel.step_us)


def copy_us(size: float) -> float:
    return rules.LAUNCH_US + 2 * size / rules.COPY_BYTES_PER_US


def layer_of(view: View, node: Node) -> tuple[Convolution, Shape, Shape] | None:
    """A node with weights as a convolution, with its input and output shapes."""
    data, result = view.sample(node.inputs[0]), view.sample(node.outputs[0])
    if not data or not result or 0 in data or 0 in result:
        return None
    if node.op in operators.CONVOLUTIONS:
        conv = view.convolution(node)
        return None if conv is None else (conv, data, result)
    return Convolution(data[0 if node.attribute("transA") else -1], result[-1], 1, (Axis(),)), data, result


def _moves_data(view: View, node: Node) -> bool:
    if node.op != "Transpose":
        return node.op in _MOVES
    shape = view.sample(node.inputs[0]) or ()
    order = [axis for axis in node.attribute("perm", ()) if axis < len(shape) and shape[axis] != 1]
    return order != sorted(order)


def _source(view: View, name: str) -> Node | None:
    """The node that makes a tensor's data, looking through reshapes; None for an input."""
    node = view.producer(name)
    for _ in range(8):
        if node is not None and node.op in operators.RESHAPES:
            node = view.producer(node.inputs[0])
    return node


def estimate(view: View, nodes: Sequence[Node], precision: str, engine: rules.Engine) -> Estimate | None:
    """None if the size of a layer is not known. A run of moves and reshapes is one copy, as TensorRT fuses it."""
    times: dict[str, float] = {}
    members, constants = set(nodes), set[str]()
    fused = (_source(view, node.inputs[0]) for node in nodes if _moves_data(view, node))
    feeds_a_move = {source.outputs[0] for source in fused if source}
    for node in nodes:
        name = node.outputs[0]
        if node.inputs and all(not each or each in constants or is_weight(view, each) for each in node.inputs):
            constants.update(node.outputs)
        if (
            name in constants
            or node.op == "Identity"
            or is_weight(view, name)
            or (view.info(name).dtype not in FLOATS and node.op not in operators.QUANTIZERS)
        ):
            continue
        size = sum(math.prod(view.sample(each) or ()) for each in node.outputs) * _BYTES[precision]
        time = _TRIFLE_US
        if node.op in operators.WEIGHTED:
            one_dimensional = node.op in operators.CONVOLUTIONS and view.info(node.inputs[1]).rank == 3
            layer = layer_of(view, node)
            if layer is None and not one_dimensional and view.info(node.inputs[1]).static is None:
                return None
            time = convolution_us(*layer, precision) if layer else 0
            times[f"{id_of(node)}/wrapper"] = engine.wrapper_us * one_dimensional
            if layer and node.op in operators.CONVOLUTIONS and _source(view, node.inputs[0]) is None:
                times[f"{id_of(node)}/format"] = copy_us(math.prod(layer[1]) * _BYTES[precision])  # to channels-last
        elif node.op in operators.RESHAPES:
            time += engine.border_us * (node.op != "Reshape")
        elif _moves_data(view, node):
            earlier = _source(view, node.inputs[0])
            if name in feeds_a_move or (earlier and earlier not in members and earlier.op == "Transpose" == node.op):
                time += (copy_us(size) - rules.LAUNCH_US) * rules.PAD_SHARE * (node.op == "Pad")
            else:
                time += copy_us(size)
        elif node.op not in _FUSED:
            time += rules.LAUNCH_US + 2 * size / rules.BYTES_PER_US
        elif node.op in ("Add", "Sum") and not any(each in constants or is_weight(view, each) for each in node.inputs):
            time += size / rules.BYTES_PER_US
        times[id_of(node)] = time
    return Estimate(times)
