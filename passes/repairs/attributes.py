"""Says in other words what the parser misreads, though TensorRT can compute it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Example, Refused, arguments
from rewriter.pass_api.internal import Size

from .base import Place, Repair, Results, unsupported
from .terms import FLOAT, Term, constant, counting, joined, number


def _clip(at: Place) -> Results:
    bounds = arguments.bounds(at.edit, at.node)
    if bounds is None:
        low, high = (at.optional(index) for index in (1, 2))
        result = at[0] if low is None else at[0].op("Max", low)
        return result if high is None else result.op("Min", high)
    result = at[0] if bounds[0] == -math.inf else at[0].op("Max", bounds[0])
    return result if bounds[1] == math.inf else result.op("Min", bounds[1])


def _kernel_shape(at: Place) -> Results:
    return at.restated(kernel_shape=[at[1].length(axis) for axis in range(2, at[1].rank)])


def _dropout(at: Place) -> Results:
    return at[0], constant(at.edit, True, TensorProto.BOOL).expand(*at[0].sizes)


def _shape(at: Place) -> Results:
    axes = range(at[0].rank)[at.attribute("start", 0) : at.attribute("end")]
    return at[0].op("Shape").take(list(axes))


def _split(at: Place) -> Results:
    size, count = at[0].length(at.attribute("axis", 0)), len(at.node.outputs)
    part = -(-size // count)
    lengths = [part] * (count - 1) + [size - part * (count - 1)]
    return at.copy(at[0], Term(at.edit, at.edit.ints(lengths)), num_outputs=None)


def _pad_by_rank(at: Place) -> Results:
    axes, rank = arguments.axes(at.edit, at.node), at[0].rank
    if axes is None:
        raise Refused("not-constant", "its axes are computed at run time")
    count = len(axes)
    places = [axes.index(axis) + side * count if axis in axes else 2 * count for side in (0, 1) for axis in range(rank)]
    if (amounts := at[1].value) is not None:
        return at.copy(at[0], at[1].like(np.append(amounts, 0)[places]), at.optional(2))
    return at.copy(at[0], joined([at[1], at[1].like([0])], 0).take(places), at.optional(2))


def _wrapped(data: Term, axis: int, before: int, after: int) -> Term:
    """A dynamic axis may be shorter than its padding, which then goes round more than once."""
    size: Size = data.sizes[axis]
    if not before and not after:
        return data
    if isinstance(size, int):
        return data.take(np.arange(-before, size + after) % size, axis)
    return data.take((counting(data.edit, size + before + after) - before).op("Mod", number(data.edit, size)), axis)


def _cropped(data: Term, amounts: Sequence[tuple[int, int]]) -> Term:
    for axis, (before, after) in enumerate(amounts):
        data = data.slice(axis, max(-before, 0), data.sizes[axis] + min(after, 0))
    return data


def _pad_in_steps(at: Place) -> Results:
    """A constant is added before the cropping, and copies of the data after it."""
    padding = arguments.padding(at.edit, at.node)
    if padding.amounts is None:
        raise Refused("not-constant", "its amounts are computed at run time")
    data = at[0] if padding.mode == "constant" else _cropped(at[0], padding.amounts)
    added = [(max(before, 0), max(after, 0)) for before, after in padding.amounts]
    pads = [pair[side] for side in (0, 1) for pair in added]
    if padding.mode == "wrap":
        for axis, (before, after) in enumerate(added):
            data = _wrapped(data, axis, before, after)
    elif any(pads):
        data = Term(at.edit, at.edit.restated(at.node, [data.name, *at.node.inputs[1:3]], pads=pads)[0])
    return _cropped(data, padding.amounts) if padding.mode == "constant" else data


def _resize_by_rank(at: Place) -> Results:
    resize, axes = arguments.resizing(at.edit, at.node), arguments.axes(at.edit, at.node) or []
    if not resize.is_plain:
        raise unsupported("a Resize that does not stretch its whole input")
    given, rank = at[3 if resize.by == "sizes" else 2], at[0].rank
    rest = Term(at.edit, at.edit.ints(at[0].sizes)) if resize.by == "sizes" else given.like([1] * rank)
    whole = joined([rest, given], 0).take([rank + axes.index(axis) if axis in axes else axis for axis in range(rank)])
    whole = whole if whole.value is None else whole.like(whole.value)
    return at.copy(at[0], None, *((None, whole) if resize.by == "sizes" else (whole,)), axes=None)


def _through_numbers(at: Place) -> Results:
    """A move of booleans."""
    widened = [each.cast(FLOAT) if each and each.dtype == TensorProto.BOOL else each for each in at.inputs()]
    return at.copy(*widened)[0] > 0


def _in_fp32(at: Place) -> Results:
    inputs = [each.cast(FLOAT) if each and each.is_float else each for each in at.inputs()]
    return [each.cast(at[0].dtype) if each.name else None for each in at.copy(*inputs, stash_type=None)]


def _softmax(at: Place) -> Results:
    return at.copy(at[0].unsqueeze(0), axis=1)[0].squeeze(0)


class RestateArguments(Repair):
    """TensorRT 10.0 to 10.8 refuse a ScatterND that states its default reduction. TensorRT 8 refuses a Clip with an
    infinite bound and a Pad that crops, wraps or has axes, and it silently misreads a Shape with a start, an uneven
    Split and the mask of a Dropout. These, and other forms that only need other words, are restated.
    """

    summary = "Restate attributes and arguments that the parser refuses or misreads"
    how = "in a form that the parser reads"
    ops = frozenset({"Celu", "ConvTranspose", "GRU", "HardSwish", "Mish", "Range", "Trilu"})
    writers = MappingProxyType(
        {
            "bf16/operator": _in_fp32,
            "bool/moves": _through_numbers,
            "Cast/uint8": lambda at: at[0].cast(FLOAT).cast(at.attribute("to")),
            "Clip/infinite": _clip,
            "Conv/kernel-shape": _kernel_shape,
            "Dropout/mask": _dropout,
            "half/operator": _in_fp32,
            "Pad/axes": _pad_by_rank,
            "Pad/cropped-wrap": _pad_in_steps,
            "Pad/negative": _pad_in_steps,
            "Pad/wrap": _pad_in_steps,
            "Resize/axes": _resize_by_rank,
            "Resize/dynamic-rest": _resize_by_rank,
            "ScatterND/none": lambda at: at.restated(reduction=None),
            "Shape/part": _shape,
            "Softmax/vector": _softmax,
            "Split/uneven": _split,
            "TopK/unsorted": lambda at: at.restated(sorted=None),
            "Trilu/upper": lambda at: at.restated(upper=1),
        }
    )
    example = Example(
        "float[2,8] x",
        before="y = Clip(x, 0.5, float{inf})",
        after="y = Max(x, 0.5)",
        tensorrt_version="8.6",
    )
