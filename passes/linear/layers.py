"""Reads linear nodes as convolutions, and writes the merged one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from rewriter.pass_api import Axis, Convolution, Edit, Graph, Node, Refused, arguments, value_of
from rewriter.pass_api.internal import Array

from ..common.affine import AFFINE, affine_of, data_input, is_affine
from ..common.marks import KEPT_APART, MERGED
from ..common.tensors import channels_of, has_fixed_pads
from .maps import Map, Values, averaging, per_channel, weight_shape

HARMLESS = (MERGED, KEPT_APART)  # the marks that a merge does not undo
_LINEAR = AFFINE | {"AveragePool", "Conv", "Pad"}


@dataclass(frozen=True)
class Layer:
    node: Node
    source: str
    map: Map

    @property
    def has_window(self) -> bool:
        return self.node.op in ("Conv", "AveragePool")


def values_of(node: Node, conv: Convolution, edit: Edit) -> Values:
    bias = value_of(edit, node.inputs[2]) if node.input(2) else np.zeros(conv.outputs)
    return value_of(edit, node.inputs[1]).astype(np.float64), bias.astype(np.float64)


def _scaling(node: Node, source: str, conv: Convolution, edit: Edit) -> Values:
    scale, shift = (np.broadcast_to(each, conv.outputs) for each in affine_of(edit, node, source))
    return scale.reshape(-1, 1, *conv.kernel), shift


def _pool_axes(graph: Graph, node: Node) -> Sequence[Axis] | None:
    """Only of a pool that always divides by the size of its whole window."""
    axes = arguments.pool(graph, node)
    if axes is None or (node.attribute("ceil_mode") and any(axis.stride > 1 for axis in axes)):
        return None
    pads = any(axis.begin or axis.end for axis in axes)
    return None if pads and not node.attribute("count_include_pad") else axes


def _pad_axes(graph: Graph, node: Node) -> Sequence[Axis] | None:
    padding = arguments.padding(graph, node)
    if not padding.is_zeros or not padding.amounts or padding.crops or min(padding.axes, default=2) < 2:
        return None
    return [Axis(begin=begin, end=end) for begin, end in padding.amounts[2:]]


def _map_of(graph: Graph, node: Node, source: str) -> Map | None:
    if node.op == "Conv":
        conv = graph.convolution(node)
        return None if conv is None else Map(conv, bool(node.input(2)), partial(values_of, node, conv))
    channels, rank = channels_of(graph, source), graph.info(source).rank or 0
    if not channels:
        return None
    if node.op in ("AveragePool", "Pad"):
        axes = _pool_axes(graph, node) if node.op == "AveragePool" else _pad_axes(graph, node)
        return None if axes is None else averaging(channels, axes)
    if not is_affine(graph, node, source, channels, rank):
        return None
    conv = per_channel(channels, [Axis()] * (rank - 2))
    return Map(conv, node.op not in ("Mul", "Div"), partial(_scaling, node, source, conv))


def layer_of(graph: Graph, node: Node | None) -> Layer | None:
    """A node that computes a convolution of one of its inputs."""
    if node is None or node.op not in _LINEAR:
        return None
    source = data_input(graph, node)
    found = _map_of(graph, node, source)
    if found is None or not has_fixed_pads(found.conv):
        return None
    return Layer(node, source, found)


def in_type_of(edit: Edit, like: str, values: Array) -> Array:
    """New weights, rounded to the type of the constant `like`."""
    with np.errstate(all="ignore"):
        values = values.astype(value_of(edit, like).dtype)
    if not np.isfinite(values).all():
        raise Refused("out-of-range", "the new weights would not be finite in their type")
    return values


def rounded(edit: Edit, like: Node, values: Callable[[Edit], Values]) -> Values:
    """In the type of a layer's weights."""
    with np.errstate(all="ignore"):
        weights, bias = values(edit)
    return in_type_of(edit, like.inputs[1], weights), in_type_of(edit, like.inputs[1], bias)


def emit(edit: Edit, like: Node, source: str, merged: Map) -> str:
    """A copy of the Conv `like` that computes `merged`."""
    values = cache(partial(rounded, edit, like, merged.values))
    inputs = [source, edit.computed(like.inputs[1], weight_shape(merged.conv), lambda: values()[0])]
    if merged.has_bias:
        inputs.append(edit.computed(like.input(2) or like.inputs[1], [merged.conv.outputs], lambda: values()[1]))
    return edit.clone(like, inputs, **merged.conv.attributes())[0]
