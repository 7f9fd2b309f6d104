"""A predicted placement as plain data for reports: its partition, its fallbacks, and where to cut the model."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

from rewriter.graph.node import Node, reads_of
from rewriter.graph.outputs import needed_for
from rewriter.targets.dla.placement import Placement
from rewriter.targets.dla.verdicts import Prediction

_LEAST_KEPT = 0.9  # of the FLOPs, for a cut to be worth suggesting


def totals(placement: Placement) -> dict[str, Any]:
    fallbacks = len(placement.fallbacks)
    return {"flops_share": placement.flops_share, "subgraphs": placement.subgraphs, "fallbacks": fallbacks}


def described(placement: Placement) -> dict[str, Any]:
    return {
        **totals(placement),
        "partition": partition(placement),
        "fallback_nodes": [_fallback(each) for each in placement.fallbacks],
        "suggested_outputs": suggested_outputs(placement),
    }


def _fallback(each: Prediction) -> dict[str, Any]:
    reasons = [{"code": f"dla-{why.code}", "message": why.message, "advice": why.fix} for why in each.obstacles]
    return {"node": each.node.name, "op": each.node.op, "flops": each.flops, "reasons": reasons}


def _origins(placement: Placement) -> dict[str, tuple[str, Prediction]]:
    """For each tensor, the one that a layer computed for it, and that layer. An alias only hands a tensor on."""
    found: dict[str, tuple[str, Prediction]] = {}
    for each in placement.main:
        if each.place in ("dla", "gpu"):
            found.update((name, (name, each)) for name in each.node.outputs if name)
        elif each.node.input(0) in found:
            found[each.node.outputs[0]] = found[each.node.input(0)]
    return found


def _segments(placement: Placement) -> list[list[Prediction]]:
    """The DLA's subgraphs and the stretches on the GPU between them, in an order in which they can run."""
    layers = {each.node: each for each in placement.main if each.place in ("dla", "gpu")}
    origins = _origins(placement)
    # A unit is a DLA subgraph or a GPU node, and goes by its first node.
    unit_of = {node: node for node in layers}
    unit_of.update((node, group[0]) for group in placement.groups for node in group if layers[node].place == "dla")
    needs: dict[Node, dict[Node, None]] = {unit: {} for unit in unit_of.values()}
    for node, unit in unit_of.items():
        sources = (unit_of[origins[name][1].node] for name in reads_of(node) if name in origins)
        needs[unit].update((source, None) for source in sources if source is not unit)
    waits: dict[Node, int] = {}  # for how many DLA subgraphs in a row
    for unit in TopologicalSorter(needs).static_order():
        counts = [waits[source] + 1 if layers[source].place == "dla" else waits[source] for source in needs[unit]]
        waits[unit] = max(counts, default=0)
    segments: dict[Node | int, list[Prediction]] = {}
    for each in sorted(layers.values(), key=lambda each: (waits[unit_of[each.node]], each.place == "dla")):
        unit = unit_of[each.node]
        segments.setdefault(unit if each.place == "dla" else waits[unit], []).append(each)
    return list(segments.values())


def partition(placement: Placement) -> list[dict[str, Any]]:
    """`bytes_in` is what a segment reads from the other processor."""
    origins, records = _origins(placement), []
    for segment in _segments(placement):
        place = segment[0].place
        reads = (origins[name] for each in segment for name in reads_of(each.node) if name in origins)
        crossing = {name for name, source in reads if source.place != place}
        records.append(
            {
                "place": place,
                "nodes": [each.node.name for each in segment],
                "flops": sum(each.flops for each in segment),
                "bytes_in": sum(placement.sizes[name] for name in crossing),
            }
        )
    return records


def _ahead_of_the_gpu(main: Sequence[Prediction], repaired: set[Node]) -> list[Prediction]:
    """The nodes that neither fall back nor wait for one that does."""
    kept: list[Prediction] = []
    behind: set[str] = set()
    for each in main:
        stops = each.place in ("gpu", "border") and each.node not in repaired
        if stops or not behind.isdisjoint(reads_of(each.node)):
            behind.update(each.node.outputs)
        else:
            kept.append(each)
    return kept


def _repaired(before: Placement, after: Placement) -> set[Node]:
    """The nodes of the input model that lead to a tensor which the rewritten one computes with no GPU."""
    wanted = {name for each in _ahead_of_the_gpu(after.main, set()) for name in each.node.outputs}
    nodes = [each.node for each in before.main]
    needed = needed_for(nodes, wanted)
    return {node for node in nodes if needed.intersection(node.outputs)}


def suggested_outputs(placement: Placement, rewritten: Placement | None = None) -> list[str]:
    """The tensors at which to cut the model, so that nothing is left on the GPU once it is `rewritten`.

    Empty if nothing falls back, or if the cut would drop much of the work.
    """
    if not (rewritten or placement).fallbacks:
        return []
    kept = _ahead_of_the_gpu(placement.main, _repaired(placement, rewritten) if rewritten else set())
    work = sum(each.flops for each in kept)
    if not work or work < _LEAST_KEPT * sum(each.flops for each in placement.predictions):
        return []
    inside = {each.node for each in kept}
    needed = {name for each in placement.main if each.node not in inside for name in reads_of(each.node)}
    needed.update(placement.outputs)
    return [name for each in kept for name in each.node.outputs if name in needed]
