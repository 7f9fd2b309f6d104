"""Reads an operator's arguments, whether its opset holds them in attributes or in inputs, and in whatever type.

A reader gives None where an argument is computed at run time or is malformed. Axes are counted from the front.
`Edit.restated` is the writer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from rewriter.graph.geometry import Axis, window
from rewriter.graph.node import Node
from rewriter.graph.operators import Kind, describe, schema
from rewriter.graph.tensors import Array, Info

_T = TypeVar("_T")
FAR = 2**31 - 1  # exporters write at least this for the end of an axis
_DLA_NEAREST = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


class Source(Protocol):
    @property
    def opset(self) -> int: ...

    def info(self, name: str) -> Info: ...

    def constant(self, name: str) -> Array | None: ...


@dataclass(frozen=True)
class Given:
    """A source that knows only what `lookup` tells. Its values may hold symbolic sizes."""

    opset: int
    lookup: Callable[[str], Info | None]

    @staticmethod
    def to(node: Node, inputs: Sequence[Info], opset: int) -> Given:
        return Given(opset, dict(zip(node.inputs, inputs, strict=True)).get)

    def info(self, name: str) -> Info:
        return self.lookup(name) or Info()

    def constant(self, name: str) -> Array | None:
        return self.info(name).value


@functools.cache
def place(op: str, opset: int, name: str) -> int | None:
    """Which input holds an argument; None if it is an attribute, or if the opset lacks it."""
    found = schema(op, opset)
    return next((index for index, each in enumerate(found.inputs if found else ()) if each.name == name), None)


def tensor(view: Source, node: Node, name: str) -> str:
    """The input that holds an argument; empty if there is none."""
    index = place(node.op, view.opset, name)
    return "" if index is None else node.input(index)


def listed(view: Source, node: Node, name: str) -> list[Any] | None:
    """An argument's numbers as they are written; empty if it is absent."""
    if source := tensor(view, node, name):
        value = view.constant(source)
        return None if value is None else list(value.reshape(-1).tolist())
    stated = node.attribute(name, [])
    return stated if isinstance(stated, list) else [stated]


@functools.cache
def _default_axis(op: str, opset: int) -> int | None:
    """None for an operator that takes no single axis."""
    found = schema(op, opset)
    attribute = found.attributes.get("axis") if found else None
    return None if attribute is None else helper.get_attribute_value(attribute.default_value) or 0


def axes(view: Source, node: Node, rank: int | None = None) -> list[int] | None:
    """The axes of its data that a node works along, in the order written. `rank` stands in for the data's.

    Those of an Unsqueeze are axes of its result, and those of a Pad or a Resize are the ones that it has numbers for.
    """
    rank = view.info(node.input(0)).rank if rank is None else rank
    kind, default = describe(node.op).kind, _default_axis(node.op, view.opset)
    if rank is None:
        return None
    if kind in (Kind.POOL, Kind.GLOBAL_POOL):
        return list(range(2, rank))
    stated = listed(view, node, "axes") if default is None else [node.attribute("axis", default)]
    if node.op == "Unsqueeze":
        rank += len(stated or ())
    if stated is None or not all(-rank <= axis < rank for axis in stated):
        return None
    if kind is Kind.TRAILING_NORM or (kind is Kind.SOFTMAX and view.opset < 13):
        return list(range(stated[0] % rank, rank))
    if stated or node.attribute("noop_with_empty_axes"):
        return [axis % rank for axis in stated]
    if node.op == "Slice":
        count = len(node.attribute("starts", ())) or view.info(node.input(1)).size
        return list(range(count)) if count and count <= rank else None
    return None if kind is Kind.RESHAPE else list(range(rank))


def permutation(view: Source, node: Node, rank: int | None = None) -> list[int]:
    """For each axis of a Transpose's result, the axis of its data. Empty if that is not known."""
    return node.attribute("perm") or list(range(rank or view.info(node.input(0)).rank or 0))[::-1]


