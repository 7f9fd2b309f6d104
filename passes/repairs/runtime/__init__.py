"""Writes ONNX Runtime's own operators with standard ones."""

from __future__ import annotations

from types import MappingProxyType

from rewriter.pass_api import Example

from ..base import Repair
from . import attention, fusions, weights


class UnfuseRuntimeOperators(Repair):
    """ONNX Runtime saves its own operators, of the domain `com.microsoft`, in the files that it optimizes. These are
    written with standard ones: fused convolutions and products, the Gelus, the norms with a skip or an embedding,
    Attention, MultiHeadAttention and RotaryEmbedding, and the twins of standard operators. Weights of 2 to 8 bits, as
    in MatMulNBits, become floats.
    """

    summary = "Write ONNX Runtime's fused operators with standard ones"
    how = "of ONNX Runtime as standard operators"
    writers = MappingProxyType(
        {f"com.microsoft::{op}": write for each in (attention, fusions, weights) for op, write in each.WRITERS.items()}
    )
    example = Example(
        "float[1,8,16,16] x => float[1,8,14,14] y",
        before='y = com.microsoft.FusedConv<activation="Relu">(x, float[8,8,3,3])',
        after="a = Conv(x, float[8,8,3,3]); y = Relu(a)",
    )
