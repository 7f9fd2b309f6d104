"""One operator in a graph.

Passes see a node's attributes. The functions below give the engine what it alone needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from onnx import AttributeProto, GraphProto, NodeProto, helper

from rewriter.errors import InputError
from rewriter.graph.forms import Form
from rewriter.graph.operators import CONVOLUTIONS

T = TypeVar("T")
_MADE_BY, _MARKS = "trt_rewriter.made_by", "trt_rewriter.marks"
_INT, _INTS, _STRING = AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING


class Node:
    """A read-only view of a NodeProto. Nodes compare by identity.

    `op` is the operator's type. For another domain, or where attributes come from an enclosing function, it has a
    prefix, so that a table of standard operators never matches such a node.
    """

    __slots__ = (
        "_bodies",
        "_form",
        "_id",
        "_name",
        "_origins",
        "_place",
        "_proto",
        "_source",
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
        self._id, self._place, self._origins, self._bodies = identity, place, origins, bodies
        self._proto: NodeProto | None = proto
        self._source = proto  # has the fields that a copy leaves as they are, such as the metadata
        self._name: str = proto.name
        self._form = Form(proto)
        self.op: str = self._form.op
        # Protobuf hands out a slice of a repeated field several times as fast as it iterates over one.
        self.inputs: tuple[str, ...] = tuple(proto.input[:])
        self.outputs: tuple[str, ...] = tuple(proto.output[:])

    @property
    def name(self) -> str:
        """The node's name or, if it has none, that of its first output."""
        return str(self._name or next(iter(self.outputs), self.op))

    @property
    def made_by(self) -> tuple[str, ...]:
        """The passes that made this node and those that it is a copy of, oldest first, also in earlier runs."""
        return _recorded(self._source, _MADE_BY)

    @property
    def marks(self) -> tuple[str, ...]:
        """The marks that those passes left; see `Traits.marks`."""
        return _recorded(self._source, _MARKS)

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
        found = self._form.attributes.get(name)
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
    if node._proto is node._source:  # its copies may still read that message
        node._proto = None
    proto = node._source = proto_of(node)
    for key, additions in ((_MADE_BY, [maker]), (_MARKS, marks)):
        if not additions:
            continue
        value = ",".join([*_recorded(proto, key), *additions])
        entry = next((each for each in proto.metadata_props if each.key == key), None)
        if entry is None:
            entry = proto.metadata_props.add(key=key)
        entry.value = value


def proto_of(node: Node) -> NodeProto:
    """A new node's message is written when it is first asked for, as most are only judged and then dropped."""
    if node._proto is None:
        proto, form = NodeProto(), node._form
        proto.CopyFrom(node._source)
        proto.input[:], proto.output[:], proto.op_type = node.inputs, node.outputs, form.op_type
        if node._name:
            proto.name = node._name
        del proto.attribute[:]
        proto.attribute.extend(form.attributes.values())
        node._proto = proto
    return node._proto


def form_of(node: Node) -> Form:
    return node._form


def attributes_of(node: Node) -> Mapping[str, AttributeProto]:
    return node._form.attributes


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


def subgraphs_in(proto: NodeProto) -> list[GraphProto]:
    """In the order of `bodies_of`."""
    return [graph for each in proto.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def reads_of(node: Node) -> Sequence[str]:
    """Every tensor of its own scope or an outer one that the node or its subgraphs read."""
    if not node._bodies and "" not in node.inputs:
        return node.inputs
    names = list(filter(None, node.inputs))
    for body in node._bodies:
        names += body.captures()
    return names


def signature_of(node: Node) -> Hashable:
    """Equal for nodes with the same operator and attributes."""
    return node._form.signature()


def remembered(node: Node, key: Hashable, compute: Callable[[], T]) -> T:
    """The result of `compute`, which is kept for a while for all nodes with the same signature and key."""
    return node._form.remembered(key, compute)


def rewired(
    node: Node,
    inputs: Sequence[str],
    outputs: Sequence[str],
    identity: str = "",
    name: str = "",
    form: Form | None = None,
) -> Node:
    """The same node between other tensors, and perhaps with another id, name or form."""
    twin = Node.__new__(Node)
    twin.inputs = tuple(inputs)
    twin.outputs = tuple(outputs)
    twin._id = identity or node._id
    twin._name = name or node._name
    twin._form = form or node._form
    twin.op = twin._form.op
    twin._place, twin._origins, twin._bodies = node._place, node._origins, node._bodies
    twin._proto, twin._source = None, node._source
    return twin


@functools.lru_cache(256)
def _bare(op_type: str, domain: str) -> Node:
    return Node(helper.make_node(op_type, (), (), domain=domain or None))


def new_node(
    op: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any], identity: str, anchor: Node
) -> Node:
    """A node that is named after its first output, and has the place of `anchor`. A convolution stands for that too."""
    domain, _, op_type = op.rpartition("::")
    bare = _bare(op_type, domain)
    form = bare._form.altered("", dict(sorted(attributes.items()))) if attributes else None
    node = rewired(bare, inputs, outputs, identity, outputs[0], form)
    node._place, node._origins = anchor._place, anchor._origins if op in CONVOLUTIONS else ()
    return node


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
