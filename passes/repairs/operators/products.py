"""Writes the products of tensors that TensorRT lacks, and determinants."""

from __future__ import annotations

import functools
import string
from collections import Counter
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from rewriter.pass_api import Example, Refused
from rewriter.pass_api.internal import geometry_of

from ...common.tensors import require_fixed_pads
from ..base import Place, Repair, Results, unsupported
from ..terms import FLOAT, Term, counting, joined, require_bearable, total

Labels = list[str]  # of a tensor's axes
Factor = tuple[Term, Labels]
_LARGEST_MATRIX = 64  # rows, each of which takes a step of its own


def _labelled(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. An ellipsis gives numbers, which count from its end."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def labels(term: str, count: int) -> Labels:
        before, _, after = term.partition("...")
        return [*before, *(str(number) for number in range(count, 0, -1) if "..." in term), *after]

    terms = given.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(each for each, n in Counter(given).items() if n == 1 and each.isalpha()))
    return list(map(labels, terms, counts)), labels(wanted, max(counts))


def _without_diagonals(term: Term, labels: Labels) -> Factor:
    labels = list(labels)
    while label := next((each for each in labels if labels.count(each) > 1), None):
        first = labels.index(label)
        second = labels.index(label, first + 1)
        ramp = counting(term.edit, term.sizes[first])
        term = term.where(ramp.along(first, term.rank).equals(ramp.along(second, term.rank)), 0).reduce("Sum", second)
        del labels[second]
    return term, labels


def _contracted(factors: Sequence[Factor], wanted: Labels) -> Term:
    """One Einsum of small letters, or for integers a product and a sum."""
    labels = list(dict.fromkeys([*wanted, *(label for _, own in factors for label in own)]))
    first, *others = (term for term, _ in factors)
    if len(labels) > len(string.ascii_lowercase):
        raise unsupported(f"an Einsum of {len(labels)} axes")
    if first.is_float:
        letters = dict(zip(labels, string.ascii_lowercase, strict=False))
        *given, result = ("".join(map(letters.__getitem__, own)) for own in (*(own for _, own in factors), wanted))
        return first.op("Einsum", *others, equation=f"{','.join(given)}->{result}")
    aligned = []
    for term, own in factors:
        ordered = term.transpose(*(own.index(label) for label in labels if label in own))
        aligned.append(ordered.unsqueeze(*(axis for axis, label in enumerate(labels) if label not in own)))
    product = functools.reduce(Term.__mul__, aligned)
    require_bearable("the product of its integers", *product.sizes)
    return product.reduce("Sum", *range(len(wanted), len(labels))) if labels[len(wanted) :] else product


def _sum_of_products(equation: str, terms: Sequence[Term]) -> Term:
    labels, wanted = _labelled(equation, [term.rank for term in terms])
    pending = list(map(_without_diagonals, terms, labels))
    while len(pending) > 2:
        pair, pending = pending[:2], pending[2:]
        needed = {*wanted, *(label for _, own in pending for label in own)}
        kept = [label for label in dict.fromkeys([*pair[0][1], *pair[1][1]]) if label in needed]
        pending.insert(0, (_contracted(pair, kept), kept))
    return _contracted(pending, wanted)


def _einsum(at: Place) -> Results:
    return _sum_of_products(at.attribute("equation"), [at[index] for index in range(len(at.node.inputs))])


def _of_integers(at: Place) -> Results:
    if at.node.op == "Einsum":
        return _einsum(at)
    rows, columns = "...m" if at[0].rank > 1 else "", "n" if at[1].rank > 1 else ""
    equation = f"{rows}k,{'...' if columns else ''}k{columns}->...{rows[3:]}{columns}"
    return _sum_of_products(equation, [at[0], at[1]])


