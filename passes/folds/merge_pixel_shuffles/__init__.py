"""Lets a convolution's stride do the work of a pixel shuffle, a space-to-depth or a Focus layer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Convolution, Example, Graph, Node, Refused, Traits
from rewriter.pass_api.internal import NodePass, Offers

from ...common import pointwise
from ...common.marks import FOLDED, SHUFFLED, UNSHUFFLED
from ...common.tensors import is_float
from ..stages import foldable, layer
from ..upsampling import into_next_layer, next_layer
from . import forms
from .patterns import FINDERS, Shuffle

_MOST_ACTIVATIONS = 16  # nodes between a layer and its shuffle


class MergePixelShuffles(NodePass):
    """TensorRT runs these shuffles as copies, and the DLA runs few of them. The pass takes DepthToSpace in both modes,
    SpaceToDepth, any Reshape, Transpose and Reshape that amounts to one (PyTorch's `pixel_shuffle` and
    `pixel_unshuffle`, also in 1D and 3D), and a Concat of strided Slices (YOLOv5's Focus). Activations may lie between
    the shuffle and the layer.

    The stride of the convolution before or after it then does the shuffle's work. A Conv before a DepthToSpace becomes
    a ConvTranspose only if it has no stride and no bias. With no such neighbour, the shuffle becomes an unpadded Conv
    or ConvTranspose with weights of 0 and 1, which is the usual choice on the DLA.

    Refusals:
        grouped: The channels that hold a block of pixels would cross the layer's groups.
        uneven-stride: The layer's stride and the block of pixels lead to no whole stride.
        not-float: A convolution cannot move values of the tensor's type.
    """

    summary = "Merge DepthToSpace, SpaceToDepth and Focus slices into a convolution, or rewrite them as one"
    traits = Traits(repairs=("dla-shuffle", "dla-slice"), marks=(FOLDED, UNSHUFFLED))
    ops = FINDERS
    example = Example(
        "float[1,3,64,64] x",
        before="a = SpaceToDepth<blocksize=2>(x); y = Conv<pads=[1,1,1,1]>(a, float[32,12,3,3])",
        after="y = Conv<pads=[2,2,2,2], strides=[2,2]>(x, float[32,3,6,6])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        shuffle = FINDERS[node.op](graph, node)
        if shuffle is None and node.attribute("blocksize", 0) > 1:
            raise Refused("unknown-shape", "its channels are not known")
        if shuffle is None or max(shuffle.layout.factors) == 1:
            return
        if any(mark in (FOLDED, SHUFFLED) for each in shuffle.nodes for mark in each.marks):
            return
        yield from _unfolding(graph, shuffle) if shuffle.unfolds else _folding(graph, shuffle)
        if not is_float(graph, shuffle.source):
            raise Refused("not-float", "a convolution cannot move values of its type")
        summary = f"{shuffle} as a {'ConvTranspose' if shuffle.unfolds else 'Conv'}"
        yield Candidate(shuffle.nodes, partial(forms.on_its_own, shuffle), summary, {"form": "alone"}, "alone")


def _previous_layer(graph: Graph, shuffle: Shuffle) -> tuple[tuple[Node, ...], Convolution] | None:
    """The convolution and its activations whose result nothing but the shuffle reads."""
    name = shuffle.source
    inner = [name, *(node.outputs[0] for node in shuffle.nodes[1:])]
    if any(graph.is_output(each) or not set(shuffle.nodes).issuperset(graph.consumers(each)) for each in inner):
        return None
    for _ in range(_MOST_ACTIVATIONS):
        node = graph.producer(name)
        if node is None:
            break
        if conv := foldable(graph, node):
            nodes = layer(graph, node)
            return (nodes, conv) if nodes[-1].outputs[0] == shuffle.source else None
        operands = pointwise.operands(graph, node)
        if operands is None:
            break
        name = operands[0]
    return None


def _ignore_channels(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Whether pointwise nodes treat all channels alike, and so can move from a folded tensor to the plain one."""
    for node in nodes:
        operands = pointwise.operands(graph, node) or ()
        if any(name and name not in operands and graph.info(name).size != 1 for name in node.inputs):
            return False
    return True


def _is_dense(conv: Convolution) -> bool:
    return conv.groups == 1 and not conv.transposed and all(a.dilation == 1 and not a.same for a in conv.axes)


def _folding(graph: Graph, shuffle: Shuffle) -> Offers:
    found = next_layer(graph, shuffle.output)
    if found and _is_dense(found.conv) and _ignore_channels(graph, found.between):
        nodes = [*shuffle.nodes, *found.between, found.node]
        build = partial(forms.fold_into_next, shuffle, found)
        yield Candidate(nodes, build, f"merge {shuffle} into {found.conv}", {"form": "next"})
    if previous := _previous_layer(graph, shuffle):
        build = partial(forms.fold_into_previous, shuffle, *previous)
        summary = f"merge {shuffle} into {previous[1]}"
        yield Candidate([*shuffle.nodes, *previous[0]], build, summary, {"form": "previous"})


def _unfolding(graph: Graph, shuffle: Shuffle) -> Offers:
    if previous := _previous_layer(graph, shuffle):
        nodes, conv = previous
        # A ConvTranspose has one bias for all the positions of a block, where the Conv has one for each.
        fits = _is_dense(conv) and all(axis.stride == 1 for axis in conv.axes) and not nodes[0].input(2)
        if fits and _ignore_channels(graph, nodes[1:]):
            build = partial(forms.unfold_into_previous, shuffle, nodes, conv)
            yield Candidate([*shuffle.nodes, *nodes], build, f"merge {shuffle} into {conv}", {"form": "previous"})
    if found := next_layer(graph, shuffle.output):
        yield from into_next_layer(graph, shuffle.nodes, shuffle.source, shuffle.layout, found, str(shuffle))
