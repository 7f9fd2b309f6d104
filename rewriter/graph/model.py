"""A model as scopes of nodes that point into the original protobuf, so that all we do not edit is kept as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from rewriter.errors import InputError
from rewriter.graph import limits
from rewriter.graph.evaluate import evaluate, foldable
from rewriter.graph.geometry import Convolution
from rewriter.graph.node import Node, in_order
from rewriter.graph.operators import CONVOLUTIONS
from rewriter.graph.tensors import Array, Info, Shape, Storage, Stored

if TYPE_CHECKING:
    from pathlib import Path

    from rewriter.graph.inputs import Shapes

Infos = dict[str, Info]
_CONSTANT_DEPTH = 24


class Graph:
    """One scope: the main graph, the body of an If, Loop or Scan, or a function. Tensors are referred to by name."""

    def __init__(self, model: Model, proto: GraphProto | FunctionProto, parent: Graph | None, path: str) -> None:
        self._model, self._proto, self._parent, self._path = model, proto, parent, path
        self._depth: int = parent._depth + 1 if parent else 0
        if self._depth > limits.MAX_NESTING:
            raise InputError(f"subgraphs are nested more than {limits.MAX_NESTING} deep")
        self._initializers: dict[str, Stored] = {}
        if isinstance(proto, GraphProto):
            self.inputs, self.outputs = tuple(i.name for i in proto.input), tuple(o.name for o in proto.output)
            self._initializers = {tensor.name: tensor for tensor in proto.initializer}
            self._sparse = {tensor.values.name for tensor in proto.sparse_initializer}
            if len(self._initializers) != len(proto.initializer):
                raise InputError(f"two initializers of graph '{proto.name}' have the same name")
            self.opset: int = parent.opset if parent else _opset(model.proto)
        else:
            self.inputs, self.outputs, self._sparse = tuple(proto.input), tuple(proto.output), set()
            self.opset = _opset(proto) or _opset(model.proto)
        self._input_set, self._output_set = frozenset(self.inputs), frozenset(self.outputs)
        self._members: dict[Node, None] = {}
        self._producers: dict[str, Node] = {}
        self._consumers: dict[str, dict[Node, None]] = defaultdict(dict)
        self._order: list[Node] | None = None
        self._captured: list[str] | None = None
        self._constness: dict[str, bool] = {}
        self._infos: Infos = {}  # what holds for every input
        self._samples: Infos = {}  # what holds for the sample shapes
        self._stores: dict[object, list[str]] = {}  # the constants that edits added, by source
        self._changed = False
        number = 0  # ids skip constants and their aliases, which come and go with the weights' values
        for place, node_proto in enumerate(proto.node):
            passive = node_proto.op_type in ("Constant", "Identity")
            self._add(self._read(node_proto, f"{path}c{place}" if passive else f"{path}{number}", place))
            number += not passive
        model.names.update(self.inputs, self._initializers, self._sparse, (v.name for v in proto.value_info))

    def _read(self, proto: NodeProto, identity: str, place: int) -> Node:
        node = Node(proto, identity)
        node._place = place
        if not all(isinstance(name, str) for name in (node.op, node._proto.name, *node.inputs, *node.outputs)):
            raise InputError(f"node {node._id} has a name that is not UTF-8")
        if node._proto.op_type in CONVOLUTIONS:
            node._origins = (node._id,)
        for attribute in node._attributes.values():
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                node._subgraphs.append(Graph(self._model, body, self, f"{node._id}.{len(node._subgraphs)}:"))
        for name in node.outputs:
            if name and self._defines(name):
                raise InputError(f"tensor '{name}' is defined twice")
        return node

    @property
    def nodes(self) -> list[Node]:
        """The nodes in topological order, and otherwise in the order of the file."""
        if self._order is None:
            self._order = in_order(sorted(self._members, key=lambda node: node._place), self._producers)
        return self._order

    def producer(self, name: str) -> Node | None:
        """The node of this scope that makes a tensor."""
        return self._producers.get(name)

    def consumers(self, name: str) -> list[Node]:
        """The nodes of this scope that read a tensor, directly or inside their subgraphs."""
        return list(self._consumers.get(name, ()))

    def sole_consumer(self, name: str) -> Node | None:
        """The one node that reads a tensor, if nothing else sees it."""
        readers = self._consumers.get(name, ())
        return next(iter(readers)) if len(readers) == 1 and name not in self._output_set else None

    def info(self, name: str) -> Info:
        """What is true of a tensor for every input of the model."""
        return self._owner(name)._infos.get(name, _UNKNOWN)

    def sample(self, name: str) -> Shape | None:
        """A tensor's shape at the sample input shapes. Fit for judging cost, never legality."""
        return self._sample_info(name).static

    def is_constant(self, name: str) -> bool:
        """Whether `constant` can be expected to give a value; computes none."""
        return self._owner(name)._is_constant(name, _CONSTANT_DEPTH)

    def constant(self, name: str) -> Array | None:
        """The value of an initializer, a Constant node or a constant subgraph. Do not modify it."""
        return self._value(name, {}) if self.is_constant(name) else None

    def convolution(self, node: Node) -> Convolution | None:
        """The geometry of a Conv or ConvTranspose; None for other nodes and where it is not known."""
        if node.op not in CONVOLUTIONS:
            return None
        return Convolution.of(node, self.info(node.input(0)), self.info(node.input(1)))

    def _rank_hints(self, nodes: Iterable[Node]) -> Iterator[ValueInfoProto]:
        """ONNX's inference can lose the rank at a Reshape by a computed shape, and then rejects a valid later node."""
        for node in nodes if isinstance(self._proto, GraphProto) else ():
            if node.op == "Reshape" and node.outputs[0] not in self._output_set and not self.is_constant(node.input(1)):
                info = self.info(node.outputs[0])
                if info.dtype and info.rank is not None:
                    yield helper.make_tensor_value_info(node.outputs[0], info.dtype, [None] * info.rank)

    def _sample_info(self, name: str) -> Info:
        return self._owner(name)._samples.get(name, _UNKNOWN)

    def _defines(self, name: str) -> bool:
        return name in self._producers or name in self._initializers or name in self._input_set or name in self._sparse

    def _owner(self, name: str) -> Graph:
        graph = self
        while graph._parent is not None and not graph._defines(name):
            graph = graph._parent
        return graph

    def _stored(self, name: str) -> Stored | None:
        """The data of a tensor of this scope that is written in the file."""
        if name in self._initializers:
            # From IR version 4 on, an initializer that is also an input is only a default.
            return None if name in self._input_set and self._model.proto.ir_version > 3 else self._initializers[name]
        node = self._producers.get(name)
        return literal(node) if node is not None and node.op == "Constant" else None

    def _is_constant(self, name: str, depth: int) -> bool:
        if name not in self._constness:
            node, info = self._producers.get(name), self.info(name)
            found = info.known is not None or self._stored(name) is not None
            if not found and node is not None and node.inputs and foldable(node) and info.size is not None:
                if not depth:
                    return False
                found = all(self._owner(i)._is_constant(i, depth - 1) for i in node.inputs if i)
                sources = sum(self.info(i).size or 0 for i in node.inputs)
                found = found and info.size <= sources + limits.MAX_COMPUTED_ELEMENTS
            self._constness[name] = found
        return self._constness[name]

    def _value(self, name: str, seen: dict[str, Array | None]) -> Array | None:
        owner = self._owner(name)
        known, stored = owner.info(name).known, owner._stored(name)
        if known is not None or stored is not None:
            return known if stored is None or known is not None else self._model.storage.array(stored)
        if name not in seen:
            node = owner._producers[name]
            values = [owner._value(i, seen) if i else None for i in node.inputs]
            complete = all(v is not None for i, v in zip(node.inputs, values, strict=True) if i)
            dtypes = [owner.info(o).dtype for o in node.outputs]
            results = evaluate(node, values, dtypes, owner.opset) if complete else None
            seen[name] = None if results is None else results[node.outputs.index(name)]
        return seen[name]

    def _captures(self) -> list[str]:
        if self._captured is None:
            used = [name for name, readers in self._consumers.items() if readers] + list(self.outputs)
            self._captured = [name for name in used if not self._defines(name)]
        return self._captured

    def _add(self, node: Node) -> None:
        self._members[node] = None
        self._order = None
        self._producers.update((name, node) for name in node.outputs if name)
        for name in node._reads():
            self._consumers[name][node] = None
        self._model.names.update(node.outputs, (node._proto.name,))

    def _remove(self, node: Node) -> None:
        del self._members[node]
        self._order = None
        for name in node.outputs:
            self._producers.pop(name, None)
            self._constness.pop(name, None)
        for name in node._reads():
            self._consumers[name].pop(node, None)

    def _scopes(self) -> Iterator[Graph]:
        yield self
        for node in list(self._members):
            for graph in node._subgraphs:
                yield from graph._scopes()


