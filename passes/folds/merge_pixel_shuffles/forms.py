"""Convolutions that do a shuffle's work by their stride."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rewriter.pass_api import Axis, Convolution, Edit, Node, Refused, emit_convolution
from rewriter.pass_api.internal import Array, require_weights

from ...common import pointwise
from ...common.refold import Layout, refolded
from ...common.tensors import has_quantizer
from ..upsampling import NextLayer
from .patterns import Shuffle

_MOST_CHANNELS = 2048  # of a folded tensor; a layer that only moves them has their square as weights


def _spread(array: Array, layout: Layout) -> Array:
    """Weights [any, folded channel, *tap] as [any, plain channel, *(tap, position)]."""
    rank = len(layout.factors)
    parted: Array = array.take(layout.places, 1)  # [any, *position, channel, *tap]
    order = [0, rank + 1]
    for axis in range(rank):
        order += [rank + 2 + axis, 1 + axis]
    kernel = [taps * factor for taps, factor in zip(array.shape[2:], layout.factors, strict=True)]
    return parted.transpose(order).reshape(len(array), layout.channels, *kernel)


def _applied(edit: Edit, nodes: Sequence[Node], source: str, twin: str, layout: Layout) -> str:
    """Pointwise nodes that follow the tensor `source`, on its twin."""
    twins = {source: twin}
    for node in nodes:
        twin = twins[node.outputs[0]] = pointwise.emit(edit, node, layout, twins.__getitem__)
    return twin


def fold_into_next(shuffle: Shuffle, found: NextLayer, edit: Edit) -> None:
    """A space-to-depth and a Conv, as a Conv whose kernel, stride and pads are so many times larger."""
    require_weights(edit.graph, found.node)
    layout, conv = shuffle.layout, found.conv
    axes = tuple(
        Axis(axis.kernel * n, axis.stride * n, 1, axis.begin * n, axis.end * n)
        for axis, n in zip(conv.axes, layout.factors, strict=True)
    )
    data = _applied(edit, found.between, shuffle.output, shuffle.source, layout)
    wider = replace(conv, inputs=layout.channels, axes=axes)
    result = emit_convolution(edit, found.node, wider, data, lambda array: _spread(array, layout))
    edit.replace(found.node.outputs[0], result)


def fold_into_previous(shuffle: Shuffle, nodes: Sequence[Node], conv: Convolution, edit: Edit) -> None:
    """A layer and a space-to-depth, as a layer that computes a block at a time."""
    node, layout = nodes[0], shuffle.layout
    plain = Layout.of([1] * len(conv.axes), conv.inputs)
    result = refolded(edit, node, conv, node.inputs[0], plain, layout.factors, layout.contents)
    edit.replace(shuffle.output, _applied(edit, nodes[1:], node.outputs[0], result, layout))


def unfold_into_previous(shuffle: Shuffle, nodes: Sequence[Node], conv: Convolution, edit: Edit) -> None:
    """A Conv with neither stride nor bias and a depth-to-space, as a ConvTranspose."""
    node, layout = nodes[0], shuffle.layout
    axes = tuple(
        Axis(axis.kernel * n, n, 1, (axis.kernel - 1 - axis.begin) * n, (axis.kernel - 1 - axis.end) * n)
        for axis, n in zip(conv.axes, layout.factors, strict=True)
    )

    def weights(array: Array) -> Array:
        return _spread(np.flip(array, tuple(range(2, array.ndim))).swapaxes(0, 1), layout)

    result = emit_convolution(
        edit, node, Convolution(conv.inputs, layout.channels, 1, axes, True), node.inputs[0], weights
    )
    edit.replace(shuffle.output, _applied(edit, nodes[1:], node.outputs[0], result, layout))


def on_its_own(shuffle: Shuffle, edit: Edit) -> None:
    """An unpadded layer with weights of 0 and 1, whose kernel is its stride."""
    layout, graph = shuffle.layout, edit.graph
    neighbours = [graph.definition(shuffle.source), *graph.consumers(shuffle.output)]
    if has_quantizer(neighbours):
        raise Refused("quantization-would-change", f"a layer with no scales would stand for {shuffle}")
    if layout.width > _MOST_CHANNELS:
        raise Refused("too-large", f"a layer that moves {layout.width} channels would have too many weights")
    ones = np.eye(layout.width, dtype=np.int8).reshape(layout.width, layout.width, *[1] * len(layout.factors))
    weights = edit.literal(_spread(ones, layout), shuffle.source)
    op, block = "ConvTranspose" if shuffle.unfolds else "Conv", list(layout.factors)
    edit.replace(shuffle.output, edit.op(op, shuffle.source, weights, kernel_shape=block, strides=block))
