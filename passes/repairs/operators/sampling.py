"""Writes the operators that read a tensor at computed places as one Gather for each neighbour of a place."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from rewriter.pass_api import Example, Refused
from rewriter.pass_api.internal import Size, sizes_in, takes

from ..base import Place, Repair, Results
from ..terms import FLOAT, INT64, Term, counting, number, require_bearable, total

_CUBIC = -0.75
_MOST_GATHERS = 64


class Tap(NamedTuple):
    """Along one axis, for each item and each place: a whole position in FP32, its weight, and whether it counts."""

    position: Term
    weight: Term | None = None
    is_inside: Term | None = None


def _sampled(data: Term, items: Term, taps: Sequence[Sequence[Tap]], combine: str = "Add") -> Term:
    """Reads [N, C, ...] at the taps of each axis, which are [B, P]. `items` is [B, 1]. The result is [B, P, C]."""
    count, channels, *sizes = data.sizes
    if np.prod(list(map(len, taps))) > _MOST_GATHERS:
        raise Refused("too-large", f"it would need more than {_MOST_GATHERS} Gathers")
    rows = data.move(1, -1).reshape(count * total(sizes), channels).pad({0: (0, 1)})  # the last row is for outside
    parts = []
    for corner in itertools.product(*taps):
        index = items
        for tap, size in zip(corner, sizes, strict=True):
            index = index * number(data.edit, size) + tap.position.cast(INT64)
        if conditions := [tap.is_inside for tap in corner if tap.is_inside]:
            index = index.where(functools.reduce(Term.__and__, conditions), number(data.edit, count * total(sizes)))
        parts.append(rows.take(index))
        if weights := [tap.weight for tap in corner if tap.weight]:
            parts[-1] = parts[-1] * functools.reduce(Term.__mul__, weights).cast(data.dtype).unsqueeze(2)
    require_bearable("its samples", *parts[0].sizes)
    return functools.reduce(lambda first, second: first.op(combine, second), parts)


def _neighbours(place: Term, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(place.op("Round"))]
    floor = place.op("Floor")
    share = place - floor
    if mode.endswith("linear"):
        return [Tap(floor, 1 - share), Tap(floor + 1, share)]

    def near(distance: Term) -> Term:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Term) -> Term:
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC

    weights = far(share + 1), near(share), near(1 - share), far(2 - share)
    return [Tap(floor + offset, weight) for offset, weight in enumerate(weights, -1)]


def _within(tap: Tap, size: Size, padding: str, has_corners: bool = False) -> Tap:
    position, last = tap.position, number(tap.position.edit, size - 1, FLOAT)
    if padding == "reflection":
        mirror = (last * 2).op("Max", 1) if has_corners else last * 2 + 1
        period = mirror if has_corners else mirror + 1
        position = position - (position / period).op("Floor") * period
        position = position.op("Min", mirror - position)
    clipped = position.clip(0, last)
    return Tap(clipped, tap.weight, clipped.equals(position) if padding == "zeros" else None)


def _items(count: Size, like: Term) -> Term:
    return counting(like.edit, count).unsqueeze(1)


def _grid_sample(at: Place) -> Results:
    data, mode, has_corners = at[0], at.attribute("mode", "linear"), bool(at.attribute("align_corners"))
    if data.rank == 4 and mode == "linear" and takes("GridSample", at.target):
        return at.restated(mode=None)
    (count, channels, *sizes), lengths = data.sizes, at[1].sizes[1:-1]
    grid, taps = at[1].cast(FLOAT).reshape(count, total(lengths), len(sizes)), []
    for axis, size in enumerate(sizes):
        shifted = grid.take(len(sizes) - 1 - axis, 2) + 1
        extent = number(at.edit, size - has_corners, FLOAT)
        place = shifted / 2 * extent if has_corners else (shifted * extent - 1) / 2
        padding = at.attribute("padding_mode", "zeros")
        taps.append([_within(tap, size, padding, has_corners) for tap in _neighbours(place, mode)])
    return _sampled(data, _items(count, data), taps).move(2, 1).reshape(count, channels, *lengths)


def _affine_grid(at: Place) -> Results:
    """The function that the standard gives for it fails at a batch of one."""
    theta, lengths = at[0], sizes_in(at.edit, at[1].name)[2:]
    rank = len(lengths)
    grid = theta.take(rank, 2).unsqueeze(*range(1, rank + 1))
    for axis, length in enumerate(lengths):
        doubled, last = counting(at.edit, length, theta.dtype) * 2, number(at.edit, length - 1, theta.dtype)
        places = doubled / last.op("Max", 1) if at.attribute("align_corners") else (doubled + 1) / (last + 1)
        factors = theta.take(rank - 1 - axis, 2).unsqueeze(*range(1, rank + 1))
        grid = grid + factors * (places - 1).along(axis, rank + 1)
    return grid


def _deformable(at: Place) -> Results:
    """Samples every tap of the kernel, and then convolves with a kernel of one."""
    data, weights, lengths = at[0], at[1], at[2].sizes[2:]
    (count, channels, *sizes), kernel = data.sizes, [weights.length(axis) for axis in range(2, weights.rank)]
    groups, rank, size = at.attribute("offset_group", 1), len(kernel), int(np.prod(kernel))
    offsets, taps = at[2].cast(FLOAT).reshape(count * groups, size, rank, *lengths), []
    for axis, positions in enumerate(np.unravel_index(np.arange(size), kernel)):
        stride, dilation = (at.attribute(name, [1] * rank)[axis] for name in ("strides", "dilations"))
        starts = offsets.like(positions * dilation - at.attribute("pads", [0] * rank)[axis]).along(0, rank + 1)
        place = offsets.take(axis, 2) + (starts + (counting(at.edit, lengths[axis], FLOAT) * stride).along(axis, rank))
        place = place.reshape(count * groups, total(lengths) * size)
        taps.append([_within(tap, sizes[axis], "zeros") for tap in _neighbours(place, "linear")])
    samples = _sampled(data.reshape(count * groups, channels // groups, *sizes), _items(count * groups, data), taps)
    if mask := at.optional(4):
        samples = samples * mask.reshape(count * groups, total(lengths) * size, 1)
    columns = samples.move(2, 1).reshape(count, channels * size, *lengths)
    shape = [weights.length(0), weights.length(1) * size, *[1] * rank]
    flat = weights.reshape(*shape) if weights.value is None else weights.like(weights.value.reshape(shape))
    bias = [at[3]] if at.optional(3) else []
    return columns.op("Conv", flat, *bias, group=at.attribute("group", 1), kernel_shape=[1] * rank)


def _roi_align(at: Place) -> Results:
    data, ratio, is_mean = at[0], at.attribute("sampling_ratio", 0), at.attribute("mode", "avg") == "avg"
    if ratio <= 0:
        raise Refused("unsupported-operator", "its number of samples varies; export it with a sampling_ratio")
    default = "half_pixel" if at.edit.opset >= 16 else "output_half_pixel"
    is_centered = at.attribute("coordinate_transformation_mode", default) == "half_pixel"
    corners = at[1].cast(FLOAT) * at.attribute("spatial_scale", 1.0) - (0.5 if is_centered else 0)
    bins, taps = [at.attribute(name, 1) for name in ("output_height", "output_width")], []
    for axis, steps in enumerate(np.indices([each * ratio for each in bins]).reshape(2, -1)):
        start, end = (corners.slice(1, column - axis, column - axis + 1) for column in (1, 3))
        extent = end - start if is_centered else (end - start).op("Max", 1)
        place = start + extent * ((steps + 0.5) / (bins[axis] * ratio))
        size = number(at.edit, data.sizes[2 + axis], FLOAT)
        is_inside = ~((place < -1) | (place > size))
        neighbours = _neighbours(place.clip(0, size - 1), "linear")
        taps.append([Tap(tap.position.op("Min", size - 1), tap.weight, is_inside) for tap in neighbours])
    samples = _sampled(data, at[2].unsqueeze(1), taps, "Add" if is_mean else "Max")
    cells = samples.reshape(at[1].sizes[0], bins[0], ratio, bins[1], ratio, data.sizes[1])
    return cells.reduce("Mean" if is_mean else "Max", 2, 4).move(3, 1)


class SamplingToGathers(Repair):
    """A GridSample in 3D needs TensorRT 11.2, and TensorRT 8 misreads the modes of opset 20. TensorRT for RTX has no
    DeformConv and no RoiAlign. Each becomes one Gather for each neighbour of a place, and a weighted sum. A RoiAlign
    needs a `sampling_ratio` for that. AffineGrid, which no release has, becomes a sum of ramps.
    """

    summary = "Rewrite GridSample, AffineGrid, DeformConv and RoiAlign, where the target lacks them"
    how = "as Gathers and sums"
    writers = MappingProxyType(
        {
            **dict.fromkeys(("GridSample", "GridSample/3d", "GridSample/axes", "GridSample/mode"), _grid_sample),
            "AffineGrid": _affine_grid,
            "DeformConv": _deformable,
            "RoiAlign": _roi_align,
        }
    )
    example = Example(
        "float[1,2,4,8,8] x, float[1,3,6,6,3] grid",
        before='y = GridSample<mode="nearest", padding_mode="border">(x, grid)',
        after="...",
        opset=20,
        tensorrt_version="10.3",
    )
