"""The cost model for GPUs: an edit pays if the nodes it adds are estimated to be faster than those it removes."""

from __future__ import annotations

from rewriter.graph.edit import Edit
from rewriter.targets import gpu_rules
from rewriter.targets.base import Target, Verdict
from rewriter.targets.gpu_time import estimate


class GpuTarget(Target):
    _judges_locally = True

    def _judge(self, edit: Edit, pass_name: str, kind: str) -> Verdict:
        engine = gpu_rules.ENGINES[self.name]
        before = estimate(edit.graph, list(edit._removed), self.precision, engine)
        after = estimate(edit, edit._added, self.precision, engine)
        if before is None or after is None:
            return Verdict(False, 0, "unknown-cost", "the sizes of its tensors are not known; give --shape, or --force")
        gain = before.total - after.total
        figures = f"estimated {before.total:.1f} us before and {after.total:.1f} us after"
        if before.total < 0.05 and gain > 0:
            figures = "it removes work and adds none"
        # Work that both sides share cancels, so the margin is asked only of what differs.
        at_stake = sum(time for node, time in before.by_node.items() if time != after.by_node.get(node))
        margin = gpu_rules.MARGINS.get(pass_name, gpu_rules.MARGIN)
        if gain <= max(margin * at_stake, gpu_rules.LEAST_GAIN_US.get(pass_name, 0)):
            return Verdict(False, gain, "not-profitable", figures)
        if doubt := engine.unproven.get((pass_name, kind)) or engine.unproven.get((pass_name, "")):
            return Verdict(False, gain, "worth-tuning", f"{doubt}; --tune tells whether it pays on your engine")
        return Verdict(True, gain, "pays", figures)
