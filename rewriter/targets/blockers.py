"""Finds what stops TensorRT from building a model, or from building it right, with no TensorRT installed.

The rules are in `build_rules` and `overflow`.
"""

from __future__ import annotations

from collections import defaultdict

from rewriter.graph.model import Model
from rewriter.pass_api.target import Target
from rewriter.report.records import Finding
from rewriter.targets import build_rules, overflow
from rewriter.targets.build_rules import Blocker, of_node, of_tensor
from rewriter.text import counted

CODES = (*build_rules.CODES, overflow.CODE)

_NAMED = 3  # further places with the same finding
_ASSUMED_RELEASE = (10, 0)  # nothing is said of older ones, unless one is asked for


def severity(blocker: Blocker, target: Target) -> str | None:
    """An error if the target's release refuses it, a note if that depends on something unknown, or else None."""
    certain = "error" if blocker.is_certain else "note"
    if target.name == "tensorrt-rtx":
        return certain if blocker.on_rtx else None
    if blocker.until is None:
        return certain
    if target.tensorrt_version is None:
        return "note" if blocker.until > _ASSUMED_RELEASE else None
    return certain if target.tensorrt_version < blocker.until else None


def _with_others(message: str, others: list[str]) -> str:
    if others:
        message += "; likewise " + ", ".join(f"'{name}'" for name in others[:_NAMED])
    if len(others) > _NAMED:
        message += f" and {counted(len(others) - _NAMED, 'other')}"
    return message


def _finding(blocker: Blocker, level: str, names: list[str]) -> Finding:
    message = _with_others(blocker.reason, names[1:])
    return Finding(blocker.code, level, names[0], message, blocker.fix, source=blocker.source)


def _overflows(model: Model, target: Target) -> list[Finding]:
    places: dict[str, list[str]] = defaultdict(list)
    for scope in model.scopes() if overflow.has_fp16_flag(target) else ():
        for node, cure in overflow.spelled_out_norms(scope, target):
            places[cure].append(node.name)
    return [
        Finding(overflow.CODE, "note", names[0], _with_others(overflow.REASON, names[1:]), cure)
        for cure, names in places.items()
    ]


def findings(model: Model, target: Target) -> list[Finding]:
    """One finding for each reason, at the first node that has it. Ask once the repairs are made."""
    places: dict[Blocker, list[str]] = defaultdict(list)
    for name in model.graph.inputs:
        if name not in model.graph.initializers:
            for blocker in of_tensor(model.graph, name):
                places[blocker].append(name)
    for scope in model.scopes():
        for node in scope.nodes:
            for blocker in dict.fromkeys(of_node(scope, node, target)):
                places[blocker].append(node.name)
    found = ((blocker, severity(blocker, target)) for blocker in places)
    return [_finding(blocker, level, places[blocker]) for blocker, level in found if level] + _overflows(model, target)
