"""Merges a convolution's groups into fewer, wider ones with block-diagonal weights."""

from __future__ import annotations

from dataclasses import replace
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
    emit_convolution,
)
from rewriter.pass_api.internal import Array, ConvolutionPass, Offers

from ..common.traits import only_on_rtx

_WIDTHS = (64, 32, 16, 128)  # channels of a merged group
_MAX_WEIGHTS = 2**24
_MERGED = "merged-groups"


class MergeGroups(ConvolutionPass):
    """Groups of a few channels, as in ResNeXt, cannot fill a Tensor Core's tile. Wider groups do more arithmetic, most
    of it on zeros, but on faster kernels. It also serves a grouped ConvTranspose, which the DLA lacks.

    Refusals:
        already-wide: The groups have 128 channels, or nearly so.
    """

    summary = "Merge narrow groups into fewer, wider ones with block-diagonal weights"
    traits = only_on_rtx(Traits(repairs=("dla-deconv-groups",), least_gain_us=5, marks=(_MERGED,)))
    example = Example(
        "float[1,128,8,8] x",
        before="y = Conv<group=32>(x, float[128,4,3,3])",
        after="y = Conv<group=2>(x, float[128,64,3,3])",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return conv.groups > 1

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        if _MERGED in node.marks:
            return
        width = min(conv.inputs, conv.outputs) // conv.groups
        divisors = [n for n in range(2, min(conv.groups, max(_WIDTHS)) + 1) if conv.groups % n == 0]
        factors = [max((n for n in divisors if n * width <= most), default=0) for most in _WIDTHS]
        fits_dense = conv.inputs * conv.outputs * conv.taps <= _MAX_WEIGHTS
        if fits_dense and (conv.transposed or conv.inputs <= 2 * max(_WIDTHS)):
            factors.append(conv.groups)
        if not any(factors):
            raise Refused("already-wide", f"{conv}: its groups are wide already")
        for factor in filter(None, dict.fromkeys(factors)):
            groups, build = conv.groups // factor, partial(_build, node, conv, factor)
            yield Candidate([node], build, f"merge the groups of {conv} into {groups}", {"groups": groups})


def regrouped(weights: Array, groups: int, fewer: int) -> Array:
    """The weights of the same convolution in fewer groups, each of them block-diagonal."""
    factor = groups // fewer
    if factor == 1:
        return weights
    blocks = weights.reshape(fewer, factor, -1, *weights.shape[1:])
    merged = np.zeros((*blocks.shape[:3], factor, *blocks.shape[3:]), weights.dtype)
    for i in range(factor):
        merged[:, i, :, i] = blocks[:, i]
    return merged.reshape(len(weights), -1, *weights.shape[2:])


def _build(node: Node, conv: Convolution, factor: int, edit: Edit) -> None:
    wider = replace(conv, groups=conv.groups // factor)
    weights = partial(regrouped, groups=conv.groups, fewer=wider.groups)
    edit.replace(node.outputs[0], emit_convolution(edit, node, wider, node.inputs[0], weights))