def _convolution(at: Place) -> Results:
    """The first spatial axis joins the batch, with one convolution for each of its taps."""
    conv = geometry_of(at.edit.graph, at.node)
    require_fixed_pads(conv)
    if conv.transposed:
        raise unsupported("a ConvTranspose over more than 3 axes")
    first, *rest = conv.axes
    data, (batch, channels, length, *sizes) = at[0].pad({2: (first.begin, first.end)}), at[0].sizes
    count, parts = first.output(length), []
    window = {
        "kernel_shape": [axis.kernel for axis in rest],
        "strides": [axis.stride for axis in rest],
        "dilations": [axis.dilation for axis in rest],
        "pads": [*(axis.begin for axis in rest), *(axis.end for axis in rest)],
    }
    for tap in range(first.kernel):
        start = tap * first.dilation
        rows = data.slice(2, start, (count - 1) * first.stride + start + 1, first.stride).move(2, 1)
        weights = at[1].take(tap, 2) if at[1].value is None else at[1].like(at[1].value[:, :, tap])
        bias = [] if tap or not at.optional(2) else [at[2]]
        parts.append(
            rows.reshape(batch * count, channels, *sizes).op("Conv", weights, *bias, group=conv.groups, **window)
        )
    result = functools.reduce(Term.__add__, parts)
    return result.reshape(batch, count, *result.sizes[1:]).move(1, 2)


def eliminated(matrices: Term, beside: bool) -> tuple[Term, Term]:
    """Gauss-Jordan elimination with pivoting. Gives the determinants and, if asked to work `beside`, the inverses."""
    size, batch = matrices.length(-1), matrices.sizes[:-2]
    if size > _LARGEST_MATRIX:
        raise Refused("too-large", f"its matrices have more than {_LARGEST_MATRIX} rows")
    rows = matrices.cast(FLOAT).reshape(total(batch), size, size)
    if beside:
        rows = joined([rows, rows.like(np.eye(size)).expand(*rows.sizes)], 2)
    ramp, determinant = counting(rows.edit, size).unsqueeze(1), rows.like(1)
    for step in range(size):
        candidates = rows.slice(2, step, step + 1).op("Abs").unless(ramp < step, -1)
        place = candidates.op("ArgMax", axis=1)
        leading = rows.where(place.equals(ramp), 0).reduce("Sum", 1, keep=True)
        rows = rows.slice(1, step, step + 1).where(place.equals(ramp), rows)
        pivot = leading.slice(2, step, step + 1)
        determinant = determinant * pivot.where(place.equals(step), pivot * -1)
        leading = leading / pivot.unless(pivot.equals(0), 1)
        rows = leading.where(ramp.equals(step), rows - rows.slice(2, step, step + 1) * leading)
    inverse = rows.slice(2, size, 2 * size).reshape(*matrices.sizes) if beside else rows
    return determinant.reshape(*batch).cast(matrices.dtype), inverse.cast(matrices.dtype)


class RepairProducts(Repair):
    """An Einsum with capital letters, and for TensorRT 8 one with an ellipsis, a diagonal or more than two inputs,
    becomes plain ones. A product of integers becomes a Mul and a sum, a convolution over four axes several over three,
    and the determinant or the inverse of matrices of up to 64 rows a Gaussian elimination.
    """

    summary = "Rewrite general Einsums, products of integers, 4D convolutions and determinants"
    how = "as plain products"
    ops = frozenset({"ConvTranspose"})
    writers = MappingProxyType(
        {
            "com.microsoft::Inverse": lambda at: eliminated(at[0], beside=True)[1],
            "Conv/axes": _convolution,
            "Det": lambda at: eliminated(at[0], beside=False)[0],
            "Einsum/capitals": _einsum,
            "Einsum/general": _einsum,
            "integers/operator": _of_integers,
            "MatMul/vector": lambda at: (at[0].unsqueeze(0) @ at[1]).squeeze(-2),
        }
    )
    example = Example(
        "float[2,4,8] x => float[2,4,6] y",
        before='y = Einsum<equation="...K,KN->...N">(x, float[8,6])',
        after='y = Einsum<equation="abd,dc->abc">(x, float[8,6])',
    )
