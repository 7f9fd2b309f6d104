"""Turns an edited model into protobuf bytes, a tensor at a time, by patching the original messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    checker,
    helper,
    shape_inference,
)

from rewriter.graph.model import Model, Scope, as_proto
from rewriter.graph.node import Node, attributes_of, bodies_of, proto_of
from rewriter.graph.tensors import Stored, byte_size, is_external

M = TypeVar("M")
# Gives the message to write for a tensor of at least `_LARGE` bytes or an external one: with data, or a reference.
Placement = Callable[[str, Stored], TensorProto]
_LARGE = 1024


@dataclass(frozen=True)
class Encoded:
    """A run of bytes whose large parts are produced only while it is written."""

    size: int
    parts: tuple[bytes | Callable[[], Iterable[bytes]] | Encoded, ...]

    @staticmethod
    def of(parts: Iterable[bytes | Encoded]) -> Encoded:
        listed = tuple(parts)
        return Encoded(sum(len(part) if isinstance(part, bytes) else part.size for part in listed), listed)

    def __iter__(self) -> Iterator[bytes]:
        for part in self.parts:
            if isinstance(part, bytes):
                yield part
            else:
                yield from part if isinstance(part, Encoded) else part()


def copy_of(message: M) -> M:
    copy: Any = type(message)()
    copy.CopyFrom(message)
    return copy  # type: ignore[no-any-return]


def keep_only(items: MutableSequence[M], is_kept: Callable[[M], object]) -> None:
    """Filter a repeated field in place, which copies no message."""
    for index in reversed(range(len(items))):
        if not is_kept(items[index]):
            del items[index]


def refill(items: MutableSequence[M], new: Iterable[M]) -> None:
    """Protobuf allows no assignment to a repeated field of messages."""
    del items[:]
    items.extend(new)


def _varint(number: int) -> bytes:
    """Seven bits to a byte, lowest first; the eighth says that more follow."""
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)


def _prefix(field: int, size: int) -> bytes:
    return _varint(field << 3 | 2) + _varint(size)


def _patched(message: Any, **replaced: Iterable[bytes | Encoded]) -> Encoded:
    """A message with some of its submessage fields replaced, in the order that protobuf itself writes."""
    present = {field.name: value for field, value in message.ListFields()}
    parts: list[bytes | Encoded] = []
    fields = map(message.DESCRIPTOR.fields_by_name.__getitem__, {*present, *replaced})
    for field in sorted(fields, key=lambda field: field.number):
        if field.name in replaced:
            for item in replaced[field.name]:
                parts += [_prefix(field.number, len(item) if isinstance(item, bytes) else item.size), item]
        elif isinstance(present[field.name], bytes):  # also text that is not UTF-8, which protobuf only reads
            parts += [_prefix(field.number, len(present[field.name])), present[field.name]]
        else:
            parts.append(type(message)(**{field.name: present[field.name]}).SerializeToString())
    return Encoded.of(parts)


def _is_small(tensor: Stored) -> bool:
    """Whether a tensor always stays in the model file as it is."""
    text = isinstance(tensor, TensorProto) and tensor.data_type == TensorProto.STRING
    return text or (byte_size(tensor) < _LARGE and not is_external(tensor))


class Serializer:
    def __init__(self, model: Model, place: Placement | None = None) -> None:
        self.model, self.place = model, place
        self._clears_negative_sizes = False

    def encode(self) -> Encoded:
        self._clears_negative_sizes = _is_misled_by_negative_sizes(self.model)
        return self.whole()

    def whole(self) -> Encoded:
        graph, functions = self.model.graph, self.model.functions
        fields: dict[str, Iterable[bytes | Encoded]] = {"graph": [self.graph(graph)]}
        return _patched(
            self.model.proto, functions=map(self.graph, functions), **fields, **self.imports(self.model.proto)
        )

    def imports(self, owner: ModelProto | FunctionProto) -> dict[str, Iterable[bytes | Encoded]]:
        """The field of a model or function that lists its domains, if changes have added to it."""
        listed = {entry.domain for entry in owner.opset_import}
        added = [helper.make_opsetid(*entry) for entry in self.model.imports.items() if entry[0] not in listed]
        if not added:
            return {}
        return {"opset_import": [entry.SerializeToString() for entry in (*owner.opset_import, *added)]}

    def graph(self, graph: Scope) -> Encoded:
        proto = graph.proto
        nodes = graph.nodes if graph.changed else graph.members
        fields: dict[str, Iterable[bytes | Encoded]] = {"node": map(self.node, nodes)}
        before = {name for node in proto.node for name in node.output}
        before |= {tensor.name for tensor in getattr(proto, "initializer", ())}
        kept = [value for value in proto.value_info if value.name not in before or graph.defines(value.name)]
        declared = {value.name for value in kept}
        kept += graph.rank_hints(node for node in nodes if node.made_by and declared.isdisjoint(node.outputs))
        fields["value_info"] = [self.value(graph, value) for value in kept]
        if isinstance(proto, FunctionProto):
            fields |= self.imports(proto)
        else:
            fields["initializer"] = [self.tensor(name, tensor) for name, tensor in graph.initializers.items()]
            fields["input"] = [self.value(graph, value) for value in proto.input if value.name in graph.input_set]
            fields["output"] = [self.value(graph, value) for value in proto.output]
            fields["sparse_initializer"] = [
                _patched(s, values=[self.tensor("", s.values)], indices=[self.tensor("", s.indices)])
                for s in proto.sparse_initializer
            ]
        return _patched(proto, **fields)

    def value(self, graph: Scope, value: ValueInfoProto) -> bytes:
        shape = graph.info(value.name).static if self.model.frozen and graph is self.model.graph else None
        if shape is not None and value.type.HasField("tensor_type"):
            value = copy_of(value)
            value.type.tensor_type.shape.CopyFrom(helper.make_tensor_type_proto(0, shape).tensor_type.shape)
        if self._clears_negative_sizes and _negative_sizes(value):
            value = copy_of(value)
            for size in _negative_sizes(value):
                size.ClearField("dim_value")
        return bytes(value.SerializeToString())

    def node(self, node: Node) -> bytes | Encoded:
        proto: NodeProto = proto_of(node)
        if not bodies_of(node) and all(
            not a.tensors and (not a.HasField("t") or _is_small(a.t)) for a in attributes_of(node).values()
        ):
            return bytes(proto.SerializeToString())
        bodies = iter(bodies_of(node))
        attributes = [
            _patched(
                a,
                t=[self.tensor("", a.t)] if a.HasField("t") else [],
                tensors=[self.tensor("", tensor) for tensor in a.tensors],
                g=[self.graph(next(bodies))] if a.HasField("g") else [],
                graphs=[self.graph(next(bodies)) for _ in a.graphs],
            )
            for a in proto.attribute
        ]
        return _patched(proto, attribute=attributes)

    def tensor(self, name: str, tensor: Stored) -> bytes | Encoded:
        if _is_small(tensor):
            return bytes(as_proto(name, tensor).SerializeToString())
        if self.place is not None and byte_size(tensor) >= _LARGE:
            return bytes(self.place(name, tensor).SerializeToString())
        storage = self.model.storage
        if not isinstance(tensor, TensorProto):
            head = header(name, tensor).SerializeToString() + _prefix(
                TensorProto.RAW_DATA_FIELD_NUMBER, byte_size(tensor)
            )
            return Encoded(len(head) + byte_size(tensor), (head, lambda: storage.chunks(tensor)))
        return Encoded(storage.loaded(tensor).ByteSize(), (lambda: [storage.loaded(tensor).SerializeToString()],))


def as_edited(model: Model, node: Node) -> NodeProto:
    """A node's message with its subgraphs as they are now, and with all data inside it."""
    proto: NodeProto = NodeProto.FromString(b"".join(Encoded.of([Serializer(model).node(node)])))
    return proto


