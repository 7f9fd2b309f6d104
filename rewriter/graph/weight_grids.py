"""The INT8 form of a layer's weights: along which axis their scales run, and which scales they were rounded to."""

from __future__ import annotations

import numpy as np

from rewriter.graph.node import Node
from rewriter.graph.tensors import Array
from rewriter.graph.view import View

INT8_MAX = 127
_FIRST_WITH_AN_AXIS = 13  # opsets
_FIRST_WITH_HALF_SCALES = 19
_PEAK_STEPS = (INT8_MAX, INT8_MAX + 1, *range(INT8_MAX - 1, 0, -1))  # of a channel's largest weight, likeliest first
_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # as a norm leaves that was folded into rounded weights
_GLANCE = 16  # weights of a channel, which rule out most steps


def can_be_quantized(dtype: np.dtype[np.generic], opset: int) -> bool:
    return opset >= 10 and (dtype == np.float32 or (dtype == np.float16 and opset >= _FIRST_WITH_HALF_SCALES))


def output_axis(view: View, layer: Node) -> int | None:
    """The axis of a layer's weights that counts its output channels. None if there is no such axis."""
    if layer.op == "Conv":
        return 0
    if layer.op == "ConvTranspose":
        return 1 if layer.attribute("group", 1) == 1 else None
    if layer.op == "Gemm":
        return 0 if layer.attribute("transB") else 1
    rank = view.info(layer.input(1)).rank or 0
    return rank - 1 if rank > 1 else None


def scale_axis(view: View, layer: Node) -> int | None:
    """The axis for new scales of a layer's weights. None if one scale must serve all."""
    return output_axis(view, layer) if view.opset >= _FIRST_WITH_AN_AXIS else None


def _rows(weights: Array, axis: int | None) -> Array:
    return weights.reshape(1, -1) if axis is None else np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)


def _steps(values: Array, scales: Array) -> Array:
    return np.asarray(np.clip(np.rint(values.astype(np.float32) / scales), -INT8_MAX - 1, INT8_MAX))


def _misses(rows: Array, scales: Array) -> Array:
    """For each row, how far its worst weight is from the grid, as a share of that weight."""
    column = scales[:, None]
    gaps = np.abs((_steps(rows, column) * column).astype(rows.dtype).astype(np.float32) - rows)
    return np.asarray((gaps / np.where(rows == 0, 1, np.abs(rows))).max(axis=1))


def _scales_at(rows: Array, peaks: Array, steps: int) -> Array:
    """For each row, the scale at which its peak has so many steps, or 0 if its other weights then miss the grid."""
    near = (peaks.astype(np.float64) / steps).astype(rows.dtype)
    tried = np.stack([near, np.nextafter(near, near * 2), np.nextafter(near, near * 0)])
    misses = np.nan_to_num([_misses(rows, scales) for scales in tried], nan=np.inf)
    return np.where(misses.min(axis=0) <= _ROUNDING, tried[misses.argmin(axis=0), np.arange(len(rows))], 0)


def _found(rows: Array, peaks: Array) -> Array:
    scales = np.where(peaks == 0, peaks.max(), 0).astype(rows.dtype)  # any scale suits a row of zeros
    for steps in _PEAK_STEPS:
        lacking = np.flatnonzero(scales == 0)
        if not lacking.size:
            break
        hopeful = lacking[_scales_at(rows[lacking, :_GLANCE], peaks[lacking], steps) > 0]
        scales[hopeful] = _scales_at(rows[hopeful], peaks[hopeful], steps)
    return scales


def _shaped(scales: Array, axis: int | None) -> Array:
    return scales.reshape(()) if axis is None else scales


def grid_scales(weights: Array, axis: int | None) -> Array | None:
    """Scales of which the weights are INT8 multiples already: one for each place on the axis, or one for all."""
    if not weights.any() or not np.isfinite(weights).all():
        return None
    rows = _rows(weights, axis)
    peaks = np.abs(rows).max(axis=1)
    largest = [int(peaks.argmax())]  # it alone tells of most float weights that they are on no grid
    with np.errstate(all="ignore"):
        if not _found(rows[largest], peaks[largest]).all():
            return None
        scales = _found(rows, peaks)
    return _shaped(scales, axis) if scales.all() else None


def peak_scales(weights: Array, axis: int | None) -> Array:
    """Scales at which the largest weight of each channel has 127 steps."""
    scales = np.abs(_rows(weights, axis)).max(axis=1) / weights.dtype.type(INT8_MAX)
    return _shaped(np.where(scales > 0, scales, scales.max() or 1).astype(weights.dtype), axis)


def integers_of(weights: Array, scales: Array, axis: int | None) -> Array:
    along = [-1 if each == axis else 1 for each in range(weights.ndim)]
    return _steps(weights, scales.reshape(along)).astype(np.int8)
