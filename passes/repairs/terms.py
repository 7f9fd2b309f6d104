"""Tensors that write nodes into an edit as they are computed with, so that a repair reads like its formula."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Edit, Refused
from rewriter.pass_api.internal import FLOATS, Array, Size, numpy_type, sample_of

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
_MOST_ELEMENTS = 2**28  # of a tensor that only a repair needs


@dataclass(frozen=True)
class Term:
    """A number or an array beside it becomes a constant of its type. Axes may count from the end."""

    edit: Edit
    name: str

    @property
    def dtype(self) -> int:
        if not (dtype := self.edit.info(self.name).dtype):
            raise Refused("unknown-shape", f"the type of '{self.name}' is not known")
        return dtype

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def sizes(self) -> list[Size]:
        return self.edit.sizes(self.name)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def value(self) -> Array | None:
        return self.edit.constant(self.name)

    def length(self, axis: int) -> int:
        """A size that must be fixed."""
        size = self.sizes[axis]
        if not isinstance(size, int):
            raise Refused("dynamic-shape", f"axis {axis} of '{self.name}' is dynamic; use --static")
        return size

    def like(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else constant(self.edit, other, self.dtype)

    def op(self, op: str, *others: Operand, **attributes: Any) -> Term:
        return Term(self.edit, self.edit.op(op, self.name, *(self.like(each).name for each in others), **attributes))

    def __add__(self, other: Operand) -> Term:
        return self if _is_number(other, 0) else self.op("Add", other)

    def __sub__(self, other: Operand) -> Term:
        return self if _is_number(other, 0) else self.op("Sub", other)

    def __rsub__(self, other: Operand) -> Term:
        return self.like(other).op("Sub", self)

    def __mul__(self, other: Operand) -> Term:
        return self if _is_number(other, 1) else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Term:
        """Of integers, it rounds toward zero."""
        return self if _is_number(other, 1) else self.op("Div", other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.like(other).op("Div", self)

    def __matmul__(self, other: Operand) -> Term:
        return self.op("MatMul", other)

    def __lt__(self, other: Operand) -> Term:
        return self.op("Less", other)

    def __gt__(self, other: Operand) -> Term:
        return self.op("Greater", other)

    def __and__(self, other: Term) -> Term:
        return self.op("And", other)

    def __or__(self, other: Term) -> Term:
        return self.op("Or", other)

    def __invert__(self) -> Term:
        return self.op("Not")

    def equals(self, other: Operand) -> Term:
        return self.op("Equal", other)

    def where(self, condition: Term, otherwise: Operand) -> Term:
        """Itself where the condition holds."""
        return condition.op("Where", self, self.like(otherwise))

    def unless(self, condition: Term, instead: Operand) -> Term:
        return condition.op("Where", self.like(instead), self)

    def clip(self, low: Operand, high: Operand) -> Term:
        return self.op("Max", low).op("Min", high)

    def cast(self, dtype: int) -> Term:
        return Term(self.edit, self.edit.cast(self.name, dtype))

    def reshape(self, *sizes: Size) -> Term:
        return Term(self.edit, self.edit.reshape(self.name, sizes))

    def expand(self, *sizes: Size) -> Term:
        """The sizes must be those of the result."""
        result = self.op("Expand", Term(self.edit, self.edit.ints(sizes)))
        self.edit.declare(result.name, sizes)
        return result

    def transpose(self, *order: int) -> Term:
        return Term(self.edit, self.edit.transpose(self.name, order))

    def move(self, axis: int, place: int) -> Term:
        order = list(range(self.rank))
        order.insert(place % self.rank, order.pop(axis))
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> Term:
        rank = self.rank + len(axes)
        return (
            Term(self.edit, self.edit.with_axes("Unsqueeze", self.name, [axis % rank for axis in axes]))
            if axes
            else self
        )

    def squeeze(self, axis: int) -> Term:
        return Term(self.edit, self.edit.with_axes("Squeeze", self.name, [axis % self.rank]))

    def along(self, axis: int, rank: int) -> Term:
        """A vector, shaped to broadcast along one axis of a tensor of that rank."""
        return self.unsqueeze(*range(1, rank - axis % rank)) if self.rank == 1 else self

    def reduce(self, how: str, *axes: int, keep: bool = False) -> Term:
        """`how` is "Sum", "Max" or their like."""
        listed = [axis % self.rank for axis in axes]
        return Term(self.edit, self.edit.with_axes(f"Reduce{how}", self.name, listed, keepdims=int(keep)))

    def slice(self, axis: int, start: Size, end: Size, step: int = 1) -> Term:
        return Term(self.edit, self.edit.slice(self.name, {axis % self.rank: (start, end)}, step))

    def columns(self, start: int, end: int) -> Term:
        """A part of the last axis, which for weights is stored as such."""
        return self.slice(-1, start, end) if self.value is None else self.like(self.value[..., start:end])

    def take(self, indices: Term | int | Sequence[int] | Array, axis: int = 0) -> Term:
        chosen = indices if isinstance(indices, Term) else constant(self.edit, indices, INT64)
        return self.op("Gather", chosen, axis=axis % self.rank)

    def pick(self, indices: Term, axis: int) -> Term:
        return self.op("GatherElements", indices, axis=axis % self.rank)

    def pad(self, amounts: Mapping[int, tuple[Size, Size]], fill: float = 0) -> Term:
        by_axis = {axis % self.rank: pair for axis, pair in amounts.items()}
        pairs = [by_axis.get(axis, (0, 0)) for axis in range(self.rank)]
        if all(pair == (0, 0) for pair in pairs):
            return self
        if self.edit.opset < 11:
            raise Refused("opset-too-old", "a Pad with inputs needs opset 11")
        pads = Term(self.edit, self.edit.ints([pair[side] for side in (0, 1) for pair in pairs]))
        result = self.op("Pad", pads, *([fill] if fill else []))
        self.edit.declare(result.name, [size + sum(pair) for size, pair in zip(self.sizes, pairs, strict=True)])
        return result

    def from_the_front(self, size: Size) -> Term:
        """Indices into an axis of that size, none of which is negative."""
        indices, values = self.cast(INT64), self.value
        if values is not None and isinstance(size, int):
            return constant(self.edit, np.where(values < 0, values + size, values), INT64)
        return (indices + number(self.edit, size)).where(indices < 0, indices)


Operand: TypeAlias = Term | float | Sequence[float] | Array


def _is_number(operand: Operand, value: int) -> bool:
    return isinstance(operand, int | float) and operand == value


def constant(edit: Edit, value: float | Sequence[float] | Array, dtype: int) -> Term:
    return Term(edit, edit.store(np.asarray(value).astype(numpy_type(dtype))))


def number(edit: Edit, size: Size, dtype: int = INT64) -> Term:
    """A size as a scalar."""
    return (
        constant(edit, size, dtype) if isinstance(size, int) else Term(edit, edit.ints([size])).squeeze(0).cast(dtype)
    )


def counting(edit: Edit, size: Size, dtype: int = INT64) -> Term:
    """0, 1, 2 and so on."""
    if isinstance(size, int):
        return constant(edit, np.arange(size), dtype)
    ramp = constant(edit, 0, INT64).op("Range", number(edit, size), 1)
    edit.declare(ramp.name, [size])
    return ramp.cast(dtype)


def joined(parts: Sequence[Term], axis: int) -> Term:
    return parts[0] if len(parts) == 1 else parts[0].op("Concat", *parts[1:], axis=axis % parts[0].rank)


def total(sizes: Sequence[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def require_bearable(what: str, *sizes: Size) -> None:
    """At the shapes that are optimized for."""
    count = math.prod(sample_of(size) or 1 for size in sizes)
    if count > _MOST_ELEMENTS:
        raise Refused("too-large", f"{what} would have {count:,} elements")
