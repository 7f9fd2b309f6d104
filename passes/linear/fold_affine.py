"""Folds constant scales and shifts, and batch normalization, into the convolution before them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Convolution, Edit, Example, Graph, Node, Traits, operators
from rewriter.pass_api.internal import NodePass, Offers

from ..common.affine import chain_of, is_affine
from ..common.stored_plans import SCALED
from ..common.tensors import require_constants
from .layers import rounded, values_of
from .maps import Values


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


def _folded(node: Node, conv: Convolution, chain: Sequence[Node], edit: Edit) -> Values:
    weights, bias = values_of(node, conv, edit)
    scale, shift = chain_of(edit, chain, node.outputs[0], conv.outputs)
    rows = conv.inputs // conv.groups if conv.transposed else 1  # of a group's weights, ahead of its outputs
    scaled = weights.reshape(conv.groups, rows, conv.outputs // conv.groups, -1) * scale.reshape(conv.groups, 1, -1, 1)
    return scaled.reshape(weights.shape), bias * scale + shift


def _build(node: Node, conv: Convolution, chain: Sequence[Node], edit: Edit) -> None:
    weights, bias = rounded(edit, node, partial(_folded, node, conv, chain))
    stored = [edit.store(weights, node.inputs[1]), edit.store(bias, node.input(2) or f"{node.name}/bias")]
    edit.replace(chain[-1].outputs[0], edit.clone(node, [node.inputs[0], *stored])[0])
