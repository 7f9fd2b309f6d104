"""The cost model of classic TensorRT: its kernels, its copies, and the reformats between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence

from rewriter.graph import operators
from rewriter.graph.change import Change, Side
from rewriter.graph.model import Infos, Scope
from rewriter.graph.node import Node, id_of
from rewriter.graph.operators import POINTWISE
from rewriter.graph.tensors import Shape
from rewriter.targets.gpu.classic_int8 import Int8Flow
from rewriter.targets.gpu.classic_kernels import FIXED_US, KERNELS, SLOWDOWN, layer_us, slow_layer_us
from rewriter.targets.gpu.classic_layout import Layouts
from rewriter.targets.gpu.classic_myelin import Signs, unaligned_heads_us, waste_of
from rewriter.targets.gpu.classic_others import Others
from rewriter.targets.gpu.costs import (
    BYTES,
    NOTHING_US,
    RATES,
    Costs,
    Layer,
    Work,
    has_unknown_size,
    is_unknown,
    layer_of,
)

_COPY_DOUBT = 0.25  # the share by which new copies may take longer than estimated
_LEAST_GAIN_US = 1.0
_NEED_OPERANDS = POINTWISE | operators.RESHAPES  # to cost anything
_MOST_LAYERS = 1024  # whose times are kept, as a model repeats its layers
_FARTHEST = 24  # steps after a change, through nodes that take on its layout
_FARTHEST_RETYPED = 6  # and around it, in a Q/DQ model
_FLOAT_RESULT_US: float = RATES["tensorrt"]["per_million"]["float_result"]


class Classic:
    launch_us = FIXED_US["layer"]

    def __init__(self, precision: str, is_explicit: bool = False, is_slow: bool = False) -> None:
        """`is_slow` stands for a small GPU in place of the measured one.

        `is_explicit` says that Q/DQ nodes decide what runs in INT8. Otherwise all of an INT8 build counts as INT8.
        """
        self._precision, self._is_explicit = precision, is_explicit and precision == "int8"
        self._layer_us = functools.lru_cache(_MOST_LAYERS)(slow_layer_us if is_slow else layer_us)
        self._slowdown = SLOWDOWN["work"] if is_slow else 1
        self._standing: tuple[Layouts, int, Infos, Infos] | None = None  # with its scope's state then

    def slowed(self) -> Classic:
        return Classic(self._precision, self._is_explicit, is_slow=True)

    def _layouts(self, side: Side) -> Layouts:
        """Many candidates are weighed against a scope before it changes, so what is known of it is kept."""
        if isinstance(side, Change):
            signs = self._standing_layouts(side.scope).myelin.signs
            return Layouts(side, signs.with_those_in(side, side.added))
        return self._standing_layouts(side).retraced()

    def _standing_layouts(self, side: Scope) -> Layouts:
        if self._standing:
            layouts, revision, infos, samples = self._standing
            has_same_shapes = infos is side.infos and samples is side.samples
            if layouts.side is side and revision == side.model.revision and has_same_shapes:
                return layouts
        layouts = Layouts(side, Signs().with_those_in(side, side.members))
        self._standing = (layouts, side.model.revision, side.infos, side.samples)
        return layouts

    def costs(self, side: Side, nodes: Sequence[Node]) -> Costs | None:
        layouts = self._layouts(side)
        int8 = Int8Flow(layouts) if self._is_explicit else None
        scale = self._scale("fp16" if int8 else self._precision)
        others, costs = Others(layouts, scale, int8), Costs()
        reformatted: set[str] = set()
        for node in nodes:
            is_layer = node.op in operators.WEIGHTED
            if node.op in ("Identity", "Shape") or not (is_layer or any(map(layouts.flow.is_data, node.outputs))):
                continue
            if node.op in _NEED_OPERANDS and not layouts.operands(node):
                continue
            if is_unknown(side, node):
                work, time = Work.OTHER, 0.0
            elif not is_layer:
                work, time = others.cost(node)
            elif layer := layer_of(side, node):
                work, time = Work.LAYERS, self._by_type_us(layouts, int8, node, layer)
            elif has_unknown_size(side, node):
                return None
            else:
                work, time = Work.LAYERS, 0.0
            costs[id_of(node), work] = time
            names = _in_other_layout(layouts, node)
            if int8:  # a Q or a DQ node that is a copy changes the layout too
                names = [] if node.op in operators.QUANTIZERS else [n for n in names if not int8.is_behind_a_copy(n)]
            if names and (names := [name for name in names if name not in reformatted]):
                reformatted.update(names)
                sizes = (layouts.elements(name, packed=True) * scale for name in names)
                costs[id_of(node), Work.REFORMATS] = sum(map(KERNELS["reformat"].us, sizes))
        return costs

    def _scale(self, precision: str) -> float:
        return BYTES[precision] / BYTES["fp16"] * self._slowdown

    def _by_type_us(self, layouts: Layouts, int8: Int8Flow | None, node: Node, layer: Layer) -> float:
        if int8 is None:
            return self._weighted_us(layouts, node, layer, self._precision)
        if not int8.runs_in_int8(node):
            return self._weighted_us(layouts, node, layer, "fp16")
        floats = 0 if int8.writes_int8(node) else math.prod(layer.result) / 1e6
        return self._weighted_us(layouts, node, layer, "int8") + floats * _FLOAT_RESULT_US * self._slowdown

    def _weighted_us(self, layouts: Layouts, node: Node, layer: Layer, precision: str) -> float:
        if node.op != "MatMul" or node not in layouts.myelin:
            return self._layer_us(layer, precision)
        if len(layouts.operands(node)) > 1:
            heads = unaligned_heads_us(layouts.side, node, layer) * self._scale(precision)
            return self._layer_us(layer, precision) + heads
        return self._layer_us(layer._replace(waste=waste_of(layer)), precision)

    def affected(self, change: Change) -> list[Node]:
        scope, gone, layouts = change.scope, change.gone, self._layouts(change.scope)
        found: dict[Node, None] = {}
        for name in dict.fromkeys(name for node in (*change.removed, *change.added) for name in node.inputs):
            source = scope.producers.get(name)
            if source is not None and not (source in gone and gone.issuperset(scope.readers.get(name, ()))):
                staying = [node for node in (source, *layouts.readers(name)) if node not in gone]
                if staying and layouts.flow.is_data(name):
                    found.update(dict.fromkeys(staying))
        ring = [reader for name in change.replaced for reader in layouts.readers(name)]
        after = self._layouts(change)
        for _ in range(_FARTHEST):
            ring = [node for node in dict.fromkeys(ring) if node not in gone]
            if not ring:
                break
            found.update(dict.fromkeys(ring))
            turned = [node for node in ring if _setting(layouts, node) != _setting(after, node)]
            ring = [reader for node in turned for name in node.outputs for reader in layouts.readers(name)]
        if self._is_explicit:
            found.update(dict.fromkeys(_retyped(change, layouts, found)))
        return list(found)

    def is_doubtful(self, gain: float, before: Costs, after: Costs, margin: float) -> bool:
        """Removing a copy is a sure gain. The time of another kernel for a layer, and of a new copy, is less sure."""
        layers = sum(time for (_, work), time in before.items() if work is Work.LAYERS)
        copies = sum(time for (_, work), time in after.items() if work in (Work.COPIES, Work.REFORMATS))
        if sum(after.values()) < NOTHING_US:
            return False
        further = sum(work is Work.LAYERS for _, work in after) - sum(work is Work.LAYERS for _, work in before)
        doubt = margin * layers + _COPY_DOUBT * copies + FIXED_US["fp32_layer"] * max(further, 0)
        return gain <= max(doubt, _LEAST_GAIN_US)


def _retyped(change: Change, before: Layouts, near: Collection[Node]) -> list[Node]:
    """The nodes from a change up to the next layers on both sides. It may decide which of them take or give INT8."""
    scope, seen = change.scope, dict.fromkeys([*change.removed, *near])
    ring = [node for node in seen if node in change.gone or node.op not in operators.WEIGHTED]
    for _ in range(_FARTHEST_RETYPED):
        sources = (scope.producer(name) for node in ring for name in before.operands(node))
        readers = (reader for node in ring for name in node.outputs for reader in before.readers(name))
        reached = [node for node in dict.fromkeys([*sources, *readers]) if node and node not in seen]
        seen.update(dict.fromkeys(reached))
        ring = [node for node in reached if node.op not in operators.WEIGHTED]
    return [node for node in seen if node not in change.gone]


def _setting(layouts: Layouts, node: Node) -> tuple[bool, bool]:
    return layouts.writes_packed(node), node in layouts.myelin


def _in_other_layout(layouts: Layouts, node: Node) -> list[str]:
    """The tensors that need a reformat on their way into a node, or from it out of the model."""
    packed, side, names = layouts.reads_packed(node), layouts.side, []
    for name in layouts.operands(node):
        if layouts.is_packed(name) != packed:
            names.append(name)
    if layouts.writes_packed(node):
        names += filter(side.is_output, node.outputs)
    return [name for name in dict.fromkeys(names) if _layouts_differ(side.sample(name) or ())] if names else []


def _layouts_differ(shape: Shape) -> bool:
    """With one position, or one channel that stays alone, both layouts are the same bytes."""
    return len(shape) > 2 and math.prod(shape[2:]) > 1 and shape[1] > 1