def _negative_sizes(value: ValueInfoProto) -> list[Any]:
    return [size for size in value.type.tensor_type.shape.dim if size.dim_value < 0]


def _is_misled_by_negative_sizes(model: Model) -> bool:
    """Exporters write -1 for a dynamic size. ONNX's inference computes with that number, and may then reject new nodes.

    Such sizes are then written as unknown, which is what every runtime takes them for.
    """
    graphs = [scope.proto for scope in model.scopes() if isinstance(scope.proto, GraphProto)]
    declared = (value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info))
    if not model.changed or not any(map(_negative_sizes, declared)):
        return False
    without_weights = b"".join(Serializer(model, header).whole())
    try:
        shape_inference.infer_shapes(without_weights, check_type=True, strict_mode=True)
    except (shape_inference.InferenceError, checker.ValidationError):
        return True
    return False


def header(name: str, tensor: Stored) -> TensorProto:
    """A tensor's message without its data."""
    if not isinstance(tensor, TensorProto):
        return TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(tensor.dtype), dims=tensor.shape)
    kept = ("dims", "data_type", "name", "doc_string", "metadata_props")
    fields = {field: getattr(tensor, field) for field in kept}
    return TensorProto(**{field: value for field, value in fields.items() if value or field == "data_type"})


def weight_bytes(model: Model) -> int:
    """The size of all stored tensors."""
    total = 0
    for graph in model.scopes():
        stored = list(graph.initializers.values())
        stored += [a.t for node in graph.members for a in attributes_of(node).values() if a.HasField("t")]
        total += sum(byte_size(tensor) for tensor in stored)
    return total
