"""The judge for GPUs: a change pays if it is estimated to save more than the estimate's error."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from rewriter.graph.change import Change, Side
from rewriter.graph.model import Infos, Model, Scope
from rewriter.graph.node import Node, id_of
from rewriter.graph.operators import WEIGHTED
from rewriter.graph.sampling import at_other_shapes
from rewriter.graph.traits import Traits
from rewriter.pass_api.target import Target
from rewriter.targets.base import Judge, Verdict
from rewriter.targets.gpu.classic import Classic
from rewriter.targets.gpu.costs import NOTHING_US, RATES, Costs, Engine, Work, differing, is_unknown
from rewriter.targets.gpu.rtx import Rtx
from rewriter.targets.gpu.slow_card import doubt_on_a_slow_card

_MARGIN = 0.15  # the share of the affected time that a rewrite must be estimated to save
_WORTH_TUNING_US = 2.0  # an estimated gain that is too unsure to take is named if it is at least this large
_LEAST_GAIN_OF_A_MEMBER_US = 1.0  # so that changes which each save too little do not pay by their number
_LONG = 256  # nodes; a shorter region is quickly written, and then its remark has figures
_DOMINANT = 0.2  # the share of a model's time from which a single layer is named
_Layers = Counter[tuple[str, tuple[int | None, ...]]]  # by operator and the sizes of its tensors
_UNKNOWN = Verdict(False, (0,), "unknown-cost", "the sizes of its tensors are not known; give --shape, or --force")


@dataclass(frozen=True)
class _Standing:
    """The costs of some nodes in a model as it was at one revision, and with one set of sample shapes."""

    nodes: list[Node]
    revision: int
    samples: Infos
    costs: Costs | None


class GpuJudge(Judge):
    is_local = True

    def __init__(self, target: Target, has_quantizers: bool = False) -> None:
        """`has_quantizers` is about the input. Such a model runs in floating point wherever a repair removes them."""
        super().__init__(target)
        is_rtx = target.name == "tensorrt-rtx"
        self._engine: Engine = Rtx(target.precision) if is_rtx else Classic(target.precision, has_quantizers)
        self._last: _Standing | None = None

    def weigh(self, change: Change) -> Verdict:
        if change.imports:
            return self._by_traits(change)
        context = self._engine.affected(change)
        verdict = replace(self._verdict(change, context), context=tuple(context))
        if not verdict.pays:
            return verdict
        doubts, others = [self._doubt(change, context)], {}
        for words, resampled in () if change.is_sketch else at_other_shapes(change):
            if doubt := self._doubt(resampled, context):
                doubts.append(f"at {words} {doubt}")
            others[words] = self._verdict(resampled, context)
        for words, other in others.items():
            if other.code == "unknown-layer":
                return replace(other, context=verdict.context)
            if other.gain_us < 0:
                message = f"it loses at {words}: {other.message}"
                return replace(verdict, pays=False, code="loses-at-a-shape", message=message)
        doubt = next(filter(None, doubts), None)
        return _worth_tuning(verdict, f"{verdict.message}, but {doubt}") if doubt else verdict

    def together(self, end: Change, members: Sequence[Change]) -> Verdict:
        """The end must clear the widest of the margins and the sum of the least gains, and no member be in doubt."""
        traits = [member.traits for member in members]
        if not all(map(self._is_proven, traits)):
            return _worth_tuning(_UNKNOWN, "one of them was not seen to be faster on this engine")
        strictest = Traits(
            margin=max(map(_margin, traits)),
            least_gain_us=sum(max(each.least_gain_us, _LEAST_GAIN_OF_A_MEMBER_US) for each in traits),
        )
        verdict = self.weigh(replace(end, traits=strictest))
        for member in members if verdict.pays else ():
            if doubt := self._doubt(member, self._engine.affected(member)):
                return _worth_tuning(verdict, f"{verdict.message}, but {doubt}")
        return verdict

    def _is_proven(self, traits: Traits) -> bool:
        return traits.proven_on is None or self.target.name in traits.proven_on

    def _doubt(self, change: Change, context: list[Node]) -> str | None:
        """Classic TensorRT is also that of a Jetson."""
        return doubt_on_a_slow_card(change, context, self._engine) if isinstance(self._engine, Classic) else None

    def _verdict(self, change: Change, context: list[Node]) -> Verdict:
        """An unknown layer on both sides cancels. One that goes adds to the gain, and one that comes may undo it."""
        verdict = self._estimated(change, context)
        before, after = _unknown(change.scope, change.removed), _unknown(change, change.added)
        if before == after or verdict.code == _UNKNOWN.code:
            return verdict
        if after - before:
            return _unjudged(verdict, after - before, "add")
        if verdict.pays:
            return replace(verdict, message=f"{verdict.message}, without the {_named(before - after)} that it removes")
        if verdict.before_us - verdict.gain_us < NOTHING_US:
            return replace(verdict, pays=True, code="pays", message="it removes work and adds none")
        return _unjudged(verdict, before - after, "remove")

    def _estimated(self, change: Change, context: list[Node]) -> Verdict:
        before = self._costs_now(change.scope, [*change.removed, *context])
        after = self._engine.costs(change, [*change.added, *context])
        if before is None or after is None:
            return _UNKNOWN
        before, after = differing(before, after), differing(after, before)
        old, new = sum(before.values()), sum(after.values())
        gain, traits = old - new, change.traits
        figures, margin = _figures(old, new), _margin(traits)
        verdict = Verdict(False, (gain,), "not-profitable", figures, gain, old)
        if self._is_proven(traits):
            is_harmless = gain > -NOTHING_US
            hope = max(_at_best(before, after, margin), NOTHING_US if is_harmless else 0)
            verdict = replace(verdict, hope=hope, is_harmless=is_harmless)
        if gain <= traits.least_gain_us or self._engine.is_doubtful(gain, before, after, margin):
            is_notable = gain > max(_WORTH_TUNING_US, traits.least_gain_us, margin / 2 * old)
            return _worth_tuning(verdict, f"{figures}, which is too close to be sure") if is_notable else verdict
        if not self._is_proven(traits):
            return _worth_tuning(verdict, traits.doubt or "it was not seen to be faster on this engine")
        message = "it removes work and adds none" if old < NOTHING_US else figures
        return replace(verdict, pays=True, code="pays", message=message, hope=0, is_harmless=False)

    def _costs_now(self, scope: Scope, nodes: list[Node]) -> Costs | None:
        """The alternatives of a site mostly replace the same nodes, so the last answer is kept."""
        last, revision = self._last, scope.model.revision
        if last is None or last.revision != revision or last.samples is not scope.samples or last.nodes != nodes:
            last = self._last = _Standing(nodes, revision, scope.samples, self._engine.costs(scope, nodes))
        return last.costs

    def _by_traits(self, change: Change) -> Verdict:
        """No estimate covers a custom operator, so its pass must say where it pays."""
        if self.target.name in (change.traits.proven_on or ()):
            return Verdict(True, (0,), "pays", "its pass declares that it is faster on this engine")
        return _worth_tuning(_UNKNOWN, change.traits.doubt or "the time of a custom operator cannot be estimated")

    def rules_out(self, scope: Scope, nodes: Collection[Node], traits: Traits) -> Verdict | None:
        """At the very best, its layers come down to their launches, and all other work of the scope goes."""
        is_unjudged = traits.required or traits.neutral or traits.prevents_overflow
        if is_unjudged or not traits.resizes_layers or len(nodes) < max(_LONG, len(scope.members) // 2):
            return None
        costs, own = self._costs_now(scope, scope.nodes) or {}, Work.LAYERS
        layers = [costs.get((id_of(node), own), 0) for node in dict.fromkeys(nodes) if node.op in WEIGHTED]
        others = sum(time for (_, work), time in costs.items() if work is not own)
        most = others + sum(max(time - self._engine.launch_us, 0) for time in layers)
        changed = sum(layers) - max(layers, default=0)  # one may be listed only as the site's first node
        if most >= changed * _margin(traits):
            return None
        message = f"its layers are so small that it could save at most {most:.1f} us of their {sum(layers):.1f} us"
        return Verdict(False, (-math.inf,), "not-profitable", message)

    def _costs(self, model: Model) -> Costs | None:
        """Of the main graph; None if much of the time may lie elsewhere, or a layer's size is not known."""
        scopes = model.scopes()
        if any(node.op in WEIGHTED for scope in scopes[1:] for node in scope.nodes):
            return None
        return self._costs_now(model.graph, model.graph.nodes)

    def estimate_us(self, model: Model) -> float | None:
        costs = self._costs(model)
        if costs is None or not (costs or self.unknown_layers(model)):
            return None
        return sum(costs.values())

    def speedup_range(self, speedup: float) -> tuple[float, float]:
        """The errors of single rewrites partly cancel, so the error of their sum grows with the root of the gain."""
        factor = math.exp(RATES["speedup_error"][self.target.name] * math.sqrt(abs(math.log(speedup))))
        return speedup / factor, speedup * factor

    def unknown_layers(self, model: Model) -> list[Node]:
        return [node for node in model.graph.nodes if is_unknown(model.graph, node)]

    def slowest(self, model: Model) -> list[tuple[str, float]]:
        costs = self._costs(model) or {}
        total, names = sum(costs.values()), {id_of(node): node.name for node in model.graph.nodes}
        shares: dict[str, float] = defaultdict(float)
        for (identity, work), time in costs.items():
            is_dominant = work is Work.LAYERS and time >= _DOMINANT * total
            if time > 0:
                shares[f"the layer '{names[identity]}'" if is_dominant else work.value] += time / total
        return sorted(shares.items(), key=lambda item: -item[1])


