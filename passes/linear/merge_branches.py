"""Merges linear branches that read one tensor and are added up, as in RepVGG, ACNet and DBB."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from rewriter.pass_api import Axis, Candidate, Context, Edit, Example, Graph, Node, Pass, Refusal, Refused, Traits

from ..common.tensors import channels_of, require_constants
from .layers import MERGED, Layer, emit, is_open, layer_of
from .maps import Map, averaging, chained, negated, summed

_MOST_NODES = 12  # of one branch


@dataclass(frozen=True)
class _Term:
    """The operand `name` of a sum, which `layers` make from `source`."""

    name: str
    is_negative: bool
    source: str
    layers: Sequence[Layer]

    @property
    def strides(self) -> tuple[tuple[int, int], ...]:
        """Each axis that has a stride, with the product of its strides."""
        products: dict[int, int] = {}
        for layer in self.layers:
            for index, axis in enumerate(layer.map.conv.axes):
                if axis.stride > 1:
                    products[index] = products.get(index, 1) * axis.stride
        return tuple(sorted(products.items()))


class MergeBranches(Pass):
    """RepVGG, MobileOne, ACNet and DBB are trained with parallel branches, and are often exported with them. A branch
    is the tensor itself, or any chain that `merge-chains` could merge. Branches may differ in kernel, dilation, padding
    and groups, but not in stride. The sum may be written with Add, Sub and Sum, and its other terms stay. The weights
    are added in FP64 and rounded once; quantized ones are refused.

    Refusals:
        border-would-change: A layer pads with zeros where the merged one would see other values.
    """

    summary = "Merge parallel linear branches that are added up, as in RepVGG, into one convolution"
    traits = Traits(marks=(MERGED,))
    example = Example(
        "float[1,16,8,8] x",
        before="a = Conv<pads=[1,1,1,1]>(x, float[16,16,3,3]); b = Conv(x, float[16,16,1,1]); y = Sum(a, b, x)",
        after="y = Conv<pads=[1,1,1,1]>(x, float[16,16,3,3])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not any(node.op == "Conv" for node in graph.nodes):
            return
        inner: set[Node] = set()
        found: list[Candidate | Refusal] = []
        for node in reversed(graph.nodes):
            if node not in inner and _is_sum(graph, node):
                sums, terms = _terms(graph, node)
                inner.update(sums)
                found += _offers(graph, sums, terms)
        yield from reversed(found)


def _is_sum(graph: Graph, node: Node) -> bool:
    if node.op not in ("Add", "Sub", "Sum") or not is_open(node) or any(map(graph.is_constant, node.inputs)):
        return False
    return channels_of(graph, node.outputs[0]) > 0 and len(set(node.inputs)) == len(node.inputs)


def _terms(graph: Graph, root: Node) -> tuple[list[Node], list[_Term]]:
    """The nodes of a nested sum, from its root on, and their operands in the order written."""
    sums, terms = [], []
    pending = [(root.outputs[0], False)]
    while pending:
        name, is_negative = pending.pop()
        node = graph.producer(name)
        is_inner = graph.sole_consumer(name) and graph.info(name).shape == graph.info(root.outputs[0]).shape
        if node is not None and (node is root or (is_inner and _is_sum(graph, node))):
            sums.append(node)
            signs = [is_negative, not is_negative] if node.op == "Sub" else [is_negative] * len(node.inputs)
            pending += reversed(list(zip(node.inputs, signs, strict=True)))
            continue
        layers: list[Layer] = []
        source = name
        while len(layers) < _MOST_NODES and graph.sole_consumer(source):
            layer = layer_of(graph, graph.producer(source))
            if layer is None:
                break
            layers.insert(0, layer)
            source = layer.source
        terms.append(_Term(name, is_negative, source, layers))
    return sums, terms


def _map_of(graph: Graph, term: _Term) -> Map:
    for node in _convolutions([term]):
        require_constants(graph, node)
    _, channels, *lengths = graph.info(term.name).shape or ()
    assert isinstance(channels, int)
    maps = [layer.map for layer in term.layers] or [averaging(channels, [Axis()] * len(lengths))]
    result = functools.reduce(chained, maps)
    return negated(result) if term.is_negative else result


def _convolutions(terms: Sequence[_Term]) -> list[Node]:
    return [layer.node for term in terms for layer in term.layers if layer.node.op == "Conv"]


def _offers(graph: Graph, sums: Sequence[Node], terms: Sequence[_Term]) -> Iterator[Candidate | Refusal]:
    shape = graph.info(sums[0].outputs[0]).shape
    parallel: dict[object, list[_Term]] = defaultdict(list)
    for term in terms:
        if graph.info(term.name).shape == shape:
            parallel[term.source, term.strides].append(term)
    for group in (group for group in parallel.values() if len(group) > 1 and _convolutions(group)):
        legal, maps = [], []
        for term in group:
            try:
                maps.append(_map_of(graph, term))
                legal.append(term)
            except Refused as refused:
                yield Refusal([*_convolutions([term]), sums[0]][0], refused.code, str(refused))
        if len(legal) < 2 or not (convs := _convolutions(legal)):
            continue
        try:
            merged = summed(maps)
        except Refused as refused:
            yield Refusal(convs[0], refused.code, str(refused))
            continue
        others = [term for term in terms if not any(term is each for each in legal)]
        nodes = [convs[0], *(layer.node for term in legal for layer in term.layers), *sums]
        build = partial(_build, sums[0], convs[0], legal[0].source, merged, others)
        yield Candidate(list(dict.fromkeys(nodes)), build, f"merge {len(legal)} branches into {merged.conv}")


def _build(root: Node, like: Node, source: str, merged: Map, others: Sequence[_Term], edit: Edit) -> None:
    result = emit(edit, like, source, merged)
    for term in others:
        result = edit.op("Sub" if term.is_negative else "Add", result, term.name)
    edit.replace(root.outputs[0], result)
