"""Dimensions that are either numbers or integer polynomials over unknown sizes.

Arithmetic returns a plain `int` whenever the unknowns cancel, so `(256 * frames) % 4 == 0` is simply true.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

_Terms = Iterable[tuple[tuple[str, ...], int]]
_MAX_TERMS = 32
_REMEMBERED = 256  # results of each operation; drafts repeat the same arithmetic


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A sum of terms, each a sorted product of symbols with its coefficient."""

    terms: tuple[tuple[tuple[str, ...], int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _added(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiplied(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: int) -> Dim:
        return _divided(self, divisor)

    def __mod__(self, divisor: int) -> Dim:
        return self - self // divisor * divisor

    def __str__(self) -> str:
        products = [symbols if n == 1 and symbols else (str(n), *symbols) for symbols, n in self.terms]
        return "+".join("*".join(factors) for factors in products)


Dim: TypeAlias = int | Symbolic


def symbol(name: str) -> Symbolic:
    return Symbolic((((name,), 1),))


def _opaque(text: str) -> Symbolic:
    """A symbol that stands for an expression, with a name of bounded length."""
    data = text.encode()
    return symbol(text if len(text) < 200 else f"#{zlib.crc32(data):x}{zlib.adler32(data):x}")


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Symbolic) else [((), int(dim))]


def _sum(terms: _Terms) -> Dim:
    merged: dict[tuple[str, ...], int] = defaultdict(int)
    for symbols, n in terms:
        merged[symbols] += n
    kept = tuple(sorted(term for term in merged.items() if term[1]))
    if not any(symbols for symbols, _ in kept):
        return merged[()]
    if len(kept) > _MAX_TERMS or any(len(symbols) > _MAX_TERMS for symbols, _ in kept):
        return _opaque(repr(kept))
    return Symbolic(kept)


@lru_cache(_REMEMBERED)
def _added(a: Symbolic, b: Dim) -> Dim:
    return _sum([*a.terms, *_terms(b)])


@lru_cache(_REMEMBERED)
def _multiplied(a: Symbolic, b: Dim) -> Dim:
    return _sum((tuple(sorted(x + y)), m * n) for x, m in a.terms for y, n in _terms(b))


@lru_cache(_REMEMBERED)
def _divided(dim: Symbolic, divisor: int) -> Dim:
    whole = _sum((symbols, n // int(divisor)) for symbols, n in dim.terms)
    rest = dim - whole * divisor
    return whole if isinstance(rest, int) else whole + _opaque(f"({rest})//{divisor}")


def is_never_negative(dim: Dim) -> bool:
    return all(coefficient >= 0 for _, coefficient in _terms(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient if the division is exact for every value of the unknowns."""
    if dividend == divisor != 0:
        return 1
    terms = list(_terms(divisor))
    if len(terms) != 1 or terms[0][1] == 0:
        return None
    factors, coefficient = terms[0]
    result = []
    for symbols, n in _terms(dividend):
        left = list(symbols)
        for factor in factors:
            if factor not in left:
                return None
            left.remove(factor)
        if n % coefficient:
            return None
        result.append((tuple(left), n // coefficient))
    return _sum(result)
