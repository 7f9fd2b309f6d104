"""Rewrites a padded or dilated ConvTranspose as a plain one and a crop, which the DLA both takes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rewriter.pass_api import (
    DLAS,
    Axis,
    Candidate,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Traits,
    emit_convolution,
)
from rewriter.pass_api.internal import ConvolutionPass, Offers

from .dilation import spread


class CropDeconv(ConvolutionPass):
    """The DLA takes a ConvTranspose only without padding and dilation. Dilation and output padding become zeros in the
    kernel, unless that makes over 9 times the work and over 65,536 weights.
    """

    summary = "Rewrite a padded or dilated ConvTranspose as a plain one and a Slice, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-deconv-pad",))
    example = Example(
        "float[1,16,8,8] x",
        before="y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, float[16,8,4,4])",
        after="a = ConvTranspose<strides=[2,2]>(x, float[16,8,4,4]); y = Slice(a, [1,1], [17,17], [2,3])",
    )

    def wants(self, conv: Convolution, context: Context) -> bool:
        return conv.transposed and any(axis != _plain(axis) for axis in conv.axes)

    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers:
        yield Candidate([node], partial(_build, node, conv), f"crop {conv} instead of padding it")


def _plain(axis: Axis) -> Axis:
    """Output padding that reaches beyond the kernel becomes taps of zero."""
    return Axis(axis.span + max(axis.output_padding - axis.end, 0), axis.stride)


def _build(node: Node, conv: Convolution, edit: Edit) -> None:
    plain = replace(conv, axes=tuple(map(_plain, conv.axes)))
    full = emit_convolution(edit, node, plain, node.inputs[0], partial(spread, old=conv.axes, new=plain.axes))
    sizes = edit.sizes(full, len(conv.axes) + 2)
    cuts = {i: (axis.begin, sizes[i] - max(axis.end - axis.output_padding, 0)) for i, axis in enumerate(conv.axes, 2)}
    edit.replace(node.outputs[0], edit.slice(full, cuts))
