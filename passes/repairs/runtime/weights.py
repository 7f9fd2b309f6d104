"""ONNX Runtime's layers whose weights are packed into a few bits each."""

from __future__ import annotations

import numpy as np

from rewriter.pass_api.internal import Array

from ..base import Place, Results, Writer, unsupported


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, with the lowest bits of a byte first."""
    shifted = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(shifted & (2**bits - 1)).reshape(*packed.shape[:-1], -1)


def _matmul(at: Place) -> Results:
    rows, depth, bits = at.attribute("N"), at.attribute("K"), at.attribute("bits", 4)
    if 8 % bits or at.attribute("weight_prepacked"):
        raise unsupported("this packing of its weights")
    integers = _unpacked(at.value(1, "weights").reshape(rows, -1), bits)[:, :depth]
    scales = at.value(2, "scale").reshape(rows, -1).astype(np.float32)
    zeros = at.value(3, "zero point").reshape(rows, -1) if at.optional(3) else np.full_like(scales, 2 ** (bits - 1))
    zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    blocks = at.value(4, "groups")[:depth] if at.optional(4) else np.arange(depth) // at.attribute("block_size")
    result = at[0] @ ((integers - zeros.astype(np.float32)[:, blocks]) * scales[:, blocks]).T
    return result + at[5] if at.optional(5) else result


def _lookup(at: Place) -> Results:
    table, scales, bits = at.value(0, "table"), at.value(2, "scale"), at.attribute("bits", 4)
    is_packed, axis = table.dtype == np.uint8, at.attribute("quantize_axis", 1)
    zeros = at.value(3, "zero point") if at.optional(3) else np.full(scales.shape, 2 ** (bits - 1) * is_packed)
    table, zeros = (_unpacked(each, bits) if each.dtype == np.uint8 else each for each in (table, zeros))
    blocks = np.arange(table.shape[axis]) // at.attribute("block_size", 128)
    centered = table.astype(np.float32) - zeros.astype(np.float32).take(blocks, axis)
    return at[2].like(centered * scales.take(blocks, axis)).take(at[1], at.attribute("gather_axis", 0))


WRITERS: dict[str, Writer] = {"GatherBlockQuantized": _lookup, "MatMulNBits": _matmul}
