"""Convolves the parts of a Concat apart, where some can then be convolved before they are enlarged."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rewriter.pass_api import (
    GPUS,
    Candidate,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    arguments,
    emit_convolution,
    operators,
)
from rewriter.pass_api.internal import Array, NodePass, Offers, counted, require_weights

from ..common.builds import replacing, taking
from ..common.channelwise import joins_channels
from ..common.marks import KEPT_APART, require_open
from ..common.tensors import channels_of, is_dequantized
from ..common.traits import only_on_classic
from .layers import HARMLESS

_SPREADS = {"Expand", "Tile"}


class SplitConcatConv(NodePass):
    """A 1x1 convolution of a Concat is the sum of one convolution for each part. It also commutes with an Expand or a
    Tile that spreads one position over many, and with a Resize of any mode. So such parts are convolved while they are
    small, and only the results are enlarged and added. That suits global context, as in ECAPA-TDNN and DeepLab, and
    the pyramid heads of segmentation networks. A convolution straight after one Resize is served too.
    """

    summary = "Convolve the parts of a Concat ahead of the Expand or the Resize that enlarges them, and add the results"
    targets = GPUS
    traits = only_on_classic(Traits(partial_sums=True, marks=(KEPT_APART,), composes=True))
    ops = ("Conv",)
    example = Example(
        "float[1,16,100] x, float[1,32,1] g",
        before="a = Expand(g, [1,32,100]); b = Concat<axis=1>(x, a); y = Conv(b, float[8,48,1])",
        after="a = Conv(x, float[8,16,1]); b = Conv(g, float[8,32,1]); y = Add(a, b)",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        source = _beyond_quantizers(graph, node.inputs[0])
        conv = graph.convolution(node)
        if conv is None or conv.groups > 1 or not _is_pointwise(conv):
            return
        join = graph.producer(source)
        joins = [join] if join and joins_channels(graph, join) else []
        parts = _parts(graph, joins[0].inputs if joins else [source])
        enlarging = [each for part in parts for each in part.nodes]
        if not enlarging or all(part.is_spread for part in parts):
            return
        require_weights(graph, node)
        require_open(node, context, *HARMLESS)
        if is_dequantized(graph, *node.inputs):
            raise Refused("quantization-would-change", "the parts of its sum would have no scales")
        summary = f"run {conv} on {counted(sum(bool(part.nodes) for part in parts), 'part')} before enlarging"
        yield Candidate(list(dict.fromkeys([node, *joins, *enlarging])), replacing(node, _summed, conv, parts), summary)


@dataclass(frozen=True)
class _Part:
    """Some of the convolution's input `channels`. The `nodes`, if any, enlarge `data` to them."""

    data: str
    channels: Array
    nodes: tuple[Node, ...] = ()
    is_spread: bool = False  # whether broadcasting does all that the nodes do


def _is_pointwise(conv: Convolution) -> bool:
    return all(axis.span == axis.stride == 1 and axis.begin == axis.end == 0 for axis in conv.axes)


def _beyond_quantizers(graph: Graph, name: str) -> str:
    while (source := graph.producer(name)) and source.op in operators.QUANTIZERS:
        name = source.inputs[0]
    return name


def _only_spreads(graph: Graph, node: Node) -> bool:
    """Whether each axis stays as it is, or grows from one position. The channels stay."""
    before, after = graph.info(node.inputs[0]).shape or (), graph.info(node.outputs[0]).shape or ()
    if len(before) != len(after) or channels_of(graph, node.inputs[0]) != channels_of(graph, node.outputs[0]):
        return False
    if node.op in operators.RESIZES:
        return arguments.resizing(graph, node).is_plain and set(before[2:]) == {1} and before[0] == after[0]
    return node.op == "Expand" or all(old in (1, new) for old, new in zip(before, after, strict=True))


def _only_enlarges(graph: Graph, node: Node) -> bool:
    """Whether a Resize leaves the channels alone, and is not known to shrink an axis."""
    resizing = arguments.resizing(graph, node)
    if not resizing.is_plain or channels_of(graph, node.inputs[0]) != channels_of(graph, node.outputs[0]):
        return False
    if resizing.by == "scales":
        return resizing.scales is not None and resizing.scales[1] == 1 <= min(resizing.scales)
    sizes = zip(graph.info(node.inputs[0]).shape or (), graph.info(node.outputs[0]).shape or (), strict=True)
    return not any(isinstance(old, int) and isinstance(new, int) and new < old for old, new in sizes)


def _part(graph: Graph, name: str, channels: Array) -> _Part:
    nodes, data = [], name
    while (node := graph.producer(data)) and node.op in _SPREADS | operators.RESIZES and _only_spreads(graph, node):
        nodes.append(node)
        data = node.inputs[0]
    if nodes:
        return _Part(data, channels, tuple(nodes), is_spread=True)
    if node and node.op in operators.RESIZES and _only_enlarges(graph, node):
        return _Part(node.inputs[0], channels, (node,))
    return _Part(name, channels)


def _parts(graph: Graph, names: Sequence[str]) -> list[_Part]:
    """Empty if the channels of one are not known."""
    parts, start = [], 0
    for name in names:
        width = channels_of(graph, name)
        if not width:
            return []
        parts.append(_part(graph, name, np.arange(start, start + width)))
        start += width
    return parts


def _resized(edit: Edit, resize: Node, data: str) -> str:
    """A copy of the Resize, for data with other channels."""
    channels, along = edit.sizes(data)[1], arguments.axes(edit, resize) or []
    values = {}
    if arguments.resizing(edit, resize).by == "sizes" and 1 in along:
        sizes, place = arguments.tensor(edit, resize, "sizes"), along.index(1)
        pieces = [edit.slice(sizes, {0: (0, place)})] if place else []
        pieces.append(edit.ints([channels]))
        if place + 1 < len(along):
            pieces.append(edit.slice(sizes, {0: (place + 1, len(along))}))
        values["sizes"] = edit.op("Concat", *pieces, axis=0)
    [result] = edit.restated(resize, [data, *resize.inputs[1:]], **values)
    batch, _, *positions = edit.sizes(resize.outputs[0])
    edit.declare(result, [batch, channels, *positions])
    return result


def _summed(edit: Edit, node: Node, conv: Convolution, parts: Sequence[_Part]) -> str:
    """Parts of one shape share a convolution. That of the full-sized ones comes last, so that it takes on the sum."""
    families: dict[object, list[_Part]] = defaultdict(list)
    for part in sorted(parts, key=lambda each: (each.is_spread, not each.nodes)):
        shape = edit.info(part.data).shape or ()
        families[(shape[0], *shape[2:]) if part.is_spread else part.nodes].append(part)
    terms: list[str] = []
    for family in families.values():
        channels, first = np.concatenate([part.channels for part in family]), family[0]
        data = edit.op("Concat", *(part.data for part in family), axis=1) if len(family) > 1 else first.data
        bias = None if terms else np.asarray
        term = emit_convolution(edit, node, replace(conv, inputs=len(channels)), data, taking(channels, 1), bias)
        terms.append(_resized(edit, first.nodes[0], term) if first.nodes and not first.is_spread else term)
    return functools.reduce(lambda total, term: edit.op("Add", total, term), terms)
