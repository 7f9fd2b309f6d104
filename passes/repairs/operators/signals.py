"""Writes the Fourier transform as a matrix product, and the folding of overlapping blocks as a ConvTranspose."""

from __future__ import annotations

import math
from types import MappingProxyType

import numpy as np

from rewriter.pass_api import Example, Refused
from rewriter.pass_api.internal import Array, sizes_in

from ..base import Place, Repair, Results, unsupported
from ..stft import fourier_basis
from ..terms import Term

_MOST_WEIGHTS = 2**26


def _transform(length: int, given: int, parts: int, is_inverse: bool, is_onesided: bool) -> Array:
    """A row for each part of the `given` elements, and a column for each part of the result."""
    if is_inverse and is_onesided:  # each bin but the first and the middle one stands for its mirror image too
        bins = min(given, length // 2 + 1)
        counts = np.repeat(np.where(2 * np.arange(bins) % length, 2, 1), 2)
        return np.asarray(fourier_basis(np.ones(length), bins, 1)[:, 0] * counts[:, None] / length)
    bins = length // 2 + 1 if is_onesided else length
    basis = fourier_basis(np.ones(length), bins, parts).reshape(bins, 2, parts, length)
    if is_inverse:
        basis = basis[-np.arange(bins) % length] / length
    return np.asarray(basis[..., :given].transpose(3, 2, 0, 1).reshape(-1, 2 * bins))


def _fourier(at: Place) -> Results:
    data, is_inverse, is_onesided = at[0], bool(at.attribute("inverse")), bool(at.attribute("onesided"))
    axis = int(at.value(2, "axis").item()) if at.optional(2) else at.attribute("axis", -2 if at.edit.opset >= 20 else 1)
    given, parts, is_real = data.length(axis), data.length(-1), is_inverse and is_onesided
    length = int(at.value(1, "length").item()) if at.optional(1) else 2 * (given - 1) if is_real else given
    if length**2 * parts * (1 if is_onesided else 2) > _MOST_WEIGHTS:
        raise Refused("too-large", f"the matrix for {length} points would have over 2^26 weights")
    if is_real and parts == 1:
        raise unsupported("the inverse of a one-sided spectrum that is real")
    matrix = _transform(length, given, parts, is_inverse, is_onesided)
    rows = data.slice(axis, 0, len(matrix) // parts).move(axis, -2)
    result, leading = rows.reshape(*rows.sizes[:-2], len(matrix)) @ matrix, rows.sizes[:-2]
    pair = 1 if is_real else 2
    return result.reshape(*leading, matrix.shape[1] // pair, pair).move(-2, axis)


def _col2im(at: Place) -> Results:
    """Each channel is an item of the batch, and each element of a block a filter with a single 1."""
    block, sizes = at.value(2, "block shape").tolist(), sizes_in(at.edit, at[1].name)
    rank, taps = len(block), math.prod(block)
    if taps**2 > _MOST_WEIGHTS or rank > 3:
        raise Refused("too-large", "its blocks have more than 8,192 elements, or more than 3 axes")
    strides, dilations = (at.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads, (count, rows, _) = at.attribute("pads", [0] * 2 * rank), at[0].sizes
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(block, dilations, strict=True)]
    blocks = [(sizes[i] + (pads[i] + pads[rank + i] - spans[i])) // strides[i] + 1 for i in range(rank)]
    filters = np.zeros((taps, 1, *spans))
    filters[(slice(None), slice(None), *(slice(None, None, step) for step in dilations))] = np.eye(taps).reshape(
        taps, 1, *block
    )
    columns = at[0].reshape(count * (rows // taps), taps, *blocks)
    image: Term = columns.op("ConvTranspose", filters, strides=strides, kernel_shape=spans)
    for axis, size in enumerate(sizes):
        lacking = size + pads[axis] - image.sizes[2 + axis]
        image = image.pad({2 + axis: (0, max(lacking, 0) if isinstance(lacking, int) else strides[axis] - 1)})
        image = image.slice(2 + axis, pads[axis], size + pads[axis])
    return image.reshape(count, rows // taps, *sizes)


class RepairSignals(Repair):
    """An inverse STFT is exported as a DFT, which needs TensorRT 11.2, and a Col2Im, which no release has. The DFT
    becomes a MatMul with a constant matrix of up to 2^26 weights, which is 4,096 complex points. The Col2Im becomes a
    ConvTranspose whose weights are 0 and 1.
    """

    summary = "Rewrite DFT as a MatMul, and Col2Im as a ConvTranspose"
    how = "as a layer with constant weights"
    writers = MappingProxyType({"Col2Im": _col2im, "DFT": _fourier})
    example = Example(
        "float[4,64,1] x",
        before="y = DFT<onesided=1>(x)",
        after="a = Reshape(x, [4,64]); b = MatMul(a, float[64,66]); y = Reshape(b, [4,33,2])",
        target="tensorrt-rtx",
    )
