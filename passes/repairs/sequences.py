"""Replaces a sequence, which TensorRT has no type for, by the tensors in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass
from rewriter.pass_api.internal import connected, message_of

from ..common.releases import REQUIRED
from . import lists
from .splicing import Names, Splicer

_MAKERS = frozenset(lists.OPERATORS) - {"ConcatFromSequence", "OptionalHasElement", "SequenceAt", "SequenceLength"}
_OPERATORS = frozenset({*lists.OPERATORS, "SequenceMap"})


class UnpackSequences(Pass):
    """TensorRT has no sequences and no optional values. PyTorch writes sequences for `unbind`, for `chunk` and for a
    list that a loop fills. They become the tensors in them. A Loop with a constant count is unrolled for that, and one
    whose count varies gets a scan output for each list that it only appends to.

    Refusals:
        dynamic-sequence: The length of the sequence, or a position in it, varies in another way; or it is an input or
            an output.
    """

    summary = "Replace a sequence by the tensors in it, and unroll a Loop that fills one"
    traits = REQUIRED
    example = Example(
        "float[1,8,4] x => float[1,4,4] y",
        before="a = SplitToSequence<axis=1>(x, 4); y = SequenceAt(a, 1)",
        after="y = Slice(x, [4], [8], [1])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        for nodes in _regions(graph):
            yield Candidate(nodes, partial(_build, nodes), f"unpack the sequence of {nodes[0].op}")


def _regions(graph: Graph) -> list[list[Node]]:
    """The nodes that sequences connect. A group that reads one from elsewhere is left to the scope that makes it."""
    touched: dict[Node, list[object]] = {}
    for node in graph.nodes:
        if node.op in _OPERATORS or (node in touched and node.op in ("Identity", "If", "Loop")):
            is_maker = node.op in _MAKERS or node.op not in lists.OPERATORS
            touched.setdefault(node, []).append(node)
            for name in node.outputs if is_maker else ():
                for reader in graph.consumers(name) if name and not graph.info(name).dtype else ():
                    if reader.op in _OPERATORS or reader.op == "Identity" or reader.has_subgraphs:
                        touched.setdefault(reader, []).append(node)
    groups = connected({node: touched[node] for node in graph.nodes if node in touched})
    return [group for group in groups if group[0].op in _MAKERS or group[0].op == "OptionalHasElement"]


def _build(nodes: Sequence[Node], edit: Edit) -> None:
    splicer, inside = Splicer(edit), set(nodes)
    names: Names = {}
    for node in nodes:
        splicer.node(message_of(edit.graph, node), names)
    for name in (name for node in nodes for name in node.outputs if name):
        if edit.graph.is_output(name) or not inside.issuperset(edit.graph.consumers(name)):
            edit.replace(name, splicer.result(names[name]).name)
    edit.remove(nodes)
