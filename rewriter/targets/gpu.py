"""The cost model for GPUs."""

from __future__ import annotations

from rewriter.graph.edit import Edit
from rewriter.targets.base import Target, Verdict


class GpuTarget(Target):
    def _judge(self, edit: Edit, pass_name: str, kind: str) -> Verdict:
        pays = pass_name in ("conv1d-to-conv2d", "pad-channels") and len(edit._added) <= len(edit._removed) + 2
        return Verdict(pays, 0, "pays" if pays else "not-profitable", "by node count")
