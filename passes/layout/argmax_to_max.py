"""Finds the index of a maximum with two reductions, so that TensorRT needs no TopK layer for it."""

from __future__ import annotations

import math
from functools import partial

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Refused, Traits, arguments
from rewriter.pass_api.internal import NodePass, Offers

from ..common.tensors import is_float
from ..repairs.base import Place
from ..repairs.operators.reductions import index

_LEAST_POSITIONS = 4096  # with fewer, one launch is all that the layer costs


class ArgmaxToMax(NodePass):
    """TensorRT runs an ArgMax or an ArgMin as a TopK layer. Over the classes of a segmentation, a ReduceMax, an Equal
    and a second ReduceMax over a falling ramp give the same index. It is applied only by `--tune` or `--force`.
    """

    summary = "Write the ArgMax of a segmentation as two reductions, without a TopK layer"
    traits = Traits(proven_on=(), doubt="it reads the scores twice")
    targets = GPUS
    ops = ("ArgMax", "ArgMin")
    example = Example(
        "float[1,4,64,64] x",
        before="y = ArgMax<axis=1>(x)",
        after="a = Sub(int32{3}, int32[4]{0,1,2,3}); b = Unsqueeze(a, [1,2]); c = ReduceMax<axes=[1]>(x); "
        "d = Equal(x, c); e = Where(d, b, int32{0}); f = ReduceMax<axes=[1]>(e); g = Sub(int32{3}, f); "
        "y = Cast<to=7>(g)",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        positions = math.prod(graph.sample(node.outputs[0]) or ())
        if positions < _LEAST_POSITIONS or not is_float(graph, node.inputs[0]) or not arguments.axes(graph, node):
            return
        if graph.can_be_nan(node.inputs[0]):
            raise Refused("not-finite", "a score can be NaN, which equals no maximum")
        yield Candidate([node], partial(_build, node, context), f"{node.op} as two reductions")


def _build(node: Node, context: Context, edit: Edit) -> None:
    edit.replace(node.outputs[0], index(Place(edit, node, context.target)).name)
