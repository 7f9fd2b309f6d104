"""A sliding window's attributes along each axis, as its node states them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from rewriter.graph.dims import Dim
from rewriter.graph.node import Node


@dataclass(frozen=True, slots=True)
class Stated:
    """One axis of a Conv, ConvTranspose or pool. `length` is the input's, and None where that is dynamic."""

    length: int | None = field(compare=False)
    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    auto_pad: str
    ceil_mode: bool
    output_padding: int
    output_shape: int | None

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_same(self) -> bool:
        return self.auto_pad not in ("NOTSET", "VALID")

    def split(self, total: int) -> tuple[int, int]:
        """A total padding, as ONNX shares it between the begin and the end."""
        begin = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return begin, total - begin


def stated(node: Node, kernel: Sequence[int], lengths: Sequence[Dim | None]) -> list[Stated] | None:
    """None if the attributes are malformed."""
    try:
        return _read(node, kernel, lengths)
    except TypeError:
        return None


def _read(node: Node, kernel: Sequence[int], lengths: Sequence[Dim | None]) -> list[Stated] | None:
    rank = len(kernel)
    strides = node.attribute("strides") or [1] * rank
    dilations = node.attribute("dilations") or [1] * rank
    pads = node.attribute("pads") or [0] * (2 * rank)
    extra = node.attribute("output_padding") or [0] * rank
    requested = node.attribute("output_shape") or [None] * rank
    if not len(strides) == len(dilations) == len(extra) == len(lengths) == rank or len(pads) != 2 * rank:
        return None
    if not rank or min(*strides, *dilations, *kernel) < 1 or len(requested) < rank:
        return None
    return [
        Stated(
            length=length if isinstance(length, int) else None,
            kernel=kernel[i],
            stride=strides[i],
            dilation=dilations[i],
            pads=(pads[i], pads[i + rank]),
            auto_pad=node.attribute("auto_pad") or "NOTSET",
            ceil_mode=bool(node.attribute("ceil_mode")),
            output_padding=extra[i],
            output_shape=requested[i - rank],
        )
        for i, length in enumerate(lengths)
    ]
