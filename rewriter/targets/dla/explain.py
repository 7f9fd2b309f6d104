"""A predicted placement as findings, and its comparison with a real build."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rewriter.graph.node import Node, id_of, origins_of, proto_of
from rewriter.report.records import Finding, Remark
from rewriter.targets.dla.build_log import BuildLog, mentions
from rewriter.targets.dla.placement import DYNAMIC, Placement
from rewriter.targets.dla.rules import RULES, Obstacle
from rewriter.targets.dla.verdicts import Prediction

LOG_CODES = ("log-disagreement", "log-fallback")


def noted(node: str, obstacle: Obstacle, lead: str = "") -> Finding:
    rule = RULES[obstacle.code]
    basis = "documented" if rule.documented else "inferred"
    return Finding(
        f"dla-{obstacle.code}", "note", node, lead + obstacle.message, rule.advice, False, rule.source, basis
    )


def totals(placement: Placement) -> dict[str, Any]:
    fallbacks = len(placement.fallbacks)
    return {"flops_share": placement.flops_share, "subgraphs": placement.subgraphs, "fallbacks": fallbacks}


def nodes(placement: Placement) -> list[dict[str, Any]]:
    return [
        {
            "node": each.node.name,
            "op": each.node.op,
            "place": each.place,
            "codes": [f"dla-{o.code}" for o in each.obstacles],
        }
        for each in placement.predictions
    ]


def _problems(placement: Placement) -> Iterator[tuple[Node, Obstacle, str]]:
    for each in placement.fallbacks:
        yield from ((each.node, o, "predicted to fall back to the GPU: ") for o in each.obstacles if o is not DYNAMIC)
    yield from ((node, doubt, "predicted to cause no fallback, but ") for node, doubt in placement.doubts)


def fallbacks(before: Placement, after: Placement, rewrites: Mapping[str, list[Remark]]) -> Iterator[Finding]:
    """A finding for each broken rule. One that `rewrites` at its node repair is an error, and takes them from there."""
    left = {(each, o.code) for node, o, _ in _problems(after) for each in (id_of(node), *origins_of(node))}
    fixes: dict[str, str] = {}
    for node, obstacle, lead in _problems(before):
        finding = noted(node.name, obstacle, lead)
        if (id_of(node), obstacle.code) in left:
            yield finding
            continue
        if own := rewrites.get(node.name):
            fixes[node.name] = "; ".join(f"{r.pass_name} ({r.message.rpartition(': ')[0]})" for r in own)
            own.clear()
        if node.name in fixes:
            yield replace(finding, severity="error", fix=fixes[node.name], fixable=True)
        else:
            yield replace(finding, fix="the rewrite of a neighbour removes it", fixable=True)


def _named(entry: str, node: Node) -> bool:
    return mentions(entry, node.name) or (not proto_of(node).name and mentions(entry, f"node_of_{node.name}"))


def _explained(each: Prediction, said: str, repairers: Mapping[str, str]) -> Finding:
    name, logged = each.node.name, f" (TensorRT: {said})" * bool(said)
    if each.place == "border":
        return Finding("log-fallback", "note", name, f"ran on the GPU: it only trims an output's shape{logged}")
    if each.place != "gpu":
        return Finding("log-disagreement", "note", name, f"ran on the GPU, but was predicted on the DLA{logged}")
    why = "; ".join(obstacle.message for obstacle in each.obstacles)
    rule = RULES[each.obstacles[0].code]
    repairer = repairers.get(f"dla-{each.obstacles[0].code}")
    fix = f"{rule.advice}, or try the pass {repairer}" if repairer else rule.advice
    return replace(
        noted(name, each.obstacles[0]), code="log-fallback", message=f"ran on the GPU: {why}{logged}", fix=fix
    )


def against_log(placement: Placement, log: BuildLog, repairers: Mapping[str, str]) -> Iterator[Finding]:
    """Explain each fallback of a real build, and list where the prediction differs from it."""
    on_gpu = log.gpu if log.has_sections else log.refused  # warnings also name layers that are folded away later
    # The log does not list the inner layers of a fused region, so with one on the GPU a missing name proves nothing.
    complete = log.has_sections and bool(log.dla) and not any("ForeignNode" in entry for entry in log.gpu)
    unmatched = dict.fromkeys(on_gpu)
    for each in placement.predictions:
        entries = [entry for entry in on_gpu if _named(entry, each.node)]
        for entry in entries:
            unmatched.pop(entry, None)
        if entries and each.place != "alias":
            yield _explained(
                each, next((why for name, why in log.reasons.items() if _named(name, each.node)), ""), repairers
            )
        elif each.place == "gpu":
            unlisted = complete and not any(_named(entry, each.node) for entry in log.refused)
            if unlisted or any(_named(entry, each.node) for entry in log.dla):
                why = each.obstacles[0].message
                message = f"the log does not have it on the GPU, but it was predicted to fall back: {why}"
                yield Finding("log-disagreement", "note", each.node.name, message)
    for entry in unmatched:
        said = log.reasons.get(entry, "TensorRT added it, or the log is that of another model")
        yield Finding("log-fallback", "note", entry, f"ran on the GPU, and is no node of this model: {said}")
    if log.has_sections and len(log.dla) != placement.subgraphs:
        message = f"the build has {len(log.dla)} DLA subgraphs; the prediction has {placement.subgraphs}"
        yield Finding("log-disagreement", "note", "", message)
