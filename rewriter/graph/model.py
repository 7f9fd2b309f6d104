"""A model as scopes of nodes that point into the original protobuf, so that all we do not edit is kept as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from rewriter.errors import InputError
from rewriter.graph import limits
from rewriter.graph.evaluate import evaluate, foldable
from rewriter.graph.geometry import Convolution
from rewriter.graph.node import Node, attributes_of, bodies_of, in_order, place_of, proto_of, reads_of
from rewriter.graph.operators import CONVOLUTIONS
from rewriter.graph.ranges import Range
from rewriter.graph.tensors import Array, Info, Shape, Storage, Stored

Infos = dict[str, Info]
_CONSTANT_DEPTH = 24


class Scope:
    """One scope: the main graph, the body of an If, Loop or Scan, or a function. Tensors are referred to by name."""

    def __init__(self, model: Model, proto: GraphProto | FunctionProto, parent: Scope | None, path: str) -> None:
        self.model, self.proto, self.parent, self.path = model, proto, parent, path
        self._depth: int = parent._depth + 1 if parent else 0
        if self._depth > limits.MAX_NESTING:
            raise InputError(f"subgraphs are nested more than {limits.MAX_NESTING} deep")
        self.initializers: dict[str, Stored] = {}
        if isinstance(proto, GraphProto):
            self.inputs, self.outputs = tuple(i.name for i in proto.input), tuple(o.name for o in proto.output)
            self.initializers = {tensor.name: tensor for tensor in proto.initializer}
            self._sparse = {tensor.values.name for tensor in proto.sparse_initializer}
            if len(self.initializers) != len(proto.initializer):
                raise InputError(f"two initializers of graph '{proto.name}' have the same name")
            self.opset: int = parent.opset if parent else _opset(model.proto)
        else:
            self.inputs, self.outputs, self._sparse = tuple(proto.input), tuple(proto.output), set()
            self.opset = _opset(proto) or _opset(model.proto)
        self.input_set, self.output_set = frozenset(self.inputs), frozenset(self.outputs)
        self.members: dict[Node, None] = {}
        self._holders: dict[Node, None] = {}  # the members that have subgraphs
        self.producers: dict[str, Node] = {}
        self.readers: dict[str, dict[Node, None]] = defaultdict(dict)
        self._order: list[Node] | None = None
        self._captured: list[str] | None = None
        self.constness: dict[str, bool] = {}
        self.ranges: dict[str, Range] = {}  # as far as they were asked for; an exact rewrite changes none
        self.infos: Infos = {}  # what holds for every input
        self.samples: Infos = {}  # what holds for the sample shapes
        self.stores: dict[object, list[str]] = {}  # the constants that edits added, by source
        self.changed = False
        number = 0  # ids skip constants and their aliases, which come and go with the weights' values
        for place, node_proto in enumerate(proto.node):
            passive = node_proto.op_type in ("Constant", "Identity")
            self.add(self._read(node_proto, f"{path}c{place}" if passive else f"{path}{number}", place))
            number += not passive
        model.names.update(self.inputs, self.initializers, self._sparse, (v.name for v in proto.value_info))

    def _read(self, proto: NodeProto, identity: str, place: int) -> Node:
        bodies: list[Scope] = []
        node = Node(proto, identity, place, (identity,) if proto.op_type in CONVOLUTIONS else (), bodies)
        if not all(isinstance(name, str) for name in (node.op, proto.name, *node.inputs, *node.outputs)):
            raise InputError(f"node {identity} has a name that is not UTF-8")
        for attribute in attributes_of(node).values():
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                bodies.append(Scope(self.model, body, self, f"{identity}.{len(bodies)}:"))
        for name in node.outputs:
            if name and self.defines(name):
                raise InputError(f"tensor '{name}' is defined twice")
        return node

    @property
    def nodes(self) -> list[Node]:
        """The nodes in topological order, and otherwise in the order of the file."""
        if self._order is None:
            self._order = in_order(sorted(self.members, key=place_of), self.producers)
        return self._order

    @property
    def takes_initializers(self) -> bool:
        """A function has none, and IR version 3 wants each to be an input."""
        return isinstance(self.proto, GraphProto) and self.model.proto.ir_version > 3

    def producer(self, name: str) -> Node | None:
        """The node of this scope that makes a tensor."""
        return self.producers.get(name)

    def definition(self, name: str) -> Node | None:
        """The node that makes a tensor, in this scope or in one around it."""
        owner = self if self.parent is None else self.owner(name)
        return owner.producers.get(name)

    def is_output(self, name: str) -> bool:
        return name in self.output_set

    def consumers(self, name: str) -> list[Node]:
        """The nodes of this scope that read a tensor, directly or inside their subgraphs."""
        return list(self.readers.get(name, ()))

    def sole_consumer(self, name: str) -> Node | None:
        """The one node that reads a tensor, if nothing else sees it."""
        readers = self.readers.get(name, ())
        return next(iter(readers)) if len(readers) == 1 and name not in self.output_set else None

    def info(self, name: str) -> Info:
        """What is true of a tensor for every input of the model."""
        owner = self if self.parent is None else self.owner(name)
        return owner.infos.get(name, _UNKNOWN)

    def sample(self, name: str) -> Shape | None:
        """A tensor's shape at the sample input shapes. Fit for judging cost, never legality."""
        owner = self if self.parent is None else self.owner(name)
        return owner.samples.get(name, _UNKNOWN).static

    def is_constant(self, name: str) -> bool:
        """Whether `constant` can be expected to give a value; computes none."""
        owner = self if self.parent is None else self.owner(name)
        known = owner.constness.get(name)
        return owner._is_constant(name, _CONSTANT_DEPTH) if known is None else known

    def constant(self, name: str) -> Array | None:
        """The value of an initializer, a Constant node or a constant subgraph. Do not modify it."""
        return self._value(name, {}) if self.is_constant(name) else None

    def weights(self, name: str) -> Array | None:
        """A constant as TensorRT sees it, to which an initializer is one even if it is listed as an input."""
        stored = self.owner(name).initializers.get(name)
        return self.constant(name) if stored is None else self.model.storage.array(stored)

    def convolution(self, node: Node) -> Convolution | None:
        """The geometry of a Conv or ConvTranspose; None for other nodes and where it is not known."""
        if node.op not in CONVOLUTIONS:
            return None
        return Convolution.of(node, self.info(node.input(0)), self.info(node.input(1)))

    def rank_hints(self, nodes: Iterable[Node]) -> Iterator[ValueInfoProto]:
        """The ranks that ONNX's inference cannot find, and for want of which it would reject a valid later node.

        It loses them at a Reshape by a computed shape, and at a custom operator.
        """
        if not isinstance(self.proto, GraphProto):
            return
        for node in nodes:
            is_custom = proto_of(node).domain in self.model.imports
            if not is_custom and (node.op != "Reshape" or self.is_constant(node.input(1))):
                continue
            for name in node.outputs:
                info = self.info(name)
                if info.dtype and info.shape is not None and name not in self.output_set:
                    sizes = [size if is_custom and isinstance(size, int) else None for size in info.shape]
                    yield helper.make_tensor_value_info(name, info.dtype, sizes)

    def sample_info(self, name: str) -> Info:
        owner = self if self.parent is None else self.owner(name)
        return owner.samples.get(name, _UNKNOWN)

    def defines(self, name: str) -> bool:
        return name in self.producers or name in self.initializers or name in self.input_set or name in self._sparse

    def owner(self, name: str) -> Scope:
        graph = self
        while graph.parent is not None and not graph.defines(name):
            graph = graph.parent
        return graph

    def stored(self, name: str) -> Stored | None:
        """The data of a tensor of this scope that is written in the file."""
        if name in self.initializers:
            # From IR version 4 on, an initializer that is also an input is only a default.
            return None if name in self.input_set and self.model.proto.ir_version > 3 else self.initializers[name]
        node = self.producers.get(name)
        return literal(node) if node is not None and node.op == "Constant" else None

    def _is_constant(self, name: str, depth: int) -> bool:
        if name not in self.constness:
            node, info = self.producers.get(name), self.info(name)
            found = info.known is not None or self.stored(name) is not None
            if not found and node is not None and node.inputs and foldable(node) and info.size is not None:
                if not depth:
                    return False
                found = all(self.owner(i)._is_constant(i, depth - 1) for i in node.inputs if i)
                sources = sum(self.info(i).size or 0 for i in node.inputs)
                found = found and info.size <= sources + limits.MAX_COMPUTED_ELEMENTS
            self.constness[name] = found
        return self.constness[name]

    def _value(self, name: str, seen: dict[str, Array | None]) -> Array | None:
        owner = self.owner(name)
        known, stored = owner.info(name).known, owner.stored(name)
        if known is not None or stored is not None:
            return known if stored is None or known is not None else self.model.storage.array(stored)
        if name not in seen:
            node = owner.producers[name]
            values = [owner._value(i, seen) if i else None for i in node.inputs]
            complete = all(v is not None for i, v in zip(node.inputs, values, strict=True) if i)
            dtypes = [owner.info(o).dtype for o in node.outputs]
            results = evaluate(node, values, dtypes, owner.opset) if complete else None
            seen[name] = None if results is None else results[node.outputs.index(name)]
        return seen[name]

    def captures(self) -> list[str]:
        if self._captured is None:
            used = [name for name, readers in self.readers.items() if readers] + list(self.outputs)
            self._captured = [name for name in used if not self.defines(name)]
        return self._captured

    def forget_captures(self) -> None:
        self._captured = None

    def add(self, node: Node) -> None:
        self.members[node] = None
        self.model.revision += 1
        if bodies_of(node):
            self._holders[node] = None
        self._order = None
        for name in node.outputs:
            if name:
                self.producers[name] = node
        for name in reads_of(node):
            self.readers[name][node] = None
        self.model.names.update(node.outputs, (proto_of(node).name,))

    def remove(self, node: Node) -> None:
        del self.members[node]
        self.model.revision += 1
        self._holders.pop(node, None)
        self._order = None
        for name in node.outputs:
            self.producers.pop(name, None)
            self.constness.pop(name, None)
        for name in reads_of(node):
            self.readers[name].pop(node, None)

    def nested(self) -> Iterator[Scope]:
        yield self
        for node in list(self._holders):
            for graph in bodies_of(node):
                yield from graph.nested()


