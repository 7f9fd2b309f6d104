"""Merges convolutions and average pools that follow one another with no activation between."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Graph, Node, Pass, Refusal, Refused, Traits

from .layers import MERGED, Layer, emit, layer_of, unmergeable
from .maps import Map, chained

_MOST_NODES = 12  # of one candidate; a longer chain takes several rounds


class MergeChains(Pass):
    summary = "Merge convolutions and average pools with no activation between them into one convolution"
    traits = Traits(marks=(MERGED,))

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            if node.op in ("Conv", "AveragePool"):
                yield from _offers(graph, _chain_from(graph, node))


def _chain_from(graph: Graph, node: Node) -> list[Layer]:
    """The layers from a node on, up to the last that has a window."""
    chain: list[Layer] = []
    layer = layer_of(graph, node)
    while layer and len(chain) < _MOST_NODES:
        chain.append(layer)
        name = layer.node.outputs[0]
        layer = layer_of(graph, graph.sole_consumer(name))
        if layer and layer.source != name:
            break
    while chain and not chain[-1].has_window:
        chain.pop()
    return chain


def _offers(graph: Graph, chain: Sequence[Layer]) -> Iterator[Candidate | Refusal]:
    """A candidate for each legal beginning of the chain, longest first."""
    if len(chain) < 2 or not any(layer.node.op == "Conv" for layer in chain):
        return
    candidates, merged, refusal = [], chain[0].map, None
    for count in range(2, len(chain) + 1):
        layers = chain[:count]
        if refusal := unmergeable(graph, layers):
            break
        try:
            merged = chained(merged, layers[-1].map)
        except Refused as refused:
            refusal = Refusal(chain[0].node, refused.code, str(refused))
            break
        if layers[-1].has_window and any(layer.node.op == "Conv" for layer in layers):
            windows = sum(layer.has_window for layer in layers)
            summary = f"merge a chain of {windows} layers into {merged.conv}"
            nodes = [layer.node for layer in layers]
            candidates.append(Candidate(nodes, partial(_build, layers, merged), summary, {"layers": windows}))
    yield from reversed(candidates)
    if refusal and not candidates:
        yield refusal


def _build(layers: Sequence[Layer], merged: Map, edit: Edit) -> None:
    like = next(layer.node for layer in layers if layer.node.op == "Conv")
    edit.replace(layers[-1].node.outputs[0], emit(edit, like, layers[0].source, merged))
