"""Writes scatters that combine their updates as masks and reductions."""

from __future__ import annotations

from types import MappingProxyType

import numpy as np

from rewriter.pass_api import Example
from rewriter.pass_api.internal import Array, numpy_type, sample_of, sizes_in, takes

from ..base import Place, Repair, Results
from ..terms import INT32, INT64, Term, counting, number, require_bearable, total

# For each reduction: the operator that reduces an axis, and the one that combines two tensors.
_OPERATORS = {
    "add": ("Sum", "Add"),
    "mean": ("Sum", "Add"),
    "mul": ("Prod", "Mul"),
    "max": ("Max", "Max"),
    "min": ("Min", "Min"),
}
_MOST_PADDING = 8  # times the number of updates


def _neutral(reduction: str, like: Term) -> float:
    if reduction not in ("max", "min"):
        return int(reduction == "mul")
    if like.is_float:
        return -np.inf if reduction == "max" else np.inf
    limits = np.iinfo(numpy_type(like.dtype))
    return int(limits.min if reduction == "max" else limits.max)


def _gathered(reduction: str, updates: Term, mask: Term, axis: int) -> Term:
    """The reduction, along an axis, of the updates that the mask picks. A product with it would spread an Inf."""
    picked = updates.where(mask, _neutral(reduction, updates))
    require_bearable("the mask of its updates", *picked.sizes)
    return picked.reduce(_OPERATORS[reduction][0], axis)


def _combined(reduction: str, data: Term, updates: Term, count: Term) -> Term:
    result = data.op(_OPERATORS[reduction][1], updates)
    if reduction != "mean":
        return result
    terms = count.cast(data.dtype) + 1
    return (result if data.is_float else result - result.op("Mod", terms)) / terms  # integers round down


def _groups(rows: Array) -> tuple[Array, Array] | None:
    """The distinct rows, and for each the numbers of its updates, filled up with one beyond the last."""
    distinct, group, counts = np.unique(rows, return_inverse=True, return_counts=True)
    if not rows.size or len(distinct) * counts.max() > _MOST_PADDING * rows.size:
        return None
    table, order = np.full((len(distinct), counts.max()), rows.size), np.argsort(group, kind="stable")
    table[group[order], np.arange(rows.size) - np.repeat(np.cumsum(counts) - counts, counts)] = order
    return distinct, table


def _into_rows(at: Place, data: Term, rows: Term, updates: Term) -> Term:
    """`rows` has the row of `data` for each row of `updates`."""
    reduction, (height, width), count = at.attribute("reduction"), data.sizes, updates.sizes[0]
    if rows.value is not None and (groups := _groups(rows.value)):
        table = groups[1]
        numbers, rows = data.like((table < rows.value.size).sum(1, keepdims=True)), rows.like(groups[0])
        filled = updates.pad({0: (0, 1)}, _neutral(reduction, updates))
        merged = filled.take(table).reduce(_OPERATORS[reduction][0], 1)
        return data.op("ScatterND", rows.unsqueeze(1), _combined(reduction, data.take(rows), merged, numbers))
    if reduction != "mean" and takes("ScatterElements/reduction", at.target) and at.target.tensorrt_version:
        return data.op("ScatterElements", rows.unsqueeze(1).expand(count, width), updates, reduction=reduction)
    is_sparse = (sample_of(count) or 1) < (sample_of(height) or 1)
    mask = (rows if is_sparse else counting(at.edit, height)).unsqueeze(1, 2).equals(rows.unsqueeze(1))
    merged, numbers = _gathered(reduction, updates, mask, 1), mask.cast(INT32).reduce("Sum", 1)
    if is_sparse:  # updates of one row all write the same result
        return data.op("ScatterND", rows.unsqueeze(1), _combined(reduction, data.take(rows), merged, numbers))
    return _combined(reduction, data, merged, numbers)


def _scatter_nd(at: Place) -> Results:
    data, indices, updates = at[0], at[1], at[2]
    sizes, depth, count = data.sizes, indices.length(-1), total(indices.sizes[:-1])
    leading = sizes[:depth]
    if indices.value is not None and all(isinstance(size, int) for size in leading):
        bounds = [data.length(axis) for axis in range(depth)]
        rows = indices.like(np.asarray(np.ravel_multi_index(tuple(indices.value.reshape(-1, depth).T), bounds, "wrap")))
    else:
        listed = indices.reshape(count, depth)
        rows = listed.take(0, 1).from_the_front(leading[0])
        for axis in range(1, depth):
            rows = rows * number(at.edit, leading[axis]) + listed.take(axis, 1).from_the_front(leading[axis])
    width = total(sizes[depth:])
    return _into_rows(at, data.reshape(total(leading), width), rows, updates.reshape(count, width)).reshape(*sizes)


