"""Moving neighbouring positions into channels and back, and the weights that work on such tensors.

With `a` input positions and `b` output positions folded into the channels, any convolution or transposed convolution
becomes a stride-1 convolution whose weights are the original ones, rearranged among zeros.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rewriter.pass_api import Axis, Convolution, Edit, Node, Refused, emit_convolution
from rewriter.pass_api.internal import Array, Size, round_up

_MAX_RANK = 8  # of a tensor in TensorRT
_MAX_WEIGHTS = 2**26
_SLAB = 2**22  # bytes of weights that are rearranged at a time
_BATCH, _GROUP, _POSITION, _CHANNEL, _LENGTH = range(5)  # the order of a folded tensor's axes


@dataclass(frozen=True)
class Fold:
    """`factors` positions of each spatial axis, moved into the channels.

    The channels are ordered (group, position, channel of the group), which in TensorRT's channels-last formats moves
    the longest runs of data. With `groups` 0 they are ordered (channel, position).
    """

    factors: tuple[int, ...]
    groups: int

    @staticmethod
    def of(factors: Sequence[int], groups: int) -> Fold:
        too_many = groups > 1 and 3 + len(factors) + sum(f > 1 for f in factors) > _MAX_RANK
        return Fold(tuple(factors), 0 if too_many else groups)

    @property
    def count(self) -> int:
        return math.prod(self.factors)

    def _axes(self, batch: Size, channels: int, lengths: Sequence[Size]) -> tuple[list[Size], list[int]]:
        """The unfolded tensor with its axes split, and the order that folds them."""
        blocks = self.groups or channels
        labelled: list[tuple[int, Size]] = [(_BATCH, batch)]
        if blocks != 1:
            labelled.append((_GROUP, blocks))
        if channels // blocks != 1:
            labelled.append((_CHANNEL, channels // blocks))
        for length, factor in zip(lengths, self.factors, strict=True):
            labelled.append((_LENGTH, length))
            if factor > 1:
                labelled.append((_POSITION, factor))
        return [size for _, size in labelled], sorted(range(len(labelled)), key=lambda i: labelled[i][0])

    def fold(self, edit: Edit, name: str, channels: int, lengths: Sequence[Size]) -> str:
        """`lengths` are those of the result; the input's are exactly `factors` times as large."""
        if self.count == 1:
            return name
        batch = edit.sizes(name, len(lengths) + 2)[0]
        sizes, order = self._axes(batch, channels, lengths)
        return edit.reshape(edit.transpose(edit.reshape(name, sizes), order), [batch, channels * self.count, *lengths])

    def unfold(self, edit: Edit, name: str, channels: int) -> str:
        if self.count == 1:
            return name
        batch, _, *lengths = edit.sizes(name)
        sizes, order = self._axes(batch, channels, lengths)
        split = edit.transpose(edit.reshape(name, [sizes[i] for i in order]), np.argsort(order).tolist())
        return edit.reshape(split, [batch, channels, *(n * f for n, f in zip(lengths, self.factors, strict=True))])

    def per_channel(self, array: Array) -> Array:
        """A per-channel constant for the folded channels."""
        return array.reshape(self.groups or len(array), 1, -1).repeat(self.count, 1).reshape(-1)


