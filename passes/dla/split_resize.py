"""Enlarges a map in steps that the DLA takes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rewriter.pass_api import (
    DLAS,
    Axis,
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    arguments,
    operators,
)
from rewriter.pass_api.internal import NodePass, Offers

from ..common.builds import replacing
from ..common.marks import PLACED
from ..common.resizes import repeats
from ..common.tensors import has_quantizer
from .chain_pools import factors_of
from .stretches import Stretch, described, is_map, is_native, plain_resizing, stretches

_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")  # the same grid at whole scales


@dataclass(frozen=True)
class _Step:
    """Each pixel is repeated `scale` times, and the result is averaged over `window`."""

    scale: int
    window: Axis = field(default_factory=Axis)


@dataclass(frozen=True)
class _Route:
    """For one axis: the steps, then a bilinear Resize by `blend`, and then a cut of the middle `length` pixels."""

    length: int
    steps: Sequence[_Step] = ()
    blend: int = 1


class SplitResize(NodePass):
    """The DLA enlarges by at most 4 if it interpolates, and by at most 32 if it repeats pixels. Two bilinear Resizes in
    a row are not equal to one. But a nearest Resize by n and an average over n pixels give samples that include the
    original ones, and a bilinear Resize of those is exact. The averages leave their padding out, which keeps the
    borders exact too. An axis of length 1, as in ASPP's pooled map, is only repeated, whether by a Resize in any mode,
    an Expand or a Tile. A Slice cuts off what is too much.

    Refusals:
        not-spatial: It changes the batch or the channels, or it tiles an axis that is longer than 1.
        not-whole-scales: The new length is no multiple of the old. With `align_corners`, the gaps between pixels count.
        large-factor: The scale has a prime factor above the largest pool or nearest Resize that the DLA takes.
        unsupported-resize: It is cubic, crops, antialiases, keeps the aspect ratio or repeats pixels unevenly.
        padding-counted: Xavier's DLA counts the padding in an average, so the borders would be wrong.
    """

    summary = "Split a large Resize, or the spreading of a pooled map, into steps that the DLA takes"
    targets = DLAS
    traits = Traits(repairs=("dla-resize",), marks=(PLACED,))
    ops = operators.RESIZES | {"Expand", "Tile"}
    example = Example(
        "float[1,16,8,8] x",
        before='y = Resize<mode="linear">(x, "", [1.0,1.0,8.0,8.0])',
        after="""a = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", [1.0,1.0,2.0,2.0])
                 b = AveragePool<kernel_shape=[2,2], pads=[1,1,1,1]>(a)
                 c = Resize<mode="linear">(b, "", [1.0,1.0,4.0,4.0]); y = Slice(c, [2,2], [66,66], [2,3])""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        data, limits = node.inputs[0], context.target.dla_limits
        if not is_map(graph, data) or (node.op in operators.RESIZES and is_native(graph, node, limits)):
            return
        resizing = plain_resizing(graph, node) if node.op in operators.RESIZES else None
        axes = stretches(graph, node, resizing.scales if resizing else None)
        routes = [_route(each, resizing, limits) for each in axes]
        windows = [step.window for route in routes for step in route.steps if step.window != Axis()]
        if context.target.name == "xavier-dla" and any(window.end for window in windows):
            raise Refused("padding-counted", "Xavier's DLA cannot leave the padding out of an average")
        if windows and has_quantizer([graph.producer(data), *graph.consumers(node.outputs[0])]):
            raise Refused("quantization-would-change", "it would put a layer with no scales among Q/DQ nodes")
        if any(route.steps or route.blend > 1 for route in routes):
            yield Candidate([node], replacing(node, _enlarged, routes), f"{described(node, *axes)} in steps")