def _scatter_elements(at: Place) -> Results:
    """Without a reduction, the last update of a place wins."""
    data, reduction, axis = at[0], at.attribute("reduction", "none"), at.attribute("axis", 0) % at[0].rank
    sizes, indices, updates = data.sizes, at[1].from_the_front(data.sizes[axis]), at[2]
    for other, (whole, part) in enumerate(zip(sizes, indices.sizes, strict=True)):
        if other != axis and whole != part:
            indices, updates = indices.pad({other: (0, whole - part)}, -1), updates.pad({other: (0, whole - part)})
    mask = indices.unsqueeze(axis).equals(counting(at.edit, sizes[axis]).along(axis, data.rank + 1))
    if reduction == "none":
        turns = (counting(at.edit, indices.sizes[axis], INT32) + 1).along(axis, data.rank)
        last = _gathered("max", turns, mask, axis + 1)
        return updates.pick((last.op("Max", 1) - 1).cast(INT64), axis).where(last > 0, data)
    merged = _gathered(reduction, updates.unsqueeze(axis), mask, axis + 1)
    return _combined(reduction, data, merged, mask.cast(INT32).reduce("Sum", axis + 1))


def _tensor_scatter(at: Place) -> Results:
    cache, update = at[0], at[1]
    axis, length = at.attribute("axis", -2) % cache.rank, update.sizes[at.attribute("axis", -2)]
    places = counting(at.edit, length).along(axis, cache.rank)
    if starts := at.optional(2):
        places = places + starts.along(0, cache.rank)
    if at.attribute("mode") == "circular":
        places = places.op("Mod", number(at.edit, cache.sizes[axis]))
    return cache.op("ScatterElements", places.expand(*update.sizes), update, axis=axis)


def _max_unpool(at: Place) -> Results:
    values, kernel = at[0], at.attribute("kernel_shape")
    strides, pads = at.attribute("strides", [1] * len(kernel)), at.attribute("pads", [0] * 2 * len(kernel))
    lengths = [
        (size - 1) * strides[axis] + kernel[axis] - pads[axis] - pads[axis + len(kernel)]
        for axis, size in enumerate(values.sizes[2:])
    ]
    sizes = sizes_in(at.edit, at[2].name) if at.optional(2) else [*values.sizes[:2], *lengths]
    zeros = values.like(0).expand(total(sizes))
    return zeros.op("ScatterElements", at[1].reshape(-1), values.reshape(-1)).reshape(*sizes)


class RepairScatters(Repair):
    """No release has a ScatterND with a reduction, and only classic TensorRT from 10.0 on has such a ScatterElements.
    TensorRT 8 builds both, and silently drops the reduction. A mask picks the updates of each place, which are then
    reduced; for constant indices, a Gather does. The mask may have up to 2^28 elements. TensorScatter and MaxUnpool
    become plain scatters.
    """

    summary = "Rewrite scatters that add, multiply or compare as a mask and a reduction"
    how = "as a plain scatter, or as a mask and a reduction"
    writers = MappingProxyType(
        {
            "MaxUnpool": _max_unpool,
            "ScatterElements/mean": _scatter_elements,
            "ScatterElements/reduction": _scatter_elements,
            "ScatterElements/surplus": _scatter_elements,
            "ScatterND/reduction": _scatter_nd,
            "TensorScatter": _tensor_scatter,
            "TensorScatter/general": _tensor_scatter,
        }
    )
    example = Example(
        "float[8,16] x, float[3,16] u",
        before='y = ScatterND<reduction="add">(x, int64[3,1]{1,5,1}, u)',
        after="a = Pad(u, [0,0,1,0]); b = Gather(a, int64[2,2]{0,2,1,3}); c = ReduceSum<keepdims=0>(b, [1]); "
        "d = Unsqueeze([1,5], [1]); e = Gather(x, [1,5]); f = Add(e, c); y = ScatterND(x, d, f)",
    )
