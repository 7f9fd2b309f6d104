"""The DLA as a target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rewriter.graph.edit import Edit
from rewriter.graph.geometry import Convolution
from rewriter.graph.model import Model
from rewriter.graph.tensors import Shape
from rewriter.targets.base import Target, Verdict
from rewriter.targets.dla import cbuf
from rewriter.targets.dla.explain import totals
from rewriter.targets.dla.hardware import Hardware, hardware
from rewriter.targets.dla.judge import Judge
from rewriter.targets.dla.placement import freezing_advice, place

_SPLITS = {"split-cbuf", "split-channels", "split-kernel"}


@dataclass(frozen=True)
class DlaTarget(Target):
    _hardware: Hardware = field(compare=False)
    _judgement: Judge = field(compare=False, repr=False)

    @property
    def dla_limits(self) -> Mapping[str, int]:
        return self._hardware.limits

    def buffer_fits(self, conv: Convolution, shape: Shape | None) -> bool:
        return conv.transposed or len(conv.axes) > 2 or not cbuf.excess(conv, shape, self.dla_limits)

    def _judge(self, edit: Edit, pass_name: str, kind: str) -> Verdict:
        return self._judgement(edit, pass_name)

    def _placement(self, model: Model) -> dict[str, Any]:
        return totals(place(model, self._hardware))

    def _notes(self, model: Model, applied: set[str]) -> list[str]:
        notes = [f"DLA placement is a prediction for TensorRT {self._hardware.release}; confirm it with a build"]
        if advice := freezing_advice(model):
            notes.append(f"the DLA takes no dynamic dimension: {advice}")
        if applied & _SPLITS:
            notes.append("a split adds tensors that need INT8 scales of their own: calibrate again for an INT8 build")
        if (count := place(model, self._hardware).subgraphs) > (limit := self.dla_limits["subgraphs"]):
            notes.append(f"{count} DLA subgraphs > {limit}: those beyond the limit are predicted to run on the GPU")
        return notes


def dla_target(name: str, precision: str, tensorrt_version: str | None, limits: Mapping[str, int]) -> DlaTarget:
    dla = hardware(name, precision, tensorrt_version, limits)
    return DlaTarget(name, precision, dla, Judge(dla))
