"""Long sums in a higher precision. ONNX Runtime adds them up in FP32, and can be further off than any rewrite."""

from __future__ import annotations

import math

from onnx import TensorProto

from rewriter.graph import arguments
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.tensors import FLOATS
from rewriter.runtime.steps import Steps

_LONG_WINDOW = 256  # elements
_LONG_REDUCTION = 1024
_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_EXACT_INTEGERS = 2**23  # FP32 adds integers without rounding up to twice this


def _is_long(graph: Scope, node: Node) -> bool:
    """Whether each result may sum many elements."""
    source, result = graph.info(node.inputs[0]), graph.info(node.outputs[0])
    if source.shape is None or result.shape is None:
        return True
    summed = list(source.shape)
    for size in result.shape:
        if size in summed:
            summed.remove(size)
    sizes = [size for size in summed if isinstance(size, int)]
    return len(sizes) < len(summed) or math.prod(sizes) > _LONG_REDUCTION


def _pooled_in_parts(steps: Steps, node: Node, data: str, window: int) -> str:
    """There is no FP64 pool. Values on a coarse enough grid add up exactly, so pool those, and then what is left."""
    rest, parts = data, []
    for _ in range(2):
        spacing = steps.op("Mul", steps.peak(rest), steps.constant(window / _EXACT_INTEGERS))
        bounded = steps.op("Min", steps.op("Max", spacing, steps.constant(1e-30)), steps.constant(1e30))
        exponent = steps.op("Ceil", steps.op("Div", steps.op("Log", bounded), steps.constant(math.log(2))))
        grid = steps.op("Pow", steps.constant(2), exponent)
        nearest = steps.op("Floor", steps.op("Add", steps.op("Div", rest, grid), steps.constant(0.5)))
        coarse = steps.op("Mul", nearest, grid)
        parts.append(steps.copy(node, coarse))
        rest = steps.op("Sub", rest, coarse)
    return steps.op("Add", parts[0], steps.op("Add", parts[1], steps.copy(node, rest)))


def summed_precisely(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """Adds the node to `steps`, reading `data`, if it is a long sum."""
    if node.op not in ("AveragePool", "GlobalAveragePool", *_REDUCTIONS):
        return None
    source = graph.info(node.inputs[0])
    if source.dtype not in FLOATS - {TensorProto.DOUBLE}:
        return None
    if node.op == "AveragePool":
        window = math.prod(node.attribute("kernel_shape", []))
        if window <= _LONG_WINDOW:
            return None
        return steps.cast(_pooled_in_parts(steps, node, steps.cast(data), window), source.dtype)
    if not _is_long(graph, node):
        return None
    if node.op in _REDUCTIONS:
        return steps.cast(steps.copy(node, steps.cast(data, TensorProto.DOUBLE)), source.dtype)
    if source.rank is None or source.rank < 3:
        return None
    wide, axes = steps.cast(data, TensorProto.DOUBLE), list(range(2, source.rank))
    if arguments.place("ReduceMean", graph.opset, "axes") is None:
        return steps.cast(steps.op("ReduceMean", wide, axes=axes), source.dtype)
    return steps.cast(steps.op("ReduceMean", wide, steps.constant(axes, "int64")), source.dtype)


def transformed_precisely(graph: Scope, node: Node, steps: Steps, data: str) -> str | None:
    """Adds a Fourier transform to `steps`. In FP32, one whose length is no power of 2 keeps only four digits."""
    dtype = graph.info(node.input(0)).dtype
    if node.op not in ("DFT", "STFT") or dtype not in FLOATS - {TensorProto.DOUBLE}:
        return None
    window = steps.cast(node.inputs[2], TensorProto.DOUBLE) if node.op == "STFT" and node.input(2) else ""
    result = steps.copy(node, steps.cast(data, TensorProto.DOUBLE))
    if window:
        steps.nodes[-1].input[2] = window
    return steps.cast(result, dtype)
