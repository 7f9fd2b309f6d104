"""Computes one node on arrays: constant subgraphs, and shape arithmetic on symbolic values."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from rewriter.graph import operators
from rewriter.graph.arguments import clamped
from rewriter.graph.dims import Dim, quotient
from rewriter.graph.node import Node, bodies_of, proto_of
from rewriter.graph.tensors import Array, numpy_type

_Values = Sequence[Any]
# Quantizers stay in the graph: TensorRT reads the precision from them.
_NEVER = operators.RANDOM | operators.QUANTIZERS | operators.CONVOLUTIONS | {"Dropout", "If", "Loop", "Scan"}


def foldable(node: Node) -> bool:
    return node.op not in _NEVER and "::" not in node.op and not bodies_of(node)


def argument(node: Node, values: _Values, index: int, name: str) -> list[Any] | None:
    """A list that older opsets hold in an attribute and newer ones in an input."""
    if node.input(index):
        return list(values[index].reshape(-1).tolist())
    found: list[Any] | None = node.attribute(name)
    return found


def slices(node: Node, values: _Values) -> list[tuple[int, Any, Any, int]]:
    """The axis, start, end and step of each cut of a Slice."""
    starts, ends = argument(node, values, 1, "starts") or [], argument(node, values, 2, "ends") or []
    axes = argument(node, values, 3, "axes") or range(len(starts))
    steps = argument(node, values, 4, "steps") or [1] * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(node: Node, values: _Values) -> Any:
    index = [slice(None)] * values[0].ndim
    for axis, start, end, step in slices(node, values):
        index[axis] = clamped(start, end, step, values[0].shape[axis])
    return values[0][tuple(index)]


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


def _reshape(node: Node, values: _Values) -> Any:
    copies = not node.attribute("allowzero")
    return values[0].reshape([values[0].shape[i] if d == 0 and copies else d for i, d in enumerate(values[1].tolist())])


def _squeeze(node: Node, values: _Values) -> Any:
    axes = argument(node, values, 1, "axes")
    return np.squeeze(values[0], tuple(axes) if axes else None)


def _fill(node: Node, values: _Values) -> Any:
    from onnx import numpy_helper

    value = node.attribute("value")
    return np.full(values[0].tolist(), 0 if value is None else numpy_helper.to_array(value).reshape(()))


def _norm(node: Node, values: _Values) -> Any:
    axes = argument(node, values, 1, "axes")
    over = tuple(axes or ()) if axes or node.attribute("noop_with_empty_axes") else None
    squares = np.square(values[0].astype(np.float64))
    return np.sqrt(squares.sum(over, keepdims=bool(node.attribute("keepdims", 1))))


# These also work on object arrays of symbolic dimensions.
_SYMBOLIC: dict[str, Callable[[Node, _Values], Any]] = {
    "Identity": lambda n, v: v[0],
    "Cast": lambda n, v: v[0],
    "Add": lambda n, v: v[0] + v[1],
    "Sub": lambda n, v: v[0] - v[1],
    "Mul": lambda n, v: v[0] * v[1],
    "Neg": lambda n, v: -v[0],
    "Div": _divide,
    "Concat": lambda n, v: np.concatenate(v, n.attribute("axis")),
    "Gather": lambda n, v: np.take(v[0], v[1], n.attribute("axis", 0)),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": lambda n, v: np.transpose(v[0], n.attribute("perm")),
    "Unsqueeze": lambda n, v: np.expand_dims(v[0], tuple(argument(n, v, 1, "axes") or ())),
}
# Common enough to be worth not importing ONNX's reference implementation for.
_NUMERIC = _SYMBOLIC | {
    "ConstantOfShape": _fill,
    "Equal": lambda n, v: v[0] == v[1],
    "Exp": lambda n, v: np.exp(v[0]),
    "Not": lambda n, v: ~v[0],
    "Range": lambda n, v: np.arange(*(each.item() for each in v)),
    "ReduceL2": _norm,
    "Sqrt": lambda n, v: np.sqrt(v[0]),
    "Where": lambda n, v: np.where(v[0], v[1], v[2]),
}


def _reference(node: Node, values: _Values, opset: int) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    proto = NodeProto()
    proto.CopyFrom(proto_of(node))
    proto.domain = ""
    feed = {name: value for name, value in zip(node.inputs, values, strict=True) if name}
    return list(ReferenceEvaluator(proto, opsets={"": opset}).run(None, feed))


def evaluate(node: Node, values: _Values, dtypes: Sequence[int], opset: int) -> list[Array] | None:
    """The node's outputs, or None where they cannot be computed."""
    symbolic = any(v is not None and v.dtype == object for v in values)
    rule = (_SYMBOLIC if symbolic else _NUMERIC).get(node.op)
    if not foldable(node) or (symbolic and rule is None):
        return None
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = [rule(node, values)] if rule else _reference(node, values, opset)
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
