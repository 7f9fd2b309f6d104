"""Zero padding of the height and the width, by depthwise convolutions that only copy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from rewriter.pass_api import Axis, Convolution, Edit, Graph, Node, Refused, Target

from ..common.tensors import has_constants, is_dequantized, is_float
from .pieces import even_bounds, joined, largest

_MOST_IN_A_ROW, _MOST_IN_ALL = 8, 64  # convolutions, for one axis
_PACKED = 16  # channels; fewer take as much of the buffer in FP16

Amounts = Mapping[int, tuple[int, int]]  # the zeros before and after, by axis
Padder = Callable[[Edit, str, Amounts], str]


def is_plain_map(graph: Graph, node: Node) -> bool:
    """Whether a layer reads an NCHW tensor of a fixed shape, and has no Q/DQ nodes at its inputs."""
    data = node.inputs[0]
    is_quantized = is_dequantized(graph, data) or not has_constants(graph, node)
    return len(graph.info(data).static or ()) == 4 and is_float(graph, data) and not is_quantized


def padded_by_copies(target: Target, edit: Edit, data: str, amounts: Amounts) -> str:
    """`data` is an NCHW tensor of a fixed shape. Every layer is within the target's limits."""
    for axis, (before, after) in sorted(amounts.items()):
        if before or after:
            data = _along(target, edit, data, axis, before, after)
    return data


def _copying(channels: int, axis: int, total: int) -> Convolution:
    """Pads one axis by `total` in all. The DLA pads by less than the kernel, so the kernel spans that amount."""
    axes = [Axis(), Axis()]
    axes[axis - 2] = Axis(total + 1, begin=total, end=total)
    return Convolution(channels, channels, channels, tuple(axes))


def _copied(edit: Edit, data: str, channels: int, axis: int, before: int, after: int) -> str:
    conv, taps = _copying(channels, axis, before + after), np.zeros((channels, before + after + 1))
    taps[:, after] = 1
    return edit.op("Conv", data, edit.literal(taps.reshape(channels, 1, *conv.kernel), data), **conv.attributes())


def _along(target: Target, edit: Edit, data: str, axis: int, before: int, after: int) -> str:
    """Pads in as few steps as the limits allow, and in runs of as many channels as then fit the buffer."""
    shape, total = edit.info(data).static or (), before + after
    most = min(target.dla_limits["pad"], target.dla_limits["kernel"] - 1)
    if total > most * _MOST_IN_A_ROW:
        raise Refused("pad-exceeds-kernel", f"padding by {total} takes over {_MOST_IN_A_ROW} convolutions in a row")

    def fits(channels: int, step: int) -> bool:
        longest = (*shape[:axis], shape[axis] + total - step, *shape[axis + 1 :])  # what the last step reads
        return target.buffer_fits(_copying(channels, axis, step), longest)

    step = next((n for n in range(min(most, total), 0, -1) if fits(min(shape[1], _PACKED), n)), 0)
    if not step:
        raise Refused("too-wide", "even a convolution that pads by 1 would exceed the buffer")
    steps = list(itertools.pairwise([0, *range(total % step or step, total + 1, step)]))  # the shortest first
    runs = list(itertools.pairwise(even_bounds(shape[1], largest(shape[1], lambda count: fits(count, step)))))
    if (count := len(steps) * len(runs)) > _MOST_IN_ALL:
        raise Refused("too-wide", f"padding by {total} would take {count} convolutions that fit the buffer")
    parts = []
    for first, last in runs:
        part = edit.slice(data, {1: (first, last)})
        for start, stop in steps:
            ahead = min(stop, before) - min(start, before)
            part = _copied(edit, part, last - first, axis, ahead, stop - start - ahead)
        parts.append(part)
    return joined(edit, parts)
