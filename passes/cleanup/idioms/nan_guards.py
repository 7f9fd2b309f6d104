"""Drops the IsNaN and Where behind attention's Softmax, where no row can be wholly masked."""

from __future__ import annotations

import functools

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import (
    Context,
    Edit,
    Example,
    Graph,
    Match,
    Node,
    OneOf,
    Op,
    Refused,
    Rule,
    Traits,
    arguments,
    operators,
)
from rewriter.pass_api.internal import Array, matches_at

from ...common.norms.trace import FLOATS

_MASKING = 2.0**15  # half of FP16's range; with a score added, a number beyond it may be infinite there
_DEEPEST = 24  # nodes between the scores, or a mask, and the Softmax
_OPEN = np.array(True)
_FIRST_COLUMN = np.array([True, False])  # stands for a row of any length
_SOFTMAX = Op("Softmax", "scores", name="softmax", shared=True)
_WEIGHTS = OneOf(
    Op("Softmax", "scores", name="weights", shared=True), Op("Cast", _SOFTMAX, name="weights", shared=True)
)


def _is_lower_triangle(graph: Graph, node: Node) -> bool:
    return not node.attribute("upper", 1) and arguments.listed(graph, node, "k") in ([], [0])


_CAUSAL = Op("Equal", Op("Trilu", Op("Expand", 1, shared=True), shared=True, when=_is_lower_triangle), 0)


class DropNanGuards(Rule):
    """PyTorch replaces the NaN that a Softmax gives for a row that is masked throughout. Most masks leave no such row.

    The guard goes if nothing is masked, if a constant or causal mask leaves some of each row, or if the mask's values
    are moderate, such as -10,000.

    Refusals:
        row-can-be-masked: The mask is fed as floats. Or it holds -Inf, or a number such as -1e9 that FP16 makes -Inf,
            and may cover a whole row.
    """

    summary = "Drop the IsNaN and Where behind a Softmax that gives no NaN"
    traits = Traits(tidies=True)
    example = Example(
        "float[n,8,16] q, float[n,16,8] k",
        "s = MatMul(q, k); w = Softmax(s); i = IsNaN(w); g = Where(i, 0.0, w); y = MatMul(g, q)",
        "a = MatMul(q, k); b = Softmax(a); y = MatMul(b, q)",
    )
    pattern = Op("Where", Op("IsNaN", _WEIGHTS), "fill", "weights")

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        softmax = match.node("softmax" if "softmax" in match else "weights")
        axes, rank, fill = arguments.axes(graph, softmax), graph.info(match["scores"]).rank, graph.info(match["fill"])
        if not axes or not rank or fill.size != 1 or (fill.rank or 0) > rank:
            return False
        if graph.can_be_nan(match["scores"]):
            raise Refused("not-finite", "the scores may hold a NaN")
        is_open = _Masks(graph, axes == [rank - 1]).open_elements(match["scores"], _DEEPEST)
        if is_open is None or not is_open.reshape((1,) * (rank - is_open.ndim) + is_open.shape).any(tuple(axes)).all():
            raise Refused("row-can-be-masked", "a mask may cover a whole row, for which the Softmax gives NaN")
        return True

    def rewrite(self, edit: Edit, match: Match) -> str:
        return match["weights"]


class _Masks:
    """Works back from the input of a Softmax to the products that give the scores."""

    def __init__(self, graph: Graph, is_along_rows: bool) -> None:
        self._graph, self._is_along_rows = graph, is_along_rows
        self.open_elements = functools.cache(self._open_elements)

    def _open_elements(self, name: str, depth: int) -> Array | None:
        """Where a tensor is sure to be moderate; elsewhere it is at worst -Inf. None if nothing is sure."""
        graph, node = self._graph, self._graph.producer(name)
        if graph.info(name).dtype not in (*FLOATS, TensorProto.DOUBLE, TensorProto.UNDEFINED):
            return _OPEN
        if max(map(abs, graph.bounds(name))) < _MASKING:
            return _OPEN
        if (value := graph.constant(name)) is not None:
            wide = value.astype(np.float64)
            return np.asarray(wide > -_MASKING) if (wide < _MASKING).all() else None
        if node is None or not depth:
            return None
        operands = node.inputs[2:] if node.op in operators.WEIGHTED else node.inputs
        parts = [self.open_elements(each, depth - 1) for each in operands if each]
        known = [part for part in parts if part is not None]
        return self._combined(node, known) if len(known) == len(parts) else None

    def _combined(self, node: Node, parts: list[Array]) -> Array | None:
        is_scaled = node.op in ("Mul", "Div") and self._is_positive(node.inputs[1])
        if all(part.all() for part in parts):
            is_tame = operators.describe(node.op).keeps_finite or node.op in ("Concat", "Einsum", "Where")
            is_padded = node.op == "Pad" and abs(node.attribute("value", 0)) < _MASKING
            return _OPEN if is_tame or is_padded or is_scaled else None
        if node.op in ("Cast", "Identity", "Expand") or (is_scaled and parts[1].all()):
            return parts[0]
        if node.op == "Add":
            return _chosen(parts[0], parts[1], ~_OPEN)
        if node.op != "Where":
            return None
        if (condition := self._graph.constant(node.inputs[0])) is not None:
            return _chosen(condition, parts[1], parts[2])
        if self._is_causal(node.inputs[0]) and parts[2].all():
            return _FIRST_COLUMN
        return _chosen(parts[1], parts[2], ~_OPEN)

    def _is_positive(self, name: str) -> bool:
        value = self._graph.constant(name)
        return value is not None and bool((value > 0).all())

    def _is_causal(self, name: str) -> bool:
        return self._is_along_rows and any(matches_at(self._graph, _CAUSAL, name))


def _chosen(condition: Array, first: Array, second: Array) -> Array | None:
    try:
        return np.where(condition, first, second)
    except ValueError:  # a causal mask of any length meets a constant one
        return None
