"""Folds constant scales and shifts, and batch normalization, into the convolution before them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from rewriter.pass_api import (
    Candidate,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    operators,
    value_of,
)
from rewriter.pass_api.internal import NodePass, Offers

from ..common.affine import affine_of, is_affine
from ..common.marks import SCALED
from ..common.tensors import require_constants


class FoldAffine(NodePass):
    """The constants must be scalars, or have one value for each channel. On a DLA this saves layers, and the bias of a
    ConvTranspose is always folded there. Quantized weights are refused.
    """

    summary = "Fold constant Mul, Div, Add, Sub and BatchNormalization into the convolution before them"
    traits = Traits(
        repairs=("dla-deconv-bias",), proven_on=(), doubt="TensorRT usually fuses these nodes itself", marks=(SCALED,)
    )
    ops = operators.CONVOLUTIONS
    example = Example(
        "float[1,16,8,8] x",
        before="a = Conv(x, float[32,16,1,1]); b = Mul(a, 0.5); y = Add(b, float[32,1,1])",
        after="y = Conv(x, float[32,16,1,1], float[32])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if (conv := graph.convolution(node)) is None:
            return
        chain, name, rank = [], node.outputs[0], len(conv.axes) + 2
        while (reader := graph.sole_consumer(name)) and is_affine(graph, reader, name, conv.outputs, rank):
            chain.append(reader)
            name = reader.outputs[0]
        if chain:
            require_constants(graph, node)
            summary = f"fold {', '.join(each.op for each in chain)} into {conv}"
            yield Candidate([node, *chain], partial(_build, node, conv, chain), summary)


def _build(node: Node, conv: Convolution, chain: Sequence[Node], edit: Edit) -> None:
    scale, name = np.ones(conv.outputs), node.outputs[0]
    bias = value_of(edit, node.inputs[2]).astype(np.float64) if node.input(2) else np.zeros(conv.outputs)
    weights = value_of(edit, node.inputs[1])
    with np.errstate(all="ignore"):
        for each in chain:
            factor, shift = affine_of(edit, each, name)
            scale, bias, name = scale * factor, bias * factor + shift, each.outputs[0]
        if conv.transposed:
            factors = scale.reshape(conv.groups, 1, -1, 1)
            scaled = weights.reshape(conv.groups, conv.inputs // conv.groups, -1, conv.taps) * factors
        else:
            scaled = weights.reshape(conv.outputs, -1) * scale[:, None]
        folded = [scaled.reshape(weights.shape).astype(weights.dtype), bias.astype(weights.dtype)]
    if not all(np.isfinite(array).all() for array in folded):
        raise Refused("out-of-range", "the folded weights would not be finite in their type")
    stored = [edit.store(folded[0], node.inputs[1]), edit.store(folded[1], node.input(2) or f"{node.name}/bias")]
    edit.replace(name, edit.clone(node, [node.inputs[0], *stored])[0])
