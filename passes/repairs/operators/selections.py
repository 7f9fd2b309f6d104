"""Writes the operators that pick elements by rank, by position or by a condition."""

from __future__ import annotations

import functools
from types import MappingProxyType

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Example, Refused
from rewriter.pass_api.internal import LARGEST_K, Array, takes

from ..base import Place, Repair, Results, unsupported
from ..terms import FLOAT, INT32, INT64, Term, constant, counting, joined, number, require_bearable, total


def _top(at: Place, data: Term, count: int, axis: int) -> list[Term]:
    if at.edit.opset < 11:
        raise Refused("opset-too-old", "a CumSum needs opset 11")
    return at.copy(data, constant(at.edit, [count], INT64), axis=axis, sorted=None)


def _others(taken: Term, data: Term, axis: int) -> Term:
    """In their order, the places along the axis that are not among the taken ones. A mask of -Inf could tie."""
    edit, sizes, count = data.edit, data.sizes, taken.length(axis)
    zeros, ones = constant(edit, 0, INT32).expand(*sizes), constant(edit, 1, INT32).expand(*taken.sizes)
    is_taken = zeros.op("ScatterElements", taken, ones, axis=axis)
    ramp = counting(edit, sizes[axis], INT32).along(axis, data.rank).expand(*sizes)
    before = is_taken.op("CumSum", constant(edit, axis, INT64))
    places = (before + number(edit, sizes[axis] - count - 1, INT32)).where(is_taken > 0, ramp - before)
    return zeros.op("ScatterElements", places, ramp, axis=axis).slice(axis, 0, sizes[axis] - count).cast(INT64)


def _top_in_turns(at: Place) -> Results:
    data, axis = at[0], at.attribute("axis", -1) % at[0].rank
    left = at.attribute("k") or int(at.value(1, "K").item())
    values, indices, origins = list[Term](), list[Term](), None
    while left:
        best, places = _top(at, data, min(left, LARGEST_K), axis)
        if values:  # TensorRT 8 gives no place for an infinite value, so the rest can hold what was taken
            best = best.op(
                "Min" if at.attribute("largest", 1) else "Max", values[-1].slice(axis, LARGEST_K - 1, LARGEST_K)
            )
        values.append(best)
        indices.append(places if origins is None else origins.pick(places, axis))
        if left := left - min(left, LARGEST_K):
            rest = _others(places, data, axis)
            data, origins = data.pick(rest, axis), rest if origins is None else origins.pick(rest, axis)
    return joined(values, axis), joined(indices, axis)


def _one_hot(at: Place) -> Results:
    indices, depth = at[0].cast(INT64), int(at.value(1, "depth").item())
    axis = at.attribute("axis", -1) % (indices.rank + 1)
    indices = indices.from_the_front(depth) if at.edit.opset >= 11 else indices
    if (known := indices.value) is not None:  # a Gather along one axis, as only that can compute a shape
        is_hot = np.moveaxis(known[..., None] == np.arange(depth), -1, axis)
        return at[2].take(is_hot.ravel()).reshape(*is_hot.shape)
    is_set = indices.unsqueeze(axis).equals(counting(at.edit, depth).along(axis, indices.rank + 1))
    return at[2].take(is_set.cast(INT32))


def _diagonals(data: Term) -> Term:
    """For each element of a matrix, the number of its diagonal."""
    rows, columns = (counting(data.edit, size) for size in data.sizes[-2:])
    return columns - rows.unsqueeze(1)


def _trilu(at: Place) -> Results:
    diagonals, offset = _diagonals(at[0]), at.optional(1) or 0
    return at[0].unless(diagonals < offset if at.attribute("upper", 1) else diagonals > offset, 0)


def _eye(at: Place) -> Results:
    return _diagonals(at[0]).equals(at.attribute("k", 0)).cast(at.attribute("dtype") or at[0].dtype)


def _true_places(at: Place, condition: Term) -> Term:
    if (known := condition.value) is not None:
        return constant(at.edit, np.flatnonzero(known), INT64)
    if not takes("NonZero", at.target):
        raise Refused("unsupported-operator", "this TensorRT has no tensors whose size depends on the data")
    return condition.op("NonZero").squeeze(0)


def _compress(at: Place) -> Results:
    axis = at.attribute("axis")
    return (at[0].reshape(-1) if axis is None else at[0]).take(_true_places(at, at[1]), axis or 0)


