"""Merges the nodes that compute the same from the same."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from rewriter.pass_api import Candidate, Context, Example, Graph, Node, Pass, operators
from rewriter.pass_api.internal import counted

from ..common.tensors import is_read
from .sweeps import TIDIES, TIDIES_BY_VALUE, Place, renamed, sweep
from .weights import is_learned

# TensorRT fuses a Q/DQ node into one neighbour, so exporters double them on purpose. The others are no work.
_KEPT = operators.QUANTIZERS | {"Constant", "Identity"}


class MergeDoubles(Pass):
    """Exporters repeat the same Shape, Gather and Unsqueeze nodes for every layer, and the same mask for every head.

    Random operators, Q/DQ nodes, plugins and nodes with subgraphs are never merged.
    """

    summary = "Merge the nodes that compute the same from the same inputs"
    traits = TIDIES
    example = Example(
        "float[n,8] x",
        before="a = Sigmoid(x); b = Sigmoid(x); y = Mul(a, b)",
        after="a = Sigmoid(x); y = Mul(a, a)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        return _candidates(graph, with_weights=False)


class MergeEqualLayers(Pass):
    """As merge-doubles, for the nodes that read floating-point constants. Those must be the same tensor, or be small
    and equal.
    """

    summary = "Merge the nodes that apply equal weights to the same inputs"
    traits = TIDIES_BY_VALUE
    example = Example(
        "float[n,8] x",
        before="a = Pow(x, 2.0); b = Pow(x, 2.0); y = Add(a, b)",
        after="a = Pow(x, 2.0); y = Add(a, a)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        return _candidates(graph, with_weights=True)


def _operand(graph: Graph, name: str) -> Hashable:
    value = graph.info(name).known
    return name if value is None else (value.dtype, value.shape, value.tobytes())


def _candidates(graph: Graph, with_weights: bool) -> Iterator[Candidate]:
    firsts: dict[Hashable, Node] = {}
    doubles: dict[Node, Node] = {}
    successors: dict[str, str] = {}
    for node in graph.nodes:
        if node.op in _KEPT or not operators.is_repeatable(node.op, graph.opset):
            continue
        operands = (_operand(graph, name) for name in renamed(node.inputs, successors))
        first = firsts.setdefault((node.signature, *operands, tuple(map(bool, node.outputs))), node)
        if first is node or not any(name and is_read(graph, name) for name in node.outputs):
            continue
        if with_weights or not any(is_learned(graph, name) for name in node.inputs):
            doubles[node] = first
            successors.update((old, new) for old, new in zip(node.outputs, first.outputs, strict=True) if old)
    if doubles:
        places = [Place(old, [new]) for old, new in successors.items() if is_read(graph, old)]
        yield sweep([*doubles, *doubles.values()], places, f"merge {counted(len(doubles), 'doubled node')}")