_UNKNOWN = Info()


def _opset(proto: ModelProto | FunctionProto) -> int:
    return next((int(entry.version) for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), 0)


def literal(node: Node) -> Stored | None:
    """The data of a Constant node, unless it is sparse or text."""
    if "value" in node._attributes:
        tensor: TensorProto = node._attributes["value"].t
        return tensor
    for kind, dtype in (("float", np.float32), ("floats", np.float32), ("int", np.int64), ("ints", np.int64)):
        if f"value_{kind}" in node._attributes:
            return np.array(node.attribute(f"value_{kind}"), dtype)
    return None


def as_proto(name: str, tensor: Stored) -> TensorProto:
    return tensor if isinstance(tensor, TensorProto) else numpy_helper.from_array(tensor, name)


class Model:
    """All the scopes of a model. `proto` is never modified."""

    def __init__(self, proto: ModelProto, storage: Storage, path: Path | None = None) -> None:
        self.proto, self.storage, self.path = proto, storage, path
        self.names: set[str] = set()  # of tensors and nodes, in all scopes
        self.graph = Graph(self, proto.graph, None, "")
        self.functions = [Graph(self, function, None, f"f{i}:") for i, function in enumerate(proto.functions)]
        self._bodies = {(f.domain, f.name, f.overload): g for f, g in zip(proto.functions, self.functions, strict=True)}
        self.frozen: dict[str, Shape] = {}  # inputs whose declared shape is replaced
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
        return bool(self.frozen) or any(graph._changed for graph in (self.graph, *self.functions))

    def scopes(self) -> list[Graph]:
        return [scope for graph in (self.graph, *self.functions) for scope in graph._scopes()]

    def callee(self, node: Node) -> Graph | None:
        """The body of the local function that a node calls."""
        if not self._bodies:
            return None
        return self._bodies.get((node._proto.domain, node._proto.op_type, node._proto.overload))

    def assume(self, shapes: Shapes | None, static: bool = False) -> list[str]:
        """Set the sample shapes, and with `static` make them the declared ones. Returns what had to be assumed."""
        from rewriter.graph import inference, inputs

        chosen, notes = inputs.sample_shapes(self, shapes, static)
        dynamic = {name: shape for name, shape in chosen.items() if self.graph.info(name).static != shape}
        if static and dynamic:
            self.frozen = dynamic
            inference.infer_declared(self)
        elif dynamic or any(info.static is None for graph in self.scopes() for info in graph._infos.values()):
            for graph, infos in inference.infer_samples(self, chosen).items():
                graph._samples = infos
        return notes

    def node_count(self) -> int:
        return sum(len(graph._members) for graph in self.scopes())
