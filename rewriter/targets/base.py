"""What every target's judge can answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rewriter.graph.change import Change
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.operators import CONVOLUTIONS
from rewriter.graph.tensors import numpy_type
from rewriter.graph.traits import Traits
from rewriter.pass_api.target import Target

UNJUDGED = ("required", "overflow", "neutral")  # the codes of changes that pay whatever they cost
_MOST_UNNEEDED_BYTES = 2**21


@dataclass(frozen=True)
class Verdict:
    """A judge's opinion of a change. Of a site's alternatives that pay, the one with the highest `rank` wins."""

    pays: bool
    rank: tuple[float, ...]
    code: str
    message: str
    gain_us: float = 0.0  # the estimated saving, where the judge estimates times
    before_us: float = 0.0  # the estimated time of the work that the change replaces
    timed_us: float | None = None  # the measured saving, if there is one
    context: tuple[Node, ...] = ()  # the nodes beside the change that the verdict depends on
    hope: float = 0.0  # for a change that does not pay: above 0 if it may with others, and the higher the likelier
    is_harmless: bool = False  # whether it has hope and loses so little that it is worth trying as the first of those


def _unneeded(change: Change, verdict: Verdict) -> Verdict:
    """For a rewrite that the parser would make itself: it is free, except in the file."""
    replaced = [change.scope.info(node.input(1)) for node in change.copies.values() if node.op in CONVOLUTIONS]
    size = sum(array.nbytes for array in change.constants.values())
    size -= sum((info.size or 0) * numpy_type(info.dtype).itemsize for info in replaced if info.dtype)
    if size > _MOST_UNNEEDED_BYTES:
        message = f"the parser takes the original, and the new weights would add {size / 1e6:.1f} MB to the file"
        return replace(verdict, pays=False, code="not-needed", message=message, hope=0, is_harmless=False)
    return replace(verdict, pays=True, code="neutral", message="it costs nothing, and lets other rewrites apply")


class Judge(ABC):
    """Decides for one target whether a change is worth making, from the change alone."""

    is_local = False  # whether a verdict depends only on the change and its neighbours

    def __init__(self, target: Target) -> None:
        self.target = target

    def __call__(self, change: Change) -> Verdict:
        verdict = self.weigh(change)
        if change.traits.required:
            return replace(verdict, pays=True, code="required", message="TensorRT cannot build the model without it")
        if change.traits.prevents_overflow and self.target.precision != "tf32":
            return replace(verdict, pays=True, code="overflow", message="the original can overflow in FP16")
        if change.traits.neutral:
            return _unneeded(change, verdict)
        return verdict

    @abstractmethod
    def weigh(self, change: Change) -> Verdict:
        """Compare the nodes that a change removes with those that it adds."""

    def needs_weights(self, sketch: Change) -> bool:
        """Whether a change must be written in full to be judged."""
        return False

    def together(self, end: Change, members: Sequence[Change]) -> Verdict:
        """Weigh the `end` that several changes come to. Each is one of the graph that those before it leave."""
        repairs = dict.fromkeys(code for member in members for code in member.traits.repairs)
        return self.weigh(replace(end, traits=Traits(repairs=tuple(repairs))))

    def burden(self, model: Model) -> tuple[float, ...]:
        """Figures of the whole model, weightiest first, which changes that are judged together must lower; if known."""
        time = self.estimate_us(model)
        return () if time is None else (time,)

    def estimate_us(self, model: Model) -> float | None:
        """For a GPU: the estimated time of the whole model but its `unknown_layers`, if there is one."""
        return None

    def speedup_range(self, speedup: float) -> tuple[float, float]:
        """For a GPU: where the speedup of a whole model likely lies, given its estimate."""
        return speedup, speedup

    def unknown_layers(self, model: Model) -> list[Node]:
        """For a GPU: the nodes whose time the estimate leaves out."""
        return []

    def slowest(self, model: Model) -> list[tuple[str, float]]:
        """For a GPU: what the estimated time goes to, each with its share, largest first."""
        return []

    def rules_out(self, scope: Scope, nodes: Collection[Node], traits: Traits) -> Verdict | None:
        """The verdict on a rewrite of these nodes, if it is plain without writing it that it cannot pay."""
        return None

    def placement(self, model: Model) -> dict[str, Any] | None:
        """For a DLA: the predicted `flops_share`, and the numbers of `subgraphs` and `fallbacks`."""
        return None

    def notes(self, model: Model, applied: Collection[Traits]) -> list[str]:
        """Advice for the report, given the rewritten model and the traits of the changes made to it."""
        return []