@dataclass(frozen=True, eq=False)
class Taps:
    """For one axis: the original tap for each (output position, input position, new tap), or -1 for a zero."""

    table: Array
    first: int  # the offset of the first new tap, in folded positions
    dilation: int

    @staticmethod
    @functools.lru_cache(8)  # neighbouring candidates differ only in their padding
    def of(
        axis: Axis, inputs: int, outputs: int, transposed: bool, last: int | None = None, flip: bool = False
    ) -> Taps:
        """Between blocks of so many positions.

        With `last` the new taps are not dilated, and reach at least that far. With `flip` they are a ConvTranspose's.
        """
        coarse, fine = (inputs, outputs) if transposed else (outputs, inputs)  # the stride parts the coarse positions
        unit = min(coarse * axis.stride, fine)
        if axis.kernel * coarse > _MAX_WEIGHTS or axis.span // unit > _MAX_WEIGHTS // (inputs * outputs):
            raise Refused("too-large", "the folded kernel would be too large")
        near, tap, turn = np.indices((coarse, axis.kernel, fine // unit)).reshape(3, -1)
        offset, far = np.divmod(near * axis.stride + tap * axis.dilation - axis.begin, unit)
        offset, far = (offset - turn) * (1 if transposed == flip else -1), far + turn * unit
        first = min(int(offset.min()), 0)
        dilation = int(np.gcd.reduce(offset - first)) or 1 if last is None else 1
        end = int(offset.max()) if last is None else max(int(offset.max()), last)
        table = np.full((outputs, inputs, (end - first) // dilation + 1), -1)
        out, position = (far, near) if transposed else (near, far)
        table[out, position, (offset - first) // dilation] = tap
        return Taps(table, first, dilation)

    @property
    def last(self) -> int:
        return self.first + (int(self.table.shape[2]) - 1) * self.dilation

    def axis(self, end: int) -> Axis:
        return Axis(self.table.shape[2], 1, self.dilation, -self.first, end)


def _extended(array: Array, shape: tuple[int, ...]) -> Array:
    """With zeros at the ends of its axes, up to `shape`."""
    if array.shape == shape:
        return array
    result = np.zeros(shape, array.dtype)
    if array.itemsize:
        result[tuple(map(slice, array.shape))] = array
    return result


@dataclass(frozen=True)
class Folded:
    """A convolution between folded tensors."""

    conv: Convolution
    source: Fold
    result: Fold
    taps: tuple[Taps, ...]

    @staticmethod
    def of(conv: Convolution, inputs: Sequence[int], outputs: Sequence[int]) -> Folded:
        taps = tuple(
            Taps.of(axis, a, b, conv.transposed) for axis, a, b in zip(conv.axes, inputs, outputs, strict=True)
        )
        size = math.prod(t.table.size for t in taps) * conv.inputs * conv.outputs // conv.groups
        if size > max(_MAX_WEIGHTS, 4 * conv.taps * conv.inputs * conv.outputs // conv.groups):
            raise Refused("too-large", f"the folded weights would have {size} elements")
        return Folded(conv, Fold.of(inputs, conv.groups), Fold.of(outputs, conv.groups), taps)

    def weights(self, array: Array) -> Array:
        conv, rank = self.conv, len(self.taps)
        if not array.itemsize:  # a sketch asks only for the shape
            channels = conv.outputs * self.result.count, conv.inputs // conv.groups * self.source.count
            return np.empty((*channels, *(taps.table.shape[2] for taps in self.taps)), array.dtype)
        if conv.transposed:
            array = array.reshape(conv.groups, -1, *array.shape[1:]).swapaxes(1, 2)
        array = array.reshape(conv.groups, conv.outputs // conv.groups, -1, *conv.kernel)
        group, output, source = range(3 * rank, 3 * rank + 3)
        array = np.moveaxis(array, (0, 1, 2), (-3, -2, -1))  # with the taps outermost, `take` copies whole blocks
        array = np.pad(array, [(0, 1)] * rank + [(0, 0)] * 3)  # index -1 finds this zero
        outs, ins, kernel = (list(range(i, 3 * rank, 3)) for i in range(3))
        order = [
            group,
            *([*outs, output] if self.result.groups else [output, *outs]),
            *([*ins, source] if self.source.groups else [source, *ins]),
        ]
        sizes = [*(size for taps in self.taps for size in taps.table.shape), *array.shape[rank:]]
        result = np.empty([sizes[i] for i in order + kernel], array.dtype)
        unordered = result.transpose(np.argsort(order + kernel))
        step = max(sizes[output] * _SLAB // max(result.nbytes, 1), 1)
        for start in range(0, sizes[output], step):
            slab = array[..., start : start + step, :]
            for i, taps in enumerate(self.taps):
                slab = np.take(slab, taps.table, 3 * i)
            unordered[..., start : start + step, :] = slab
        return result.reshape(conv.outputs * self.result.count, -1, *(sizes[i] for i in kernel))

    def axes(self, ends: Sequence[int]) -> tuple[Axis, ...]:
        """With these end pads."""
        return tuple(taps.axis(end) for taps, end in zip(self.taps, ends, strict=True))

    def emit(self, edit: Edit, node: Node, data: str, axes: tuple[Axis, ...], inputs: int = 0, outputs: int = 0) -> str:
        """The convolution on folded `data`, with zero weights up to the given channels."""
        real_inputs, real_outputs = self.conv.inputs * self.source.count, self.conv.outputs * self.result.count
        conv = Convolution(inputs or real_inputs, outputs or real_outputs, self.conv.groups, axes)

        def weights(array: Array) -> Array:
            folded = self.weights(array)
            return _extended(folded, (conv.outputs, folded.shape[1] + conv.inputs - real_inputs, *folded.shape[2:]))

        def bias(array: Array) -> Array:
            return _extended(self.result.per_channel(array), (conv.outputs,))

        return emit_convolution(edit, node, conv, data, weights, bias)

    def aligned(self, multiple: int) -> tuple[int, int]:
        """The folded input and output channels, rounded up where no groups stand in the way."""
        step = multiple if self.conv.groups == 1 else 1
        inputs, outputs = self.conv.inputs * self.source.count, self.conv.outputs * self.result.count
        return round_up(inputs, step), round_up(outputs, step)


def resized(edit: Edit, name: str, lengths: Sequence[Size], most: Sequence[int]) -> str:
    """Cut or zero-extend the spatial axes at their ends. `most` bounds each extension that is not known exactly."""
    changes = [new - old for new, old in zip(lengths, edit.sizes(name, len(lengths) + 2)[2:], strict=True)]
    pads = {i + 2: (0, max(c if isinstance(c, int) else most[i], 0)) for i, c in enumerate(changes)}
    cuts = {i + 2: (0, lengths[i]) for i, c in enumerate(changes) if not isinstance(c, int) or c < 0}
    return edit.slice(edit.pad(name, pads, len(lengths) + 2), cuts)


def with_explicit_pads(edit: Edit, name: str, conv: Convolution) -> tuple[str, Convolution]:
    """Where SAME padding depends on a dynamic length, compute it in the graph and pad ahead of the convolution."""
    amounts: dict[int, tuple[Size, Size]] = {}
    for i, (axis, length) in enumerate(zip(conv.axes, edit.sizes(name, len(conv.axes) + 2)[2:], strict=True)):
        if axis.same:
            total = (length - 1) // axis.stride * axis.stride + axis.span - length
            total = max(total, 0) if isinstance(total, int) else total.clipped()
            half = total // 2
            amounts[i + 2] = (half, total - half) if axis.same == "SAME_UPPER" else (total - half, half)
    explicit = replace(conv, axes=tuple(replace(axis, same="") for axis in conv.axes))
    return edit.pad(name, amounts, len(conv.axes) + 2), explicit
