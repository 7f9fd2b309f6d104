"""A predicted placement as findings, and its comparison with a real build."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rewriter.graph.node import Node, id_of, origins_of, proto_of
from rewriter.report.records import Finding, Remark
from rewriter.targets.dla.build_log import BuildLog, mentions
from rewriter.targets.dla.placement import DYNAMIC, FP32, Placement
from rewriter.targets.dla.rules import RULES, Obstacle
from rewriter.targets.dla.summary import suggested_outputs, totals
from rewriter.targets.dla.verdicts import Prediction
from rewriter.text import counted

__all__ = ["LOG_CODES", "against_log", "fallbacks", "nodes", "noted", "overall", "totals"]

LOG_CODES = ("log-disagreement", "log-fallback")
_ADDED_BESIDE = ("reshape_before_", "reshape_after_")  # TensorRT's names for the shuffles that it puts around a layer


def noted(node: str, obstacle: Obstacle, lead: str = "") -> Finding:
    rule = RULES[obstacle.code]
    basis = "documented" if rule.documented else "inferred"
    return Finding(
        f"dla-{obstacle.code}", "note", node, lead + obstacle.message, obstacle.fix, False, rule.source, basis
    )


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
        for obstacle in each.obstacles:
            if obstacle not in (DYNAMIC, FP32):  # these are said once for the model
                yield each.node, obstacle, "predicted to fall back to the GPU: "
    for node, doubt in placement.doubts:
        yield node, doubt, "predicted to cause no fallback, but "


def fallbacks(before: Placement, after: Placement, rewrites: Mapping[str, list[Remark]]) -> Iterator[Finding]:
    """A finding for each broken rule. One that `rewrites` at its node repair is an error, and takes them from there."""
    left = {(each, o.code) for node, o, _ in _problems(after) for each in (id_of(node), *origins_of(node))}
    fixes: dict[str, str] = {}
    remover = "the rewrite of a neighbour" if rewrites else "the cleanup"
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
            yield replace(finding, fix=f"{remover} removes it", fixable=True)


def overall(before: Placement, after: Placement) -> Iterator[Finding]:
    """The findings about the model as a whole, given its placement before and after the rewrites."""
    obstacles = [obstacle for each in after.fallbacks for obstacle in each.obstacles]
    if FP32 in obstacles:
        message = "TensorRT 11 takes its precision from the file, so every FP32 layer is predicted to run on the GPU"
        yield noted("", replace(FP32, message=message))
    if any(obstacle.code == "qdq" for obstacle in obstacles):
        yield noted("", Obstacle("qdq", "the model has Q/DQ nodes, which the DLA takes only from TensorRT 11.4.1"))
    if after.fallbacks and not after.flops_share:
        yield noted("", Obstacle("unused", "none of the model's convolutions or products is predicted on the DLA"))
    if names := suggested_outputs(before, after):
        message = f"cut at {counted(len(names), 'tensor')}, the model is predicted to need no GPU"
        yield noted("", Obstacle("outputs", message, advice=f"give --outputs {shlex.quote(','.join(names))}"))


class _Entries:
    """Some of a log's entries, to be searched for nodes."""

    def __init__(self, entries: list[str]) -> None:
        self.entries, self._text = entries, "\n".join(entries)

    def naming(self, node: Node, prefixes: tuple[str, ...] = ("",)) -> list[str]:
        if node.name not in self._text:
            return []
        names = [node.name] if proto_of(node).name else [node.name, f"node_of_{node.name}"]
        spellings = [prefix + name for prefix in prefixes for name in names]
        return [entry for entry in self.entries if any(mentions(entry, name) for name in spellings)]


def _explained(each: Prediction, said: str, repairers: Mapping[str, str]) -> Finding:
    name = each.node.name
    logged = f" (TensorRT: {said})" if said else ""
    if each.place == "border":
        return Finding("log-fallback", "note", name, f"ran on the GPU: it only trims an output's shape{logged}")
    if each.place != "gpu":
        return Finding("log-disagreement", "note", name, f"ran on the GPU, but was predicted on the DLA{logged}")
    first, why = each.obstacles[0], "; ".join(obstacle.message for obstacle in each.obstacles)
    repairer = None if first.advice else repairers.get(f"dla-{first.code}")
    fix = f"{first.fix}, or try the pass {repairer}" if repairer else first.fix
    return replace(noted(name, first), code="log-fallback", message=f"ran on the GPU: {why}{logged}", fix=fix)


def against_log(placement: Placement, log: BuildLog, repairers: Mapping[str, str]) -> Iterator[Finding]:
    """Explain each fallback of a real build, and list where the prediction differs from it."""
    if log.subgraphs == 0 and not log.refused:
        message = "the build put no layer on the DLA and refused none, so it was probably not asked to use it"
        yield Finding("log-disagreement", "note", "", message, "build with --useDLACore=0 --allowGPUFallback")
        return
    on_gpu, on_dla, refused, reasons = map(_Entries, (log.on_gpu, log.dla + log.offloaded, log.refused, [*log.reasons]))
    # The log does not list the inner layers of a fused region, so with one on the GPU a missing name proves nothing.
    complete = log.has_sections and bool(on_dla.entries) and not any("ForeignNode" in entry for entry in on_gpu.entries)
    matched: set[str] = set()
    for each in placement.predictions:
        name, entries = each.node.name, on_gpu.naming(each.node)
        beside = [entry for entry in on_gpu.naming(each.node, _ADDED_BESIDE) if entry not in entries]
        matched.update(entries, beside)
        if entries and each.place != "alias":
            said = [log.reasons[entry] for entry in reasons.naming(each.node)]
            yield _explained(each, said[0] if said else "", repairers)
        elif each.place == "gpu":
            if on_dla.naming(each.node) or (complete and not refused.naming(each.node)):
                why = each.obstacles[0].message
                message = f"the log does not have it on the GPU, but it was predicted to fall back: {why}"
                yield Finding("log-disagreement", "note", name, message)
        elif beside:
            yield Finding("log-fallback", "note", name, "a reshape that TensorRT added beside it ran on the GPU")
    for entry in on_gpu.entries:
        if entry not in matched:
            why = log.reasons.get(entry, "TensorRT added it, or the log is that of another model")
            yield Finding("log-fallback", "note", entry, f"ran on the GPU, and is no node of this model: {why}")
    if log.subgraphs is not None and log.subgraphs != placement.subgraphs:
        message = f"the build has {counted(log.subgraphs, 'DLA subgraph')}; the prediction has {placement.subgraphs}"
        yield Finding("log-disagreement", "note", "", message)
