"""Polynomials in a tensor and its statistics, in which all spellings of a norm come out the same."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rewriter.pass_api.internal import Array

_ROUNDING = 1e-6  # a mean may be a sum times 1/n, which was rounded to FP32


class Term(NamedTuple):
    """The exponents of a product. The deviation is the square root of the variance plus an epsilon."""

    data: int = 0
    mean: int = 0
    mean_square: int = 0
    deviation: int = 0


Polynomial = dict[Term, Array]  # the coefficients are constants that broadcast against the data
ONE = Term()
_SQUARED_MEAN, _MEAN_SQUARE = Term(mean=2), Term(mean_square=1)
_SCALED_DATA, _SCALED_MEAN = Term(data=1, deviation=-1), Term(mean=1, deviation=-1)


def total(*parts: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for part in parts:
        for term, factor in part.items():
            result[term] = result[term] + factor if term in result else factor
    return result


def product(first: Polynomial, second: Polynomial) -> Polynomial:
    parts = []
    for one, left in first.items():
        for other, right in second.items():
            parts.append({Term(*(a + b for a, b in zip(one, other, strict=True))): left * right})
    return total(*parts)


def scaled(value: Polynomial, by: float) -> Polynomial:
    return {term: factor * by for term, factor in value.items()}


def is_uniform(value: Polynomial) -> bool:
    return all(factor.size == 1 for factor in value.values())


def has_squares(value: Polynomial) -> bool:
    return any(term.data > 1 or term.mean_square or term.deviation for term in value)


def mean(value: Polynomial) -> Polynomial | None:
    """Over the normalized axes, along which the statistics do not vary."""
    if not is_uniform(value) or any(term.data > 2 for term in value):
        return None
    means = ONE, Term(mean=1), _MEAN_SQUARE
    return total(*(product({t._replace(data=0): factor}, {means[t.data]: np.ones(())}) for t, factor in value.items()))


def _cancel(first: Array, second: Array) -> bool:
    return bool(np.allclose(first, -second, rtol=_ROUNDING, atol=0))


def as_variance(value: Polynomial, is_centered: bool) -> tuple[float, float] | None:
    """The factor and the epsilon, if the value is `factor * (variance + epsilon)`. Uncentered, the mean counts as 0."""
    terms = {_MEAN_SQUARE, _SQUARED_MEAN} if is_centered else {_MEAN_SQUARE}
    if value.keys() - {ONE} != terms or not is_uniform(value):
        return None
    if is_centered and not _cancel(value[_MEAN_SQUARE], value[_SQUARED_MEAN]):
        return None
    factor, offset = value[_MEAN_SQUARE].item(), value.get(ONE, np.zeros(())).item()
    return (factor, offset / factor) if factor > 0 and offset >= 0 else None


def as_norm(value: Polynomial, is_centered: bool) -> tuple[Array, Array] | None:
    """The gain and the bias, if the value is `gain * (data - mean) / deviation + bias`."""
    if value.keys() - {ONE} != ({_SCALED_DATA, _SCALED_MEAN} if is_centered else {_SCALED_DATA}):
        return None
    if is_centered and not _cancel(value[_SCALED_DATA], value[_SCALED_MEAN]):
        return None
    gain, bias = value[_SCALED_DATA], value.get(ONE, np.zeros(()))
    return (gain, bias) if np.isfinite(gain).all() and np.isfinite(bias).all() else None
