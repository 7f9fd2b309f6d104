"""Decides whether an edit moves work onto the DLA or joins subgraphs.

A convolution that a later pass is sure to repair counts as nearly placed, so that repairs of several steps happen.
Every accepted edit lowers the stranded FLOPs, the repairs left to do or the number of GPU layers, so runs converge.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rewriter.graph.edit import Edit
from rewriter.graph.node import Node
from rewriter.graph.operators import RESHAPES
from rewriter.targets.base import Verdict
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer
from rewriter.targets.dla.rules import RULES
from rewriter.targets.dla.subgraphs import subgraphs
from rewriter.targets.dla.verdicts import Prediction, predict

# The order of repairs: each may bring about, or multiply, only those after it.
_REPAIRS = ("deconv-pad", "deconv-groups", "pad", "kernel", "channels", "cbuf-grouped", "cbuf")
# The weight of a GPU layer. A bare reshape is lighter, and lighter still than the pair hidden around a 1D convolution.
_RESHAPE, _LAYER, _HIDDEN_PAIR = 1, 2, 3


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


class Judge:
    def __init__(self, dla: Hardware) -> None:
        self.dla = dla
        self._known: dict[Node, Prediction] = {}

    def _current(self, edit: Edit, node: Node) -> Prediction:
        if node not in self._known or node.op in RESHAPES:  # a reshape's place depends on its neighbours
            self._known[node] = predict(Layer(edit.graph, node), self.dla)
        return self._known[node]

    def _subgraphs(self, edit: Edit, removed: list[Prediction], added: list[Prediction]) -> tuple[int, int]:
        kept = [self._current(edit, node) for node in edit.graph._members if node not in edit._removed]
        return len(subgraphs(kept + removed, _hopeful)), len(subgraphs(kept + added, _hopeful))

    def __call__(self, edit: Edit, pass_name: str) -> Verdict:
        removed = [self._current(edit, node) for node in edit._removed]
        added = [predict(Layer(edit, node), self.dla) for node in edit._added]
        old, new = _Tally.of(removed), _Tally.of(added)
        moved = new.stranded < old.stranded and new.placed > old.placed
        # Alternatives rank by the work moved, then by what they leave to do, then by their size.
        layers = sum(bool(each.flops) for each in added) - sum(bool(each.flops) for each in removed)
        size = 8 * layers + len(added) - len(removed) + new.placed / (old.placed + old.stranded + 1)
        gain = 1e9 * (old.stranded - new.stranded) / (old.stranded + 1) + 1e4 * (old.gpu - new.gpu)
        gain -= 1e3 * len(new.repairs) + size

        def verdict(pays: bool, code: str, message: str) -> Verdict:
            return Verdict(pays, gain, code, message)

        repairs = {RULES[obstacle.code].repair for each in removed if each.repairable for obstacle in each.obstacles}
        if not moved and new.stranded <= old.stranded and new.repairs < old.repairs:
            if pass_name in repairs:
                return verdict(True, "dla-placed", "predicted to move it onto the DLA")
            if new.gpu >= old.gpu:
                return verdict(False, "dla-better-repair", f"left to {' and '.join(sorted(repairs))}")
        if not moved and (new.stranded > old.stranded or new.gpu >= old.gpu):
            return verdict(False, "dla-no-gain", "predicted to move no work onto the DLA")
        if any(each.alone and _hopeful(each) for each in removed) and not any(each.alone for each in added):
            return verdict(True, "dla-joined", "predicted to remove the reshapes that part DLA subgraphs")
        before, after = self._subgraphs(edit, removed, added)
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
