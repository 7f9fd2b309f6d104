"""Finds what stops TensorRT from building a model, or from building it right, with no TensorRT installed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from rewriter.graph.model import Model
from rewriter.pass_api.target import Target, has_fp16_flag
from rewriter.report.records import Finding, Remark
from rewriter.support.blockers import Blocker, of_node, of_tensor
from rewriter.support.table import KINDS
from rewriter.targets import overflow
from rewriter.text import counted

CODES = (*(f"build-{kind}" for kind in KINDS), overflow.CODE)

_NAMED = 3  # further places with the same finding


def _with_others(message: str, others: list[str]) -> str:
    if others:
        message += "; likewise " + ", ".join(f"'{name}'" for name in others[:_NAMED])
    if len(others) > _NAMED:
        message += f" and {counted(len(others) - _NAMED, 'other')}"
    return message


def _finding(blocker: Blocker, names: list[str], excuse: str | None) -> Finding:
    reason = f"{blocker.reason}, and it has no repair here, as {excuse}" if excuse else blocker.reason
    message = _with_others(reason, names[1:])
    return Finding(f"build-{blocker.kind}", blocker.severity, names[0], message, blocker.fix, source=blocker.source)


def _overflows(model: Model, target: Target) -> list[Finding]:
    places: dict[str, list[str]] = defaultdict(list)
    for scope in model.scopes() if has_fp16_flag(target) else ():
        for node, cure in overflow.spelled_out_norms(scope, target):
            places[cure].append(node.name)
    return [
        Finding(overflow.CODE, "note", names[0], _with_others(overflow.REASON, names[1:]), cure)
        for cure, names in places.items()
    ]


def findings(model: Model, target: Target, failed_repairs: Iterable[Remark] = ()) -> list[Finding]:
    """One finding for each reason, at the first node that has it. Ask once the repairs are made."""
    places: dict[Blocker, list[str]] = defaultdict(list)
    for name in model.graph.inputs:
        if name not in model.graph.initializers:
            for blocker in of_tensor(model.graph, name, target):
                places[blocker].append(name)
    for scope in model.scopes():
        for node in scope.nodes:
            for blocker in of_node(scope, node, target):
                places[blocker].append(node.name)
    excuses = {remark.node: remark.message for remark in failed_repairs}
    found = [_finding(blocker, names, excuses.get(names[0])) for blocker, names in places.items()]
    return found + _overflows(model, target)
