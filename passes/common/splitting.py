"""A convolution as a sum of convolutions over runs of its taps."""

from __future__ import annotations

import functools
from dataclasses import replace

from rewriter.pass_api import Convolution, Edit, Node, emit_convolution
from rewriter.pass_api.internal import Array

from .polyphase import with_explicit_pads


def sum_of_kernel_pieces(
    edit: Edit, node: Node, conv: Convolution, index: int, taps: int, limit: int | None = None
) -> str:
    """Cut the kernel of a Conv along spatial axis `index` into pieces of at most `taps`. The bias is added once.

    If a piece would pad by more than `limit`, or by as much as its kernel, one Pad serves them all.
    """
    axis, rank = conv.axes[index], len(conv.axes) + 2
    length = edit.sizes(node.inputs[0], rank)[index + 2]
    # A piece may pad for itself only if it is sure to see some of the input.
    inline = not axis.same and isinstance(length, int) and length >= axis.span - min(axis.begin, axis.end)
    if limit is not None:
        last = (axis.kernel - 1) % taps + 1
        inline = inline and axis.begin <= min(limit, taps - 1) and axis.end <= min(limit, last - 1)
    begin, end = (axis.begin, axis.end) if inline else (0, 0)
    others = [replace(each, same="") for each in conv.axes]
    pieces = []

    @functools.cache
    def padded(data: str) -> str:
        return edit.pad(
            with_explicit_pads(edit, data, conv)[0], {index + 2: (axis.begin - begin, axis.end - end)}, rank
        )

    for start in range(0, axis.kernel, taps):
        stop = min(start + taps, axis.kernel)
        before, after = begin - start * axis.dilation, end - (axis.kernel - stop) * axis.dilation

        def cut(data: str, before: int = before, after: int = after) -> str:
            size = edit.sizes(padded(data), rank)[index + 2]
            return edit.slice(padded(data), {index + 2: (max(-before, 0), size + min(after, 0))})

        def weights(array: Array, start: int = start, stop: int = stop) -> Array:
            return array[(slice(None),) * (index + 2) + (slice(start, stop),)]

        others[index] = replace(axis, kernel=stop - start, begin=max(before, 0), end=max(after, 0), same="")
        data, piece = edit.beneath_quantizers(node.inputs[0], cut), replace(conv, axes=tuple(others))
        pieces.append(emit_convolution(edit, node, piece, data, weights, None if start else lambda bias: bias))
    return functools.reduce(lambda a, b: edit.op("Add", a, b), pieces)
