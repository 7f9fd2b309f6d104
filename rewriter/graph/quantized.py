"""Carries Q/DQ nodes through an edit, so that the numbers stay the same and TensorRT still fuses them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rewriter.graph.arguments import quantizer
from rewriter.graph.draft import Draft, Refused
from rewriter.graph.node import Node
from rewriter.graph.operators import QUANTIZERS, RESHAPES, WEIGHTED
from rewriter.graph.tensors import Array
from rewriter.graph.view import View

_MOVES = RESHAPES | {"Gather", "Pad", "Slice", "Transpose"}


def is_per_tensor(view: View, node: Node) -> bool:
    return node.op in QUANTIZERS and view.info(node.input(1)).size == 1


def _chain(view: View, name: str) -> list[Node]:
    """The DequantizeLinear that makes a tensor, after its QuantizeLinear if it has one."""
    chain: list[Node] = []
    for op in ("DequantizeLinear", "QuantizeLinear"):
        node = view.definition(name)
        if node is None or node.op != op:
            break
        chain.insert(0, node)
        name = node.input(0)
    return chain


def is_weight(view: View, name: str) -> bool:
    """Whether a tensor is a constant, or a constant behind Q/DQ nodes."""
    source = view.definition(name)
    if source is None or source.op != "DequantizeLinear":
        return view.is_constant(name)
    chain = _chain(view, name)
    return all(view.is_constant(n) for n in (chain[0].input(0), *(n for node in chain for n in node.inputs[1:])) if n)


def _is_plain_pair(draft: Draft, chain: list[Node]) -> bool:
    """Whether a Q and a DQ share one scale and zero point, so that applying them again changes no value."""
    if len(chain) != 2 or not all(is_per_tensor(draft, node) for node in chain):
        return False
    first, second = (quantizer(draft, node) for node in chain)
    return chain[0].inputs[1:] == chain[1].inputs[1:] or bool(first and second and first.is_undone_by(second))


def _repeated(draft: Draft, chain: list[Node], name: str) -> str:
    for node in chain:
        name = draft.clone(node, [name, *node.inputs[1:]])[0]
    return name


def moved(draft: Draft, name: str, move: Callable[[str], str]) -> str:
    chain = _chain(draft, name)
    if not chain:
        return move(name)
    # TensorRT fuses a quantizer into the layer ahead of it, so only a pair that follows none may be moved past.
    ahead = draft.producer(chain[0].input(0))
    source = chain[0].input(0) if ahead is None or ahead.op in _MOVES else name
    result = move(source)
    if result == source:
        return name
    if not _is_plain_pair(draft, chain):
        raise Refused("quantization-would-change", f"'{name}' is not quantized by a per-tensor Q/DQ pair")
    return _repeated(draft, chain, result)


def requantized(draft: Draft, name: str, twin: str) -> str:
    chain, source = _chain(draft.scope, name), draft.producer(twin)
    needed = source is not None and source.op in _MOVES and any(n.op in WEIGHTED for n in draft.scope.consumers(name))
    return _repeated(draft, chain, twin) if needed and _is_plain_pair(draft, chain) else twin


def _channel_map(shape: tuple[int, ...], axis: int, rearrange: Callable[[Array], Array]) -> tuple[int, Array]:
    """The axis of the new weights along which per-channel scales run, and the old channel of each position on it."""
    labels = np.arange(1, shape[axis] + 1, dtype=np.int32).reshape([-1 if i == axis else 1 for i in range(len(shape))])
    placed = rearrange(np.broadcast_to(labels, shape))
    for new_axis in sorted(range(placed.ndim), key=lambda i: i != axis):
        highest = placed.max(axis=tuple(i for i in range(placed.ndim) if i != new_axis), keepdims=True)
        if np.all((placed == 0) | (placed == highest)):
            return new_axis, np.maximum(highest.reshape(-1) - 1, 0)
    raise Refused("quantization-would-change", "the new weights would mix channels that have different scales")


def rearranged(draft: Draft, name: str, rearrange: Callable[[Array], Array]) -> str:
    chain = _chain(draft, name)
    data = draft.constant(chain[0].input(0)) if chain and is_weight(draft, name) else None
    if data is None:
        raise Refused(
            "weights-not-constant", f"'{name}' is computed at run time, or is an input that can be overridden"
        )
    if any(node.attribute("block_size") for node in chain):
        raise Refused("quantization-would-change", f"'{name}' is quantized in blocks")
    values, result = rearrange(data), ""
    for node in chain:
        parameters, axis = [draft.constant(n) if n else None for n in node.inputs[1:]], None
        names = list(node.inputs[1:])
        if not is_per_tensor(draft, node):
            axis, channels = _channel_map(data.shape, node.attribute("axis", 1) % data.ndim, rearrange)
            parameters = [None if p is None else p[channels] for p in parameters]
            names = [n if p is None else draft.store(p, n) for n, p in zip(names, parameters, strict=True)]
        if not result:
            zero = parameters[1] if node.op == "DequantizeLinear" and len(parameters) > 1 else None
            if zero is not None:  # an added zero is the zero point
                zero = zero.reshape([-1 if i == axis else 1 for i in range(values.ndim)])
                values = np.where(rearrange(np.ones(data.shape, np.int8)) == 1, values, zero).astype(data.dtype)
            result = draft.store(values, chain[0].input(0))
        attributes = {"axis": node.attribute("axis") if axis is None else axis}
        result = draft.clone(node, [result, *names], "", attributes)[0]
    return result