_UNKNOWN = Info()


def _opset(proto: ModelProto | FunctionProto) -> int:
    return next((int(entry.version) for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), 0)


def literal(node: Node) -> Stored | None:
    """The data of a Constant node, unless it is sparse or text."""
    if "value" in attributes_of(node):
        tensor: TensorProto = attributes_of(node)["value"].t
        return tensor
    for kind, dtype in (("float", np.float32), ("floats", np.float32), ("int", np.int64), ("ints", np.int64)):
        if f"value_{kind}" in attributes_of(node):
            return np.array(node.attribute(f"value_{kind}"), dtype)
    return None


def as_proto(name: str, tensor: Stored) -> TensorProto:
    return tensor if isinstance(tensor, TensorProto) else numpy_helper.from_array(tensor, name)


class Model:
    """All the scopes of a model. `proto` is never modified."""

    def __init__(self, proto: ModelProto, storage: Storage, path: Path | None = None) -> None:
        self.proto, self.storage, self.path = proto, storage, path
        self.revision = 0  # rises whenever a node comes or goes
        self.names: set[str] = set()  # of tensors and nodes, in all scopes
        self.graph = Scope(self, proto.graph, None, "")
        self.functions = [Scope(self, function, None, f"f{i}:") for i, function in enumerate(proto.functions)]
        self._bodies = {(f.domain, f.name, f.overload): g for f, g in zip(proto.functions, self.functions, strict=True)}
        self.frozen: dict[str, Shape] = {}  # inputs whose declared shape is replaced
        self.other_samples: dict[str, dict[Scope, Infos]] = {}  # the tensors at each of the `further_shapes`
        self.unconverted: Model | None = None  # the file as it was, if its opset had to be raised
        self.imports: dict[str, int] = {}  # the custom domains that changes brought in, with their versions
        self.references: dict[tuple[str, str], FunctionProto] = {}  # what their operators compute; never written
        self.external = False  # whether the file keeps weights in external data
        self.stamp = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path and self.path.exists() else None
        return status and (status.st_size, status.st_mtime_ns)

    def is_on_disk(self) -> bool:
        """Whether `path` still holds the file that was read."""
        return self.stamp is not None and self.stamp == self._stamp()

    @property
    def changed(self) -> bool:
        return bool(self.frozen) or any(graph.changed for graph in (self.graph, *self.functions))

    def scopes(self) -> list[Scope]:
        return [scope for graph in (self.graph, *self.functions) for scope in graph.nested()]

    def callee(self, node: Node) -> Scope | None:
        """The body of the local function that a node calls."""
        if not self._bodies:
            return None
        return self._bodies.get((proto_of(node).domain, proto_of(node).op_type, proto_of(node).overload))

    def node_count(self) -> int:
        return sum(len(graph.members) for graph in self.scopes())
