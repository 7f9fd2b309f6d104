"""The DLA as a target."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from rewriter.graph.change import Change
from rewriter.graph.geometry import Convolution
from rewriter.graph.model import Model
from rewriter.graph.operators import QUANTIZERS
from rewriter.graph.tensors import Shape
from rewriter.graph.traits import Traits
from rewriter.pass_api.target import Target
from rewriter.targets.base import Judge, Verdict
from rewriter.targets.dla import cbuf
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.judge import Scales, improves_partition
from rewriter.targets.dla.placement import freezing_advice, place
from rewriter.targets.dla.rules import RULES
from rewriter.targets.dla.summary import described

_HEAD = "level-by-level"  # the mark of nodes that decode a detector's boxes and scores


class DlaJudge(Judge):
    def __init__(self, name: str, precision: str, dla: Hardware) -> None:
        super().__init__(Target(name, precision, dla.limits, dla.version, self._fits))
        self.hardware = dla
        self._scales = Scales(dla)

    def _fits(self, conv: Convolution, shape: Shape | None) -> bool:
        return conv.transposed or len(conv.axes) > 2 or not cbuf.excess(conv, shape, self.hardware.limits)

    def weigh(self, change: Change) -> Verdict:
        return self._scales(change)

    def together(self, end: Change, members: Sequence[Change]) -> Verdict:
        """They must improve the partition, and add no subgraph."""
        verdict = super().together(end, members)
        if verdict.pays and not improves_partition(verdict):
            return replace(verdict, pays=False, code="dla-no-gain", message="predicted not to improve the partition")
        return verdict

    def burden(self, model: Model) -> tuple[float, ...]:
        return self._scales.burden(model.graph)

    def placement(self, model: Model) -> dict[str, Any]:
        return described(place(model, self.hardware))

    def notes(self, model: Model, applied: Collection[Traits]) -> list[str]:
        notes = [f"DLA placement is a prediction for TensorRT {self.hardware.release}; confirm it with a build"]
        if advice := freezing_advice(model):
            notes.append(f"the DLA takes no dynamic dimension: {advice}")
        if any(traits.partial_sums for traits in applied):
            notes.append("a split adds tensors that need INT8 scales, which an older calibration cache does not have")
        if self.hardware.int8 and any(_HEAD in traits.marks for traits in applied):
            notes.append("in INT8, a head's boxes and scores would share one scale: keep its last layers in FP16")
        if not self.hardware.strongly_typed and any(node.op in QUANTIZERS for node in model.graph.members):
            notes.append(f"the DLA takes no Q/DQ nodes before TensorRT 11.4.1: {RULES['qdq'].advice}")
        if (count := place(model, self.hardware).subgraphs) > (limit := self.hardware.limits["subgraphs"]):
            notes.append(f"{count} DLA subgraphs > {limit}: those beyond the limit are predicted to run on the GPU")
        return notes
