"""Runs parallel stacks of like layers as one stack of grouped convolutions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Pass, Traits, operators
from rewriter.pass_api.internal import Array

from ..common.channelwise import joins_channels
from ..common.marks import PLACED, is_open
from ..common.tensors import channels_of, has_constants, has_fixed_pads
from ..common.traits import only_on_classic
from ..linear.layers import HARMLESS, in_type_of, values_of
from ..linear.maps import covering, placed, weight_shape

_SUMS = {"Add", "Mean", "Sum"}
_MOST_STEPS = 96  # of one stack
_LEAST_LAYERS = 2  # `merge-siblings` serves a single one
Rung = tuple[str, ...]  # one tensor of each stack


class GroupStacks(Pass):
    """Stacks that start at one tensor, run the same operators on tensors of the same shapes, and end in one sum or
    Concat, as in HiFi-GAN, become one stack whose convolutions have a group for each. That saves launches. Kernels of
    different lengths are padded with zeros to the longest, which adds arithmetic, and so is left to `--tune`.
    Quantized stacks are left.
    """

    summary = "Run parallel stacks of like layers as one stack of grouped convolutions"
    targets = GPUS
    traits = only_on_classic(Traits(marks=(PLACED,)))
    example = Example(
        "float[1,16,100] x",
        before="""a = Conv(x, float[16,16,1]); b = Relu(a); c = Conv(b, float[16,16,1])
                  d = Conv<pads=[1,1]>(x, float[16,16,3]); e = Relu(d); f = Conv(e, float[16,16,1]); y = Add(c, f)""",
        after="""a = Conv<pads=[1,1]>(x, float[32,16,3]); b = Relu(a); c = Conv<group=2>(b, float[32,16,1])
                 d = Slice(c, [0], [16], [1]); e = Slice(c, [16], [32], [1]); y = Add(d, e)""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        for node in graph.nodes:
            ends = _ends(graph, node)
            stacks = _stacks(graph, ends) if len(set(ends)) == len(ends) > 1 else None
            if stacks is None or not all(is_open(each, context, *HARMLESS) for each in stacks.nodes):
                continue
            layers = sum(step[0].op == "Conv" for step in stacks.steps.values())
            if layers >= _LEAST_LAYERS:
                summary = f"run {len(ends)} stacks of {layers} convolutions as one"
                yield Candidate([node, *stacks.nodes], partial(_build, stacks, ends), summary)


def _is_sum(graph: Graph, node: Node | None) -> bool:
    return node is not None and node.op in _SUMS and not any(map(graph.is_constant, node.inputs))


def _ends(graph: Graph, join: Node) -> Rung:
    """The tensors that a node joins. A sum of three or more is written as a chain, of which it is the last."""
    if joins_channels(graph, join):
        return join.inputs
    if not _is_sum(graph, join) or not channels_of(graph, join.outputs[0]):
        return ()
    ends = list(join.inputs)
    while len(ends) <= _MOST_STEPS and not _are_alike(graph, tuple(ends), depth=2):
        inner = graph.producer(ends[0])
        if inner is None or not _is_sum(graph, inner) or not graph.sole_consumer(ends[0]):
            return ()
        ends[:1] = inner.inputs
    return tuple(ends)


def _step(graph: Graph, rung: Rung) -> list[Node] | None:
    """The nodes that make a rung, if they can be one."""
    nodes = [node for name in rung if (node := graph.producer(name))]
    if (
        len(set(nodes)) < len(rung)
        or len({graph.info(name).shape for name in rung}) > 1
        or not channels_of(graph, rung[0])
    ):
        return None
    if all(node.op == "Conv" and has_constants(graph, node) for node in nodes):
        convs = [conv for node in nodes if (conv := graph.convolution(node)) and has_fixed_pads(conv)]
        forms = {(conv.inputs, conv.groups, *(axis.stride for axis in conv.axes)) for conv in convs}
        return nodes if len(convs) == len(nodes) and len(forms) == 1 else None
    if nodes[0].op not in operators.ELEMENTWISE or len({(node.signature, len(node.inputs)) for node in nodes}) > 1:
        return None
    for column in zip(*(node.inputs for node in nodes), strict=True):
        is_scalar = len(set(column)) == 1 and (not column[0] or graph.info(column[0]).size == 1)
        if not is_scalar and any(graph.info(name).shape != graph.info(rung[0]).shape for name in column):
            return None
    return nodes


