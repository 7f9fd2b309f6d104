"""The cost model of classic TensorRT: its kernels, its copies, and the reformats between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from rewriter.graph import arguments, operators
from rewriter.graph.change import Change, Side
from rewriter.graph.model import Infos
from rewriter.graph.node import Node, id_of
from rewriter.graph.operators import POINTWISE
from rewriter.graph.tensors import Shape
from rewriter.targets.gpu.classic_kernels import FIXED_US, SLOWDOWN, layer_us, slow_layer_us
from rewriter.targets.gpu.classic_layout import Layouts
from rewriter.targets.gpu.costs import (
    BYTES,
    NOTHING_US,
    RATES,
    TRIFLE_US,
    Costs,
    Work,
    has_unknown_size,
    is_unknown,
    layer_of,
    reorders,
    sampled,
)

_RATE: dict[str, float] = RATES["tensorrt"]["per_million"]  # microseconds for a million elements
_COPY_DOUBT = 0.25  # the share by which new copies may take longer than estimated
_LEAST_GAIN_US = 1.0
_NEED_OPERANDS = POINTWISE | operators.RESHAPES  # to cost anything
_READ_IN_PLACE = POINTWISE | operators.WEIGHTED | {"Concat"}
_MOST_LAYERS = 1024  # whose times are kept, as a model repeats its layers
_FARTHEST = 24  # steps after a change, through nodes that take on its layout


class Classic:
    launch_us = FIXED_US["layer"]

    def __init__(self, precision: str, is_slow: bool = False) -> None:
        """`is_slow` stands for a small GPU in place of the measured one."""
        self._precision = precision
        self._layer_us = functools.lru_cache(_MOST_LAYERS)(slow_layer_us if is_slow else layer_us)
        self._scale = BYTES[precision] / BYTES["fp16"] * (SLOWDOWN["work"] if is_slow else 1)
        self._standing: tuple[Layouts, int, Infos, Infos] | None = None  # with its scope's state then

    def _layouts(self, side: Side) -> Layouts:
        """Many candidates are weighed against a scope before it changes, so what is known of it is kept."""
        if isinstance(side, Change):
            return Layouts(side)
        if self._standing:
            layouts, revision, infos, samples = self._standing
            has_same_shapes = infos is side.infos and samples is side.samples
            if layouts.side is side and revision == side.model.revision and has_same_shapes:
                return layouts.retraced()
        self._standing = Layouts(side), side.model.revision, side.infos, side.samples
        return self._standing[0]

    def costs(self, side: Side, nodes: Sequence[Node]) -> Costs | None:
        layouts, scale = self._layouts(side), self._scale
        costs: Costs = {}
        reformatted: set[str] = set()
        for node in nodes:
            is_layer = node.op in operators.WEIGHTED
            if node.op in ("Identity", "Shape") or not (is_layer or any(map(layouts.is_data, node.outputs))):
                continue
            if node.op in _NEED_OPERANDS and not layouts.operands(node):
                continue
            if is_unknown(side, node):
                work, time = Work.OTHER, 0.0
            elif not is_layer:
                work, time = _kernel(layouts, node, scale)
            elif layer := layer_of(side, node):
                work, time = Work.LAYERS, self._layer_us(layer, self._precision)
            elif has_unknown_size(side, node):
                return None
            else:
                work, time = Work.LAYERS, 0.0
            costs[id_of(node), work] = time
            names = _in_other_layout(layouts, node)
            if names and (names := [name for name in names if name not in reformatted]):
                reformatted.update(names)
                sizes = (layouts.elements(name, packed=True) * scale for name in names)
                costs[id_of(node), Work.REFORMATS] = sum(
                    FIXED_US["copy_launch"] + size * _RATE["reformat"] for size in sizes
                )
        return costs

    def affected(self, change: Change) -> list[Node]:
        scope, gone, layouts = change.scope, change.gone, self._layouts(change.scope)
        found: dict[Node, None] = {}
        for name in dict.fromkeys(name for node in (*change.removed, *change.added) for name in node.inputs):
            source = scope.producers.get(name)
            if source is not None and not (source in gone and gone.issuperset(scope.readers.get(name, ()))):
                staying = [node for node in (source, *layouts.readers(name)) if node not in gone]
                if staying and layouts.is_data(name):
                    found.update(dict.fromkeys(staying))
        ring = [reader for name in change.replaced for reader in layouts.readers(name)]
        after = Layouts(change)
        for _ in range(_FARTHEST):
            ring = [node for node in dict.fromkeys(ring) if node not in gone]
            if not ring:
                break
            found.update(dict.fromkeys(ring))
            turned = [node for node in ring if layouts.runs_packed(node) != after.runs_packed(node)]
            ring = [reader for node in turned for name in node.outputs for reader in layouts.readers(name)]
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


def _in_other_layout(layouts: Layouts, node: Node) -> list[str]:
    """The tensors that need a reformat on their way into a node, or from it out of the model."""
    packed, side, names = layouts.runs_packed(node), layouts.side, []
    for name in layouts.operands(node):
        if layouts.is_packed(name) != packed:
            names.append(name)
    if packed:
        names += filter(side.is_output, node.outputs)
    return [name for name in dict.fromkeys(names) if _layouts_differ(side.sample(name) or ())] if names else []


def _layouts_differ(shape: Shape) -> bool:
    """With one position, or one channel that stays alone, both layouts are the same bytes."""
    return len(shape) > 2 and math.prod(shape[2:]) > 1 and shape[1] > 1


def _kernel(layouts: Layouts, node: Node, scale: float) -> tuple[Work, float]:
    """The time of a node without weights, which is a trifle if it is fused or only renames memory."""
    side, packed = layouts.side, layouts.runs_packed(node)
    if node.op in operators.RESHAPES or node.op == "Dropout" or layouts.is_fused_pad(node):
        return Work.COPIES, TRIFLE_US
    is_fused = node.op in POINTWISE and node.op != "Where" and layouts.is_fused(node)
    if is_fused and node.op not in ("Add", "Sum"):
        return Work.OTHER, TRIFLE_US
    reads = [layouts.elements(name, packed) * scale for name in layouts.operands(node)]
    if is_fused:
        second_read = min(reads) if len(reads) > 1 else 0
        return Work.OTHER, TRIFLE_US + second_read * _RATE["stream"]
    written = sum(layouts.elements(name, packed) for name in node.outputs) * scale
    if node.op == "Where":
        return Work.COPIES, FIXED_US["mask"] + written * _RATE["copy"]
    if node.op in operators.GLOBAL_POOLS or node.op in operators.REDUCTIONS:
        walked = math.prod((side.sample(node.inputs[0]) or ())[2:]) if packed else 0
        walk = min(walked * FIXED_US["position"], FIXED_US["longest_walk"])
        return Work.OTHER, FIXED_US["launch"] + max(sum(reads) * 2 * _RATE["stream"], walk)
    if node.op == "Concat":
        return Work.COPIES, _concat_us(layouts, node, scale)
    if node.op in ("Slice", "Split"):
        return Work.COPIES, _slice_us(layouts, node, written)
    if node.op == "Pad":
        return Work.COPIES, FIXED_US["copy_launch"] + written * _RATE["pad"]
    if node.op in operators.MOVES:
        return Work.COPIES, _shuffle_us(layouts, node, written)
    if node.op in operators.NORMS or node.op in operators.SOFTMAXES:
        return Work.OTHER, FIXED_US["launch"] + max([*reads, written]) * _RATE["norm"]
    return Work.OTHER, FIXED_US["launch"] + (sum(reads) + written) * _RATE["stream"]


def _concat_us(layouts: Layouts, node: Node, scale: float) -> float:
    """A layer that nothing else reads writes straight into a Concat of whole vectors; other inputs are copied."""
    time, rank = TRIFLE_US, len(layouts.side.sample(node.outputs[0]) or (0,))
    on_channels = node.attribute("axis", 1) % rank == 1
    if layouts.runs_packed(node):
        on_channels = layouts.is_aligned_on_channels(node)
    for name in layouts.operands(node):
        source = layouts.side.producer(name)
        is_computed = source is not None and (source.op in operators.WEIGHTED or source.op in POINTWISE)
        in_place = on_channels and is_computed and layouts.is_packed(name) == layouts.runs_packed(node)
        if not in_place:
            time += FIXED_US["copy_launch"] + layouts.elements(name) * scale * _RATE["copy"]
    return time


def _slice_us(layouts: Layouts, node: Node, written: float) -> float:
    """A run of channels is read in place by a layer or an activation."""
    side = layouts.side
    readers = [reader for name in node.outputs for reader in layouts.readers(name)]
    in_place = all(reader.op in _READ_IN_PLACE for reader in readers)
    if in_place and layouts.is_aligned_on_channels(node) and not any(map(side.is_output, node.outputs)):
        return TRIFLE_US
    is_strided = any(step != 1 for step in arguments.listed(sampled(side), node, "steps") or ())
    return FIXED_US["copy_launch"] * len(node.outputs) + written * (_RATE["pad"] if is_strided else _RATE["copy"])


def _shuffle_us(layouts: Layouts, node: Node, written: float) -> float:
    """Transposes with only reshapes between them run as one."""
    side = layouts.side
    if node.op == "Transpose":
        source = side.producer(node.inputs[0])
        while source is not None and source.op in operators.RESHAPES and len(layouts.readers(source.outputs[0])) == 1:
            source = side.producer(source.inputs[0])
        follows_one = source is not None and source.op == "Transpose" and reorders(side, source)
        if not reorders(side, node) or (source and follows_one and len(layouts.readers(source.outputs[0])) == 1):
            return TRIFLE_US
    data, result = side.sample(node.inputs[0]) or (), side.sample(node.outputs[0]) or ()
    has_unit_axis = data[-1:] == result[-1:] == (1,)
    return FIXED_US["copy_launch"] + written * _RATE["shuffle"] * (_RATE["unit_axis"] if has_unit_axis else 1)
