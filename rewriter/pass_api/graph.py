"""One scope of a model, as a pass reads it."""

from __future__ import annotations

import math
from collections.abc import Set

from onnx import FunctionProto, NodeProto

from rewriter.graph.finiteness import range_of
from rewriter.graph.geometry import Convolution
from rewriter.graph.inline import body_of
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.serialize import Serializer, as_edited
from rewriter.graph.tensors import Array, Info, Shape
from rewriter.pass_api.target import Target
from rewriter.support.blockers import of_node


class Graph:
    """The main graph, the body of an If, Loop or Scan, or a function. Tensors are referred to by name."""

    __slots__ = ("_followed", "_scope", "inputs", "opset", "outputs")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._followed: set[str] = set()
        self.inputs, self.outputs, self.opset = scope.inputs, scope.outputs, scope.opset

    @property
    def nodes(self) -> list[Node]:
        """The nodes in topological order, and otherwise in the order of the file."""
        return self._scope.nodes

    @property
    def initializers(self) -> list[str] | None:
        """The scope's own, other than the defaults of inputs. None where constants must be nodes, as in a function."""
        scope = self._scope
        return (
            [name for name in scope.initializers if name not in scope.input_set] if scope.takes_initializers else None
        )

    def producer(self, name: str) -> Node | None:
        """The node of this scope that makes a tensor."""
        return self._scope.producers.get(name)

    def definition(self, name: str) -> Node | None:
        """The node that makes a tensor, in this scope or in one around it."""
        return self._scope.definition(name)

    def consumers(self, name: str) -> list[Node]:
        """The nodes of this scope that read a tensor, directly or inside their subgraphs."""
        self._followed.add(name)
        return self._scope.consumers(name)

    def sole_consumer(self, name: str) -> Node | None:
        """The one node that reads a tensor, if nothing else sees it."""
        self._followed.add(name)
        return self._scope.sole_consumer(name)

    def subgraph(self, node: Node, attribute: str) -> Graph:
        """The subgraph in an attribute of a node, such as an If's "then_branch"."""
        return Graph(body_of(node, attribute))

    def is_output(self, name: str) -> bool:
        return self._scope.is_output(name)

    def info(self, name: str) -> Info:
        """What is true of a tensor for every input of the model."""
        return self._scope.info(name)

    def sample(self, name: str) -> Shape | None:
        """A tensor's shape at the sample input shapes. Fit for judging cost, never legality."""
        return self._scope.sample(name)

    def is_constant(self, name: str) -> bool:
        """Whether `constant` can be expected to give a value; computes none."""
        return self._scope.is_constant(name)

    def has_default(self, name: str) -> bool:
        """Whether a tensor is an input that has a stored value for the case that none is fed."""
        owner = self._scope.owner(name)
        return name in owner.initializers and owner.stored(name) is None

    def can_be_nan(self, name: str) -> bool:
        """Whether a finite input of the model may put a NaN into a tensor, as far as its operators tell."""
        return range_of(self._scope, name).has_nan

    def bounds(self, name: str) -> tuple[float, float]:
        """No finite input of the model gives a tensor a lesser or a greater value, as far as its operators tell."""
        found = range_of(self._scope, name)
        return (-math.inf, math.inf) if found.has_nan else (found.low, found.high)

    def constant(self, name: str) -> Array | None:
        """The value of an initializer, a Constant node or a constant subgraph. Do not modify it."""
        return self._scope.constant(name)

    def convolution(self, node: Node) -> Convolution | None:
        """The geometry of a Conv or ConvTranspose; None for other nodes and where it is not known."""
        return self._scope.convolution(node)


def scope_of(graph: Graph) -> Scope:
    """For the engine: the scope behind what a pass reads."""
    return graph._scope


def followed_in(graph: Graph) -> Set[str]:
    """For the engine: the tensors whose readers the pass has asked for."""
    return graph._followed


def message_of(graph: Graph, node: Node) -> NodeProto:
    """A copy of the node, with its subgraphs as they are now."""
    return as_edited(graph._scope.model, node)


def callee_of(graph: Graph, node: Node) -> FunctionProto | None:
    """The local function that a node calls, as it is now."""
    model = graph._scope.model
    body = model.callee(node)
    return None if body is None else FunctionProto.FromString(b"".join(Serializer(model).graph(body)))


def refused_forms(graph: Graph, node: Node, target: Target) -> dict[str, str]:
    """The keys of the table of releases under which the target refuses a node, each with its reason."""
    return {each.key: each.reason for each in of_node(graph._scope, node, target) if each.severity == "error"}
