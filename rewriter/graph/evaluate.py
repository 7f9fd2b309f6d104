"""Computes one node on arrays: constant subgraphs, and shape arithmetic on symbolic values."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from rewriter.graph import arguments, operators
from rewriter.graph.arguments import Given
from rewriter.graph.dims import Dim, is_never_negative, quotient
from rewriter.graph.node import Node, bodies_of, proto_of
from rewriter.graph.tensors import Array, Info, numpy_type

_Values = Sequence[Any]
# Quantizers stay in the graph: TensorRT reads the precision from them.
_NEVER = operators.RANDOM | operators.QUANTIZERS | operators.CONVOLUTIONS | {"Dropout", "If", "Loop", "Scan"}


def foldable(node: Node) -> bool:
    return node.op not in _NEVER and "::" not in node.op and not bodies_of(node)


def _slice(view: Given, node: Node, data: Array) -> Any:
    kept = arguments.required(arguments.cuts(view, node))
    return data[tuple(kept.get(axis, slice(None)) for axis in range(data.ndim))]


def _squeeze(view: Given, node: Node, data: Array) -> Any:
    return np.squeeze(data, tuple(arguments.listed(view, node, "axes") or ()) or None)


def _unsqueeze(view: Given, node: Node, data: Array) -> Any:
    return np.expand_dims(data, arguments.required(arguments.axes(view, node)))


def _divide(node: Node, values: _Values) -> Any:
    def one(a: Dim, b: Dim) -> Dim:
        if isinstance(a, int) and isinstance(b, int):
            magnitude = abs(a) // abs(b)
            return magnitude if (a < 0) == (b < 0) else -magnitude
        exact = quotient(a, b)
        if exact is not None:
            return exact
        if not isinstance(a, int) and isinstance(b, int) and b > 0 and all(n > 0 for _, n in a.terms):
            return a // b
        raise ValueError("ONNX rounds toward zero, and the sign is unknown")

    if all(v.dtype.kind in "iuO" for v in values):
        return np.frompyfunc(one, 2, 1)(values[0].astype(object), values[1].astype(object))
    return values[0] / values[1]


def _equal(node: Node, values: _Values) -> Any:
    """PyTorch's `expand` compares each size with -1."""

    def one(a: Dim, b: Dim) -> bool:
        gap = a - b
        if isinstance(gap, int):
            return gap == 0
        if is_never_negative(gap - 1) or is_never_negative(-gap - 1):
            return False
        raise ValueError("it depends on the sizes")

    return np.frompyfunc(one, 2, 1)(values[0].astype(object), values[1].astype(object))


def _reshape(node: Node, values: _Values) -> Any:
    copies = not node.attribute("allowzero")
    return values[0].reshape([values[0].shape[i] if d == 0 and copies else d for i, d in enumerate(values[1].tolist())])


def _norm(view: Given, node: Node, data: Array) -> Any:
    along, squares = arguments.required(arguments.axes(view, node)), np.square(data.astype(np.float64))
    return np.sqrt(squares.sum(tuple(along), keepdims=bool(node.attribute("keepdims", 1))))


# These also work on object arrays of symbolic dimensions.
_WITH_ARGUMENTS = {"ReduceL2": _norm, "Slice": _slice, "Squeeze": _squeeze, "Unsqueeze": _unsqueeze}
_SYMBOLIC: dict[str, Callable[[Node, _Values], Any]] = {
    "Identity": lambda n, v: v[0],
    "Cast": lambda n, v: v[0],
    "Add": lambda n, v: v[0] + v[1],
    "Sub": lambda n, v: v[0] - v[1],
    "Mul": lambda n, v: v[0] * v[1],
    "Neg": lambda n, v: -v[0],
    "Div": _divide,
    "Equal": _equal,
    "Where": lambda n, v: np.where(v[0], v[1], v[2]),
    "Concat": lambda n, v: np.concatenate(v, n.attribute("axis")),
    "Gather": lambda n, v: np.take(v[0], v[1], n.attribute("axis", 0)),
    "Reshape": _reshape,
    "Transpose": lambda n, v: np.transpose(v[0], n.attribute("perm")),
}
# Common enough to be worth not importing ONNX's reference implementation for.
_NUMERIC = _SYMBOLIC | {
    "ConstantOfShape": lambda n, v: np.full(v[0].tolist(), arguments.fill(n).reshape(())),
    "Equal": lambda n, v: v[0] == v[1],
    "Not": lambda n, v: ~v[0],
    "Range": lambda n, v: np.arange(*(each.item() for each in v)),
}


def _reference(node: Node, values: _Values, opset: int) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    proto = NodeProto()
    proto.CopyFrom(proto_of(node))
    proto.domain = ""
    feed = {name: value for name, value in zip(node.inputs, values, strict=True) if name}
    return list(ReferenceEvaluator(proto, opsets={"": opset}).run(None, feed))


def _results(node: Node, values: _Values, opset: int) -> list[Any]:
    if node.op in _WITH_ARGUMENTS:
        inputs = [Info() if value is None else Info(0, value.shape, value) for value in values]
        return [_WITH_ARGUMENTS[node.op](Given.to(node, inputs, opset), node, values[0])]
    if any(value is not None and value.dtype == object for value in values):
        return [_SYMBOLIC[node.op](node, values)]
    if node.op in _NUMERIC:
        return [_NUMERIC[node.op](node, values)]
    if (operator := operators.describe(node.op)).function and node.op in operators.UNARY:
        return [operator.function(*values)]
    return _reference(node, values, opset)


def evaluate(node: Node, values: _Values, dtypes: Sequence[int], opset: int) -> list[Array] | None:
    """The node's outputs, or None where they cannot be computed."""
    if not foldable(node):
        return None
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = _results(node, values, opset)
            return [_typed(np.asarray(r), numpy_type(dtype)) for r, dtype in zip(results, dtypes, strict=True)]
    except MemoryError:
        raise
    except Exception:  # NumPy and the reference implementation raise all kinds on what they do not support
        return None


def _typed(result: Array, dtype: np.dtype[Any]) -> Array:
    if result.dtype == object and not all(isinstance(d, int) for d in result.flat):
        if dtype not in (np.int32, np.int64):
            raise ValueError("only integers can be symbolic")
        return result
    return result.astype(dtype, copy=False)
