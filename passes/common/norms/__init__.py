"""Finds the layer norms and the RMS norms that are spelled out, by what their nodes compute."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Edit, Graph, Node, OneOf, Op, Refusal
from rewriter.pass_api.internal import Array, matches_at

from .. import spellings
from .polynomials import as_norm, has_squares
from .trace import FLOATS, HALVES, Trace, reduced_axes

_LARGEST = 2**18  # elements that are normalized together; the operator needs a gain and a bias for each
_LONGEST_FAST = 2**16  # over four times as many, the operator was seen to be slower than the nodes
_SQUARE = OneOf(Op("Pow", "x", 2), Op("Mul", "x", "x"))
_CENTERED = Op("Sub", "x", Op(("ReduceMean", "GlobalAveragePool"), "x", shared=True))


@dataclass(frozen=True)
class Norm:
    """`nodes`, in topological order, make the normalized tensors `results` of the trace's source."""

    trace: Trace
    results: list[str]
    nodes: list[Node]

    @property
    def op(self) -> str:
        return "LayerNormalization" if self.trace.is_centered else "RMSNormalization"

    @property
    def sizes(self) -> list[int]:
        """Of the normalized axes that are static."""
        return [size for axis in self.trace.axes if isinstance(size := self.trace.shape[axis], int)]

    @property
    def is_trailing(self) -> bool:
        """Whether it is over the last axes, but for any of size 1."""
        axes, shape = self.trace.axes, self.trace.shape
        return all(axis in axes or shape[axis] == 1 for axis in range(axes[0], len(shape)))

    @property
    def is_long(self) -> bool:
        return math.prod(self.sizes) > _LONGEST_FAST

    def sharing(self) -> Refusal | None:
        """Why no other nodes can take its place."""
        graph = self.trace.graph
        for node in self.nodes:
            name = node.outputs[0]
            is_shared = graph.is_output(name) or any(reader not in self.nodes for reader in graph.consumers(name))
            if is_shared and name not in self.results and has_squares(self.trace.values[name]):
                message = f"'{name}' is read elsewhere, so the squares would stay"
                return Refusal(self.nodes[0], "shared-statistics", message)
        return None

    def misfit(self) -> Refusal | None:
        """Why the operator cannot take its place."""
        if len(self.sizes) < len(self.trace.axes):
            return Refusal(self.nodes[0], "dynamic-shape", "the norm is over a dynamic axis; use --static")
        if (count := math.prod(self.sizes)) > _LARGEST:
            return Refusal(self.nodes[0], "too-large", f"it would need a gain and a bias of {count:,} elements")
        return None

    def describe_fusion(self) -> str:
        article = "a" if self.trace.is_centered else "an"
        return f"fuse {len(self.nodes)} nodes into {article} {self.op} over {'x'.join(map(str, self.sizes))}"

    def fuse(self, edit: Edit) -> None:
        """Write the operator, between two Transposes unless the norm is trailing."""
        trace, rank = self.trace, len(self.trace.shape)
        order, axis = list(range(rank)), trace.axes[0]
        if not self.is_trailing:
            order, axis = [*(each for each in order if each not in trace.axes), *trace.axes], rank - len(trace.axes)
        for name in self.results:
            dtype = edit.info(name).dtype
            data = (
                trace.source if edit.info(trace.source).dtype == dtype else edit.cast(trace.source, TensorProto.FLOAT)
            )
            gain, bias = (each.reshape(_widened(each, rank)).transpose(order) for each in self._affine(name))
            result = self._operator(edit, edit.transpose(data, order), axis, gain, bias)
            edit.replace(name, edit.cast(edit.transpose(result, np.argsort(order).tolist()), dtype))

    def respell(self, edit: Edit) -> None:
        """Write the one spelled-out form. If any of the nodes computes in FP32, the statistics are taken in FP32."""
        trace, data = self.trace, self.trace.source
        if len({edit.info(name).dtype for name in (data, *(node.outputs[0] for node in self.nodes))}) > 1:
            data = edit.cast(data, TensorProto.FLOAT)
        spelling = spellings.layer_norm if trace.is_centered else spellings.rms_norm
        square = next(node for node in self.nodes if has_squares(trace.values[node.outputs[0]]))  # findings name it
        for name in self.results:
            normalized = spelling(edit, data, trace.axes, trace.epsilon or 0.0, square)
            edit.replace(name, scaled(edit, edit.cast(normalized, edit.info(name).dtype), *self._affine(name)))

    def _affine(self, name: str) -> tuple[Array, Array]:
        found = as_norm(self.trace.values[name], self.trace.is_centered)
        assert found is not None
        return found

    def _operator(self, edit: Edit, data: str, axis: int, gain: Array, bias: Array) -> str:
        """A gain or a bias that varies along the other axes is applied after the operator."""
        shape = [size for size in edit.sizes(data)[axis:] if isinstance(size, int)]
        has_gain = math.prod(gain.shape[:axis]) == 1
        has_bias = has_gain and math.prod(bias.shape[:axis]) == 1 and self.trace.is_centered
        own = [gain[(0,) * axis] if has_gain else 1]
        if self.trace.is_centered:
            own.append(bias[(0,) * axis] if has_bias else 0)
        operands = [edit.literal(np.broadcast_to(each, shape), data) for each in own]
        result = edit.op(self.op, data, *operands, axis=axis - gain.ndim, epsilon=self.trace.epsilon)
        return scaled(edit, result, np.ones(()) if has_gain else gain, np.zeros(()) if has_bias else bias)