def _margin(traits: Traits) -> float:
    return _MARGIN if traits.margin is None else traits.margin


def _at_best(before: Costs, after: Costs, margin: float) -> float:
    """What a change would save if others took away the copies and reformats that it leaves; 0 if that is too little."""
    old = sum(before.values())
    gain = old - sum(time for (_, work), time in after.items() if work not in (Work.COPIES, Work.REFORMATS))
    return gain if gain > max(margin * old, _LEAST_GAIN_OF_A_MEMBER_US) else 0


def _figures(old: float, new: float) -> str:
    """The times are those of the work that differs: what both sides have, such as a layer that stays, is in neither."""
    if max(old, new) < NOTHING_US:
        return "estimated to make no difference"
    if new < NOTHING_US:
        return f"estimated to remove {old:.1f} us of work and to add none"
    if old < NOTHING_US:
        return f"estimated to add {new:.1f} us of work and to remove none"
    return f"the work that changes is estimated at {old:.1f} us before and {new:.1f} us after"


def _unknown(side: Side, nodes: Iterable[Node]) -> _Layers:
    def sizes(node: Node) -> tuple[int | None, ...]:
        return tuple(side.sample_info(name).size for name in (*node.inputs, *node.outputs))

    return Counter((node.op, sizes(node)) for node in nodes if is_unknown(side, node))


def _named(layers: _Layers) -> str:
    return " and ".join(sorted({op for op, _ in layers}))


def _unjudged(verdict: Verdict, layers: _Layers, verb: str) -> Verdict:
    message = f"the cost model does not know the time of the {_named(layers)} that it would {verb}"
    return replace(
        _worth_tuning(verdict, message), rank=(0,), code="unknown-layer", gain_us=0, hope=0, is_harmless=False
    )


def _worth_tuning(verdict: Verdict, doubt: str) -> Verdict:
    return replace(
        verdict, pays=False, code="worth-tuning", message=f"{doubt}; --tune tells whether it is faster on your engine"
    )
