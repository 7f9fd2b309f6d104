"""Whether a rewrite that adds arithmetic is safe on a small GPU, such as a Jetson's.

docs/cost-model.md has the rules.
"""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.graph import operators
from rewriter.graph.change import Change, Side
from rewriter.graph.node import Node
from rewriter.targets.gpu.classic import Classic
from rewriter.targets.gpu.classic_kernels import SLOWDOWN
from rewriter.targets.gpu.costs import Layer, layer_of

_LITTLE = 0.3  # a share of the multiply-adds, up to which the estimate alone decides


def _layers(side: Side, nodes: Sequence[Node]) -> list[Layer]:
    return [layer for node in nodes if node.op in operators.WEIGHTED and (layer := layer_of(side, node))]


def _multiply_adds(layers: Sequence[Layer]) -> int:
    return sum(layer.positions * layer.weights for layer in layers)


def doubt_on_a_slow_card(change: Change, context: Sequence[Node], measured: Classic) -> str | None:
    """Why the change may lose there, as a clause for the remark."""
    old, new = _layers(change.scope, change.removed), _layers(change, change.added)
    added = _multiply_adds(new) - _multiply_adds(old)
    if added <= 0:
        return None
    # The rates count whole tiles of the measured card, which hide what a bottleneck saves a card with smaller ones.
    is_bottleneck = added > _LITTLE * _multiply_adds(old) and not any(layer.conv.depthwise for layer in old)
    if len(new) < len(old) and is_bottleneck:
        return f"it adds {added:,} multiply-adds to save launches, which may lose on a small GPU such as a Jetson's"
    engine = measured.slowed()
    before = engine.costs(change.scope, [*change.removed, *context]) or {}
    after = engine.costs(change, [*change.added, *context]) or {}
    loss = sum(after.values()) - sum(before.values())
    if loss <= 0:
        return None
    card = f"a GPU that is {SLOWDOWN['work']} times slower, such as a Jetson's"
    return f"it adds {added:,} multiply-adds, and is estimated to lose {loss:.1f} us on {card}"