def _sources(graph: Graph, nodes: Sequence[Node]) -> list[Rung]:
    """The rungs that a step reads."""
    columns = list(zip(*(node.inputs for node in nodes), strict=False))
    if nodes[0].op == "Conv":
        return columns[:1]
    return [rung for rung in columns if rung[0] and graph.info(rung[0]).size != 1]


def _is_shared(rung: Rung) -> bool:
    return len(set(rung)) == 1


def _are_alike(graph: Graph, rung: Rung, depth: int) -> bool:
    nodes = _step(graph, rung)
    if nodes is None or not depth:
        return nodes is not None
    return all(_is_shared(each) or _are_alike(graph, each, depth - 1) for each in _sources(graph, nodes))


@dataclass
class _Stacks:
    steps: dict[Rung, list[Node]] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return [node for step in self.steps.values() for node in step]


def _stacks(graph: Graph, ends: Rung) -> _Stacks | None:
    """All steps back to the tensors that the stacks share. No other node may read what lies between."""
    stacks, shared, pending = _Stacks(), set(), [ends]
    for rung in pending:
        if _is_shared(rung):
            shared.add(rung[0])
        elif rung not in stacks.steps:
            nodes = _step(graph, rung)
            if nodes is None or len(stacks.steps) == _MOST_STEPS:
                return None
            stacks.steps[rung] = nodes
            pending += _sources(graph, nodes)
    members, inner = set(stacks.nodes), [name for rung in stacks.steps for name in rung]
    if len(members) < len(inner) or not shared.isdisjoint(inner):
        return None
    is_private = all(
        name in ends or (members.issuperset(graph.consumers(name)) and not graph.is_output(name)) for name in inner
    )
    return stacks if is_private and all(map(graph.sole_consumer, ends)) else None


def _grouped(edit: Edit, nodes: Sequence[Node], data: str, is_shared: bool) -> str:
    """Dense layers of one shared input need no groups."""
    convs = [conv for node in nodes if (conv := edit.convolution(node))]
    own, count, like = covering(convs), len(nodes), nodes[0].inputs[1]
    copies = 1 if is_shared else count
    conv = replace(own, inputs=own.inputs * copies, outputs=own.outputs * count, groups=own.groups * copies)

    def stacked(part: int) -> Array:
        values = [(values_of(node, each, edit), each) for node, each in zip(nodes, convs, strict=True)]
        arrays = [bias if part else placed(weights, each, own) for (weights, bias), each in values]
        return in_type_of(edit, like, np.concatenate(arrays))

    inputs = [data, edit.computed(like, weight_shape(conv), partial(stacked, 0))]
    if any(node.input(2) for node in nodes):
        inputs.append(edit.computed(nodes[0].input(2) or like, [conv.outputs], partial(stacked, 1)))
    return edit.clone(nodes[0], inputs, **conv.attributes())[0]


def _build(stacks: _Stacks, ends: Rung, edit: Edit) -> None:
    graph, twins = edit.graph, dict[Rung, str]()

    def written(rung: Rung) -> str:
        if rung not in twins:
            twins[rung] = edit.op("Concat", *rung, axis=1) if _is_shared(rung) else step(stacks.steps[rung])
        return twins[rung]

    def step(nodes: Sequence[Node]) -> str:
        first, sources = nodes[0], _sources(graph, nodes)
        if first.op == "Conv":
            is_shared = _is_shared(sources[0]) and first.attribute("group", 1) == 1
            return _grouped(edit, nodes, first.inputs[0] if is_shared else written(sources[0]), is_shared)
        columns = zip(*(node.inputs for node in nodes), strict=True)
        return edit.clone(first, [written(rung) if rung in sources else rung[0] for rung in columns])[0]

    result, channels = written(ends), channels_of(graph, ends[0])
    for index, name in enumerate(ends):
        edit.replace(name, edit.slice(result, {1: (index * channels, (index + 1) * channels)}))
