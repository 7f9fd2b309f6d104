"""Keeps every pass from deciding what ONNX, ONNX Runtime and TensorRT disagree about."""

from __future__ import annotations

from collections.abc import Iterable

from rewriter.graph.change import Change
from rewriter.graph.disputes import Dispute, disputes, may_be_disputed
from rewriter.graph.draft import Refused
from rewriter.graph.node import Node, bodies_of
from rewriter.graph.view import View
from rewriter.graph.windows import Stated

CODE = "runtimes-disagree"


def _disputed(view: View, nodes: Iterable[Node]) -> dict[tuple[str, Stated, Dispute], Node]:
    return {
        (node.op, axis, dispute): node
        for node in filter(may_be_disputed, nodes)
        for axis, dispute in disputes(node, view.info(node.input(0)), view.info(node.input(1))).values()
    }


def require_agreement(change: Change) -> None:
    """Refuse a change that drops, alters or brings in a disputed window. It may copy one as it is."""
    before, after = _disputed(change.scope, change.removed), _disputed(change, change.added)
    for (op, axis, dispute), node in before.items():
        if (op, axis, dispute) not in after:
            raise Refused(CODE, f"runtimes disagree about {node!r}: {dispute.reason}")
    if any(map(bodies_of, change.removed)):  # the added nodes may have been in a subgraph
        return
    for op, axis, dispute in after:
        if (op, axis, dispute) not in before:
            raise Refused(CODE, f"runtimes would disagree about the new {op}: {dispute.reason}")
