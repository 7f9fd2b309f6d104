"""The input of a nearest Resize or a pixel shuffle is its output in a folded layout, which the next layer can read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from rewriter.pass_api import Candidate, Convolution, Edit, Graph, Node
from rewriter.pass_api.internal import require_weights

from ..common.marks import FOLDED
from ..common.refold import Layout
from .stages import THIN, Block, Held, Stage, activations, carry, divides, foldable, label, layer, thin_blocks


@dataclass(frozen=True)
class NextLayer:
    """The Conv that alone reads the tensor `source`, after the pointwise nodes `between`."""

    source: str
    between: tuple[Node, ...]
    node: Node
    conv: Convolution


def next_layer(graph: Graph, name: str) -> NextLayer | None:
    between = activations(graph, name)
    last = between[-1].outputs[0] if between else name
    node = graph.sole_consumer(last)
    if node is None or node.op != "Conv" or node.inputs[0] != last or FOLDED in node.marks:
        return None
    conv = graph.convolution(node)
    return None if conv is None else NextLayer(name, between, node, conv)


def into_next_layer(
    graph: Graph, upsampling: Sequence[Node], data: str, layout: Layout, found: NextLayer, what: str
) -> Iterator[Candidate]:
    """The ways for a layer to read `data`, which the nodes `upsampling` unfold from `layout`."""

    def candidate(stages: Sequence[Stage], summary: str, form: str, block: Block) -> Candidate:
        nodes = [*upsampling, *(node for stage in stages for node in stage.nodes)]
        build = partial(_build, found, Held(data, layout), stages)
        return Candidate(nodes, build, summary, {"form": form, "block": label(block)}, form)

    conv, nodes = found.conv, found.between + layer(graph, found.node)
    plain = (1,) * len(conv.axes)
    yield candidate([Stage(nodes, plain)], f"merge {what} into {conv}", "transposed", plain)
    block = tuple(n // math.gcd(n, axis.stride) for n, axis in zip(layout.factors, conv.axes, strict=True))
    if block == plain:
        return
    summary = f"run {conv} ahead of {what}"
    if conv.outputs <= THIN:
        for each in _ways_out(graph, found.node, conv, block):
            yield candidate([Stage(nodes, each)], f"{summary}, {label(each)} outputs at a time", "thin", each)
        return
    first = Stage(nodes, block)
    reader = graph.sole_consumer(first.output)
    last = foldable(graph, reader) if reader and reader.op == "Conv" else None
    if reader and last and last.outputs <= THIN and divides(graph, first.output, block):
        for each in _ways_out(graph, reader, last, block):
            stages = [first, Stage(layer(graph, reader), each)]
            yield candidate(stages, f"{summary}, and {last} on {label(each)} outputs at a time", "folded", each)


def _build(found: NextLayer, data: Held, stages: Sequence[Stage], edit: Edit) -> None:
    require_weights(edit.graph, found.node)
    carry(edit, found.source, data, stages)


def _ways_out(graph: Graph, node: Node, conv: Convolution, block: Block) -> list[Block]:
    """The block that a thin layer is given, and the largest that it can make of it."""
    return list(dict.fromkeys([block, *list(thin_blocks(graph, node, conv, block))[-1:]]))
