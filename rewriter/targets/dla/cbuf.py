"""The convolution buffer: one group of kernels and the input rows under them must fit in it together."""

from __future__ import annotations

import math
from collections.abc import Mapping

from rewriter.graph.geometry import Convolution
from rewriter.graph.tensors import Shape
from rewriter.text import counted

_KERNEL_GROUP_BYTES = 32  # 16 kernels in FP16 or 32 in INT8
_ATOM_BYTES = 32
_ENTRY_BYTES = 128


def banks(conv: Convolution, shape: Shape | None, limits: Mapping[str, int]) -> tuple[int, int]:
    """The banks for weights and for data. A 1D convolution has its length on H; the channels of all groups count."""
    width = shape[3] if shape is not None and len(shape) == 4 else 1
    atoms = math.ceil(conv.inputs * limits["cbuf_element_bytes"] / _ATOM_BYTES)
    entries = math.ceil(atoms * _ATOM_BYTES * width / _ENTRY_BYTES) * conv.axes[0].span
    size = limits["cbuf_bank_bytes"]
    return math.ceil(_KERNEL_GROUP_BYTES * conv.inputs * conv.taps / size), math.ceil(entries * _ENTRY_BYTES / size)


def excess(conv: Convolution, shape: Shape | None, limits: Mapping[str, int]) -> str:
    """The sum that does not fit; empty if it fits."""
    weights, data = banks(conv, shape, limits)
    if weights + data <= limits["cbuf_banks"]:
        return ""
    return f"CBUF: {counted(weights, 'weight bank')} + {counted(data, 'data bank')} > {limits['cbuf_banks']}"
