"""What a target does not take of a node: the rows of the table that it falls under."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from rewriter.graph.change import Side, scope_behind
from rewriter.graph.disputes import dispute
from rewriter.graph.node import Node, form_of
from rewriter.graph.operators import schema
from rewriter.support.forms import Hit, Hits, of_arguments
from rewriter.support.table import Builder, rows
from rewriter.support.types import of_types, of_values

_RUNTIME_DOMAINS = ("com.microsoft", "com.microsoft.nchwc")


@dataclass(frozen=True)
class Blocker:
    """`key` is its row's. `severity` is "error", or "note" if it depends on something unknown."""

    key: str
    kind: str
    severity: str
    reason: str
    fix: str
    source: str


def _custom(side: Side, node: Node) -> Hits:
    form = form_of(node)
    if form.domain in _RUNTIME_DOMAINS:
        yield Hit("onnxruntime/operator", f"{node.op} is an operator of ONNX Runtime's own, which TensorRT lacks")
        return
    is_tensorrts_own = form.op_type.startswith("TRT_") or form.op_type.endswith("_TRT")
    if not is_tensorrts_own and form.domain not in scope_behind(side).model.imports:
        yield Hit("custom/operator", f"{node.op} is no standard operator, so TensorRT needs a plugin of that name")


def _hits(side: Side, node: Node) -> Hits:
    form, row = form_of(node), rows().get(node.op)
    if scope_behind(side).model.callee(node) is not None:
        yield "function/local"
    elif form.domain not in ("", "ai.onnx") or (row is None and schema(form.op_type, side.opset) is None):
        yield from _custom(side, node)
    elif row is not None and row.first is None:
        yield row.key
    else:
        yield from [row.key] if row else []
        yield from of_arguments(side, node)
        yield from of_types(side, node)
    if reason := dispute(node, side.info(node.input(0)), side.info(node.input(1))):
        yield Hit("window/disputed", f"runtimes disagree about this {node.op}: {reason}")
    for name in filter(None, node.outputs):
        yield from of_values(side, name)


def _blockers(hits: Iterable[Hit | str], target: Builder) -> list[Blocker]:
    found: dict[Blocker, None] = {}
    for key, reason, is_doubtful in (Hit(each) if isinstance(each, str) else each for each in hits):
        row = rows()[key]
        if severity := row.severity(target):
            said = reason or row.sentence(target), row.remedy(target), row.source
            found[Blocker(key, row.kind, "note" if is_doubtful else severity, *said)] = None
    return list(found)


def of_node(side: Side, node: Node, target: Builder) -> list[Blocker]:
    return _blockers(_hits(side, node), target)


def of_tensor(side: Side, name: str, target: Builder) -> list[Blocker]:
    return _blockers(of_values(side, name), target)
