"""Fuses a spelled-out layer norm, whose squares can overflow in FP16, into LayerNormalization, which sums in FP32."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import MappingProxyType

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, Refusal, Traits
from rewriter.pass_api.internal import Array

from ...common.releases import is_older
from .polynomials import as_norm, has_squares
from .trace import FLOATS, HALVES, Trace, reduced_axes

_FIRST_OPSET, _FIRST_RELEASE = 17, (8, 6)
_LARGEST = 2**18  # elements that are normalized together; the operator needs a gain and a bias for each
_TRANSPOSED = "transposed"


class FuseLayerNorms(Pass):
    """A layer norm that is exported as arithmetic squares its input, and in FP16 the squares overflow from an input of
    256 on. LayerNormalization sums in FP32. It needs opset 17, and TensorRT 8.6 or TensorRT for RTX.

    The pass works out what the nodes compute, so their order and spelling do not matter. A norm over other axes than
    the last, as in ConvNeXt's stem, needs two Transposes. A norm over a dynamic axis or over more than 262,144 elements
    is left, and so are an RMS norm and an epsilon that is added after the root.

    Refusals:
        shared-statistics: Other nodes read the variance or the deviation, so the squares would stay.
    """

    summary = "Fuse a spelled-out layer norm, whose squares can overflow in FP16, into LayerNormalization"
    traits = Traits(prevents_overflow=True, proven_on=(), doubt="TensorRT fuses the spelled-out nodes too")
    traits_by_kind = MappingProxyType({_TRANSPOSED: Traits(proven_on=(), doubt="it needs two Transposes")})
    example = Example(
        "float[1,16,64] x",
        before="""a = ReduceMean<axes=[-1]>(x); b = Sub(x, a); c = Pow(b, 2.0); d = ReduceMean<axes=[-1]>(c)
                  e = Add(d, 1e-05); f = Sqrt(e); y = Div(b, f)""",
        after="y = LayerNormalization(x, float[64]{1.0}, float[64]{0.0})",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if graph.opset < _FIRST_OPSET or is_older(context.target, _FIRST_RELEASE):
            return
        means = [(node, axes) for node in graph.nodes if (axes := reduced_axes(graph, node))]
        for source, axes in dict.fromkeys((_before_casts(graph, node.inputs[0]), axes) for node, axes in means):
            info = graph.info(source)
            if info.dtype in FLOATS and info.shape is not None:
                trace = Trace(graph, source, axes, info.shape)
                if results := _results(trace):
                    yield _proposal(trace, results)


def _before_casts(graph: Graph, name: str) -> str:
    """The half-precision tensor that was widened for the norm, if there is one."""
    while (node := graph.producer(name)) and node.op == "Cast" and graph.info(node.inputs[0]).dtype in HALVES:
        name = node.inputs[0]
    return name


def _results(trace: Trace) -> list[str]:
    """Where the norm ends: each first normalized tensor, followed on through a gain and a bias that alone read it."""
    graph = trace.graph
    norms = {name for name, value in trace.values.items() if as_norm(value) and trace.is_whole(name)}
    results = []
    for node in trace.nodes:
        name = node.outputs[0]
        if name in norms and norms.isdisjoint(node.inputs):
            while (reader := graph.sole_consumer(name)) and reader.outputs[0] in norms:
                name = reader.outputs[0]
            results.append(name)
    return results


def _ancestors(trace: Trace, results: Sequence[str]) -> list[Node]:
    needed, nodes = set(results), []
    for node in reversed(trace.nodes):
        if node.outputs[0] in needed:
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _proposal(trace: Trace, results: Sequence[str]) -> Candidate | Refusal:
    graph, nodes = trace.graph, _ancestors(trace, results)
    for node in nodes:
        name = node.outputs[0]
        is_shared = graph.is_output(name) or any(reader not in nodes for reader in graph.consumers(name))
        if is_shared and name not in results and has_squares(trace.values[name]):
            return Refusal(nodes[0], "shared-statistics", f"'{name}' is read elsewhere, so the squares would stay")
    sizes = [size for axis in trace.axes if isinstance(size := trace.shape[axis], int)]
    if len(sizes) < len(trace.axes):
        return Refusal(nodes[0], "dynamic-shape", "the norm is over a dynamic axis; use --static")
    if math.prod(sizes) > _LARGEST:
        return Refusal(nodes[0], "too-large", f"it would need a gain and a bias of {math.prod(sizes):,} elements")
    rank, first = len(trace.shape), trace.axes[0]
    summary = f"fuse {len(nodes)} nodes into a LayerNormalization over {'x'.join(map(str, sizes))}"
    if all(axis in trace.axes or trace.shape[axis] == 1 for axis in range(first, rank)):
        return Candidate(nodes, partial(_build, trace, results, list(range(rank)), first), summary)
    order = [*(axis for axis in range(rank) if axis not in trace.axes), *trace.axes]
    build = partial(_build, trace, results, order, rank - len(trace.axes))
    return Candidate(nodes, build, f"{summary}, between two Transposes", kind=_TRANSPOSED)


def _cast(edit: Edit, name: str, dtype: int) -> str:
    return name if edit.info(name).dtype == dtype else edit.op("Cast", name, to=dtype)


def _build(trace: Trace, results: Sequence[str], order: list[int], axis: int, edit: Edit) -> None:
    """With the axes in `order`, those from `axis` on are normalized."""
    for name in results:
        dtype = edit.info(name).dtype
        data = trace.source if edit.info(trace.source).dtype == dtype else _cast(edit, trace.source, TensorProto.FLOAT)
        norm = as_norm(trace.values[name])
        assert norm is not None
        gain, bias = (each.reshape((1,) * (len(order) - each.ndim) + each.shape).transpose(order) for each in norm)
        result = _normalized(edit, edit.transpose(data, order), axis, trace.epsilon, gain, bias)
        edit.replace(name, _cast(edit, edit.transpose(result, np.argsort(order).tolist()), dtype))


def _normalized(edit: Edit, data: str, axis: int, epsilon: float | None, gain: Array, bias: Array) -> str:
    """A gain or a bias that varies along the other axes is applied after the operator."""
    shape = [size for size in edit.sizes(data)[axis:] if isinstance(size, int)]
    has_gain = math.prod(gain.shape[:axis]) == 1
    has_bias = has_gain and math.prod(bias.shape[:axis]) == 1
    own = gain[(0,) * axis] if has_gain else 1, bias[(0,) * axis] if has_bias else 0
    operands = [edit.literal(np.broadcast_to(each, shape), data) for each in own]
    result = edit.op("LayerNormalization", data, *operands, axis=axis - gain.ndim, epsilon=epsilon)
    if not has_gain:
        result = edit.op("Mul", result, edit.literal(gain, data))
    return result if has_bias or not bias.any() else edit.op("Add", result, edit.literal(bias, data))
