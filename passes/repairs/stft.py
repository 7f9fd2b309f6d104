"""Rewrites the STFT operator as a strided convolution with the windowed Fourier basis."""

from __future__ import annotations

from functools import partial

import numpy as np

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Refused, value_of
from rewriter.pass_api.internal import Array, NodePass, Offers, refused_forms

from ..common.releases import PARSED, REQUIRED, UNLESS_PARSED

_ROUNDING = 1e-12  # what is left of the sine of pi, and less than any other value of the basis
_LONGEST_FRAME = 8192  # samples; the weights grow with the square of this


class StftToConv(NodePass):
    """TensorRT has no STFT before 10.5, and no release takes one of a complex signal, with a computed window, or with
    an INT32 hop. The Conv's weights are the windowed Fourier basis, for frames of up to 8,192 samples.

    The Conv gives exact zeros for the imaginary part of the Nyquist bin, where ONNX Runtime gives rounding noise. A
    phase that is computed from that bin may therefore differ by 2π.
    """

    summary = "Rewrite the STFT operator as a Conv, which every release takes and other passes can fold"
    traits = REQUIRED
    traits_by_kind = UNLESS_PARSED
    ops = ("STFT",)
    example = Example(
        "float[1,1024,1] x",
        before="y = STFT<onesided=1>(x, 32, float[64], 64)",
        after="""a = Transpose<perm=[0,2,1]>(x); b = Conv<strides=[32]>(a, float[66,1,64])
                 c = Transpose<perm=[0,2,1]>(b); y = Reshape(c, [1,31,33,2])""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        hop, frame, parts = _geometry(graph, node)
        is_refused = refused_forms(graph, node, context.target)
        summary = f"STFT of {frame} samples every {hop} as a Conv"
        yield Candidate([node], partial(_build, node, hop, frame, parts), summary, kind="" if is_refused else PARSED)


def _number(graph: Graph, name: str) -> int | None:
    value = graph.constant(name)
    return int(value.item()) if value is not None and value.size == 1 else None


def _geometry(graph: Graph, node: Node) -> tuple[int, int, int]:
    """The hop, the frame's length, and the parts of a sample: 1 if the signal is real, 2 if it is complex."""
    shape, window = graph.info(node.input(0)).shape, node.input(2)
    if shape is None or not (len(shape) == 2 or shape[2:] in ((1,), (2,))):
        raise Refused("unknown-shape", "it is not known whether the signal is real or complex")
    hop = _number(graph, node.input(1))
    frame = _number(graph, node.input(3)) if node.input(3) else graph.info(window).size
    if not hop or not frame or min(hop, frame) < 1 or (window and graph.info(window).static != (frame,)):
        raise Refused("unknown-geometry", "the hop and the frame's length are not constant, or do not fit the window")
    if frame > _LONGEST_FRAME:
        raise Refused("too-large", f"a frame of more than {_LONGEST_FRAME} samples would need over 256 MB of weights")
    return hop, frame, 2 if shape[2:] == (2,) else 1


def fourier_basis(window: Array, bins: int, parts: int) -> Array:
    """Filters in the order of the output: for each bin the real part, then the imaginary one."""
    frame = len(window)
    angles = 2 * np.pi * np.arange(frame) / frame
    cosines, sines = np.cos(angles), np.sin(angles)
    for wave in (cosines, sines):
        wave[abs(wave) < _ROUNDING] = 0
    turns = np.outer(np.arange(bins), np.arange(frame)) % frame
    filters = np.empty((bins, 2, parts, frame), np.promote_types(window.dtype, np.float32))
    filters[:, 0, 0] = cosines[turns] * window
    filters[:, 1, 0] = -sines[turns] * window
    if parts == 2:
        filters[:, 0, 1], filters[:, 1, 1] = -filters[:, 1, 0], filters[:, 0, 0]
    return filters.reshape(2 * bins, parts, frame).astype(window.dtype, copy=False)


def _build(node: Node, hop: int, frame: int, parts: int, edit: Edit) -> None:
    signal = node.inputs[0]
    like = node.input(2) if edit.is_constant(node.input(2)) else edit.literal(np.ones(frame), signal)
    window = value_of(edit, like)
    bins = frame // 2 + 1 if node.attribute("onesided", 1) else frame
    if edit.info(signal).rank == 2:
        data = edit.with_axes("Unsqueeze", signal, [1])
    else:
        data = edit.transpose(signal, [0, 2, 1])
    weights = edit.computed(like, [2 * bins, parts, frame], lambda: fourier_basis(window, bins, parts))
    if node.input(2) and like != node.input(2):  # the window is computed at run time
        weights = edit.op("Mul", weights, node.inputs[2])
    frames = edit.transpose(edit.op("Conv", data, weights, kernel_shape=[frame], strides=[hop]), [0, 2, 1])
    edit.replace(node.outputs[0], edit.reshape(frames, [*edit.sizes(frames)[:2], bins, 2]))
