"""Decides whether an edit is worth making for the DLA.

Each passage between DLA and GPU is a copy and a wait. So an edit may add a subgraph or a fallback only if it moves a
real share of the model's work, and may add to the bytes that cross only if the work that it moves outweighs them.

A convolution that a later pass is sure to repair counts as nearly placed, so that repairs of several steps happen.
Every accepted edit lowers the stranded FLOPs, the repairs left to do, the GPU layers, the doubts or the number of
nodes, so runs converge.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rewriter.graph.change import Change, Side
from rewriter.graph.model import Scope
from rewriter.graph.operators import RESHAPES
from rewriter.targets.base import Verdict
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer
from rewriter.targets.dla.subgraphs import subgraphs
from rewriter.targets.dla.surroundings import Surroundings, crossing_bytes
from rewriter.targets.dla.verdicts import Prediction, doubts
from rewriter.text import counted

# The order of repairs: each may bring about, or multiply, only those after it.
_REPAIRS = ("deconv-pad", "deconv-groups", "pad", "kernel", "channels", "cbuf-grouped", "cbuf")
# The weight of a GPU layer. A bare reshape is lighter, and lighter still than the pair hidden around a 1D convolution.
_RESHAPE, _LAYER, _HIDDEN_PAIR = 1, 2, 3
_NODES_PER_LAYER = 8  # a further convolution counts as this many other nodes
_MORE_LAYERS = 1  # on the GPU, that an edit may leave for those which are judged together with it
_PIECE = "partial-sum"  # the mark of a split's pieces; a repair that has begun is finished

# The share of the model's FLOPs that must move for each further subgraph, and for each further GPU node.
_SHARE_PER_SUBGRAPH, _SHARE_PER_FALLBACK = 0.03, 0.005
# In a public profile of YOLO11n on an Orin, the DLA computes about this many FLOPs in the time that a byte takes to
# cross (https://github.com/IntelligentSystemsLabUTV/yolo11_dla, docs/analysis/layer_profile.csv).
_FLOPS_PER_BYTE = 16
_FREE_BYTES = 2**16  # a copy of this size takes less time than its launch
_MAIN_SHARE = 0.5  # to leave this much of the work on the GPU for its copies would defeat the choice of target


def _hopeful(each: Prediction) -> bool:
    return each.place == "dla" or each.repairable


def _weight(each: Prediction) -> int:
    if _hopeful(each):
        return _HIDDEN_PAIR if each.alone else 0
    if each.place != "gpu":
        return 0
    return _RESHAPE if each.node.op in RESHAPES else _LAYER


@dataclass(frozen=True)
class _Tally:
    """One side of an edit."""

    nodes: Sequence[Prediction]
    placed: int  # FLOPs on the DLA, or nearly
    stranded: int  # the other FLOPs
    repairs: list[list[int]]  # for each nearly placed node, worst first, the steps left under each rule
    gpu: int  # the weight of the GPU layers

    @staticmethod
    def of(found: Sequence[Prediction]) -> _Tally:
        placed = sum(each.flops for each in found if _hopeful(each))
        repairs = [
            [sum(obstacle.steps for obstacle in each.obstacles if obstacle.code == code) for code in _REPAIRS]
            for each in found
            if each.repairable
        ]
        stranded = sum(each.flops for each in found) - placed
        return _Tally(found, placed, stranded, sorted(repairs, reverse=True), sum(map(_weight, found)))

    @property
    def waiting(self) -> list[Prediction]:
        return [each for each in self.nodes if each.repairable]

    @property
    def transposes(self) -> int:
        return sum(1 for each in self.nodes if each.node.op == "Transpose")

    @property
    def size(self) -> int:
        return len(self.nodes) + _NODES_PER_LAYER * sum(1 for each in self.nodes if each.flops)


@dataclass(frozen=True)
class _Effect:
    """What an edit does to the partition around it. The last three are increases."""

    work: int  # the FLOPs that come onto the DLA
    subgraphs: int
    fallbacks: int
    crossing: int


@dataclass(frozen=True)
class _Opinion:
    pays: bool
    code: str
    message: str


_NO_GAIN = _Opinion(False, "dla-no-gain", "predicted to move no work onto the DLA")
_PLACED = _Opinion(True, "dla-placed", "predicted to move it onto the DLA")


def _hope(scope: Scope, old: _Tally, new: _Tally) -> float:
    """Further edits can make one pay only if it concerns a fallback, and strands no work. More work, more hope."""
    if scope is not scope.model.graph or new.stranded > old.stranded:
        return 0
    return 1 + old.placed + old.stranded if any(each.place == "gpu" for each in old.nodes) else 0


def improves_partition(verdict: Verdict) -> bool:
    """Whether an edit that pays does so by placing layers or by joining subgraphs, and opens no subgraph."""
    _, closed, *_ = verdict.rank
    return verdict.code in ("dla-placed", "dla-joined") and closed >= 0


class Scales:
    def __init__(self, dla: Hardware) -> None:
        self.dla = dla
        self._surroundings = Surroundings(dla)
        self._flops: dict[Scope, int] = {}
        self._least_subgraphs: dict[Scope, int] = {}  # the last full count, less every join that was approved since

    def __call__(self, change: Change) -> Verdict:
        old, new = map(_Tally.of, self._surroundings.edited(change))
        opinion, opened = self._weigh(change, old, new)
        if opinion.pays and opened < 0 and change.scope in self._least_subgraphs:
            self._least_subgraphs[change.scope] += opened
        # Alternatives rank by the work moved, then by what they leave to do, then by their size and their arithmetic.
        moved = (old.stranded - new.stranded) / (old.stranded + 1)
        rank = moved, -opened, old.gpu - new.gpu, -len(new.repairs), old.size - new.size, -new.placed
        hope = _hope(change.scope, old, new)
        is_harmless = hope > 0 and new.gpu <= old.gpu + _MORE_LAYERS * _LAYER
        return Verdict(opinion.pays, rank, opinion.code, opinion.message, hope=hope, is_harmless=is_harmless)

    def _weigh(self, change: Change, old: _Tally, new: _Tally) -> tuple[_Opinion, int]:
        """The opinion, and the number of subgraphs that the edit adds."""
        if new.stranded > old.stranded:
            return _NO_GAIN, 0
        work = old.stranded - new.stranded if new.placed > old.placed else 0
        if not work and new.repairs < old.repairs:
            codes = {f"dla-{obstacle.code}" for each in old.waiting for obstacle in each.obstacles}
            if codes.isdisjoint(change.traits.repairs) and new.gpu >= old.gpu:
                return _Opinion(False, "dla-better-repair", f"left to the repair for {' and '.join(sorted(codes))}"), 0
            if any(each.alone for each in new.waiting):
                return _Opinion(False, "dla-no-gain", "as a 1D convolution, each of its pieces would be a subgraph"), 0
            work = sum(each.flops for each in old.waiting)
        elif not work and not any(each.alone for each in new.waiting):  # lifting clears the way for a repair
            work = sum(each.flops for each in old.waiting if each.alone)
        if not work and new.gpu >= old.gpu:
            return self._on_form(change, old, new), 0
        effect = self._effect(change, old, new, work)
        if work and any(_PIECE in each.node.marks for each in old.waiting):
            return _PLACED, effect.subgraphs
        return self._on_effect(change.scope, effect), effect.subgraphs

    def _on_form(self, change: Change, old: _Tally, new: _Tally) -> _Opinion:
        """For an edit that moves nothing between the processors."""

        def doubted(view: Side, tally: _Tally) -> int:
            found = (why for each in tally.nodes for why in doubts(Layer(view, each.node), each, self.dla))
            return sum(1 for why in found if f"dla-{why.code}" in change.traits.repairs)

        if new.gpu > old.gpu or new.repairs > old.repairs:
            return _NO_GAIN
        if change.traits.repairs and doubted(change.scope, old) > doubted(change, new):
            return _Opinion(True, "dla-safer", "it removes a form that has broken a real build")
        if new.transposes < old.transposes and new.size < old.size and new.placed <= old.placed:
            effect = self._effect(change, old, new, 0)
            if effect.subgraphs <= 0 and effect.crossing <= 0:
                return _Opinion(True, "dla-fewer-copies", "it removes Transposes, and is predicted to add no subgraph")
        return _NO_GAIN

    def _effect(self, change: Change, old: _Tally, new: _Tally, work: int) -> _Effect:
        near = self._surroundings.around(change.scope, old.nodes)
        before, after = [*near, *old.nodes], [*near, *new.nodes]
        coming = {each.node for each in new.nodes}

        def is_placed(each: Prediction) -> bool:
            return each.place == "dla" or (each.repairable and each.node in coming)

        if work:
            opened = len(subgraphs(after, is_placed)) - len(subgraphs(before))
        else:
            opened = len(subgraphs(after, _hopeful)) - len(subgraphs(before, _hopeful))
        if work and opened > 0:  # neighbours that await a repair will share the new subgraph
            for group in subgraphs(after, _hopeful):
                if any(each.node in coming for each in group):
                    work += sum(each.flops for each in group if each.repairable and each.node not in coming)
        left = sum(1 for each in new.nodes if each.place == "gpu" and not each.repairable)
        fallbacks = left - sum(1 for each in old.nodes if each.place == "gpu")
        crossing = crossing_bytes(change, after, self.dla) - crossing_bytes(change.scope, before, self.dla)
        return _Effect(work, opened, fallbacks, crossing)

    def _on_effect(self, scope: Scope, effect: _Effect) -> _Opinion:
        if effect.subgraphs < 0:
            return _PLACED if effect.work else _Opinion(True, "dla-joined", "predicted to join DLA subgraphs")
        if effect.subgraphs and not effect.work:
            return _Opinion(False, "dla-no-gain", "predicted to add a DLA subgraph, and to move no work into it")
        needed = _SHARE_PER_SUBGRAPH * effect.subgraphs + _SHARE_PER_FALLBACK * max(effect.fallbacks, 0)
        share = self._share(scope, effect.work, needed)
        if share < needed:
            cost = (
                counted(effect.subgraphs, "DLA subgraph") if effect.subgraphs else counted(effect.fallbacks, "GPU node")
            )
            return _Opinion(False, "dla-too-little-work", f"predicted to add {cost} for {share:.2%} of the FLOPs")
        if share < _MAIN_SHARE and effect.crossing > max(_FREE_BYTES, effect.work / _FLOPS_PER_BYTE):
            message = f"predicted to copy {effect.crossing:,} more bytes between DLA and GPU, for {effect.work:,} FLOPs"
            return _Opinion(False, "dla-costly-crossing", message)
        if effect.subgraphs and not self._has_room(scope, effect.subgraphs):
            message = f"predicted to need more than {counted(self.dla.limits['subgraphs'], 'DLA subgraph')}"
            return _Opinion(False, "dla-subgraph-limit", message)
        return _PLACED if effect.work else _Opinion(True, "dla-placed", "predicted to take a layer off the GPU")

    def _everything(self, scope: Scope) -> list[Prediction]:
        return [self._surroundings.current(scope, node) for node in scope.members]

    def burden(self, scope: Scope) -> tuple[int, int, int]:
        """The subgraphs, the FLOPs that are left on the GPU, and the nodes that are."""
        everything = self._everything(scope)
        fallbacks = [each for each in everything if each.place == "gpu"]
        return len(subgraphs(everything)), sum(each.flops for each in fallbacks), len(fallbacks)

    def _share(self, scope: Scope, work: int, needed: float) -> float:
        """Edits change the model's FLOPs. They are counted afresh for a close call, as few nodes can cause one."""
        total = self._flops.get(scope)
        if total is None or needed / 2 < work / total < needed * 2:
            total = self._flops[scope] = max(sum(each.flops for each in self._everything(scope)), 1)
        return work / total

    def _has_room(self, scope: Scope, more: int) -> bool:
        """Whether further subgraphs stay within the limit. The whole graph is counted only if they may."""
        most = self.dla.limits["subgraphs"] - more
        if self._least_subgraphs.get(scope, 0) <= most:
            self._least_subgraphs[scope] = len(subgraphs(self._everything(scope)))
        return self._least_subgraphs[scope] <= most
