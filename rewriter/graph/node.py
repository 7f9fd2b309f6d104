"""One operator in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from onnx import AttributeProto, NodeProto, helper

from rewriter.errors import InputError

if TYPE_CHECKING:
    from rewriter.graph.geometry import Convolution
    from rewriter.graph.model import Graph


class Node:
    """A read-only view of a NodeProto. Nodes compare by identity.

    `op` is the operator's type. For another domain, or where attributes come from an enclosing function, it has a
    prefix, so that a table of standard operators never matches such a node.
    """

    __slots__ = (
        "_attributes",
        "_geometry",
        "_id",
        "_origins",
        "_place",
        "_proto",
        "_subgraphs",
        "inputs",
        "op",
        "outputs",
    )

    def __init__(self, proto: NodeProto, identity: str = "") -> None:
        self._proto = proto
        self._id = identity  # unique in the model and independent of names; plans refer to it
        self._origins: tuple[str, ...] = ()  # the ids of the input model's convolutions that this node stands for
        self._place = 0  # where it goes in the node list, as far as the topological order allows
        self._subgraphs: list[Graph] = []
        self._geometry: tuple[object, Convolution | None] | None = None  # remembered with the shapes it is for
        self._attributes = {a.name: a for a in proto.attribute}
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(proto.output)
        standard = proto.domain in ("", "ai.onnx") and not any(a.ref_attr_name for a in self._attributes.values())
        self.op: str = proto.op_type if standard else f"{proto.domain}::{proto.op_type}"

    @property
    def name(self) -> str:
        """The node's name or, if it has none, that of its first output."""
        return str(self._proto.name or next(iter(self.outputs), self.op))

    def input(self, index: int) -> str:
        """An input's name; empty if that optional input is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value, with a string as `str`."""
        found = self._attributes.get(name)
        if found is None:
            return default
        if found.type == AttributeProto.STRING:
            return found.s.decode(errors="replace")
        return helper.get_attribute_value(found)

    def _reads(self) -> list[str]:
        """Every tensor of its own scope or an outer one that the node or its subgraphs read."""
        return [name for name in self.inputs if name] + [n for graph in self._subgraphs for n in graph._captures()]

    def __repr__(self) -> str:
        return f"{self.op} '{self.name}'"


def in_order(nodes: Iterable[Node], producers: Mapping[str, Node]) -> list[Node]:
    """A stable topological sort that does not recurse."""
    order: list[Node] = []
    done: dict[Node, bool] = {}
    for root in nodes:
        stack = [] if root in done else [(root, iter(root._reads()))]
        done.setdefault(root, False)
        while stack:
            node, pending = stack[-1]
            source = next((p for n in pending if (p := producers.get(n)) and not done.get(p)), None)
            if source is None:
                done[node] = True
                order.append(stack.pop()[0])
            elif source in done:
                raise InputError(f"the graph has a cycle through {source!r}")
            else:
                done[source] = False
                stack.append((source, iter(source._reads())))
    return order
