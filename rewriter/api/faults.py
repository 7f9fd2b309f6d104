"""Blames a crash on the model, if ONNX too finds the model invalid."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rewriter.errors import InputError, PassError, brief
from rewriter.graph.load import load
from rewriter.graph.node import Node
from rewriter.graph.shapes import objection
from rewriter.graph.tensors import Info


def _misses_axes(node: Node, inputs: Sequence[Info]) -> str:
    """ONNX's inference lets this pass."""
    order = node.attribute("perm") if node.op == "Transpose" else None
    return f"its 'perm' {order} does not fit its input" if order and inputs[0].rank not in (None, len(order)) else ""


def _first_objection(source: Any) -> str:
    for scope in load(source).scopes():
        for node in scope.nodes:
            inputs = [scope.info(name) for name in node.inputs]
            if reason := objection(node, inputs, scope.opset) or _misses_axes(node, inputs):
                return f"{node!r} is invalid: {reason}"
    return ""


@contextmanager
def blaming_invalid_nodes(source: Any) -> Iterator[None]:
    """Invalid types and shapes are not refused ahead of a run, since TensorRT takes some that ONNX does not."""
    try:
        yield
    except (PassError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        if not (reason := _first_objection(source)):
            raise
        where = f"{source}: " if isinstance(source, str | os.PathLike) else ""
        raise InputError(f"{where}{reason}. That is the likely cause of this failure: {brief(error)}") from error
