"""Questions that many passes ask about a tensor or a layer."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import TensorProto

from rewriter.pass_api import Axis, Convolution, Edit, Graph, Node, Refused, operators
from rewriter.pass_api.internal import require_weights


def is_read(graph: Graph, name: str) -> bool:
    """By a node, or as an output."""
    return graph.is_output(name) or bool(graph.consumers(name))


def is_float(graph: Graph, name: str) -> bool:
    """Of a type that TensorRT's convolutions take in every release."""
    return graph.info(name).dtype in (TensorProto.FLOAT, TensorProto.FLOAT16)


def channels_of(graph: Graph, name: str) -> int:
    """The fixed size of the second axis of a tensor that a convolution could read; 0 for any other."""
    shape = graph.info(name).shape or ()
    return shape[1] if 3 <= len(shape) <= 5 and isinstance(shape[1], int) else 0


def size_along(view: Graph | Edit, name: str, axis: int) -> int:
    """Along an axis counted from the end, which broadcasting may add; 0 if it is not fixed."""
    shape = view.info(name).shape
    if shape is None:
        return 0
    size = shape[axis] if len(shape) >= -axis else 1
    return size if isinstance(size, int) else 0


def is_per_channel(graph: Graph, name: str, rank: int, axis: int = 1) -> bool:
    """Whether a tensor, broadcast to this rank, has a fixed shape and varies along the channels at most."""
    info = graph.info(name)
    return info.rank in range(rank + 1) and info.size == size_along(graph, name, axis - rank)


def has_quantizer(nodes: Iterable[Node | None]) -> bool:
    return any(node is not None and node.op in operators.QUANTIZERS for node in nodes)


def is_dequantized(graph: Graph, *names: str) -> bool:
    """Whether a DequantizeLinear makes one of the tensors."""
    return any((source := graph.definition(name)) and source.op == "DequantizeLinear" for name in names)


def has_constants(view: Graph | Edit, node: Node) -> bool:
    """Whether all inputs but the first are constant, and not quantized."""
    return all(view.is_constant(name) for name in node.inputs[1:] if name)


def require_constants(graph: Graph, node: Node) -> None:
    """For a rewrite that computes with a layer's weights, and does not only move them."""
    require_weights(graph, node)
    if not has_constants(graph, node):
        raise Refused("quantization-would-change", "its weights are quantized")


def has_fixed_pads(conv: Convolution) -> bool:
    return not any(axis.same for axis in conv.axes)


def require_fixed_pads(conv: Convolution) -> None:
    if not has_fixed_pads(conv):
        raise Refused("unknown-geometry", f"{conv}: its padding depends on a dynamic length")


def sees_its_input(conv: Convolution) -> bool:
    return all(max(axis.begin, axis.end) < axis.span for axis in conv.axes)


def require_small_pads(conv: Convolution) -> None:
    require_fixed_pads(conv)
    if not sees_its_input(conv):
        raise Refused("pad-exceeds-kernel", f"{conv}: some outputs see only padding")


def overpadded(axis: Axis, limit: int) -> bool:
    """For a DLA, which pads by less than the kernel and by at most `limit`."""
    return max(axis.begin, axis.end) > min(limit, axis.kernel - 1)
