"""Finds the spelled-out norms whose squares the builder's FP16 flag may compute in FP16."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from rewriter.graph import operators
from rewriter.graph.arguments import exponent
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.pass_api.target import Target
from rewriter.targets.strong_types import has_strong_types

CODE = "fp16-overflow"
REASON = "a spelled-out norm squares its input, which overflows from 256 on if the builder runs it in FP16"
_MEANS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_TO_THE_ROOT = operators.RESHAPES | {"Add", "Cast", "Clip", "Div", "Expand", "Max", "Mul", "Reciprocal", "Relu", "Sub"}
_REACH = 8  # nodes between the mean of the squares and its root
_FIRST_OPSET, _FIRST_RELEASE = 17, operators.describe("LayerNormalization").first_release  # to have LayerNormalization
_IN_FP32 = "keep the norm's layers in FP32 (in trtexec: --precisionConstraints=obey and --layerPrecisions)"


def has_fp16_flag(target: Target) -> bool:
    """Whether the builder chooses each layer's precision. A strongly typed engine takes it from the file."""
    return target.precision != "tf32" and not has_strong_types(target)


def _source(scope: Scope, name: str) -> Node | None:
    while (node := scope.producer(name)) and node.op == "Cast":
        name = node.input(0)
    return node


def _way_to_a_root(scope: Scope, node: Node, reach: int = _REACH) -> list[Node]:
    for reader in scope.consumers(node.outputs[0]):
        if exponent(scope, reader) in (0.5, -0.5):
            return [reader]
        if reach and reader.op in _TO_THE_ROOT and (rest := _way_to_a_root(scope, reader, reach - 1)):
            return [reader, *rest]
    return []


def _cure(scope: Scope, target: Target, is_centered: bool) -> str:
    """Without a mean that is subtracted, it is no layer norm."""
    needs = []
    if scope.opset < _FIRST_OPSET:
        needs.append(f"export with opset {_FIRST_OPSET} or later")
    if target.tensorrt_version is not None and target.tensorrt_version < _FIRST_RELEASE:
        needs.append("build with TensorRT {}.{} or later".format(*_FIRST_RELEASE))
    if not is_centered:
        return _IN_FP32
    return f"{' and '.join(needs) or 'export it as LayerNormalization'}, or {_IN_FP32}"


def spelled_out_norms(scope: Scope, target: Target) -> Iterator[tuple[Node, str]]:
    """The node that squares, and the cure."""
    for mean in scope.nodes:
        square = _source(scope, mean.input(0)) if mean.op in _MEANS else None
        if square is None or exponent(scope, square) != 2 or scope.is_constant(square.outputs[0]):
            continue
        if scope.info(square.outputs[0]).dtype != TensorProto.BFLOAT16 and (way := _way_to_a_root(scope, mean)):
            is_centered = any(node and node.op == "Sub" for node in (_source(scope, square.input(0)), *way))
            yield square, _cure(scope, target, is_centered)
