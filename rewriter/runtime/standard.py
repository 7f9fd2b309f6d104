"""Runs a small model by ONNX's reference implementation, which has the operators that ONNX Runtime still lacks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from onnx import ModelProto, TensorProto

from rewriter.graph.feeds import Feed
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.operators import RECURRENT, schema
from rewriter.graph.tensors import FLOATS

_FEW_NODES, _FEW_ELEMENTS = 16, 2**20  # it is far slower than ONNX Runtime
_SUSPECTS = RECURRENT | {"Attention", "ConvInteger", "HammingWindow", "MaxUnpool", "Mod", "Pad"}
_SUSPECTS |= {"ScatterElements", "ScatterND"}
_LACKS = ("NOT_IMPLEMENTED", "No Op registered")  # in ONNX Runtime's errors


def _is_misread(scope: Scope, node: Node) -> bool:
    """The forms that ONNX Runtime refuses as it runs, or that it takes for those of an older opset."""
    data, second = scope.info(node.input(0)), scope.info(node.input(1))
    if node.op == "Attention":
        mask = scope.info(node.input(3)).shape or (0,)
        is_short = bool(node.input(6)) and mask[-1] != (second.shape or (0, 0))[-2] != 0 and bool(node.input(3))
        return is_short or any(node.outputs[3:])
    return bool(
        (node.op in ("ScatterElements", "ScatterND") and node.attribute("reduction") == "mean")
        or (node.op in RECURRENT and node.attribute("layout"))
        or (node.op == "Mod" and data.dtype in FLOATS and not node.attribute("fmod"))
        or (node.op == "HammingWindow" and scope.opset >= 29)
        or (node.op == "MaxUnpool" and (data.rank or 0) > 5)
        or (node.op == "ConvInteger" and (scope.info(node.input(3)).size or 0) > 1)
        or (node.op == "Pad" and scope.info(node.input(3)).dtype == TensorProto.INT32)
    )


def require_readable(model: Model) -> None:
    """Raises NotImplementedError for a node that ONNX Runtime would not compute as the standard does."""
    for scope in model.scopes():
        for node in scope.members:
            if node.op in _SUSPECTS and _is_misread(scope, node):
                raise NotImplementedError(f"{_LACKS[0]}: this form of {node!r}")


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
