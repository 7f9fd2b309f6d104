"""Splits a kernel that is larger than the DLA takes into a sum of smaller ones."""

from __future__ import annotations

from functools import partial

from rewriter.pass_api import DLAS, Candidate, Context, Convolution, Edit, Example, Graph, Node, Traits
from rewriter.pass_api.internal import ConvolutionPass, Offers

from ..common.marks import PARTIAL_SUM
from ..common.splitting import sum_of_kernel_pieces


class SplitKernel(ConvolutionPass):
    """A convolution whose kernel is too large for the DLA falls back to the GPU. Each piece of the kernel reads its own
    Slice of the input, and the results are added.
    """

    summary = "Split a kernel larger than the DLA's 32 into a sum of smaller ones"
    targets = DLAS
    traits = Traits(repairs=("dla-kernel",), partial_sums=True, marks=(PARTIAL_SUM,))
    example = Example(
        "float[1,16,1,256] x",
        before="y = Conv(x, float[16,16,1,64])",
        after="""a = Slice(x, [0], [224], [3]); b = Conv(a, float[16,16,1,32]); c = Slice(x, [32], [256], [3])
                 d = Conv(c, float[16,16,1,32]); y = Add(b, d)""",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return not conv.transposed and max(conv.kernel) > context.target.dla_limits["kernel"]

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        limits, index = context.target.dla_limits, conv.kernel.index(max(conv.kernel))
        count = -(-conv.kernel[index] // limits["kernel"])
        for taps in dict.fromkeys((-(-conv.kernel[index] // count), limits["kernel"])):
            build = partial(_build, node, conv, index, taps, limits["pad"])
            yield Candidate([node], build, f"split the kernel of {conv} into {count}", {"taps": taps})


def _build(node: Node, conv: Convolution, index: int, taps: int, pad: int, edit: Edit) -> None:
    edit.replace(node.outputs[0], sum_of_kernel_pieces(edit, node, conv, index, taps, pad))
