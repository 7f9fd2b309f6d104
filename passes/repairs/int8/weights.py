"""Gives weights back the quantizer that an exporter has folded into them."""

from __future__ import annotations

from types import MappingProxyType

import numpy as np

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Refused, Traits, operators
from rewriter.pass_api.internal import Array, NodePass, Offers, int8, weight_grids

from ...common.traits import only_on_classic
from .grids import dequantized, source_pair

_GROUPS = "groups"  # the kind of a grouped convolution that was not seen to have a fast kernel


class RestoreWeightQuantizers(NodePass):
    """A layer runs in INT8 only if a DequantizeLinear gives it both its data and its weights. PyTorch's TorchScript
    exporter can fold the weights' pair into their values. The layer then runs in FP16, and the pair on its data is
    two copies.

    Such weights are still whole multiples of a scale for each output channel. The pass finds those scales, and stores
    the weights as INT8. Other weights would change by rounding, which `--fit-int8` does.

    Refusals:
        no-int8-kernel: A group's channels are no multiple of 4, or the layer is transposed, or 3D and grouped.
        off-the-grid: The weights are no INT8 multiples of one scale for each output channel.
    """

    summary = "Store weights that lie on an INT8 grid as INT8, so that a layer with quantized data runs in INT8"
    targets = GPUS
    traits = only_on_classic(Traits(composes=True, margin=0))
    traits_by_kind = MappingProxyType({_GROUPS: Traits(proven_on=(), doubt="such groups can be far slower in INT8")})
    ops = operators.WEIGHTED
    example = Example(
        "float[1,32,8,8] x",
        before="""a = QuantizeLinear(x, 0.1, int8{0}); b = DequantizeLinear(a, 0.1, int8{0})
                  y = Conv(b, float[32,32,1,1]{0.5})""",
        after="""a = QuantizeLinear(x, 0.1, int8{0}); b = DequantizeLinear(a, 0.1, int8{0})
                 c = DequantizeLinear<axis=0>(int8[32,32,1,1]{127}, float[32]{0.003937}, int8[32]{0})
                 y = Conv(b, c)""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        data = node.inputs[0]
        scale = int8.scale_behind(graph, data)
        pair = None if scale else source_pair(graph, data)
        weights = graph.constant(node.inputs[1]) if scale or pair else None
        if weights is None or not weight_grids.can_be_quantized(weights.dtype, graph.opset):
            return
        if not int8.has_int8_kernel(graph, node):
            raise Refused("no-int8-kernel", "TensorRT has no INT8 kernel for such a convolution")
        if node.op == "ConvTranspose":
            raise Refused("no-int8-kernel", "TensorRT 8.6.0 failed to build transposed convolutions with such weights")
        axis = weight_grids.scale_axis(graph, node)
        scales = weight_grids.grid_scales(weights, axis)
        if scales is None:
            raise Refused("off-the-grid", "its weights lie on no INT8 grid; --fit-int8 rounds them, which is lossy")

        def build(edit: Edit) -> None:
            rounded = dequantized(edit, data, pair[0]) if pair else data
            inputs = [rounded, _stored(edit, node.inputs[1], weights, scales, axis), *node.inputs[2:]]
            window = {"kernel_shape": weights.shape[2:]} if node.op in operators.CONVOLUTIONS else {}
            edit.replace(node.outputs[0], edit.clone(node, inputs, "", **window)[0])

        yield Candidate(
            [node, *(pair or ())], build, "store the weights as the INT8 that they were", kind=_kind(graph, node)
        )


def _kind(graph: Graph, layer: Node) -> str:
    conv = graph.convolution(layer)
    if conv is None or conv.groups == 1 or conv.depthwise:
        return ""
    return "" if conv.inputs == conv.outputs == 4 * conv.groups and tuple(conv.kernel) == (3, 3) else _GROUPS


def _stored(edit: Edit, name: str, weights: Array, scales: Array, axis: int | None) -> str:
    steps = edit.store(weight_grids.integers_of(weights, scales, axis), name)
    zeros = edit.store(np.zeros(scales.shape, np.int8))
    return edit.op("DequantizeLinear", steps, edit.store(scales, name), zeros, axis=axis)