def spans(view: Source, node: Node) -> list[tuple[int, Any, Any, int]] | None:
    """Each axis of a Slice with its start, end and step. A start or an end that is computed at run time is None."""
    along, steps = axes(view, node), listed(view, node, "steps")
    if along is None or steps is None or 0 in steps:
        return None
    given = (listed(view, node, name) for name in ("starts", "ends"))
    starts, ends = ([None] * len(along) if each is None else each for each in given)
    if not len(along) == len(starts) == len(ends) == len(steps or starts):
        return None
    return list(zip(along, starts, ends, steps or [1] * len(along), strict=True))


def cuts(view: Source, node: Node) -> dict[int, slice] | None:
    """What a Slice keeps of each axis that it does not keep whole. A cut picks from `range(size)` as ONNX does."""
    shape, stated = view.info(node.input(0)).shape, spans(view, node)
    if shape is None or stated is None or any(None in span for span in stated):
        return None
    found = {}
    for axis, start, end, step in stated:
        size = shape[axis]
        if start != 0 or step != 1 or end < (size if isinstance(size, int) else FAR):
            found[axis] = clamped(start, end, step, size) if isinstance(size, int) else slice(start, end, step)
    return found


def required(argument: _T | None) -> _T:
    """For code that cannot go on without an argument, and whose caller then takes another way."""
    if argument is None:
        raise ValueError("an argument is malformed, or is computed at run time")
    return argument


def clamped(start: int, end: int, step: int, size: int) -> slice:
    """ONNX clamps a backward slice's start into the tensor, where Python would give nothing."""
    return slice(max(start, -size) if step < 0 else start, end, step)


@dataclass(frozen=True)
class Padding:
    """`amounts` has what a Pad adds before and after on each axis. It, or `fill`, is None if it is not constant."""

    mode: str
    amounts: list[tuple[int, int]] | None
    fill: Array | None

    @property
    def is_zeros(self) -> bool:
        return self.mode == "constant" and self.fill is not None and not self.fill.any()

    @property
    def crops(self) -> bool:
        return any(min(pair) < 0 for pair in self.amounts or ())

    @property
    def axes(self) -> list[int]:
        """Those that it is known to change."""
        return [axis for axis, pair in enumerate(self.amounts or ()) if any(pair)]


def padding(view: Source, node: Node, rank: int | None = None) -> Padding:
    rank = rank or view.info(node.input(0)).rank or 0
    pads, along, amounts = listed(view, node, "pads"), axes(view, node, rank), None
    if pads and along and len(pads) == 2 * len(along):
        by_axis = {axis: (pads[i], pads[i + len(along)]) for i, axis in enumerate(along)}
        amounts = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    fill = view.constant(node.inputs[2]) if node.input(2) else np.array(node.attribute("value", 0.0))
    return Padding(node.attribute("mode", "constant"), amounts, fill)


@dataclass(frozen=True)
class Resizing:
    """A Resize or an Upsample.

    Attributes:
        by: "scales" or "sizes", whichever argument it is given.
        scales: for every axis, if it is given constant scales.
        is_plain: whether it stretches its whole input: it neither crops nor keeps the aspect ratio.
    """

    mode: str
    grid: str
    rounding: str
    by: str
    scales: list[float] | None
    is_plain: bool

    @property
    def has_dla_grid(self) -> bool:
        """Whether a DLA can place its samples so, whatever the scales."""
        if self.mode == "nearest":
            return (self.grid, self.rounding) in _DLA_NEAREST
        return (self.mode, self.grid) == ("linear", "half_pixel")


