"""The judge for GPUs: a change pays if the nodes it adds are estimated to be faster than those it removes."""

from __future__ import annotations

from rewriter.graph.change import Change
from rewriter.targets import gpu_rules
from rewriter.targets.base import Judge, Verdict
from rewriter.targets.gpu_time import estimate


class GpuJudge(Judge):
    is_local = True

    def weigh(self, change: Change) -> Verdict:
        name, precision, traits = self.target.name, self.target.precision, change.traits
        engine = gpu_rules.ENGINES[name]
        if change.imports:
            return _by_traits(change, name)
        before = estimate(change.scope, change.removed, precision, engine)
        after = estimate(change, change.added, precision, engine)
        if before is None or after is None:
            advice = "the sizes of its tensors are not known; give --shape, or --force"
            return Verdict(False, (0,), "unknown-cost", advice)
        gain = before.total - after.total
        figures = f"estimated {before.total:.1f} us before and {after.total:.1f} us after"
        if before.total < 0.05 and gain > 0:
            figures = "it removes work and adds none"
        # Work that both sides share cancels, so the margin is asked only of what differs.
        at_stake = sum(time for node, time in before.by_node.items() if time != after.by_node.get(node))
        margin = gpu_rules.MARGIN if traits.margin is None else traits.margin
        if gain <= max(margin * at_stake, traits.least_gain_us):
            return Verdict(False, (gain,), "not-profitable", figures, gain)
        if traits.proven_on is not None and name not in traits.proven_on:
            return _worth_tuning(traits.doubt or "it was not seen to pay on this engine", gain)
        return Verdict(True, (gain,), "pays", figures, gain)


def _worth_tuning(doubt: str, gain: float) -> Verdict:
    return Verdict(False, (gain,), "worth-tuning", f"{doubt}; --tune tells whether it pays on your engine", gain)


def _by_traits(change: Change, engine: str) -> Verdict:
    """No estimate covers a custom operator, so its pass must say where it pays."""
    if engine in (change.traits.proven_on or ()):
        return Verdict(True, (0,), "pays", "its pass declares that it pays on this engine")
    return _worth_tuning(change.traits.doubt or "the time of a custom operator cannot be estimated", 0)
