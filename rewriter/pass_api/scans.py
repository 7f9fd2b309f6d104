"""Passes that look at one node at a time."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator

from rewriter.graph import operators
from rewriter.graph.draft import Refused
from rewriter.graph.geometry import Convolution
from rewriter.graph.node import Node
from rewriter.pass_api.contract import Candidate, Context, Pass, Refusal
from rewriter.pass_api.graph import Graph
from rewriter.pass_api.layers import geometry_of, require_weights

Offers = Iterable[Candidate]


class NodePass(Pass):
    """Is asked about each node of the types `ops`."""

    @property
    @abstractmethod
    def ops(self) -> Collection[str]: ...

    @abstractmethod
    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        """Raises `Refused` to say why a node that looks fit gets no candidate, or no further one."""

    def scanned(self, graph: Graph) -> Iterator[Node]:
        ops = self.ops
        return (node for node in graph.nodes if node.op in ops)

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in self.scanned(graph):
            try:
                yield from self.offers(graph, node, context)
            except Refused as refused:
                yield Refusal(node, refused.code, str(refused))


class ConvolutionPass(NodePass):
    """Is asked about each convolution that it wants, if the weights are constant."""

    ops = operators.CONVOLUTIONS

    @abstractmethod
    def wants(self, conv: Convolution, context: Context) -> bool: ...

    @abstractmethod
    def rewrites(self, graph: Graph, node: Node, conv: Convolution, context: Context) -> Offers: ...

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        conv = geometry_of(graph, node)
        if self.wants(conv, context):
            require_weights(graph, node)
            yield from self.rewrites(graph, node, conv, context)
