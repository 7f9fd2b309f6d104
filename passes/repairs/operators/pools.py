"""Writes the pools that TensorRT lacks as one Slice for each tap of their window, an axis at a time."""

from __future__ import annotations

import functools
from types import MappingProxyType

import numpy as np

from rewriter.pass_api import Axis, Example, Refused, arguments, operators
from rewriter.pass_api.internal import Size, numpy_type

from ..base import Place, Repair, Results
from ..terms import FLOAT, INT32, INT64, Term, counting, number, require_bearable, total

_MOST_TAPS = 1024  # along all axes together


def _positions(axis: Axis, length: Size, rounds_up: bool) -> Size:
    """Rounding up adds no window that would start beyond the input."""
    if not rounds_up:
        return axis.output(length)
    if not isinstance(length, int):
        raise Refused("dynamic-shape", "ceil_mode meets a dynamic size; use --static")
    count = axis.output(length + axis.stride - 1)
    return count - ((count - 1) * axis.stride >= length + axis.begin)


def _taps(data: Term, place: int, axis: Axis, count: Size, fill: float, beyond: float) -> list[Term]:
    """`fill` is for the padding, and `beyond` for what a window reads past that."""
    reach = (count - 1) * axis.stride + 1
    padded = data.pad({place: (axis.begin, axis.end)}, fill)
    lacking = reach + (axis.span - 1) - padded.sizes[place]
    if isinstance(lacking, int) and lacking > 0:
        padded = padded.pad({place: (0, lacking)}, beyond)
    starts = range(0, axis.span, axis.dilation)
    return [padded.slice(place, start, reach + start, axis.stride) for start in starts]


def _window(at: Place) -> list[tuple[int, Axis, Size]]:
    """For each spatial axis: its place, its window and its number of positions. The last comes first."""
    axes = arguments.pool(at.edit, at.node)
    if axes is None or any(axis.same for axis in axes):
        raise Refused("unknown-geometry", "its padding depends on a dynamic size")
    if at.attribute("auto_pad", "").startswith("SAME") and any(axis.dilation > 1 for axis in axes):
        raise Refused(
            "runtimes-disagree", "ONNX Runtime pads a dilated pool otherwise than the standard; give its pads"
        )
    if sum(axis.kernel for axis in axes) > _MOST_TAPS:
        raise Refused("too-large", f"its window has more than {_MOST_TAPS} taps along its axes")
    rounds_up = at.attribute("ceil_mode") and at.attribute("auto_pad", "NOTSET") == "NOTSET"
    return [(i, axis, _positions(axis, at[0].sizes[i], rounds_up)) for i, axis in enumerate(axes, 2)][::-1]


def _numbers(at: Place) -> Term:
    """The number of each element, as MaxPool counts them."""
    sizes = at[0].sizes
    order = [0, 1, *range(2, len(sizes))[:: -1 if at.attribute("storage_order") else 1]]
    numbers = counting(at.edit, 1, INT32)
    for axis in order:
        ramp = counting(at.edit, sizes[axis], INT32).along(axis, len(sizes))
        numbers = numbers * number(at.edit, sizes[axis], INT32) + ramp
    at.edit.declare(numbers.name, sizes)
    return numbers


def _maximum(at: Place) -> Results:
    best, indices = at[0], _numbers(at) if at.gives(1) else None
    least = -np.inf if best.is_float else int(np.iinfo(numpy_type(best.dtype)).min)
    best = best if best.is_float else best.cast(FLOAT)
    for place, axis, count in _window(at):
        best, *values = _taps(best, place, axis, count, least, least)
        if indices is None:
            best = functools.reduce(lambda first, second: first.op("Max", second), values, best)
            continue
        indices, *numbers = _taps(indices, place, axis, count, -1, -1)
        for value, where in zip(values, numbers, strict=True):
            is_better = (value > best) | (indices < 0)
            best, indices = value.where(is_better, best), where.where(is_better, indices)
    return best.cast(at[0].dtype), indices and indices.cast(INT64)


def _pool(at: Place) -> Results:
    if at.node.op == "MaxPool":
        return _maximum(at)
    order = at.attribute("p", 2) if at.node.op == "LpPool" else None
    data = at[0].op("Abs").op("Pow", order) if order else at[0]
    for place, axis, count in _window(at):
        ones = data.like(1).expand(data.sizes[place])
        data = functools.reduce(Term.__add__, _taps(data, place, axis, count, 0, 0))
        if not order:
            counted = _taps(ones, 0, axis, count, at.attribute("count_include_pad", 0), 0)
            data = data / functools.reduce(Term.__add__, counted).op("Max", 1).along(place, data.rank)
    return data.op("Pow", 1 / order) if order else data


def _local_response(at: Place) -> Results:
    size, data = at.attribute("size"), at[0]
    window = Axis(size, begin=(size - 1) // 2, end=size // 2)
    squares = functools.reduce(Term.__add__, _taps(data * data, 1, window, data.sizes[1], 0, 0))
    scale = squares * (at.attribute("alpha", 1e-4) / size) + at.attribute("bias", 1.0)
    result: Term = data / scale.op("Pow", at.attribute("beta", 0.75))
    return result


def _region_maxima(at: Place) -> Results:
    """A mask for each bin of each region, first along the width. An empty bin gives 0."""
    regions, bins = at[1].cast(FLOAT), at.attribute("pooled_shape")
    scaled = regions * at.attribute("spatial_scale", 1.0)
    corners = (scaled.op("Abs") + 0.5).op("Floor") * scaled.op("Sign")
    result = at[0].take(regions.take(0, 1).cast(INT64))
    for count, column in ((bins[1], 1), (bins[0], 2)):
        start, end = (corners.slice(1, index, index + 1) for index in (column, column + 2))
        step, ramp = (end - start + 1).op("Max", 1) / count, counting(at.edit, count, FLOAT)
        low, high = (ramp * step).op("Floor") + start, ((ramp + 1) * step).op("Ceil") + start
        places = counting(at.edit, result.sizes[3], FLOAT)
        mask = ~(places < low.unsqueeze(2)) & (places < high.unsqueeze(2))
        require_bearable("the masks of its bins", count, total(result.sizes))
        result = result.unsqueeze(2).where(mask.unsqueeze(1, 3), -np.inf).reduce("Max", 4)
    return result.unless(result.equals(-np.inf), 0)


class PoolsToSlices(Repair):
    """TensorRT has no dilated pools, no pools over four axes, no LpPool of a higher order, no MaxRoiPool and no wide
    LRN, and its MaxPool gives no indices. Each becomes one Slice for each tap of its window, an axis at a time.
    """

    summary = "Rewrite dilated pools, a MaxPool's indices and other missing pools with Slices"
    how = "as a Slice for each tap"
    ops = operators.POOLS
    writers = MappingProxyType(
        {
            **dict.fromkeys(("pool/axes", "pool/dilated", "pool/indices", "pool/order"), _pool),
            "LRN/size": _local_response,
            "MaxRoiPool": _region_maxima,
        }
    )
    example = Example(
        "float[1,4,16] x",
        before="y = MaxPool<kernel_shape=[2], dilations=[3]>(x)",
        after="a = Slice(x, [0], [13], [2]); b = Slice(x, [3], [16], [2]); y = Max(a, b)",
    )
