"""Finds the spelled-out norms whose squares the builder's FP16 flag may compute in FP16."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from rewriter.graph import operators
from rewriter.graph.arguments import exponent
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.pass_api.target import Target
from rewriter.support.table import first_release, shown

CODE = "fp16-overflow"
REASON = "a spelled-out norm squares its input, which overflows from 256 on if the builder runs it in FP16"
_MEANS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_TO_THE_ROOT = operators.RESHAPES | {"Add", "Cast", "Clip", "Div", "Expand", "Max", "Mul", "Reciprocal", "Relu", "Sub"}
_REACH = 8  # nodes between the mean of the squares and its root
_FIRST_OPSET, _FIRST_RELEASE = 17, first_release("LayerNormalization")  # to have LayerNormalization
_IN_FP32 = "keep the norm's layers in FP32 (in trtexec: --precisionConstraints=obey and --layerPrecisions)"


def _source(scope: Scope, name: str) -> Node | None:
    while (node := scope.producer(name)) and node.op == "Cast":
        name = node.input(0)
    return node


def _is_scaled_down(scope: Scope, name: str) -> bool:
    """Whether a tensor was divided by the greater of a floor and its own largest magnitude."""
    division = _source(scope, name)
    floor = _source(scope, division.input(1)) if division and division.op == "Div" else None
    if division is None or floor is None or floor.op != "Max":
        return False
    node = _source(scope, floor.input(0))
    while node and node.op in operators.MAXIMA | operators.MOVES:
        node = _source(scope, node.input(0))
    return node is not None and node.op == "Abs" and node.input(0) == division.input(0)


def _way_to_a_root(scope: Scope, node: Node, reach: int = _REACH) -> list[Node]:
    for reader in scope.consumers(node.outputs[0]):
        if exponent(scope, reader) in (0.5, -0.5):
            return [reader]
        if reach and reader.op in _TO_THE_ROOT and (rest := _way_to_a_root(scope, reader, reach - 1)):
            return [reader, *rest]
    return []


def _cure(scope: Scope, target: Target, is_centered: bool) -> str:
    """Without a mean that is subtracted, it is no layer norm."""
    cure = "export it as LayerNormalization"
    if target.tensorrt_version is not None and target.tensorrt_version < _FIRST_RELEASE:
        cure = f"build with TensorRT {shown(_FIRST_RELEASE)} or later"
    elif target.tensorrt_version is None and scope.opset < _FIRST_OPSET:
        cure = f"export with opset {_FIRST_OPSET} or later, or give --tensorrt-version so that it is raised"
    return f"{cure}, or {_IN_FP32}" if is_centered else _IN_FP32


def spelled_out_norms(scope: Scope, target: Target) -> Iterator[tuple[Node, str]]:
    """The node that squares, and the cure."""
    for mean in scope.nodes:
        square = _source(scope, mean.input(0)) if mean.op in _MEANS else None
        if square is None or exponent(scope, square) != 2 or scope.is_constant(square.outputs[0]):
            continue
        if _is_scaled_down(scope, square.input(0)):
            continue
        if scope.info(square.outputs[0]).dtype != TensorProto.BFLOAT16 and (way := _way_to_a_root(scope, mean)):
            is_centered = any(node and node.op == "Sub" for node in (_source(scope, square.input(0)), *way))
            yield square, _cure(scope, target, is_centered)
