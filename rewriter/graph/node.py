"""One operator in a graph.

Passes see a node's attributes. The functions below give the engine what it alone needs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from onnx import AttributeProto, NodeProto, helper

from rewriter.errors import InputError

T = TypeVar("T")
_MADE_BY, _MARKS = "trt_rewriter.made_by", "trt_rewriter.marks"
_INT, _INTS, _STRING = AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING
_MOST_RESULTS = 4096
_results: dict[Hashable, Any] = {}


class Node:
    """A read-only view of a NodeProto. Nodes compare by identity.

    `op` is the operator's type. For another domain, or where attributes come from an enclosing function, it has a
    prefix, so that a table of standard operators never matches such a node.
    """

    __slots__ = (
        "_attributes",
        "_bodies",
        "_id",
        "_origins",
        "_place",
        "_proto",
        "_signature",
        "inputs",
        "op",
        "outputs",
    )

    def __init__(
        self,
        proto: NodeProto,
        identity: str = "",
        place: int = 0,
        origins: tuple[str, ...] = (),
        bodies: Sequence[Any] = (),
    ) -> None:
        self._proto, self._id, self._place, self._origins, self._bodies = proto, identity, place, origins, bodies
        self._signature: Hashable = None
        # Protobuf hands out a slice of a repeated field several times as fast as it iterates over one.
        self.inputs: tuple[str, ...] = tuple(proto.input[:])
        self.outputs: tuple[str, ...] = tuple(proto.output[:])
        self._attributes: dict[str, AttributeProto] = {}
        standard = proto.domain in ("", "ai.onnx")
        for attribute in proto.attribute[:]:
            self._attributes[attribute.name] = attribute
            if attribute.ref_attr_name:
                standard = False
        self.op: str = proto.op_type if standard else f"{proto.domain}::{proto.op_type}"

    @property
    def name(self) -> str:
        """The node's name or, if it has none, that of its first output."""
        return str(self._proto.name or next(iter(self.outputs), self.op))

    @property
    def made_by(self) -> tuple[str, ...]:
        """The passes that made this node and those that it is a copy of, oldest first, also in earlier runs."""
        return _recorded(self._proto, _MADE_BY)

    @property
    def marks(self) -> tuple[str, ...]:
        """The marks that those passes left; see `Traits.marks`."""
        return _recorded(self._proto, _MARKS)

    @property
    def signature(self) -> Hashable:
        """Equal for nodes with the same operator and attributes."""
        return signature_of(self)

    @property
    def has_subgraphs(self) -> bool:
        return bool(self._bodies)

    def input(self, index: int) -> str:
        """An input's name; empty if that optional input is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value, with a string as `str`."""
        found = self._attributes.get(name)
        if found is None:
            return default
        kind = found.type
        if kind in (_INT, _INTS) and not found.ref_attr_name:
            return found.i if kind == _INT else found.ints[:]
        if kind == _STRING:
            return found.s.decode(errors="replace")
        return helper.get_attribute_value(found)

    def __repr__(self) -> str:
        return f"{self.op} '{self.name}'"


def _recorded(proto: NodeProto, key: str) -> tuple[str, ...]:
    for entry in proto.metadata_props:
        if entry.key == key:
            return tuple(str(entry.value).split(","))
    return ()


def record_maker(node: Node, maker: str, marks: Sequence[str]) -> None:
    """Note in a new node's metadata which pass made it."""
    for key, additions in ((_MADE_BY, [maker]), (_MARKS, marks)):
        if not additions:
            continue
        value = ",".join([*_recorded(node._proto, key), *additions])
        entry = next((each for each in node._proto.metadata_props if each.key == key), None)
        if entry is None:
            entry = node._proto.metadata_props.add(key=key)
        entry.value = value


def proto_of(node: Node) -> NodeProto:
    return node._proto


def attributes_of(node: Node) -> Mapping[str, AttributeProto]:
    return node._attributes


def id_of(node: Node) -> str:
    """Unique in the model and independent of names; plans refer to it."""
    return node._id


def origins_of(node: Node) -> tuple[str, ...]:
    """The ids of the input model's convolutions that the node stands for."""
    return node._origins


def place_of(node: Node) -> int:
    """Where the node goes in the node list, as far as the topological order allows."""
    return node._place


def bodies_of(node: Node) -> Sequence[Any]:
    """The scopes of its subgraphs."""
    return node._bodies


def reads_of(node: Node) -> list[str]:
    """Every tensor of its own scope or an outer one that the node or its subgraphs read."""
    names = list(filter(None, node.inputs))
    for body in node._bodies:
        names += body.captures()
    return names


def signature_of(node: Node) -> Hashable:
    """Equal for nodes with the same operator and attributes."""
    if node._signature is None:
        node._signature = (node.op, *[attribute.SerializeToString() for attribute in node._attributes.values()])
    return node._signature


def remembered(node: Node, key: Hashable, compute: Callable[[], T]) -> T:
    """The result of `compute`, which is kept for a while for all nodes with the same signature and key."""
    key = signature_of(node), key
    try:
        result: T = _results[key]
    except KeyError:
        if len(_results) >= _MOST_RESULTS:
            _results.clear()
        result = _results[key] = compute()
    return result


def rewired(node: Node, inputs: Sequence[str], outputs: Sequence[str], identity: str = "") -> Node:
    """The same node between other tensors, and perhaps with another id."""
    proto = NodeProto()
    proto.CopyFrom(node._proto)
    proto.input[:], proto.output[:] = inputs, outputs
    return Node(proto, identity or node._id, node._place, node._origins, node._bodies)


def in_order(nodes: Iterable[Node], producers: Mapping[str, Node]) -> list[Node]:
    """A stable topological sort that does not recurse."""
    order: list[Node] = []
    done: dict[Node, bool] = {}
    for root in nodes:
        if root in done:
            continue
        stack = [(root, iter(reads_of(root)))]
        done[root] = False
        while stack:
            node, pending = stack[-1]
            for name in pending:
                source = producers.get(name)
                if source is None or done.get(source):
                    continue
                if source in done:
                    raise InputError(f"the graph has a cycle through {source!r}")
                done[source] = False
                stack.append((source, iter(reads_of(source))))
                break
            else:
                done[node] = True
                order.append(stack.pop()[0])
    return order
