"""Inference that recalls its recent answers.

A model repeats its layers, and the alternatives of a site write nearly the same nodes, so most questions recur.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from rewriter.graph.dims import symbol
from rewriter.graph.node import Node, bodies_of, signature_of
from rewriter.graph.shapes import infer
from rewriter.graph.tensors import Info, key_of

_MOST_ANSWERS = 4096
# Each with the names of the outputs, if it has symbols that are called after them.
_answers: dict[Hashable, tuple[list[Info], tuple[str, ...] | None]] = {}


def _has_own_symbols(node: Node, outputs: Sequence[Info]) -> bool:
    for info in outputs:
        for axis, size in enumerate(info.shape or ()):
            if not isinstance(size, int) and any(size == symbol(f"{name}[{axis}]") for name in node.outputs):
                return True
    return False


def inferred(node: Node, inputs: Sequence[Info], opset: int, sampling: bool = False) -> list[Info]:
    """The same as `infer`. Do not modify the result."""
    if node.op == "Constant" or "::" in node.op or bodies_of(node):  # their attributes may be large
        return infer(node, inputs, opset, sampling)
    ports = node.inputs + node.outputs
    given = tuple(map(bool, ports)) if "" in ports else len(ports)
    key = signature_of(node), given, opset, sampling, *map(key_of, inputs)
    outputs, names = _answers.get(key) or ([], ())
    if names is not None and names != node.outputs:
        outputs = infer(node, inputs, opset, sampling)
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        _answers[key] = outputs, node.outputs if _has_own_symbols(node, outputs) else None
    return outputs
