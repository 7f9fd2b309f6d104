"""What TensorRT makes of the Q/DQ nodes ahead of a layer, as engines of release 8.6.0 showed it."""

from __future__ import annotations

from typing import Protocol

from rewriter.graph import arguments, operators
from rewriter.graph.arguments import Quantizer
from rewriter.graph.node import Node
from rewriter.graph.selections import selects
from rewriter.graph.view import View
from rewriter.graph.weight_grids import output_axis

_SHUFFLES = operators.RESHAPES | {"DepthToSpace", "Identity", "SpaceToDepth", "Transpose"}
_PASSED = _SHUFFLES | operators.RESIZES | {"MaxPool", "Pad", "Relu", "Slice", "Split"}
_FARTHEST = 12  # nodes between a quantizer and its layer
_GROUP_MULTIPLE = 4  # channels


def scale_of(view: View, node: Node | None, op: str) -> float | None:
    """Of a Q or a DQ node that has one scale, is symmetric, and works in INT8."""
    found = arguments.quantizer(view, node, op)
    if found is None or not found.is_symmetric_int8 or found.scale.size != 1:
        return None
    is_plain = found.scale.item() > 0 and not found.node.attribute("precision")
    return float(found.scale.item()) if is_plain else None


def lets_quantizers_pass(view: View, node: Node) -> bool:
    """Whether TensorRT moves a Q node ahead of the node, and a DQ node behind it."""
    return node.op == "Clip" or (node.op in _PASSED and selects(view, node))


def lets_q_pass(view: View, node: Node) -> bool:
    """The same for a Q node alone, which a Concat lets pass too."""
    return node.op == "Concat" or lets_quantizers_pass(view, node)


def dequantizer_behind(view: View, name: str) -> Node | None:
    """The DQ node that TensorRT moves to a tensor."""
    node = view.definition(name)
    for _ in range(_FARTHEST):
        if node is None or not lets_quantizers_pass(view, node):
            break
        node = view.definition(node.inputs[0])
    return node if node is not None and node.op == "DequantizeLinear" else None


def scale_behind(view: View, name: str) -> float | None:
    """The scale with which a tensor arrives in INT8, if it does."""
    return scale_of(view, dequantizer_behind(view, name), "DequantizeLinear")


def int8_factor(view: View, name: str) -> Quantizer | None:
    """The symmetric DQ node, with one scale or with several along an axis, that gives a layer its data or weights."""
    found = arguments.quantizer(view, dequantizer_behind(view, name))
    return found if found and found.is_symmetric_int8 and not found.has_blocks else None


def has_misplaced_scales(view: View, layer: Node) -> bool:
    """Whether the scales of a layer's weights run along another axis than its output channels."""
    weights, axis = int8_factor(view, layer.input(1)), output_axis(view, layer)
    if weights is None or weights.axis is None or axis is None or weights.node.outputs[0] != layer.inputs[1]:
        return False
    return weights.axis % (view.info(layer.inputs[1]).rank or 1) != axis


def has_int8_kernel(view: View, layer: Node) -> bool:
    """The channels of a group must be multiples of 4, unless each is a group. In 3D, there may be no groups."""
    conv = view.convolution(layer)
    if conv is not None and len(conv.axes) > 2:
        return conv.groups == 1 and not conv.transposed
    if conv is None or conv.transposed or conv.groups == 1 or conv.groups == conv.inputs == conv.outputs:
        return True
    return not (conv.inputs // conv.groups % _GROUP_MULTIPLE or conv.outputs // conv.groups % _GROUP_MULTIPLE)


def reads_int8(view: View, layer: Node) -> bool:
    """Whether both of a layer's factors arrive in INT8."""
    return scale_behind(view, layer.input(0)) is not None and int8_factor(view, layer.input(1)) is not None


class Linked(View, Protocol):
    """A view that knows the readers of a tensor."""

    def consumers(self, name: str) -> list[Node]: ...


def _is_quantized_next(view: Linked, name: str, depth: int = _FARTHEST) -> bool:
    """Whether TensorRT can move a Q node to a tensor from each of its readers."""

    def quantizes(node: Node) -> bool:
        if lets_q_pass(view, node):
            return depth > 0 and all(_is_quantized_next(view, result, depth - 1) for result in node.outputs)
        return scale_of(view, node, "QuantizeLinear") is not None

    readers = view.consumers(name)
    return bool(readers) and all(map(quantizes, readers))


def _is_an_int8_sum(view: Linked, name: str) -> bool:
    """Whether a tensor is the result of an INT8 convolution alone, with at most a norm and an INT8 residual."""
    source = view.definition(name)
    if source is None or len(view.consumers(name)) != 1:
        return False
    if source.op == "Add":
        orders = (source.inputs, source.inputs[::-1])
        return any(scale_behind(view, second) and _is_an_int8_sum(view, first) for first, second in orders)
    if source.op == "BatchNormalization":
        return _is_an_int8_sum(view, source.inputs[0])
    return source.op == "Conv" and reads_int8(view, source)


def clips_integers(view: Linked, node: Node) -> bool:
    """Whether it is a Clip that a Q node is moved ahead of, with no INT8 convolution to take both in."""
    if node.op != "Clip" or not _is_quantized_next(view, node.outputs[0]) or view.is_constant(node.inputs[0]):
        return False
    return scale_behind(view, node.inputs[0]) is None and not _is_an_int8_sum(view, node.inputs[0])


def _ahead_of_a_pair(view: View, name: str) -> Node | None:
    """The node whose result a tensor is, rounded by an INT8 pair."""
    node = view.definition(name)
    for op in ("DequantizeLinear", "QuantizeLinear"):
        node = view.definition(node.inputs[0]) if node and scale_of(view, node, op) else None
    return node


def quantized_gate(view: Linked, product: Node) -> Node | None:
    """For a Mul of a tensor and its gate, as in a SiLU, with a pair behind each node and then an Add: that gate."""
    if product.op != "Mul":
        return None
    name = product.outputs[0]
    for op in ("QuantizeLinear", "DequantizeLinear", "Add"):
        readers = view.consumers(name)
        if [reader.op for reader in readers] != [op]:
            return None
        name = readers[0].outputs[0]
    for data, opening in (product.inputs, product.inputs[::-1]):
        gate = _ahead_of_a_pair(view, opening)
        if gate and gate.op in operators.UNARY and gate.inputs[0] == data and scale_behind(view, data):
            return gate
    return None
