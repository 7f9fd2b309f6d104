"""Merges convolutions and average pools that follow one another with no activation between."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Refused, Traits
from rewriter.pass_api.internal import NodePass, Offers

from ..common.tensors import require_constants
from .layers import MERGED, Layer, emit, layer_of
from .maps import Map, chained

_MOST_NODES = 12  # of one candidate; a longer chain takes several rounds


class MergeChains(NodePass):
    """A chain may also hold batch norms, constant scales and shifts, Pads of zeros, and average pools that always
    divide by their whole window. The merged layer can have more FLOPs than the chain, as when a depthwise convolution
    meets a 1x1, so it pays mostly where layers are narrow.

    A later layer may pad only if those before it would give zeros there too: a 1x1 without a bias before a padded 3x3
    is merged, and a 3x3 before a padded 3x3 is not. The weights are multiplied in FP64 and rounded once; quantized ones
    are refused.

    Refusals:
        border-would-change: A layer pads with zeros where the merged one would see other values.
    """

    summary = "Merge convolutions and average pools with no activation between them into one convolution"
    traits = Traits(marks=(MERGED,))
    ops = ("Conv", "AveragePool")
    example = Example(
        "float[1,16,8,8] x",
        before="a = Conv(x, float[64,16,1,1]); y = Conv<pads=[1,1,1,1]>(a, float[16,64,3,3])",
        after="y = Conv<pads=[1,1,1,1]>(x, float[16,16,3,3])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        """A candidate for each legal beginning of the chain, longest first."""
        chain, candidates = _chain_from(graph, node), list[Candidate]()
        if len(chain) < 2 or not any(layer.node.op == "Conv" for layer in chain):
            return []
        merged = chain[0].map
        for count in range(2, len(chain) + 1):
            layers = chain[:count]
            convs = [layer.node for layer in layers if layer.node.op == "Conv"]
            try:
                for conv in convs:
                    require_constants(graph, conv)
                merged = chained(merged, layers[-1].map)
            except Refused:
                if candidates:
                    break
                raise
            if layers[-1].has_window and convs:
                windows = sum(layer.has_window for layer in layers)
                summary = f"merge a chain of {windows} layers into {merged.conv}"
                build = partial(_build, layers, convs[0], merged)
                candidates.append(Candidate([layer.node for layer in layers], build, summary, {"layers": windows}))
        return reversed(candidates)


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


def _build(layers: Sequence[Layer], like: Node, merged: Map, edit: Edit) -> None:
    edit.replace(layers[-1].node.outputs[0], emit(edit, like, layers[0].source, merged))
