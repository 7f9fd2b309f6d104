"""Folds constant scales and shifts, and batch normalization, into the convolution before them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from rewriter.pass_api import (
    Candidate,
    Context,
    Convolution,
    Edit,
    Graph,
    Node,
    Pass,
    Refusal,
    Refused,
    Traits,
    value_of,
    weights_refusal,
)

from ..common.affine import affine_of, is_affine
from ..common.traits import SCALED


class FoldAffine(Pass):
    summary = "Fold constant Mul, Div, Add, Sub and BatchNormalization into the convolution before them"
    traits = Traits(
        repairs=("dla-deconv-bias",), proven_on=(), doubt="TensorRT usually fuses these nodes itself", marks=(SCALED,)
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            if (conv := graph.convolution(node)) is None:
                continue
            chain, name, rank = [], node.outputs[0], len(conv.axes) + 2
            while (reader := graph.sole_consumer(name)) and is_affine(graph, reader, name, conv.outputs, rank):
                chain.append(reader)
                name = reader.outputs[0]
            if not chain:
                continue
            if refusal := weights_refusal(graph, node):
                yield refusal
            elif not all(graph.is_constant(name) for name in node.inputs[1:] if name):
                yield Refusal(node, "quantization-would-change", f"{conv}: its weights are quantized")
            else:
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
