"""Gives weights back the quantizer that an exporter has folded into them."""

from __future__ import annotations

from functools import partial

import numpy as np

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Refused, Traits, operators
from rewriter.pass_api.internal import Array, NodePass, Offers, weight_grids

from ..common.traits import only_on_classic
from .grids import scale_behind


class RestoreWeightQuantizers(NodePass):
    """A layer runs in INT8 only if a DequantizeLinear gives it both its data and its weights. PyTorch's TorchScript
    exporter can fold the weights' pair into their values. The layer then runs in FP16, and the pair on its data is
    two copies.

    Such weights are still whole multiples of a scale for each output channel. The pass finds those scales, and stores
    the weights as INT8. Other weights would change by rounding, which `--fit-int8` does.

    Refusals:
        off-the-grid: The weights are no INT8 multiples of one scale for each output channel.
    """

    summary = "Store weights that lie on an INT8 grid as INT8, so that a layer with quantized data runs in INT8"
    targets = GPUS
    traits = only_on_classic(Traits(composes=True, margin=0))
    ops = operators.WEIGHTED
    example = Example(
        "float[1,32,8,8] x",
        before="""a = QuantizeLinear(x, 0.1, int8{0}); b = DequantizeLinear(a, 0.1, int8{0})
                  y = Conv(b, float[32,32,1,1]{0.5})""",
        after="""a = QuantizeLinear(x, 0.1, int8{0}); b = DequantizeLinear(a, 0.1, int8{0})
                 c = DequantizeLinear<axis=0>(int8[32,32,1,1], float[32], int8[32]); y = Conv(b, c)""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if context.target.precision != "int8" or scale_behind(graph, node.inputs[0]) is None:
            return
        weights = graph.constant(node.inputs[1])
        if weights is None or not weight_grids.can_be_quantized(weights.dtype, graph.opset):
            return
        axis = weight_grids.scale_axis(graph, node)
        scales = weight_grids.grid_scales(weights, axis)
        if scales is None:
            raise Refused("off-the-grid", "its weights lie on no INT8 grid; --fit-int8 rounds them, which is lossy")
        yield Candidate([node], partial(_build, node, weights, scales, axis), "store the weights as the INT8 they were")


def _build(node: Node, weights: Array, scales: Array, axis: int | None, edit: Edit) -> None:
    name = node.inputs[1]
    steps = edit.store(weight_grids.integers_of(weights, scales, axis), name)
    zeros = edit.store(np.zeros(scales.shape, np.int8))
    restored = edit.op("DequantizeLinear", steps, edit.store(scales, name), zeros, axis=axis)
    edit.replace(node.outputs[0], edit.clone(node, [node.inputs[0], restored, *node.inputs[2:]])[0])
