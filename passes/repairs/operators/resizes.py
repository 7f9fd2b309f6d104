"""Writes a Resize of fixed sizes as one product with a constant matrix for each axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Example, Refused, arguments
from rewriter.pass_api.internal import Array, sizes_in

from ..base import Place, Repair, Results
from ..terms import constant

_MOST_WEIGHTS = 2**26  # for one axis
_REACH = {"linear": 1, "cubic": 2}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


@dataclass(frozen=True)
class _Stretch:
    """What a Resize does to one axis. `crop` is the part that it reads, as shares of the axis."""

    axis: int
    before: int
    after: int
    scale: float
    crop: Sequence[float]

    def places(self, grid: str) -> Array:
        """Where in the input each output lies, computed in FP32 as runtimes do."""
        ramp, scale, last = np.arange(self.after, dtype=np.float32), np.float32(self.scale), self.before - 1
        centers, (start, end) = (ramp + 0.5) / scale - 0.5, self.crop
        if grid == "tf_crop_and_resize":
            shares = ramp / (self.after - 1) if self.after > 1 else ramp + 0.5
            return np.asarray(start * last + shares * (end - start) * last)
        return np.asarray(
            {
                "align_corners": ramp * last / max(self.after - 1, 1),
                "asymmetric": ramp / scale,
                "half_pixel": centers,
                "half_pixel_symmetric": centers + self.before / 2 * (1 - self.after / (self.before * self.scale)),
                "pytorch_half_pixel": centers * (self.after > 1),
                "tf_half_pixel_for_nn": centers + 0.5,
            }[grid]
        )


def _stretches(at: Place) -> list[_Stretch]:
    resize, axes = arguments.resizing(at.edit, at.node), arguments.axes(at.edit, at.node) or []
    crops = (
        at.value(1, "region").reshape(2, -1).T.tolist() if resize.grid == "tf_crop_and_resize" else [(0, 1)] * len(axes)
    )
    if resize.by == "scales":
        if resize.scales is None:
            raise Refused("not-constant", "its scales are computed at run time")
        chosen = {axis: (resize.scales[axis], crop) for axis, crop in zip(axes, crops, strict=True)}
        sizes = {
            axis: int(np.float32(scale) * at[0].length(axis))
            for axis, (scale, crop) in chosen.items()
            if scale != 1 or tuple(crop) != (0, 1)
        }
        return [_Stretch(axis, at[0].length(axis), size, *chosen[axis]) for axis, size in sizes.items()]
    policy, current = at.attribute("keep_aspect_ratio_policy", "stretch"), at[0].sizes
    found = []
    for axis, size, crop in zip(axes, sizes_in(at.edit, at[3].name), crops, strict=True):
        if size != current[axis] or policy != "stretch" or tuple(crop) != (0, 1):
            if not isinstance(size, int):
                raise Refused("dynamic-shape", "the size of its result is dynamic; use --static")
            found.append(_Stretch(axis, at[0].length(axis), size, size / at[0].length(axis), crop))
    if policy == "stretch":
        return found
    scale = (min if policy == "not_larger" else max)(each.scale for each in found)
    return [replace(each, after=math.floor(scale * each.before + 0.5), scale=scale) for each in found]


def cubic(distances: Array, coefficient: float) -> Array:
    near = ((coefficient + 2) * distances - (coefficient + 3)) * distances**2 + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * coefficient
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def _matrix(at: Place, stretch: _Stretch, places: Array) -> Array:
    """A column for each output. What a filter reads beyond the input is the edge, unless it is left out."""
    if stretch.before * stretch.after > _MOST_WEIGHTS:
        raise Refused("too-large", f"the matrix for axis {stretch.axis} would have over 2^26 weights")
    mode, width = at.attribute("mode"), max(1 / stretch.scale, 1) if at.attribute("antialias") else 1
    reach = math.ceil(_REACH[mode] * width)
    taps = np.floor(places).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(taps - places[:, None].astype(np.float64)) / width
    weights = (
        np.maximum(1 - distances, 0) if mode == "linear" else cubic(distances, at.attribute("cubic_coeff_a", -0.75))
    )
    if at.attribute("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < stretch.before))
    sums = weights.sum(1, keepdims=True)
    matrix = np.zeros((stretch.before, stretch.after))
    columns = np.arange(stretch.after)[:, None]
    np.add.at(matrix, (taps.clip(0, stretch.before - 1), columns), weights / np.where(sums == 0, 1, sums))
    return matrix


def _resized(at: Place) -> Results:
    resize, data = arguments.resizing(at.edit, at.node), at[0]
    if resize.mode != "nearest" and not data.is_float:
        raise Refused("unsupported-operator", "runtimes round an interpolation of integers in different ways")
    outside = []
    for stretch in sorted(_stretches(at), key=lambda each: each.scale):
        places, axis = stretch.places(resize.grid), stretch.axis
        if resize.mode == "nearest":
            data = data.take(_ROUNDINGS[resize.rounding](places).clip(0, stretch.before - 1), axis)
        elif axis == data.rank - 2:
            data = data.like(_matrix(at, stretch, places).T) @ data
        else:
            data = (data.move(axis, -1) @ _matrix(at, stretch, places)).move(-1, axis)
        if resize.grid == "tf_crop_and_resize" and (beyond := (places < 0) | (places > stretch.before - 1)).any():
            outside.append(constant(at.edit, beyond, TensorProto.BOOL).along(axis, data.rank))
    for mask in outside:
        data = data.unless(mask, at.attribute("extrapolation_value", 0.0))
    return data


class ResizeToMatmul(Repair):
    """No release has a Resize that antialiases, crops or keeps the aspect ratio, or that interpolates along its leading
    axes. TensorRT 8.6 builds the first, and silently leaves the filter out. Each axis gets a MatMul with a constant
    matrix, or a Gather if the mode is nearest. The sizes along those axes must be fixed. A MatMul spreads an Inf in the
    input along its axis.
    """

    summary = "Rewrite a Resize that antialiases or crops as a MatMul for each axis"
    how = "as a constant matrix or a Gather for each axis"
    writers = MappingProxyType(
        dict.fromkeys(
            ("integers/operator", "Resize/antialias", "Resize/aspect", "Resize/grid", "Resize/leading"), _resized
        )
    )
    example = Example(
        "float[1,3,64,64] x",
        before='y = Resize<mode="linear", antialias=1>(x, , , [1,3,24,24])',
        after="a = MatMul(float[24,64], x); y = MatMul(a, float[64,24])",
        opset=18,
    )
