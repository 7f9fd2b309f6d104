"""The geometry of a convolution or pool of any rank, so that no pass parses attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rewriter.graph.dims import Dim
from rewriter.graph.disputes import may_be_disputed, of_axis
from rewriter.graph.node import Node, form_of
from rewriter.graph.operators import CONVOLUTIONS
from rewriter.graph.tensors import Info, Shape
from rewriter.graph.windows import Stated, stated

_Length = TypeVar("_Length", bound=Any)  # a number, a symbolic dimension, or a size that the graph computes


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

    def output(self, length: _Length, transposed: bool = False) -> _Length:
        if transposed:
            length = length * self.stride + (self.span + self.output_padding - self.begin - self.end - self.stride)
        elif self.same:
            length = (length + (self.stride - 1)) // self.stride
        else:
            length = (length + (self.begin + self.end - self.span)) // self.stride + 1
        return length


def _padding(op: str, axis: Stated, length: Dim | None) -> tuple[int, int] | None:
    """The padding at the begin and the end; None if it depends on a dynamic length."""
    if axis.output_shape is not None:
        if axis.length is None:
            return None
        return axis.split((axis.length - 1) * axis.stride + axis.output_padding + axis.span - axis.output_shape)
    if not axis.is_same:
        return axis.pads if axis.auto_pad == "NOTSET" else (0, 0)
    if op == "ConvTranspose":
        return axis.split(axis.span - axis.stride)
    if axis.stride == 1 or axis.span == 1:
        return axis.split(axis.span - 1)
    rest = None if length is None else (length - 1) % axis.stride
    return axis.split(max(axis.span - 1 - rest, 0)) if isinstance(rest, int) else None


def window(node: Node, kernel: Sequence[int], lengths: Sequence[Dim | None]) -> tuple[Axis, ...] | None:
    """The axes of a Conv, ConvTranspose or pool with `auto_pad` resolved.

    None if its attributes leave them open, or if it is a convolution that runtimes pad differently.
    """
    given = stated(node, kernel, lengths)
    if given is None or (node.op in CONVOLUTIONS and any(of_axis(node.op, axis) for axis in given)):
        return None
    axes = []
    for axis, length in zip(given, lengths, strict=True):
        padding = _padding(node.op, axis, length)
        begin, end = padding or (0, 0)
        if min(begin, end) < 0:
            return None
        same = "" if padding else axis.auto_pad
        axes.append(Axis(axis.kernel, axis.stride, axis.dilation, begin, end, axis.output_padding, same))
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
        lengths = None if data.shape is None else data.shape[2:]
        return form_of(node).remembered((lengths, weights.static), Convolution._read, node, lengths, weights.static)

    @staticmethod
    def _read(node: Node, lengths: Sequence[Dim] | None, shape: Shape | None) -> Convolution | None:
        groups = node.attribute("group", 1)
        if shape is None or len(shape) < 3 or groups < 1 or 0 in shape or shape[0] % groups:
            return None
        kernel = shape[2:]
        if lengths is None or (len(lengths) == len(kernel) and not may_be_disputed(node)):  # its pads are written out
            axes = form_of(node).remembered(("window", kernel), window, node, kernel, [None] * len(kernel))
        else:
            axes = window(node, kernel, lengths)
        if axes is None:
            return None
        if node.op == "ConvTranspose":
            return Convolution(shape[0], shape[1] * groups, groups, axes, True)
        return Convolution(shape[1] * groups, shape[0], groups, axes)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple([axis.kernel for axis in self.axes])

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
        if self.groups > 1:
            text += f", {self.groups} groups"
        return text
