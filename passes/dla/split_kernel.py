"""Splits a kernel that is larger than the DLA takes into a sum of smaller ones."""

from __future__ import annotations

from rewriter.pass_api import DLAS, Candidate, Context, Convolution, Graph, Node, Traits
from rewriter.pass_api.internal import ConvolutionPass, Offers

from ..common.builds import replacing
from ..common.marks import PARTIAL_SUM
from ..common.splitting import sum_of_kernel_pieces


class SplitKernel(ConvolutionPass):
    summary = "Split a kernel larger than the DLA's 32 into a sum of smaller ones"
    targets = DLAS
    traits = Traits(repairs=("dla-kernel",), partial_sums=True, marks=(PARTIAL_SUM,))

    def wants(self, conv: Convolution, context: Context) -> bool:
        return not conv.transposed and max(conv.kernel) > context.target.dla_limits["kernel"]

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        limits, index = context.target.dla_limits, conv.kernel.index(max(conv.kernel))
        count = -(-conv.kernel[index] // limits["kernel"])
        for taps in dict.fromkeys((-(-conv.kernel[index] // count), limits["kernel"])):
            build = replacing(node, sum_of_kernel_pieces, conv, index, taps, limits["pad"])
            yield Candidate([node], build, f"split the kernel of {conv} into {count}", {"taps": taps})