def _route(stretch: Stretch, resizing: arguments.Resizing | None, limits: Mapping[str, int]) -> _Route:
    before, after = stretch.before, stretch.after
    if before == 1:  # any longer result will do, so the length need not have small factors
        most = limits["resize_nearest"]
        length = next((n for n in range(after, 2 * after) if factors_of(n, most) is not None), after)
        return _Route(after, [_Step(factor) for factor in _factors(length, most)])
    if resizing is None:
        if before != after:
            raise Refused("not-spatial", f"it tiles an axis of length {before}")
        return _Route(after)
    if resizing.mode == "linear" and resizing.grid == "align_corners":
        if after == 1 or (after - 1) % (before - 1):
            raise Refused("not-whole-scales", f"with aligned corners, {after - 1} gaps are no multiple of {before - 1}")
        return _Route(after, [_Step(n, Axis(n)) for n in _averaged((after - 1) // (before - 1), limits)])
    scale = after // before
    if stretch.scale != scale:
        raise Refused("not-whole-scales", f"its scale of {stretch.scale:g} is not a whole number")
    if resizing.mode == "nearest" and repeats(resizing, scale):
        return _Route(after, [_Step(factor) for factor in _factors(scale, limits["resize_nearest"])])
    if resizing.mode == "linear" and resizing.grid == "asymmetric":
        return _Route(after, [_Step(n, Axis(n, end=n - 1)) for n in _averaged(scale, limits)])
    if resizing.mode == "linear" and resizing.grid in _CENTERED:
        return _centered(after, scale, limits)
    if resizing.mode == "nearest":
        raise Refused("unsupported-resize", "its grid and rounding do not repeat every pixel alike")
    raise Refused("unsupported-resize", f"no steps give a {resizing.mode} resize with {resizing.grid} coordinates")


def _centered(length: int, scale: int, limits: Mapping[str, int]) -> _Route:
    """At an even scale no result lies on an original pixel. Only an even `blend` moves the samples off those."""
    blends = [n for n in range(1, min(scale, limits["resize_linear"]) + 1) if scale % n == 0 and n % 2 == scale % 2]
    if not blends:
        raise Refused("large-factor", "an even scale needs a bilinear Resize by 2, which is above the limit")
    steps = [_Step(n, Axis(n, begin=n // 2, end=n // 2)) for n in _averaged(scale // blends[-1], limits)]
    return _Route(length, steps, blends[-1])


def _factors(scale: int, most: int) -> list[int]:
    """The smallest first, which keeps the tensors between the steps small."""
    factors = factors_of(scale, most)
    if factors is None:
        raise Refused("large-factor", f"{scale} has a prime factor above {most}")
    return factors[::-1]


def _averaged(scale: int, limits: Mapping[str, int]) -> list[int]:
    return _factors(scale, min(limits["resize_nearest"], limits["pool_window"], limits["pool_pad"] + 1))


def _resized(edit: Edit, data: str, mode: str, height: int, width: int) -> str:
    """Nearest repeats each pixel. Linear has half-pixel coordinates, and so needs opset 11."""
    if height == width == 1:
        return data
    scales = np.array([1, 1, height, width], np.float32)
    if edit.opset < 9:
        return edit.op("Upsample", data, scales=scales.tolist())
    if edit.opset < 11:
        return edit.op("Upsample" if edit.opset == 9 else "Resize", data, edit.store(scales))
    region = edit.store(np.zeros(0, np.float32)) if edit.opset < 13 else ""
    grid = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"} if mode == "nearest" else {}
    return edit.op("Resize", data, region, edit.store(scales), mode=mode, **grid)


def _enlarged(edit: Edit, node: Node, routes: Sequence[_Route]) -> str:
    data, (rows, columns) = node.inputs[0], routes
    for down, across in itertools.zip_longest(rows.steps, columns.steps, fillvalue=_Step(1)):
        data = _resized(edit, data, "nearest", down.scale, across.scale)
        kernel = [down.window.kernel, across.window.kernel]
        pads = [down.window.begin, across.window.begin, down.window.end, across.window.end]
        if max(kernel) > 1:  # Xavier's DLA wants the padding counted, even where there is none
            data = edit.op("AveragePool", data, kernel_shape=kernel, pads=pads, count_include_pad=int(not any(pads)))
    data = _resized(edit, data, "linear", rows.blend, columns.blend)
    sizes = (edit.info(data).static or ())[2:]
    starts = [(size - route.length) // 2 for size, route in zip(sizes, routes, strict=True)]
    return edit.slice(data, {i + 2: (start, start + routes[i].length) for i, start in enumerate(starts)})
