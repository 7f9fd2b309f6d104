"""Replaces an operator by the function that defines it."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType

from rewriter.pass_api import Example, Graph, Node
from rewriter.pass_api.internal import callee_of, message_of

from .base import Place, Repair, unsupported
from .splicing import Splicer, schema_body
from .terms import Term

_KEYS = """AffineGrid Attention Attention/extras Attention/unfused BlackmanWindow CausalConvWithState CenterCropPad
    GeGLU Gemm/axes GroupedMatMul HammingWindow HannWindow LinearAttention LogCumSumExp
    MeanVarianceNormalization NegativeLogLikelihoodLoss Pack RotaryEmbedding Shrink SoftmaxCrossEntropyLoss
    SpaceToDepth/mode SwiGLU Swish Unpack"""


def defined(at: Place) -> list[Term | None]:
    """The node as the ONNX standard, or the model itself, defines it."""
    call = message_of(at.edit.graph, at.node)
    body = callee_of(at.edit.graph, at.node) or schema_body(at.edit, call)
    if body is None:
        raise unsupported(f"this form of {at.node.op}")
    return Splicer(at.edit).call(body, call)


class ExpandFunctions(Repair):
    """The ONNX standard defines many operators by a function of plainer ones, among them Attention, RotaryEmbedding,
    AffineGrid, the windows and the losses. Where the target lacks such an operator, or that form of it, the function's
    nodes take its place. For TensorRT 8, so do those of the model's own functions.
    """

    summary = "Replace an operator that the target lacks by the function that defines it"
    how = "as the function that defines it"
    writers = MappingProxyType(dict.fromkeys([*_KEYS.split(), "function/local"], defined))
    example = Example(
        "float[1,8] x",
        before="y = Swish(x)",
        after="",
        opset=24,
        tensorrt_version="10.3",
    )

    def scans(self, graph: Graph) -> Iterator[Node]:
        yield from super().scans(graph)
        yield from (node for node in graph.nodes if "::" in node.op)
