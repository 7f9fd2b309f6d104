"""ONNX Runtime's attention layers, and its rotary embedding."""

from __future__ import annotations

import itertools
import math

import numpy as np

from rewriter.pass_api.internal import numpy_type

from ..base import Place, Results, Writer, unsupported
from ..terms import INT64, Term, counting, joined, number


def _heads(data: Term, count: int) -> Term:
    """From [batch, length, width] to [batch, heads, length, width of one]."""
    return data.reshape(*data.sizes[:2], count, data.length(2) // count).move(2, 1)


def _is_masked(mask: Term, key: Term) -> Term:
    """From a mask of ones and zeros, or from the ends, and perhaps the starts, of each item's keys."""
    if mask.rank in (2, 3):
        return (mask < 1).unsqueeze(*((1, 2) if mask.rank == 2 else (1,)))
    count, _, length, _ = key.sizes
    if mask.rank != 1:
        raise unsupported(f"a mask of {mask.rank} axes")
    places, bounds = counting(key.edit, length, mask.dtype), mask.unsqueeze(1, 2, 3)
    if isinstance(count, int) and mask.sizes[0] == 2 * count:
        return ~(places < bounds.slice(0, 0, count)) | (places < bounds.slice(0, count, 2 * count))
    return ~(places < bounds)


def _attended(at: Place, query: Term, key: Term, value: Term, mask: Term | None, bias: Term | None) -> Term:
    """All three have their heads apart."""
    scores = (query @ key.move(3, 2)) * (at.attribute("scale") or 1 / math.sqrt(query.length(3)))
    if bias:
        scores = scores + bias
    if mask:
        scores = scores + _is_masked(mask, key).cast(scores.dtype) * at.attribute("mask_filter_value", -10000.0)
    if at.attribute("unidirectional"):
        own = counting(at.edit, query.sizes[2]) + number(at.edit, key.sizes[2] - query.sizes[2])
        is_future = counting(at.edit, key.sizes[2]) > own.unsqueeze(1)
        scores = scores.unless(is_future, float(np.finfo(numpy_type(scores.dtype)).min))
    result = (scores.op("Softmax", axis=3) @ value).move(1, 2)
    return result.reshape(*result.sizes[:2], query.length(1) * value.length(3))


def _attention(at: Place) -> Results:
    if at.attribute("do_rotary") or at.attribute("past_present_share_buffer"):
        raise unsupported("a rotation or a shared buffer inside it")
    ends = np.cumsum([0, *at.attribute("qkv_hidden_sizes", [at[1].length(1) // 3] * 3)]).tolist()
    parts = []
    for start, end in itertools.pairwise(ends):
        bias = at[2].columns(start, end) if at.optional(2) else 0
        parts.append(_heads(at[0] @ at[1].columns(start, end) + bias, at.attribute("num_heads")))
    query, key, value = parts
    if past := at.optional(4):
        key, value = joined([past.take(0), key], 2), joined([past.take(1), value], 2)
    result = _attended(at, query, key, value, at.optional(3), at.optional(5))
    return [result, joined([key.unsqueeze(0), value.unsqueeze(0)], 0) if at.gives(1) else None]


def _multi_head(at: Place) -> Results:
    if not at.optional(2) or any(at.inputs()[8:]):
        raise unsupported("a packed input or a shared buffer")
    parts, start = [], 0
    for part in (at[0], at[1], at[2]):
        if part.rank == 3:  # one with 4 axes has its heads apart, and its bias added
            bias = at[3].columns(start, start + part.length(2)) if at.optional(3) else 0
            part = _heads(part + bias, at.attribute("num_heads"))
        start += part.length(1) * part.length(3)
        parts.append(part)
    query, key, value = parts
    if at.optional(6):
        key, value = joined([at[6], key], 2), joined([at[7], value], 2)
    return [_attended(at, query, key, value, at.optional(4), at.optional(5)), key, value]


def _rotated(at: Place) -> Results:
    data, half = at[0], (at.attribute("rotary_embedding_dim") or 2 * at[2].length(1)) // 2
    if at.attribute("is_packed_batching") or at.attribute("scale", 1.0) != 1:
        raise unsupported("packed batching or a scale")
    if data.rank == 3:
        data = _heads(data, at.attribute("num_heads") or data.length(2) // (2 * half))
    positions = at[1].cast(INT64)
    if positions.rank < 2:
        positions = (counting(at.edit, data.sizes[2]) + positions).unsqueeze(0)
    cosines, sines = (at[index].columns(0, half).take(positions).unsqueeze(1) for index in (2, 3))
    if at.attribute("interleaved"):
        first, second = data.slice(3, 0, 2 * half, 2), data.slice(3, 1, 2 * half, 2)
    else:
        first, second = data.slice(3, 0, half), data.slice(3, half, 2 * half)
    result = joined([first * cosines - second * sines, first * sines + second * cosines], 3)
    if at.attribute("interleaved"):
        result = result.take(np.arange(2 * half).reshape(2, half).T.ravel(), 3)
    if data.length(3) > 2 * half:
        result = joined([result, data.slice(3, 2 * half, data.length(3))], 3)
    return result.move(1, 2).reshape(*at[0].sizes) if at[0].rank == 3 else result


WRITERS: dict[str, Writer] = {"Attention": _attention, "MultiHeadAttention": _multi_head, "RotaryEmbedding": _rotated}
