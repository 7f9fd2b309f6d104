"""Runs a small model by ONNX's reference implementation, which has the operators that ONNX Runtime still lacks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from onnx import ModelProto

from rewriter.graph.feeds import Feed
from rewriter.graph.model import Model
from rewriter.graph.operators import schema

_FEW_NODES, _FEW_ELEMENTS = 16, 2**20  # it is far slower than ONNX Runtime
_LACKS = ("NOT_IMPLEMENTED", "No Op registered")  # in ONNX Runtime's errors


def can_stand_in(model: Model, error: str, is_opset_too_new: bool) -> bool:
    """Whether ONNX Runtime has refused a model only for what it lacks, and the model is standard and small."""
    nodes = [(scope, node) for scope in model.scopes() for node in scope.members]
    is_standard = all(schema(node.op, scope.opset) for scope, node in nodes)
    elements = sum(scope.sample_info(name).size or 0 for scope, node in nodes for name in node.outputs)
    is_lacking = is_opset_too_new or any(words in error for words in _LACKS)
    return is_standard and is_lacking and (len(nodes) <= _FEW_NODES or elements <= _FEW_ELEMENTS)


def inference(proto: ModelProto) -> Callable[[Feed], Mapping[str, Any]]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(proto)

    def run(feed: Feed) -> Mapping[str, Any]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))

    return run
