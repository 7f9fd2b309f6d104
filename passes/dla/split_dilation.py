"""Splits a convolution whose dilation is larger than the DLA takes into a sum over its taps."""

from __future__ import annotations

from rewriter.pass_api import DLAS, Context, Convolution, Example, Graph, Node, Refused, Traits
from rewriter.pass_api.internal import ConvolutionPass, Offers

from ..common.marks import PARTIAL_SUM, PLACED
from ..common.tensors import is_dequantized, is_float, overpadded, require_constants
from .taps import count_pieces, tap_splits

_MOST_PIECES = 64


class SplitDilation(ConvolutionPass):
    """The DLA takes a dilation of at most 32, and ASPP has 36. Each tap becomes a convolution of its own, on the Slice
    of the input that it sees. The results are padded, by Pad nodes or as by `lower-pads`, and added. A tap that sees
    only padding is dropped, so on a map no larger than the dilation a single 1x1 convolution is left.

    Refusals:
        not-a-map: It does not read an NCHW tensor in FP32 or FP16.
        too-large: Over 64 taps see the input.
        pad-exceeds-kernel: No tap sees the input, or it would take over 8 convolutions in a row to pad a result.
        too-wide: The DLA's buffer takes so little of a result that it would take over 64 convolutions to pad it.
    """

    summary = "Split a convolution with a dilation above the DLA's 32 into a sum over its taps"
    targets = DLAS
    traits = Traits(repairs=("dla-dilation",), partial_sums=True, marks=(PLACED, PARTIAL_SUM))
    example = Example(
        "float[1,16,32,32] x",
        before="y = Conv<dilations=[36,36], pads=[36,36,36,36]>(x, float[16,16,3,3])",
        after="y = Conv(x, float[16,16,1,1])",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return not conv.transposed and any(axis.dilation > context.target.dla_limits["dilation"] for axis in conv.axes)

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        data, limits = node.inputs[0], context.target.dla_limits
        require_constants(graph, node)
        if is_dequantized(graph, data):
            raise Refused("quantization-would-change", "it would put layers with no scales among Q/DQ nodes")
        if len(conv.axes) != 2 or not is_float(graph, data):
            raise Refused("not-a-map", f"{conv} does not read an NCHW tensor in FP32 or FP16")
        if graph.info(data).static is None:
            raise Refused("dynamic-shape", "what each tap sees would depend on a dynamic dimension; use --static")
        split = [
            axis.dilation > limits["dilation"] or (axis.dilation > 1 and overpadded(axis, limits["pad"]))
            for axis in conv.axes
        ]
        count = count_pieces(graph, node, conv, split)
        if not count:
            raise Refused("pad-exceeds-kernel", f"{conv}: every tap sees only padding")
        if count > _MOST_PIECES:
            raise Refused("too-large", f"{conv} would become {count} convolutions")
        return tap_splits(graph, node, conv, split, context.target)
