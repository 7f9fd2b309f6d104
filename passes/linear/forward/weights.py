"""How a layer absorbs a scale and a shift of its input channels."""

from __future__ import annotations

import functools
import math

import numpy as np

from rewriter.pass_api import Axis, Convolution, Edit, Graph, Node, Refused, value_of
from rewriter.pass_api.internal import Array, is_expanded

from ...common.tensors import has_fixed_pads, require_constants
from ..layers import in_type_of, values_of

_LARGEST_MAP = 2**20  # elements of a bias that differs along the border


def _is_padded(axis: Axis) -> bool:
    return bool(axis.begin or axis.end or axis.same)


def _require_known_border(graph: Graph, node: Node, conv: Convolution) -> None:
    """Zero padding is not shifted, so outputs at the border need another bias than the rest."""
    lengths = (graph.info(node.outputs[0]).shape or ())[2:]
    padded = [length for length, axis in zip(lengths, conv.axes, strict=False) if _is_padded(axis)]
    sizes = [length for length in padded if isinstance(length, int)]
    inputs = (graph.info(node.inputs[0]).shape or ())[2:]
    is_fixed = all(isinstance(size, int) for size, axis in zip(inputs, conv.axes, strict=False) if _is_padded(axis))
    if conv.transposed or not has_fixed_pads(conv) or not is_fixed or len(sizes) < len(padded):
        raise Refused("border-would-change", f"{conv}: the shift would reach its outputs unevenly")
    if conv.outputs * math.prod(sizes) > _LARGEST_MAP:
        raise Refused("too-large", f"{conv}: with its zero padding, the shift would need a bias for every position")


def require_absorbing(graph: Graph, node: Node, axis: int, has_shift: bool) -> bool:
    """False if the layer does not mix that axis of its data. Raises `Refused` if something else is in the way."""
    rank, conv = graph.info(node.inputs[0]).rank or 0, graph.convolution(node)
    if conv is None:
        is_linear = node.op in ("Gemm", "MatMul") and graph.info(node.inputs[1]).rank == 2
        if not is_linear or axis != rank - 1 or node.attribute("transA") or is_expanded(graph, node.inputs[1]):
            return False
    elif axis != 1:
        return False
    require_constants(graph, node)
    if conv and has_shift and (conv.transposed or any(map(_is_padded, conv.axes))):
        _require_known_border(graph, node, conv)
    return True


def _by_input(conv: Convolution, vector: Array) -> Array:
    """A value for each input channel, shaped to multiply the weights."""
    if conv.transposed:
        return vector.reshape(-1, *[1] * (1 + len(conv.axes)))
    rows = vector.reshape(conv.groups, -1).repeat(conv.outputs // conv.groups, 0)
    return rows.reshape(*rows.shape, *[1] * len(conv.axes))


def _border_bias(edit: Edit, node: Node, conv: Convolution, by_tap: Array) -> Array:
    """`by_tap` has what each tap adds to each output channel, where it does not lie on padding."""
    for axis, length in zip(conv.axes, (edit.info(node.inputs[0]).shape or ())[2:], strict=True):
        inside: Array = np.ones((axis.kernel, 1))
        if _is_padded(axis):
            assert isinstance(length, int)
            places = np.add.outer(np.arange(axis.kernel) * axis.dilation, np.arange(axis.output(length)) * axis.stride)
            inside = (places >= axis.begin) & (places < axis.begin + length)
        by_tap = np.tensordot(by_tap, inside, (1, 0))
    return by_tap


def _convolution(edit: Edit, node: Node, conv: Convolution, data: str, scale: Array, shift: Array | None) -> str:
    values = functools.cache(lambda: values_of(node, conv, edit))
    like, shape = node.inputs[1], edit.info(node.inputs[1]).static or ()
    weights = edit.computed(like, shape, lambda: in_type_of(edit, like, values()[0] * _by_input(conv, scale)))
    if shift is None:
        return edit.clone(node, [data, weights, *node.inputs[2:]])[0]

    def by_tap() -> Array:
        return np.asarray((values()[0] * _by_input(conv, shift)).sum(1))

    if not any(map(_is_padded, conv.axes)):

        def bias() -> Array:
            return in_type_of(edit, like, values()[1] + by_tap().reshape(conv.outputs, -1).sum(1))

        return edit.clone(node, [data, weights, edit.computed(node.input(2) or like, [conv.outputs], bias)])[0]
    lengths = zip((edit.info(node.outputs[0]).shape or ())[2:], conv.axes, strict=True)
    sizes = [conv.outputs, *(size if _is_padded(axis) and isinstance(size, int) else 1 for size, axis in lengths)]
    border = edit.computed(like, sizes, lambda: in_type_of(edit, like, _border_bias(edit, node, conv, by_tap())))
    return edit.op("Add", edit.clone(node, [data, weights, *node.inputs[2:]])[0], border)


def bias_after(graph: Graph, node: Node) -> Node | None:
    """The Add of a constant row that alone reads a MatMul."""
    reader = graph.sole_consumer(node.outputs[0]) if node.op == "MatMul" else None
    if reader is None or reader.op != "Add":
        return None
    row = (graph.info(node.inputs[1]).static or ())[1:]
    return reader if any(graph.is_constant(name) and graph.info(name).static == row for name in reader.inputs) else None


def _product(edit: Edit, node: Node, data: str, scale: Array, shift: Array | None, bias: Node | None) -> str:
    like, is_turned = node.inputs[1], bool(node.attribute("transB"))
    matrix = functools.cache(lambda: value_of(edit, like).astype(np.float64))
    factors = scale if is_turned else scale[:, None]
    weights = edit.computed(like, edit.info(like).static or (), lambda: in_type_of(edit, like, matrix() * factors))
    if shift is None:
        return edit.clone(node, [data, weights, *node.inputs[2:]])[0]
    old = next(name for name in bias.inputs if name != node.outputs[0]) if bias else node.input(2)
    row = ((edit.info(like).static or ())[0 if is_turned else 1],)

    def total() -> Array:
        added = (matrix() @ shift if is_turned else shift @ matrix()) * node.attribute("alpha", 1.0)
        earlier = value_of(edit, old).astype(np.float64) * node.attribute("beta", 1.0) if old else 0
        return in_type_of(edit, like, added + earlier)

    new = edit.computed(old or like, np.broadcast_shapes(row, edit.info(old).static or () if old else ()), total)
    if node.op == "Gemm":
        return edit.clone(node, [data, weights, new], beta=None)[0]
    [result] = edit.clone(node, [data, weights])
    return edit.clone(bias, [result, new])[0] if bias else edit.op("Add", result, new)


def absorbed(edit: Edit, node: Node, data: str, scale: Array, shift: Array | None) -> tuple[str, str]:
    """Write the layer for `data` that lacks the scale and the shift. Gives the old tensor to replace, and the new."""
    if conv := edit.convolution(node):
        return node.outputs[0], _convolution(edit, node, conv, data, scale, shift)
    bias = None if shift is None else bias_after(edit.graph, node)
    return (bias or node).outputs[0], _product(edit, node, data, scale, shift, bias)
