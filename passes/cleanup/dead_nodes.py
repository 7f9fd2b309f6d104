"""Drops what no output depends on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, operators
from rewriter.pass_api.internal import counted

from ..common.tensors import is_read
from .sweeps import TIDIES


class DropDeadNodes(Pass):
    """TensorRT's parser reads every node, and may refuse one that no output needs.

    Plugins and other unknown operators stay, as they may have effects of their own. So do the model's inputs.
    """

    summary = "Drop the nodes and initializers that no output depends on"
    traits = TIDIES
    example = Example("float[1,8] x", before="a = Exp(x); b = Neg(a); y = Relu(x)", after="y = Relu(x)")

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        dead = _dead(graph)
        unused = [name for name in graph.initializers or () if not is_read(graph, name)]
        if graph.nodes and (dead or unused):
            counts = {"dead node": len(dead), "unused initializer": len(unused)}
            summary = "drop " + " and ".join(counted(count, what) for what, count in counts.items() if count)
            yield Candidate(dead or graph.nodes[:1], partial(_build, dead, unused), summary)


def _dead(graph: Graph) -> list[Node]:
    dead: set[Node] = set()
    for node in reversed(graph.nodes):
        is_needed = any(graph.is_output(name) or not dead.issuperset(graph.consumers(name)) for name in node.outputs)
        if not is_needed and operators.schema(node.op, graph.opset):
            dead.add(node)
    return [node for node in graph.nodes if node in dead]


def _build(dead: Sequence[Node], unused: Sequence[str], edit: Edit) -> None:
    edit.remove(dead)
    edit.drop(unused)
