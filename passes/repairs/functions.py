"""Replaces an operator by the function that defines it."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType

import numpy as np
from onnx import FunctionProto, TensorProto, numpy_helper

from rewriter.pass_api import Example, Graph, Node
from rewriter.pass_api.internal import callee_of, message_of

from .base import Place, Repair, unsupported
from .splicing import Splicer, nodes_in, schema_body
from .terms import Term

_KEYS = """Attention Attention/extras Attention/unfused BlackmanWindow CausalConvWithState CenterCropPad
    GeGLU Gemm/axes GroupedMatMul HammingWindow HammingWindow/coefficients HannWindow LinearAttention
    LogCumSumExp MeanVarianceNormalization NegativeLogLikelihoodLoss Pack RotaryEmbedding Shrink SoftmaxCrossEntropyLoss
    SpaceToDepth/mode SwiGLU Swish Unpack"""
_WORDS = (TensorProto.UINT32, TensorProto.UINT64)


def _sign_words(body: FunctionProto) -> None:
    """The definition gathers a few bytes in unsigned words, which TensorRT lacks. They fit INT64 as well."""
    for attribute in (attribute for outer in body.node for node in nodes_in(outer) for attribute in node.attribute):
        if attribute.name == "to" and attribute.i in _WORDS:
            attribute.i = TensorProto.INT64
        elif attribute.t.data_type in _WORDS:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.int64)))


def defined(at: Place) -> list[Term | None]:
    """The node as the ONNX standard, or the model itself, defines it."""
    call = message_of(at.edit.graph, at.node)
    body = callee_of(at.edit.graph, at.node) or schema_body(at.edit, call)
    if body is None:
        raise unsupported(f"this form of {at.node.op}")
    if at.node.op in ("Pack", "Unpack"):
        _sign_words(body)
    return Splicer(at.edit).call(body, call)


class ExpandFunctions(Repair):
    """The ONNX standard defines many operators by a function of plainer ones, among them Attention, RotaryEmbedding,
    Swish, the windows and the losses. Where the target lacks such an operator, or that form of it, the function's
    nodes take its place. For TensorRT 8, so do those of the model's own functions.
    """

    summary = "Replace an operator that the target lacks by the function that defines it"
    how = "as the function that defines it"
    writers = MappingProxyType(dict.fromkeys([*_KEYS.split(), "function/local"], defined))
    example = Example(
        "float[1,8] x",
        before="y = Swish(x)",
        after="a = Mul(1.0, x); b = Sigmoid(a); y = Mul(x, b)",
        opset=24,
        tensorrt_version="10.3",
    )

    def scans(self, graph: Graph) -> Iterator[Node]:
        yield from super().scans(graph)
        yield from (node for node in graph.nodes if "::" in node.op)
