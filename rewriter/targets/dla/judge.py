"""Decides whether an edit moves work onto the DLA or joins subgraphs.

A convolution that a later pass is sure to repair counts as nearly placed, so that repairs of several steps happen.
Every accepted edit lowers the stranded FLOPs, the repairs left to do or the number of GPU layers, so runs converge.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rewriter.graph.change import Change
from rewriter.graph.node import Node
from rewriter.graph.operators import RESHAPES
from rewriter.targets.base import Verdict
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer
from rewriter.targets.dla.subgraphs import subgraphs
from rewriter.targets.dla.verdicts import Prediction, predict

# The order of repairs: each may bring about, or multiply, only those after it.
_REPAIRS = ("deconv-pad", "deconv-groups", "pad", "kernel", "channels", "cbuf-grouped", "cbuf")
# The weight of a GPU layer. A bare reshape is lighter, and lighter still than the pair hidden around a 1D convolution.
_RESHAPE, _LAYER, _HIDDEN_PAIR = 1, 2, 3
_NODES_PER_LAYER = 8  # a further convolution counts as this many other nodes


def _hopeful(each: Prediction) -> bool:
    return each.place == "dla" or each.repairable


def _weight(each: Prediction) -> int:
    if _hopeful(each):
        return _HIDDEN_PAIR * each.alone
    if each.place != "gpu":
        return 0
    return _RESHAPE if each.node.op in RESHAPES else _LAYER


@dataclass(frozen=True)
class _Tally:
    placed: int  # FLOPs on the DLA, or nearly
    stranded: int
    repairs: list[list[int]]  # for each nearly placed node, worst first, the steps left under each rule
    gpu: int

    @staticmethod
    def of(found: Sequence[Prediction]) -> _Tally:
        placed = sum(each.flops for each in found if _hopeful(each))
        repairs = [
            [sum(obstacle.steps for obstacle in each.obstacles if obstacle.code == code) for code in _REPAIRS]
            for each in found
            if each.repairable
        ]
        stranded = sum(each.flops for each in found) - placed
        return _Tally(placed, stranded, sorted(repairs, reverse=True), sum(map(_weight, found)))


def _rank(old: _Tally, new: _Tally, removed: Sequence[Prediction], added: Sequence[Prediction]) -> tuple[float, ...]:
    """Alternatives rank by the work moved, then by what they leave to do, then by their size."""
    layers = sum(bool(each.flops) for each in added) - sum(bool(each.flops) for each in removed)
    growth = _NODES_PER_LAYER * layers + len(added) - len(removed)
    moved = (old.stranded - new.stranded) / (old.stranded + 1)
    work = new.placed / (old.placed + old.stranded + 1)
    return moved, old.gpu - new.gpu, -len(new.repairs), -(growth + work)


class Scales:
    def __init__(self, dla: Hardware) -> None:
        self.dla = dla
        self._known: dict[Node, Prediction] = {}

    def _current(self, change: Change, node: Node) -> Prediction:
        if node not in self._known or node.op in RESHAPES:  # a reshape's place depends on its neighbours
            self._known[node] = predict(Layer(change.scope, node), self.dla)
        return self._known[node]

    def _subgraphs(self, change: Change, removed: list[Prediction], added: list[Prediction]) -> tuple[int, int]:
        kept = [self._current(change, node) for node in change.scope.members if node not in change.gone]
        return len(subgraphs(kept + removed, _hopeful)), len(subgraphs(kept + added, _hopeful))

    def __call__(self, change: Change) -> Verdict:
        removed = [self._current(change, node) for node in change.removed]
        added = [predict(Layer(change, node), self.dla) for node in change.added]
        old, new = _Tally.of(removed), _Tally.of(added)
        moved = new.stranded < old.stranded and new.placed > old.placed
        rank = _rank(old, new, removed, added)

        def verdict(pays: bool, code: str, message: str) -> Verdict:
            return Verdict(pays, rank, code, message)

        codes = {f"dla-{obstacle.code}" for each in removed if each.repairable for obstacle in each.obstacles}
        if not moved and new.stranded <= old.stranded and new.repairs < old.repairs:
            if codes.intersection(change.traits.repairs):
                return verdict(True, "dla-placed", "predicted to move it onto the DLA")
            if new.gpu >= old.gpu:
                return verdict(False, "dla-better-repair", f"left to the repair for {' and '.join(sorted(codes))}")
        if not moved and (new.stranded > old.stranded or new.gpu >= old.gpu):
            return verdict(False, "dla-no-gain", "predicted to move no work onto the DLA")
        if any(each.alone and _hopeful(each) for each in removed) and not any(each.alone for each in added):
            return verdict(True, "dla-joined", "predicted to remove the reshapes that part DLA subgraphs")
        before, after = self._subgraphs(change, removed, added)
        limit = self.dla.limits["subgraphs"]
        if after > max(before, limit):
            return verdict(False, "dla-subgraph-limit", f"predicted to need {after} DLA subgraphs > {limit}")
        if moved:
            return verdict(True, "dla-placed", "predicted to move it onto the DLA")
        if after < before:
            return verdict(True, "dla-joined", "predicted to join DLA subgraphs")
        if after == before and any(map(_hopeful, added)):
            return verdict(True, "dla-placed", "predicted to take a layer off the GPU")
        return verdict(False, "dla-no-gain", "predicted to join no DLA subgraphs")
