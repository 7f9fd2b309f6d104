"""Sizes that may be known only at run time, with the arithmetic to compute them in the graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from rewriter.graph.dims import Dim, symbol

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv}


class _Writer(Protocol):
    def op(self, op: str, *inputs: str) -> str: ...

    def ints(self, sizes: Sequence[Size]) -> str: ...


class Extent:
    """A dynamic size. Arithmetic gives an `int` where the result is fixed, and adds nodes only if it is used."""

    def __init__(self, edit: _Writer, dim: Dim, emit: Callable[[], str], sample: int | None = None) -> None:
        self._edit, self._dim, self._sample = edit, dim, sample
        self._emit, self._name = emit, ""

    def _tensor(self) -> str:
        if not self._name:
            self._name = self._emit()
        return self._name

    def _combine(self, op: str, dim: Dim, *operands: Size) -> Size:
        if isinstance(dim, int):
            return dim
        if dim == self._dim:
            return self
        edit, (left, right) = self._edit, map(sample_of, operands)
        sample = None if left is None or right is None else _ARITHMETIC[op](left, right)
        return Extent(edit, dim, lambda: edit.op(op, *(edit.ints([size]) for size in operands)), sample)

    def __add__(self, other: Size) -> Size:
        return self._combine("Add", self._dim + dim_of(other), self, other)

    def __sub__(self, other: Size) -> Size:
        return self._combine("Sub", self._dim - dim_of(other), self, other)

    def __rsub__(self, other: Size) -> Size:
        return self._combine("Sub", dim_of(other) - self._dim, other, self)

    def __mul__(self, other: Size) -> Size:
        return self._combine("Mul", self._dim * dim_of(other), self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Size:
        """The size must not be negative: ONNX rounds toward zero."""
        return self._combine("Div", self._dim // divisor, self, divisor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and other._dim == self._dim

    def __hash__(self) -> int:
        return hash(self._dim)

    def clipped(self) -> Size:
        """The size, or 0 where it is negative."""
        edit = self._edit
        return (self + Extent(edit, symbol(f"|{self._dim}|"), lambda: edit.op("Abs", self._tensor()))) // 2


Size: TypeAlias = int | Extent


def dim_of(size: Size) -> Dim:
    return size if isinstance(size, int) else size._dim


def tensor_of(size: Extent) -> str:
    """The tensor that holds a dynamic size; the nodes that compute it are added on first use."""
    return size._tensor()


def sample_of(size: Size) -> int | None:
    """The size at the input shapes that the cost model assumes, if that is known."""
    return size if isinstance(size, int) else size._sample
