"""Writes a Concat of shifted copies of one tensor as a single Gather."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Refused, arguments, is_weight
from rewriter.pass_api.internal import Array, NodePass, Offers

from ..common.tensors import is_dequantized

_FEWEST_COPIES = 4  # Slices and Pads; the result may need a Pad and a Gather itself
_MOST_INDICES = 2**19
_LONGEST_CHAIN = 4
_ZERO = -1  # in place of the index of an element, where a Pad put a zero


@dataclass(frozen=True)
class _Stack:
    source: str
    nodes: list[Node]  # the Slices and Pads, each after the one that it reads; the Concat; perhaps a Slice
    axes: range  # from the first to the last axis that they change


class StackToGather(NodePass):
    """TensorRT runs each Slice and Pad as a copy of its own; the Gather is one kernel. It takes at least four Slices
    and Pads of zeros. The axes that are cut or stacked, and those between them, must be static. The indices are stored
    as INT32, and there may be 524,288 of them, which adds 2 MiB to the file. Data that comes from a DequantizeLinear is
    refused.
    """

    summary = "Write a Concat of shifted copies of one tensor as one Gather, as in harmonic and frame stacking"
    ops = ("Concat",)
    example = Example(
        "float[1,1,64] x",
        before="""a = Slice(x, [0], [61], [2]); b = Slice(x, [1], [62], [2]); c = Slice(x, [2], [63], [2])
                  d = Slice(x, [3], [64], [2]); y = Concat<axis=1>(a, b, c, d)""",
        after="a = Reshape(x, [1,64]); y = Gather<axis=1>(a, int32[4,61])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if stack := _stack_at(graph, node):
            _require_fit(graph, stack)
            summary = f"one Gather for a Concat and {len(stack.nodes) - 1} Slices and Pads"
            yield Candidate(list(dict.fromkeys([node, *stack.nodes])), partial(_build, stack), summary, late=True)


def _changed_axes(graph: Graph, node: Node) -> list[int] | None:
    """None for a node that is not a Slice or Pad by constants."""
    if node.op == "Slice" and (cuts := arguments.cuts(graph, node)) is not None:
        return list(cuts) if all(cut.step > 0 for cut in cuts.values()) else None
    if node.op == "Pad" and (padding := arguments.padding(graph, node)).amounts:
        return padding.axes if padding.is_zeros and not padding.crops else None
    return None


def _chain_to(graph: Graph, name: str) -> list[Node]:
    """The Slices and Pads that serve only to make a tensor."""
    chain: list[Node] = []
    while len(chain) < _LONGEST_CHAIN:
        node = graph.producer(name)
        if node is None or graph.sole_consumer(name) is None or _changed_axes(graph, node) is None:
            break
        chain.insert(0, node)
        name = node.inputs[0]
    return chain


def _stack_at(graph: Graph, concat: Node) -> _Stack | None:
    chains = {name: _chain_to(graph, name) for name in concat.inputs}
    sources = {chain[0].inputs[0] if chain else name for name, chain in chains.items()}
    nodes = [node for chain in chains.values() for node in chain]
    if len(sources) != 1 or len(nodes) < _FEWEST_COPIES:
        return None
    source = sources.pop()
    rank = graph.info(source).rank
    if not rank or rank < 2 or is_weight(graph, source):
        return None
    nodes.append(concat)
    reader = graph.sole_consumer(concat.outputs[0])
    if reader is not None and reader.op == "Slice" and _changed_axes(graph, reader) is not None:
        nodes.append(reader)
    changed = [concat.attribute("axis") % rank, *(axis for node in nodes for axis in _changed_axes(graph, node) or ())]
    return _Stack(source, nodes, range(min(changed), max(changed) + 1))


def _count(graph: Graph, name: str, axes: range) -> int | None:
    """The elements along some axes of a tensor; None if that is dynamic."""
    shape = graph.info(name).shape or ()
    sizes = [size for axis, size in enumerate(shape) if axis in axes and isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(axes) else None


def _require_fit(graph: Graph, stack: _Stack) -> None:
    counts = [_count(graph, name, stack.axes) for name in (stack.source, *(node.outputs[0] for node in stack.nodes))]
    if not all(counts):
        raise Refused("unknown-shape", "the axes that are cut and stacked, and those between, must be static")
    if max(filter(None, counts)) > _MOST_INDICES:
        raise Refused("too-large", f"the Gather would need more than {_MOST_INDICES} indices")
    if is_dequantized(graph, stack.source):
        raise Refused("quantization-would-change", "TensorRT would no longer carry its DQ to the next layer")


def _indices(graph: Graph, stack: _Stack, shape: list[int]) -> Array:
    """The stack's result for a source that holds each element's own index."""
    values: dict[str, Array] = {stack.source: np.arange(math.prod(shape), dtype=np.int32).reshape(shape)}
    for node in stack.nodes:
        data = values[node.inputs[0]]
        if node.op == "Concat":
            data = np.concatenate([values[name] for name in node.inputs], node.attribute("axis"))
        elif node.op == "Pad":
            data = np.pad(data, arguments.padding(graph, node).amounts or 0, constant_values=_ZERO)
        else:
            cuts = arguments.cuts(graph, node) or {}
            data = data[tuple(cuts.get(axis, slice(None)) for axis in range(data.ndim))]
        values[node.outputs[0]] = data
    return data.reshape([data.shape[axis] for axis in stack.axes])


def _build(stack: _Stack, edit: Edit) -> None:
    sizes, axes = edit.sizes(stack.source), stack.axes
    shape = [size if axis in axes and isinstance(size, int) else 1 for axis, size in enumerate(sizes)]
    count, indices = math.prod(shape), _indices(edit.graph, stack, shape)
    flat = edit.reshape(stack.source, [*sizes[: axes.start], count, *sizes[axes.stop :]])
    if (indices == _ZERO).any():
        flat = edit.pad(flat, {axes.start: (0, 1)})
        indices = np.where(indices == _ZERO, count, indices)
    edit.replace(stack.nodes[-1].outputs[0], edit.op("Gather", flat, edit.store(indices), axis=axes.start))
