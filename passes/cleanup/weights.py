"""Tells the constants that training may change from those of the architecture."""

from __future__ import annotations

from onnx import TensorProto

from rewriter.pass_api import Graph

_STRUCTURAL = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)


def is_learned(graph: Graph, name: str) -> bool:
    """Whether a tensor may be a weight. No file says so, so that is any constant but sizes, indices and masks."""
    return graph.is_constant(name) and graph.info(name).dtype not in _STRUCTURAL