def _unique(at: Place) -> Results:
    """Every slice is compared with every other."""
    axis = at.attribute("axis")
    data = at[0].reshape(total(at[0].sizes)) if axis is None else at[0]
    count, moved = data.sizes[axis or 0], data.move(axis or 0, 0)
    rows = moved.reshape(count, total(moved.sizes[1:]))
    require_bearable("the comparison of its elements", count, *rows.sizes)
    own, other, ramp = rows.unsqueeze(1), rows.unsqueeze(0), counting(at.edit, count, INT32)
    differences = (~own.equals(other)).cast(INT32)
    is_same = (differences.reduce("Sum", 2) < 1).cast(INT32)
    is_first = (is_same * (ramp < ramp.unsqueeze(1)).cast(INT32)).reduce("Sum", 1) < 1
    if at.attribute("sorted", 1):  # the first element that differs decides
        is_deciding = differences.op("CumSum", constant(at.edit, 2, INT64)) < 2
        is_ahead = ((other < own) & is_deciding).cast(INT32).reduce("Sum", 2)
    else:
        first = (is_same * ramp * is_first.cast(INT32)).reduce("Sum", 1)
        is_ahead = (first < first.unsqueeze(1)).cast(INT32)
    groups = (is_ahead * is_first.cast(INT32)).reduce("Sum", 1).cast(INT64)
    firsts = _true_places(at, is_first)
    firsts = firsts.op("ScatterElements", groups.take(firsts), firsts)
    return data.take(firsts, axis or 0), firsts, groups, is_same.reduce("Sum", 1).take(firsts).cast(INT64)


def _gram_counts(tokens: Term, grams: Array, skip: int) -> Term | None:
    """How often each row of `grams` occurs in each row of the tokens, with so many tokens between its own."""
    size, (rows, length) = grams.shape[1], tokens.sizes
    places = tokens.length(1) - (size - 1) * (skip + 1)
    if places <= 0:
        return None
    require_bearable("the comparison of its n-grams", rows, length, len(grams))
    starts = range(0, size * (skip + 1), skip + 1)
    parts = [tokens.slice(1, start, start + places).unsqueeze(2).equals(grams[:, i]) for i, start in enumerate(starts)]
    return functools.reduce(Term.__and__, parts).cast(INT32).reduce("Sum", 1)


def _term_frequencies(at: Place) -> Results:
    if at[0].dtype == TensorProto.STRING:
        raise unsupported("text")
    tokens = at[0].cast(INT64).unsqueeze(0) if at[0].rank == 1 else at[0].cast(INT64)
    pool, columns, starts = at.attribute("pool_int64s"), at.attribute("ngram_indexes"), at.attribute("ngram_counts")
    result, done = constant(at.edit, 0, INT32).expand(tokens.sizes[0], max(columns) + 1), 0
    for size, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        grams = np.array(pool[start:end], np.int64).reshape(-1, size)
        sources = np.full(max(columns) + 1, len(grams))
        sources[columns[done : done + len(grams)]] = np.arange(len(grams))
        done += len(grams)
        is_counted = len(grams) and at.attribute("min_gram_length") <= size <= at.attribute("max_gram_length")
        for skip in range(1 if size == 1 else at.attribute("max_skip_count") + 1) if is_counted else ():
            if counts := _gram_counts(tokens, grams, skip):
                result = result + counts.pad({1: (0, 1)}).take(sources, 1)
    result = (result > 0 if at.attribute("mode") == "IDF" else result).cast(FLOAT)
    if at.attribute("mode") != "TF" and at.attribute("weights"):
        result = result * at.attribute("weights")
    return result.squeeze(0) if at[0].rank == 1 else result


class RepairSelections(Repair):
    """A TopK of more than 3,840 elements becomes several, each of what those before it left. A OneHot that computes a
    shape, and for old releases any OneHot or Trilu, becomes a comparison with a ramp. Compress and Unique become
    Gathers; unless a condition is constant, they need NonZero, which TensorRT for RTX lacks.
    """

    summary = "Rewrite a large TopK, OneHot, Trilu, Compress and Unique with comparisons and Gathers"
    how = "as comparisons and Gathers"
    writers = MappingProxyType(
        {
            "Compress": _compress,
            "EyeLike/dynamic": _eye,
            "OneHot": _one_hot,
            "OneHot/shape": _one_hot,
            "TfIdfVectorizer": _term_frequencies,
            "TopK/large": _top_in_turns,
            "Trilu": _trilu,
            "Unique": _unique,
        }
    )
    example = Example(
        "float[4,8] x => float[2,8] y",
        before="y = Compress<axis=0>(x, bool[4]{1,0,0,1})",
        after="y = Gather(x, [0,3])",
    )
