"""The blocks that wait to be timed, in the order of what their timing is expected to gain for its builds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import NormalDist

from rewriter.graph import operators
from rewriter.graph.change import Change
from rewriter.graph.node import Node, id_of
from rewriter.targets.base import Verdict
from rewriter.targets.gpu.classic_kernels import layer_us
from rewriter.targets.gpu.costs import layer_of
from rewriter.tune.blocks import Block

_ERROR = 0.5  # the deviation of the logarithm of an estimated speedup
_UNSEEN_US = 2.0  # that any rewrite may move in ways that the estimate does not see
_UNSEEN_SHARE = 0.3  # the same, of the time of the layers that it rewrites and is estimated not to change
_UNKNOWN_US = 20.0  # for work that has no estimate
_HOPELESS = 3  # times as long
_LEAST_SHARE = 0.002  # of the model's time, that a timing must be expected to gain
_LEFT_TO_TIMING = ("worth-tuning", "unknown-layer")  # the user is told that tuning settles these


def _times(change: Change, estimate: Verdict) -> tuple[float, float]:
    """Before and after, with room for what the estimate does not know."""
    layers = (layer_of(change.scope, node) for node in change.removed if node.op in operators.WEIGHTED)
    layers_us = sum(layer_us(layer, "fp16") for layer in layers if layer)
    unseen = _UNSEEN_US + _UNSEEN_SHARE * max(layers_us - estimate.before_us, 0)
    if estimate.code == "unknown-layer" or not (estimate.before_us or estimate.gain_us):
        unseen += _UNKNOWN_US if estimate.pays or estimate.code in _LEFT_TO_TIMING else 0
    return estimate.before_us + unseen, max(estimate.before_us - estimate.gain_us, 0) + unseen


def is_hopeless(change: Change, estimate: Verdict) -> bool:
    before, after = _times(change, estimate)
    return after > _HOPELESS * before and not estimate.pays and estimate.code not in _LEFT_TO_TIMING


def _expected_gain(chosen_us: float, other_us: float) -> float:
    """From learning both times, and taking the other where it is faster. Their ratio has a log-normal error."""
    middle, normal = math.log(chosen_us / other_us) / _ERROR, NormalDist()
    return chosen_us * normal.cdf(middle + _ERROR / 2) - other_us * normal.cdf(middle - _ERROR / 2)


def _kind(change: Change) -> Hashable:
    return tuple(tuple(sorted({node.op for node in nodes})) for nodes in (change.removed, change.added))


def _offer(change: Change) -> Hashable:
    """Equal when a rewrite is offered again after others have changed its neighbours, or only lifted its layers."""
    old = [node for node in change.removed if node.op in operators.WEIGHTED]
    new = [node for node in change.added if node.op in operators.WEIGHTED]
    if not old:
        return frozenset(map(id_of, change.removed)), _kind(change)
    before = frozenset((id_of(node), change.scope.sample_info(node.input(1)).size) for node in old)
    return change.scope.path, before, tuple((node.op, change.sample_info(node.input(1)).size) for node in new)


@dataclass(eq=False)
class Item:
    """A distinct block, with the `places` that repeat it. `shown_us` is a difference that is yet to be borne out."""

    block: Block
    kind: Hashable
    estimate: Verdict
    before_us: float
    after_us: float
    shown_us: float | None
    places: set[frozenset[Node]] = field(default_factory=set)
    promise_us: float = 0
    rival: Item | None = None  # what is applied in its place, if that has yet to be timed


class Agenda:
    """Of one rewriting of the model."""

    def __init__(self) -> None:
        self._items: dict[str, Item] = {}
        self._best: dict[Node, tuple[float, frozenset[Node], Verdict]] = {}  # the paying rewrite that saves most
        self._measured: dict[Node, float] = {}  # the most that a timed rewrite of the node saves
        self._offers: dict[Hashable, tuple[int, list[tuple[Item, frozenset[Node]]]]] = {}  # with the model's revision

    def _entries(self, change: Change) -> list[tuple[Item, frozenset[Node]]]:
        """What waits for this offer. Only its last form counts, as that is the one in the finished model."""
        offer, revision = _offer(change), change.scope.model.revision
        if offer in self._offers and self._offers[offer][0] != revision:
            for item, place in self._offers.pop(offer)[1]:
                item.places.discard(place)
        return self._offers.setdefault(offer, (revision, []))[1]

    def note(self, change: Change, estimate: Verdict, verdict: Verdict) -> None:
        """A measured gain can be on another scale than the estimates, so it only ever lowers one."""
        self._entries(change)
        gain = min(verdict.timed_us or math.inf, estimate.gain_us) if verdict.pays else 0
        for node in change.removed:
            if verdict.timed_us:
                self._measured[node] = max(self._measured.get(node, 0), verdict.timed_us)
            if gain > self._best.get(node, (0,))[0]:
                self._best[node] = gain, change.gone, estimate

    def add(self, block: Block, change: Change, estimate: Verdict, shown_us: float | None = None) -> None:
        if block.key not in self._items:
            self._items[block.key] = Item(block, _kind(change), estimate, *_times(change, estimate), shown_us)
        self._entries(change).append((self._items[block.key], change.gone))
        self._items[block.key].places.add(change.gone)

    def _weigh(self, item: Item) -> None:
        """Against the rewrite of the same nodes that is applied, or else against leaving them."""
        offers = [self._best[node] for place in item.places for node in place if node in self._best]
        gain, place, estimate = max(offers, key=lambda offer: offer[0], default=(0.0, frozenset(), item.estimate))
        measured = max((self._measured.get(node, 0) for each in item.places for node in each), default=0)
        if item.shown_us is not None:
            each = item.shown_us
        elif item.estimate.pays and 0 < measured < item.estimate.gain_us:  # it may beat what has been timed
            each = item.estimate.gain_us
        elif estimate == item.estimate or gain <= item.estimate.gain_us:
            times = item.before_us, item.after_us
            each = _expected_gain(*(reversed(times) if item.estimate.pays else times))
        else:
            each = _expected_gain(item.before_us - gain, item.after_us) if item.before_us > gain else 0
            untimed = (other for other in self._items.values() if other.shown_us is None and place in other.places)
            item.rival = next((other for other in untimed if other.estimate == estimate), None)
        item.promise_us = each * len(item.places)

    def worth_timing(self, model_us: float | None) -> list[Item]:
        offered = [item for item in self._items.values() if item.places]
        for item in offered:
            self._weigh(item)
        least = _LEAST_SHARE * (model_us or 0)
        found = [item for item in offered if item.promise_us > least or item.estimate.code in _LEFT_TO_TIMING]
        for item in found[:]:
            if item.rival:  # a timing is compared only with a timing
                item.rival.promise_us = max(item.rival.promise_us, item.promise_us)
                found.append(item.rival)
        return list(dict.fromkeys(found))


def in_order(items: list[Item], unsurprising: Counter[Hashable]) -> list[Item]:
    """A kind of rewrite falls back with each timing that has only borne out its estimate."""

    def worth(item: Item) -> tuple[bool, float]:
        doubt = 1 + unsurprising[item.kind] if item.shown_us is None else 1
        return item.rival not in items, item.promise_us / item.block.effort / doubt

    return sorted(items, key=worth, reverse=True)