def _widened(array: Array, rank: int) -> tuple[int, ...]:
    return (1,) * (rank - array.ndim) + array.shape


def scaled(edit: Edit, data: str, gain: Array, bias: Array) -> str:
    """Apply a gain and a bias, unless they are a single 1 or 0. Vectors stay, so that plans fit retrained weights."""
    if gain.size > 1 or gain.item() != 1:
        data = edit.op("Mul", data, edit.literal(gain, data))
    return edit.op("Add", data, edit.literal(bias, data)) if bias.size > 1 or bias.item() else data


def _before_casts(graph: Graph, name: str) -> str:
    """The half-precision tensor that was widened for the norm, if there is one."""
    while (node := graph.producer(name)) and node.op == "Cast" and graph.info(node.inputs[0]).dtype in HALVES:
        name = node.inputs[0]
    return name


def _source(graph: Graph, mean: Node, is_centered: bool) -> str | None:
    """The tensor that a mean may be a statistic of. The second half of a layer norm does not count as an RMS norm."""
    name = _before_casts(graph, mean.inputs[0])
    if is_centered:
        return name
    square = next(matches_at(graph, _SQUARE, name), None)
    source = square and _before_casts(graph, square["x"])
    return source if source and not any(matches_at(graph, _CENTERED, source)) else None


def _results(trace: Trace) -> list[str]:
    """Where the norm ends: each first normalized tensor, followed on through a gain and a bias that alone read it."""
    graph = trace.graph
    norms = {name for name, value in trace.values.items() if as_norm(value, trace.is_centered) and trace.is_whole(name)}
    results = []
    for node in trace.nodes:
        name = node.outputs[0]
        if name in norms and norms.isdisjoint(node.inputs):
            while (reader := graph.sole_consumer(name)) and reader.outputs[0] in norms:
                name = reader.outputs[0]
            results.append(name)
    return results


def _ancestors(trace: Trace, results: list[str]) -> list[Node]:
    needed, nodes = set(results), []
    for node in reversed(trace.nodes):
        if node.outputs[0] in needed:
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def find_norms(graph: Graph, is_centered: bool, settled: Collection[Node] = ()) -> Iterator[Norm]:
    """The layer norms, or else the RMS norms. The `settled` nodes are passed over."""
    if not any(node.op in ("Sqrt", "Pow") for node in graph.nodes):
        return
    means = [(node, axes) for node in graph.nodes if (axes := reduced_axes(graph, node)) and node not in settled]
    for source, axes in dict.fromkeys((_source(graph, node, is_centered), axes) for node, axes in means):
        info = graph.info(source or "")
        if source and info.dtype in FLOATS and info.shape is not None:
            trace = Trace(graph, source, axes, info.shape, is_centered)
            if results := _results(trace):
                yield Norm(trace, results, _ancestors(trace, results))