def resizing(view: Source, node: Node, rank: int | None = None) -> Resizing:
    rank = rank or view.info(node.input(0)).rank or 0
    grid, rounding = ("half_pixel", "round_prefer_floor") if view.opset >= 11 else ("asymmetric", "floor")
    grid, sizes = node.attribute("coordinate_transformation_mode", grid), tensor(view, node, "sizes")
    by = "sizes" if sizes and view.info(sizes).size != 0 else "scales"
    given, along, scales = listed(view, node, "scales"), axes(view, node, rank), None
    if by == "scales" and given and along and len(given) == len(along):
        by_axis = dict(zip(along, given, strict=True))
        scales = [by_axis.get(axis, 1.0) for axis in range(rank)]
    is_plain = grid != "tf_crop_and_resize" and node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    return Resizing(
        node.attribute("mode", "nearest"), grid, node.attribute("nearest_mode", rounding), by, scales, is_plain
    )


def bounds(view: Source, node: Node) -> tuple[float, float] | None:
    """The least and the greatest value that a Clip lets through."""
    low, high = listed(view, node, "min"), listed(view, node, "max")
    if low is None or high is None or len(low) > 1 or len(high) > 1:
        return None
    return float(low[0]) if low else -math.inf, float(high[0]) if high else math.inf


def fill(node: Node) -> Array:
    """The one value of a ConstantOfShape."""
    value = node.attribute("value")
    return np.zeros(1, np.float32) if value is None else numpy_helper.to_array(value)


def exponent(view: Source, node: Node) -> float | None:
    """The power to which a Pow, a Sqrt or a tensor's Mul by itself raises its data."""
    if node.op == "Mul":
        return 2 if node.input(0) == node.input(1) else None
    if node.op == "Pow":
        powers = view.info(node.input(1)).known
        return float(powers.flat[0]) if powers is not None and len(set(powers.flat)) == 1 else None
    return 0.5 if node.op == "Sqrt" else None


def pool(view: Source, node: Node) -> tuple[Axis, ...] | None:
    """The window of a pool along each spatial axis, with `auto_pad` resolved."""
    return window(node, node.attribute("kernel_shape", [1]), (view.info(node.input(0)).shape or ())[2:])


@dataclass(frozen=True)
class Quantizer:
    """A QuantizeLinear or a DequantizeLinear with constant parameters. `dtype` is that of its integers."""

    node: Node
    dtype: int
    scale: Array
    zero: Array

    @property
    def axis(self) -> int | None:
        """As it is written; None if one scale serves the whole tensor."""
        return None if self.scale.size == 1 else int(self.node.attribute("axis", 1))

    @property
    def has_blocks(self) -> bool:
        return bool(self.node.attribute("block_size"))

    @property
    def is_symmetric_int8(self) -> bool:
        return self.dtype == TensorProto.INT8 and not self.zero.any()

    def is_undone_by(self, other: Quantizer) -> bool:
        """Whether both have the same single scale and zero point, so that applying them again changes no value."""
        pairs = (self.scale, other.scale), (self.zero, other.zero)
        return all(a.size == b.size == 1 and a.item() == b.item() for a, b in pairs)

    def parameters(self, rank: int) -> tuple[Array, Array]:
        """The scale in FP32 and the zero point in INT64, shaped to broadcast over the data."""
        shape = [1] * rank
        if self.axis is not None:
            shape[self.axis] = -1
        return self.scale.astype(np.float32).reshape(shape), self.zero.astype(np.int64).reshape(shape)


def integer_type(view: Source, node: Node) -> int:
    """The type that a QuantizeLinear gives, or that a DequantizeLinear takes."""
    return view.info(node.input(0) if node.op == "DequantizeLinear" else node.outputs[0]).dtype


def quantizer(view: Source, node: Node | None, op: str = "") -> Quantizer | None:
    """None for any other node, and for any other operator than `op` if that is given."""
    if node is None or describe(node.op).kind is not Kind.QUANTIZER or op not in ("", node.op):
        return None
    scale = view.constant(node.input(1))
    zero = view.constant(node.inputs[2]) if node.input(2) else np.zeros(() if scale is None else scale.shape, np.int8)
    return None if scale is None or zero is None else Quantizer(node, integer_type(view, node), scale, zero)
