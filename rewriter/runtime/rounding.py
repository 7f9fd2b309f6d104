"""True half precision: each tensor is rounded after the node that makes it, and sums inside a node stay in FP32."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import NodeProto, TensorProto

from rewriter.graph import operators
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.precisions import HALVES
from rewriter.runtime.steps import Steps

Rounding = Callable[[Scope, str], int]  # the type to round a tensor to; 0 leaves it
# These hold their constants in the type of their data. A Resize's scales, for one, stay in FP32.
_WITH_WEIGHTS = operators.WEIGHTED | operators.BROADCASTING | operators.SHAPE_PRESERVING | operators.TRAILING_NORMS


def as_typed(graph: Scope, name: str) -> int:
    """As a strongly typed engine runs the model."""
    return dtype if (dtype := graph.info(name).dtype) in HALVES else 0


def all_in_half(graph: Scope, name: str) -> int:
    """As the builder's FP16 flag lets an engine run it."""
    dtype = graph.info(name).dtype
    if dtype == TensorProto.BFLOAT16:
        return dtype
    return TensorProto.FLOAT16 if dtype in (TensorProto.FLOAT, TensorProto.FLOAT16) else 0


def rounded(graph: Scope, node: Node, standing: Sequence[NodeProto], rounding: Rounding) -> list[NodeProto]:
    """The nodes that stand for `node` in an FP32 copy, between others that round its weights and its results."""
    if all(graph.is_constant(name) for name in node.outputs):
        return list(standing)
    before, after, names = Steps(f"{node.outputs[0]}:weights"), list[NodeProto](), {}
    for name in node.inputs if node.op in _WITH_WEIGHTS else ():
        if graph.is_constant(name) and (dtype := rounding(graph, name)) and dtype != graph.info(name).dtype:
            names[name] = before.cast(before.cast(name, dtype))
    for name in node.outputs:
        if name and (dtype := rounding(graph, name)):
            steps = Steps(f"{name}:rounding")
            names[name] = steps.stem
            steps.cast(steps.cast(steps.stem, dtype))
            after += steps.giving(name)
    for made in standing:
        made.input[:] = [names.get(name, name) for name in made.input]
        made.output[:] = [names.get(name, name) for name in made.output]
    return [*before.nodes, *standing, *after]
