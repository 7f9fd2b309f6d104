"""The geometry of a convolution or pool of any rank, so that no pass parses attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rewriter.graph.dims import Dim
from rewriter.graph.node import Node, remembered
from rewriter.graph.tensors import Info


@dataclass(frozen=True, slots=True)
class Axis:
    """A sliding window along one spatial axis.

    `same` is empty when `begin` and `end` hold the padding. It is SAME_UPPER or SAME_LOWER when the padding depends on
    a dynamic length, which happens only with a stride above 1.
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    begin: int = 0
    end: int = 0
    output_padding: int = 0
    same: str = ""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def output(self, length: Dim, transposed: bool = False) -> Dim:
        if transposed:
            return (length - 1) * self.stride + self.span + self.output_padding - self.begin - self.end
        if self.same:
            return (length + self.stride - 1) // self.stride
        return (length + self.begin + self.end - self.span) // self.stride + 1


def window(node: Node, kernel: Sequence[int], lengths: Sequence[Dim | None]) -> tuple[Axis, ...] | None:
    """The axes of a Conv, ConvTranspose or pool with `auto_pad` resolved; None if its attributes leave them open."""
    rank = len(kernel)
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * 2 * rank
    extra = node.attribute("output_padding") or [0] * rank
    mode, requested = node.attribute("auto_pad") or "NOTSET", node.attribute("output_shape")
    if not len(strides) == len(dilations) == len(extra) == len(lengths) == rank or len(pads) != 2 * rank:
        return None
    if min(*strides, *dilations, *kernel) < 1 or (requested and len(requested) < rank):
        return None
    axes = []
    for i, length in enumerate(lengths):
        stride, span, same = strides[i], (kernel[i] - 1) * dilations[i] + 1, ""
        if requested:
            if not isinstance(length, int):
                return None
            total = (length - 1) * stride + extra[i] + span - requested[i - rank]
        elif mode == "VALID":
            total = 0
        elif mode == "NOTSET":
            total = pads[i] + pads[i + rank]
        elif node.op == "ConvTranspose":
            total = extra[i] + span - stride
        else:
            rest = 0 if stride == 1 else None if length is None else (length - 1) % stride
            total = max(span - 1 - rest, 0) if isinstance(rest, int) else 0
            same = "" if isinstance(rest, int) or span == 1 else mode
        explicit = mode == "NOTSET" and not requested
        begin = pads[i] if explicit else total // 2 if mode == "SAME_UPPER" else total - total // 2
        if begin < 0 or total < begin:
            return None
        axes.append(Axis(kernel[i], stride, dilations[i], begin, total - begin, extra[i], same))
    return tuple(axes)


@dataclass(frozen=True, slots=True)
class Convolution:
    """A Conv or ConvTranspose. `inputs` and `outputs` count the channels of all groups."""

    inputs: int
    outputs: int
    groups: int
    axes: tuple[Axis, ...]
    transposed: bool = False

    @staticmethod
    def of(node: Node, data: Info, weights: Info) -> Convolution | None:
        return remembered(node, (data.shape, weights.shape), lambda: Convolution._read(node, data, weights))

    @staticmethod
    def _read(node: Node, data: Info, weights: Info) -> Convolution | None:
        shape, groups = weights.static, node.attribute("group", 1)
        if shape is None or len(shape) < 3 or groups < 1 or 0 in shape or shape[0] % groups:
            return None
        axes = window(node, shape[2:], [None] * (len(shape) - 2) if data.shape is None else data.shape[2:])
        if axes is None:
            return None
        if node.op == "ConvTranspose":
            return Convolution(shape[0], shape[1] * groups, groups, axes, True)
        return Convolution(shape[1] * groups, shape[0], groups, axes)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.inputs

    def flops(self, data: Sequence[int], result: Sequence[int]) -> int:
        """Multiplications and additions, given the input's and the output's shape."""
        positions = math.prod((data if self.transposed else result)[2:]) * math.prod(data[:1])
        return 2 * positions * self.taps * self.inputs * self.outputs // self.groups

    def attributes(self) -> dict[str, Any]:
        """The attributes of a node with this geometry; None marks one that must be absent."""
        same = next((axis.same for axis in self.axes if axis.same), None)
        extra = [axis.output_padding for axis in self.axes]
        return {
            "kernel_shape": list(self.kernel),
            "strides": [axis.stride for axis in self.axes],
            "dilations": [axis.dilation for axis in self.axes],
            "pads": None if same else [axis.begin for axis in self.axes] + [axis.end for axis in self.axes],
            "auto_pad": same,
            "group": self.groups,
            "output_padding": extra if any(extra) else None,
            "output_shape": None,
        }

    def __str__(self) -> str:
        text = f"{self.inputs} to {self.outputs}, kernel {'x'.join(map(str, self.kernel))}"
        if any(axis.stride > 1 for axis in self.axes):
            text += f", stride {'x'.join(str(axis.stride) for axis in self.axes)}"
        return text + (f", {self.groups} groups" if self.groups > 1 else "")
