"""The algebra of convolutions: one after another, and the sum of several. Values are computed on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rewriter.pass_api import Axis, Convolution, Edit, Refused
from rewriter.pass_api.internal import Array

from ..channels.merge_groups import regrouped

Values = tuple[Array, Array]  # weights and bias, in FP64
_MAX_WEIGHTS = 2**24


@dataclass(frozen=True)
class Map:
    """A linear layer, or several, as one convolution."""

    conv: Convolution
    has_bias: bool
    values: Callable[[Edit], Values]


def per_channel(channels: int, axes: Sequence[Axis]) -> Convolution:
    return Convolution(channels, channels, channels, tuple(axes))


def averaging(channels: int, axes: Sequence[Axis]) -> Map:
    """The mean of a window. With a kernel of 1, that is the identity or a zero Pad."""
    conv = per_channel(channels, axes)
    return Map(conv, False, lambda edit: (np.full((channels, 1, *conv.kernel), 1 / conv.taps), np.zeros(channels)))


def negated(term: Map) -> Map:
    def values(edit: Edit) -> Values:
        weights, bias = term.values(edit)
        return -weights, -bias

    return Map(term.conv, term.has_bias, values)


def weight_shape(conv: Convolution) -> tuple[int, ...]:
    return conv.outputs, conv.inputs // conv.groups, *conv.kernel


def _checked(conv: Convolution) -> Convolution:
    if math.prod(weight_shape(conv)) > _MAX_WEIGHTS:
        raise Refused("too-large", f"merged into {conv}, it would have more than {_MAX_WEIGHTS} weights")
    return conv


def _pitch(axis: Axis) -> int:
    """The distance between taps; 0, which every distance divides, if there is only one."""
    return axis.dilation if axis.kernel > 1 else 0


def taps_within(part: Sequence[Axis], whole: Sequence[Axis], offsets: Sequence[int]) -> tuple[slice, ...]:
    """Where the weights of `part` lie among those of `whole`, if its window starts `offsets` positions later."""
    cuts = [slice(None), slice(None)]
    for own, axis, offset in zip(part, whole, offsets, strict=True):
        start, step = offset // axis.dilation, _pitch(own) // axis.dilation or 1
        cuts.append(slice(start, start + step * own.kernel, step))
    return tuple(cuts)


def _keeps_border(first: Map, second: Map) -> bool:
    """Whether the first layer, run past its ends, gives the zeros that the second pads with."""
    for inner, outer in zip(first.conv.axes, second.conv.axes, strict=True):
        if (outer.begin or outer.end) and first.has_bias:
            return False
        if (outer.begin and inner.begin + inner.stride < inner.span) or (outer.end and inner.end + 1 < inner.span):
            return False
    return True


def chained(first: Map, second: Map) -> Map:
    if not _keeps_border(first, second):
        why = "it pads with zeros where the layers before it would give their bias, or a part of their input"
        raise Refused("border-would-change", f"{second.conv}: {why}")
    axes = []
    for inner, outer in zip(first.conv.axes, second.conv.axes, strict=True):
        dilation = math.gcd(_pitch(inner), _pitch(outer) * inner.stride) or 1
        reach = inner.span - 1 + (outer.span - 1) * inner.stride
        begin, end = inner.begin + outer.begin * inner.stride, inner.end + outer.end * inner.stride
        axes.append(Axis(reach // dilation + 1, inner.stride * outer.stride, dilation, begin, end))
    groups = math.gcd(first.conv.groups, second.conv.groups)
    conv = _checked(Convolution(first.conv.inputs, second.conv.outputs, groups, tuple(axes)))
    return Map(conv, first.has_bias or second.has_bias, partial(_chained_values, first, second, conv))


def _chained_values(first: Map, second: Map, conv: Convolution, edit: Edit) -> Values:
    (inner, inner_bias), (outer, outer_bias) = first.values(edit), second.values(edit)
    groups = second.conv.groups
    is_separable = groups == 1 and first.conv.groups == first.conv.inputs == first.conv.outputs
    rows = inner if is_separable else regrouped(inner, first.conv.groups, conv.groups)
    rows = rows.reshape(groups, second.conv.inputs // groups, -1)
    mixing = outer.reshape(groups, conv.outputs // groups, *outer.shape[1:])
    weights = np.zeros(weight_shape(conv))
    for tap in np.ndindex(second.conv.kernel):
        offsets = [i * b.dilation * a.stride for i, a, b in zip(tap, first.conv.axes, second.conv.axes, strict=True)]
        mixed = mixing[(..., *tap, None)] * rows if is_separable else mixing[(..., *tap)] @ rows
        weights[taps_within(first.conv.axes, conv.axes, offsets)] += mixed.reshape(conv.outputs, -1, *first.conv.kernel)
    passed_on = mixing.reshape(*mixing.shape[:3], -1).sum(3) @ inner_bias.reshape(groups, -1, 1)
    return weights, outer_bias + passed_on.reshape(-1)


def covering(convs: Sequence[Convolution]) -> Convolution:
    """The geometry that has the taps of all. They have the same channels and strides, and results of the same shape."""
    axes = []
    for column in zip(*(conv.axes for conv in convs), strict=True):
        lead, begin = column[0], max(axis.begin for axis in column)
        after = max(axis.span - axis.begin for axis in column)
        dilation = math.gcd(*map(_pitch, column), *(begin - axis.begin for axis in column)) or 1
        end = lead.end + after - (lead.span - lead.begin)
        axes.append(Axis((begin + after - 1) // dilation + 1, lead.stride, dilation, begin, end))
    groups = math.gcd(*(conv.groups for conv in convs))
    return _checked(Convolution(convs[0].inputs, convs[0].outputs, groups, tuple(axes)))


def placed(weights: Array, own: Convolution, whole: Convolution) -> Array:
    """The weights of a convolution in a geometry that covers its own."""
    result = np.zeros(weight_shape(whole))
    offsets = [axis.begin - each.begin for axis, each in zip(whole.axes, own.axes, strict=True)]
    result[taps_within(own.axes, whole.axes, offsets)] = regrouped(weights, own.groups, whole.groups)
    return result


def summed(terms: Sequence[Map]) -> Map:
    """Of terms with the same input, the same strides and results of the same shape."""
    conv = covering([term.conv for term in terms])
    return Map(conv, any(term.has_bias for term in terms), partial(_summed_values, terms, conv))


def _summed_values(terms: Sequence[Map], conv: Convolution, edit: Edit) -> Values:
    weights, bias = np.zeros(weight_shape(conv)), np.zeros(conv.outputs)
    for term in terms:
        own_weights, own_bias = term.values(edit)
        weights += placed(own_weights, term.conv, conv)
        bias += own_bias
    return weights, bias
