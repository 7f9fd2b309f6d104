"""A convolution between two folded layouts, with what remains of its stride.

With its input folded by `a` and its output by `b`, a Conv of stride `s` is a Conv of stride `b * s / a`, or else a
ConvTranspose of stride `a / (b * s)`. A plain tensor is folded by 1, so such a layer also enters or leaves a fold. Its
own pads do all the padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rewriter.pass_api import Axis, Convolution, Edit, Node, Refused, emit_convolution, value_of
from rewriter.pass_api.internal import Array

from .polyphase import Fold, Folded, Taps
from .tensors import require_small_pads

_MAX_WEIGHTS = 2**24


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a folded tensor keeps the values of a plain one.

    `places[*position, channel]` is the folded channel for a position within a block. Positions may share a channel, as
    they do in the input of a nearest Resize.
    """

    places: Array

    @staticmethod
    def of(factors: Sequence[int], channels: int) -> Layout:
        """Ordered (position, channel)."""
        return Layout(np.arange(math.prod(factors) * channels).reshape(*factors, channels))

    @property
    def factors(self) -> tuple[int, ...]:
        return self.places.shape[:-1]

    @property
    def channels(self) -> int:
        """Of the plain tensor."""
        return int(self.places.shape[-1])

    @property
    def width(self) -> int:
        """The channels of the folded tensor."""
        return int(self.places.max()) + 1

    @property
    def contents(self) -> Array:
        """For each folded channel, an index into the flattened (position, channel) that it holds."""
        return np.unique(self.places, return_index=True)[1]

    def per_channel(self, array: Array, axis: int = 0) -> Array:
        """A per-channel constant for the folded channels."""
        sources: Array = self.contents % array.shape[axis]
        return np.take(array, sources, axis)


def _steps(axis: Axis, a: int, b: int, transposed: bool) -> tuple[int, int]:
    """The distances between input blocks and between output blocks, on the finer of the layer's two grids."""
    return (a * axis.stride, b) if transposed else (a, b * axis.stride)


def _refolded_axis(axis: Axis, a: int, b: int, was_transposed: bool, transposed: bool) -> tuple[Axis, Taps]:
    if a == b == 1 and was_transposed == transposed:
        return axis, Taps(np.arange(axis.kernel).reshape(1, 1, -1), -axis.begin, axis.dilation)
    unit, step = sorted(_steps(axis, a, b, was_transposed))
    # With n blocks of input, there are (n * step_in + rest) // step_out + 1 blocks of output.
    if was_transposed:
        rest = axis.span + axis.output_padding - axis.begin - axis.end - axis.stride - 1
    else:
        rest = axis.begin + axis.end - axis.span
    # The last offset of a kernel that needs no padding at the end:
    unpadded = rest // unit + step // unit if transposed else -(rest // unit) - 1
    taps = Taps.of(axis, a, b, was_transposed, unpadded, transposed)
    return replace(taps.axis(taps.last - unpadded), stride=step // unit), taps


def _trimmed(axis: Axis, length: object) -> Axis:
    """A Conv's axis without the end padding that no window reaches."""
    if not isinstance(length, int):
        return axis
    unused = (length + axis.begin + axis.end - axis.span) % axis.stride
    return replace(axis, end=max(axis.end - unused, 0))


def _geometry(conv: Convolution, source: Layout, block: Sequence[int]) -> tuple[bool, list[Axis], Folded]:
    """Whether the new layer is transposed, its axes, and its weights as a Conv between standard layouts has them."""
    if conv.groups > 1:
        raise Refused("grouped", f"{conv}: the folded channels would cross its groups")
    require_small_pads(conv)
    folds = list(zip(conv.axes, source.factors, block, strict=True))
    steps = [_steps(axis, a, b, conv.transposed) for axis, a, b in folds]
    transposed = any(step_in > step_out for step_in, step_out in steps)
    if any(step_in % step_out if transposed else step_out % step_in for step_in, step_out in steps):
        raise Refused("uneven-stride", f"{conv}: no whole stride leads from blocks of {source.factors} to {block}")
    if any(axis.span * a * b > _MAX_WEIGHTS for axis, a, b in folds):
        raise Refused("too-large", "the folded kernel would be too large")
    axes, taps = zip(*(_refolded_axis(*fold, conv.transposed, transposed) for fold in folds), strict=True)
    size = math.prod(each.table.size for each in taps) * conv.inputs * conv.outputs
    if size > _MAX_WEIGHTS:
        raise Refused("too-large", f"the folded weights would have {size} elements")
    return transposed, list(axes), Folded(conv, Fold(source.factors, 1), Fold(tuple(block), 1), taps)


def refolded(
    edit: Edit, node: Node, conv: Convolution, data: str, source: Layout, block: Sequence[int], kept: Array
) -> str:
    """The layer on `data`, which is in the layout `source`, computing `block` positions at a time.

    Its output channels are those of the flattened (position, channel) that `kept` lists. If `block` does not divide a
    length, the last block ends in positions whose values mean nothing.
    """
    transposed, axes, folded = _geometry(conv, source, block)
    if not transposed:
        lengths = edit.sizes(data, len(axes) + 2)[2:]
        axes = [_trimmed(axis, length) for axis, length in zip(axes, lengths, strict=True)]
    result = Convolution(source.width, len(kept), 1, tuple(axes), transposed)

    def oriented(array: Array) -> Array:
        return np.ascontiguousarray(array.swapaxes(0, 1)) if transposed else array

    def weights(array: Array) -> Array:
        return oriented(folded.weights(array).take(kept, 0).take(source.contents, 1))

    def bias(array: Array) -> Array:
        return array.take(kept % conv.outputs)

    if source.width == source.places.size:
        return emit_convolution(edit, node, result, data, weights, bias)
    if not edit.is_constant(node.inputs[1]):
        raise Refused("quantization-would-change", f"{conv}: its quantized taps would have to be summed")
    original = value_of(edit, node.inputs[1])
    apart = folded.weights(original).take(kept, 0)
    summed = np.zeros((len(kept), source.width, *result.kernel), np.float64)
    for position, places in enumerate(source.places.reshape(-1, conv.inputs)):
        summed[:, places] += apart[:, position * conv.inputs : (position + 1) * conv.inputs].astype(np.float64)
    inputs = [data, edit.store(oriented(summed.astype(original.dtype)), node.inputs[1])]
    if node.input(2):
        inputs.append(edit.weight(node.inputs[2], bias))
    return edit.clone(node, inputs, "ConvTranspose" if transposed else "Conv", **result.attributes())[0]
