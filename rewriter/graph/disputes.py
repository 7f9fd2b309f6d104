"""The windows that ONNX, ONNX Runtime and TensorRT read differently.

Verification runs on ONNX Runtime, so it cannot show that a rewrite of such a node keeps what TensorRT computes.
docs/building.md lists the cases.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rewriter.graph import operators
from rewriter.graph.dims import Dim
from rewriter.graph.node import Node, attributes_of
from rewriter.graph.tensors import Info
from rewriter.graph.windows import Stated, stated

WINDOWED = operators.CONVOLUTIONS | operators.POOLS
_CAUSES = frozenset({"auto_pad", "ceil_mode", "output_shape"})
# How many positions SAME must leave unread at the end before ONNX Runtime moves the first window into the input.
_SHIFTING_SURPLUS = {"SAME_UPPER": 3, "SAME_LOWER": 4}


@dataclass(frozen=True)
class Dispute:
    """A disagreement about one axis. If it is about the output's length, `size` is TensorRT's, where that is known."""

    reason: str
    is_about_size: bool = False
    size: int | None = None


def _pool(axis: Stated) -> Dispute | None:
    if not axis.ceil_mode:
        return None
    reason = (
        "with ceil_mode its last window starts beyond the input; TensorRT keeps that window, and ONNX Runtime drops it"
    )
    begin, end = axis.pads if axis.auto_pad == "NOTSET" else (0, 0)
    if axis.length is None:
        return Dispute(reason, True) if end + axis.stride > axis.span else None
    count = -(-(axis.length + begin + end - axis.span) // axis.stride) + 1
    if (count - 1) * axis.stride < axis.length + begin:
        return None
    if axis.is_same:
        reason = "with ceil_mode and SAME padding, ONNX before opset 22 counts one window more than TensorRT"
        return Dispute(reason, True, count - 1)
    return Dispute(reason, True, count)


def _convolution(axis: Stated) -> Dispute | None:
    if axis.auto_pad not in _SHIFTING_SURPLUS:
        return None
    last_reach = axis.stride if axis.length is None else (axis.length - 1) % axis.stride + 1
    if last_reach - axis.span < _SHIFTING_SURPLUS[axis.auto_pad]:
        return None
    return Dispute("its SAME padding would be negative; ONNX takes none, and ONNX Runtime crops the input")


def _as_tensorrt_crops(axis: Stated, requested_total: int) -> tuple[int, int]:
    """What TensorRT cuts from the begin and the end of a ConvTranspose's output. With auto_pad, only that counts."""
    if axis.auto_pad == "VALID":
        return 0, 0
    if axis.is_same:
        return axis.split(max(axis.span - axis.stride, 0))
    begin = max(requested_total, 0) // 2
    return begin, requested_total - begin - axis.output_padding


def _transposed(axis: Stated) -> Dispute | None:
    if axis.output_shape is None and (axis.auto_pad == "NOTSET" or not axis.output_padding):
        return None
    ignored = "output_padding" if axis.output_shape is None else "output_shape"
    ignoring = f"TensorRT ignores its {ignored}, because auto_pad is {axis.auto_pad}"
    if axis.length is None:
        unknown = "TensorRT cannot work out its padding from output_shape and a dynamic length"
        return Dispute(unknown if axis.auto_pad == "NOTSET" else ignoring, True)
    whole = (axis.length - 1) * axis.stride + axis.span
    total = 0 if axis.output_shape is None else whole + axis.output_padding - axis.output_shape
    begin, end = _as_tensorrt_crops(axis, total)
    if whole - begin - end != axis.output_shape:
        return Dispute(ignoring, True, whole - begin - end)
    expected = axis.split(max(total, 0))[0]
    if begin == expected:
        return None
    return Dispute(f"to reach its output_shape, ONNX crops {expected} at the begin of an axis, and TensorRT {begin}")


def of_axis(op: str, axis: Stated) -> Dispute | None:
    if op in operators.POOLS:
        return _pool(axis)
    return _transposed(axis) if op == "ConvTranspose" else _convolution(axis)


def may_be_disputed(node: Node) -> bool:
    return node.op in WINDOWED and not _CAUSES.isdisjoint(attributes_of(node))


def disputes(node: Node, data: Info, weights: Info) -> dict[int, tuple[Stated, Dispute]]:
    """A node's disputed axes, by their place in its output's shape."""
    if not may_be_disputed(node) or not any(map(node.attribute, _CAUSES)):
        return {}
    kernel = node.attribute("kernel_shape") or (weights.static or ())[2:]
    if not isinstance(kernel, list | tuple):
        return {}
    lengths: Sequence[Dim | None] = [None] * len(kernel) if data.shape is None else data.shape[2:]
    found = {}
    for place, axis in enumerate(stated(node, kernel, lengths) or (), start=2):
        if disagreement := of_axis(node.op, axis):
            found[place] = axis, disagreement
    return found


def dispute(node: Node, data: Info, weights: Info) -> str | None:
    """Why the runtimes disagree about a node, given its first two inputs; None if they agree."""
    return next((each.reason for _, each in disputes(node, data, weights).values()), None)
