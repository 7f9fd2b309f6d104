"""A batch of changes to one scope: drafted without touching the graph, then judged, then committed or dropped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from onnx import GraphProto, checker, helper

from rewriter.errors import brief
from rewriter.graph.geometry import Convolution
from rewriter.graph.inference import concrete
from rewriter.graph.model import Graph, Infos, as_proto
from rewriter.graph.node import Node
from rewriter.graph.operators import CONVOLUTIONS
from rewriter.graph.serialize import copy_of
from rewriter.graph.shapes import infer, schema
from rewriter.graph.tensors import Array, Info, Shape, info_of_array


class BrokenEditError(Exception):
    """An edit would leave the graph invalid."""


class Refused(Exception):
    """Raised while building a candidate that proves not to be legal."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def rewired(node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> Node:
    """The same node between other tensors."""
    proto = copy_of(node._proto)
    proto.input[:], proto.output[:] = inputs, outputs
    twin = Node(proto, node._id)
    twin._origins, twin._place, twin._subgraphs = node._origins, node._place, node._subgraphs
    return twin


class Draft:
    """Reads like the graph with the changes made. `Edit` adds the operators that passes write with."""

    def __init__(self, graph: Graph, anchor: Node, tag: str, sketch: bool = False) -> None:
        self.graph, self.opset = graph, graph.opset
        self._anchor, self._tag = anchor, tag
        self._sketch, self._has_outlines = sketch, False  # with outlines for tensors it can be judged, not committed
        self._added: list[Node] = []
        self._removed: dict[Node, None] = {}
        self._constants: dict[str, Array] = {}
        self._replaced: dict[str, str] = {}
        self._infos: Infos = {}
        self._samples: Infos = {}
        self._made: dict[str, Node] = {}
        self._taken: dict[str, int] = {}
        self._cloned: set[Node] = set()
        self._stores: dict[object, list[str]] = {}

    def info(self, name: str) -> Info:
        return self._infos.get(name) or self.graph.info(name)

    def sample(self, name: str) -> Shape | None:
        return self._sample_info(name).static

    def is_constant(self, name: str) -> bool:
        if name in self._infos:
            return name in self._constants or self._infos[name].known is not None
        return self.graph.is_constant(name)

    def constant(self, name: str) -> Array | None:
        return self._constants.get(name, self._infos[name].known) if name in self._infos else self.graph.constant(name)

    def producer(self, name: str) -> Node | None:
        return self._made.get(name) or self.graph.producer(name)

    def convolution(self, node: Node) -> Convolution | None:
        if node.op not in CONVOLUTIONS:
            return None
        return Convolution.of(node, self.info(node.input(0)), self.info(node.input(1)))

    def store(self, array: Array, like: str = "") -> str:
        """Add a constant, named after the tensor `like`. Equal constants from one source are stored once."""
        key = (like, array.dtype, array.shape, b"" if like else array.tobytes())
        candidates: list[str] = [*self._stores.get(key, ()), *self.graph._stores.get(key, ())]
        for name in candidates:
            earlier = self.constant(name) if name in self._constants or self.graph._defines(name) else None
            if earlier is not None and earlier.tobytes() == array.tobytes():
                return name
        name = self._fresh(f"{like or self._anchor.name}/{self._tag}")
        self._stores.setdefault(key, []).append(name)
        self._constants[name] = array
        self._infos[name] = self._samples[name] = info_of_array(array)
        return name

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a standard operator with one output. An attribute that is None is left out."""
        if schema(op, self.opset) is None:
            raise Refused("opset-too-old", f"opset {self.opset} has no {op}")
        name = self._fresh(f"{self._anchor.name}/{self._tag}/{op}")
        node = Node(helper.make_node(op, inputs, [name], name, **attributes))
        node._id, node._place = f"{self._anchor._id}/{self._tag}.{len(self._added)}", self._anchor._place
        node._origins = self._anchor._origins if op in CONVOLUTIONS else ()
        return self._append(node)[0]

    def clone(self, node: Node, inputs: Sequence[str], op: str = "", **attributes: Any) -> list[str]:
        """Add a copy of a node with other inputs, and return its outputs. An attribute that is None is removed.

        The first copy keeps the node's name and metadata, if the original goes.
        """
        proto = copy_of(node._proto)
        proto.op_type = op or proto.op_type
        proto.input[:] = inputs
        proto.output[:] = [name and self._fresh(f"{name}/{self._tag}") for name in node.outputs]
        if attributes:
            del proto.attribute[:]
            proto.attribute.extend(a for name, a in node._attributes.items() if name not in attributes)
            proto.attribute.extend(helper.make_attribute(k, v) for k, v in attributes.items() if v is not None)
        twin = Node(proto, node._id)
        twin._origins, twin._place = node._origins, node._place
        self._cloned.add(twin)
        return self._append(twin)

    def replace(self, old: str, new: str) -> None:
        """Let `new` take over the name and the readers of `old`. Whatever only served `old` is removed."""
        before, after = self.graph.info(old), self.info(new)
        if self.graph.producer(old) is None:
            raise BrokenEditError(f"it replaces '{old}', which no node of this graph makes")
        if before.dtype and after.dtype and before.dtype != after.dtype:
            raise BrokenEditError(f"it changes the type of '{old}'")
        if before.shape is not None and after.shape is not None:
            pairs = zip(before.shape, after.shape, strict=False)
            if before.rank != after.rank or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
                raise BrokenEditError(f"it changes the shape of '{old}' from {before.shape} to {after.shape}")
        self._replaced[old] = new

    def remove(self, nodes: Iterable[Node]) -> None:
        """Remove nodes. Any output of theirs that is still read must be replaced."""
        self._removed.update(dict.fromkeys(nodes))

    def _sample_info(self, name: str) -> Info:
        return self._samples.get(name) or self.graph._sample_info(name)

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken or name in self.graph._model.names:
            self._taken[stem] = self._taken.get(stem, 0) + 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken.setdefault(name, 0)
        return name

    def _append(self, node: Node) -> list[str]:
        for name in node.inputs:
            if name and name not in self._infos and not self.graph._owner(name)._defines(name):
                raise BrokenEditError(f"{node.op} reads '{name}', which does not exist")
        inputs = [self.info(name) for name in node.inputs]
        sampled = [self._sample_info(name) for name in node.inputs]
        infos = samples = infer(node, inputs, self.opset)
        if any(a is not b for a, b in zip(inputs, sampled, strict=True)):
            samples = [concrete(info) for info in infer(node, sampled, self.opset)]
        for name, info, sample in zip(node.outputs, infos, samples, strict=True):
            if name:
                self._infos[name], self._samples[name], self._made[name] = info, sample, node
        self._added.append(node)
        return list(node.outputs)

    def _finish(self) -> None:
        """Settle what is added and what is removed."""
        if not self._replaced:
            raise BrokenEditError("it replaces no tensor")
        names: dict[str, str] = {}
        for old, new in self._replaced.items():
            if new not in self._made or new in names:
                new = self.op("Identity", new)
            names[new] = old
        needed, kept = set(names), []
        for node in reversed(self._added):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self._constants = {name: array for name, array in self._constants.items() if name in needed}
        self._collect(needed)
        self._added, self._made = [], {}
        identities = {node._id for node in self._removed}
        for node in reversed(kept):
            cloned = node in self._cloned
            if any(name in names for name in (*node.inputs, *node.outputs)):
                node = rewired(node, *([names.get(n, n) for n in side] for side in (node.inputs, node.outputs)))
            if cloned and node._id not in identities:
                node._id = f"{self._anchor._id}/{self._tag}.copy{len(self._added)}"
                node._proto.name = self._fresh(f"{node.name}/{self._tag}")
            identities.discard(node._id)
            self._added.append(node)
            self._made.update(dict.fromkeys(node.outputs, node))

    def _collect(self, needed: set[str]) -> None:
        """Remove the producers of replaced tensors, and then all that only they read."""
        graph = self.graph
        if stale := needed.intersection(self._replaced):
            raise BrokenEditError(f"it both reads and replaces '{min(stale)}'")
        self.remove(graph._producers[old] for old in self._replaced)
        readers: dict[str, int] = {}

        def is_read(name: str) -> bool:
            left = readers.get(name, len(graph._consumers.get(name, ())))
            return name not in self._replaced and (left > 0 or name in needed or name in graph._output_set)

        pending = list(self._removed)
        while pending:
            for name in dict.fromkeys(pending.pop()._reads()):
                readers[name] = readers.get(name, len(graph._consumers[name])) - 1
                source = graph.producer(name)
                if source and source not in self._removed and not any(map(is_read, source.outputs)):
                    self._removed[source] = None
                    pending.append(source)
        for node in self._removed:
            for name in filter(is_read, filter(None, node.outputs)):
                raise BrokenEditError(f"it removes {node!r}, whose output '{name}' is still read")

    def _validate(self) -> None:
        """Hold the new operators against their schemas."""
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = self.graph._model.proto.ir_version, {"": self.opset}
        for node in self._added:
            if self._tag in node._id and not node._proto.domain:
                try:
                    checker.check_node(node._proto, context)
                except checker.ValidationError as error:
                    raise BrokenEditError(brief(error)) from error

    def _discard(self) -> None:
        """Free the contents now: a pass's helpers often hold the draft in a reference cycle."""
        vars(self).clear()

    def _commit(self) -> None:
        graph = self.graph
        outer = {name: graph._owner(name) for node in self._removed for name in node._reads()}
        for node in self._removed:
            graph._remove(node)
        for name, array in self._constants.items():
            if isinstance(graph._proto, GraphProto) and graph._model.proto.ir_version > 3:
                graph._initializers[name] = array
                graph._model.names.add(name)
            else:  # a function has no initializers, and IR version 3 wants each to be an input
                holder = Node(helper.make_node("Constant", [], [name], name, value=as_proto("", array)), name)
                holder._place = self._anchor._place
                graph._add(holder)
        for key, names in self._stores.items():
            graph._stores[key] = [n for n in (*graph._stores.get(key, ()), *names) if graph._defines(n)]
        for node in self._added:
            graph._add(node)
        for name in (*self._constants, *self._made):
            if name in self._infos:
                graph._infos[name], graph._samples[name] = self._infos[name], self._samples[name]
        for node in self._added:
            if node.op == "Identity" and node.outputs[0] in self._replaced:
                _bypass(graph, node)
        _mark_changed(graph)
        for name, owner in outer.items():
            _release(owner, name)


def _bypass(graph: Graph, identity: Node) -> None:
    """Drop an Identity, unless its output's name is seen from outside."""
    source, name = identity.inputs[0], identity.outputs[0]
    readers = graph.consumers(name)
    if name not in graph._output_set and not any(reader._subgraphs for reader in readers):
        graph._remove(identity)
        for reader in readers:
            graph._remove(reader)
            graph._add(rewired(reader, [source if n == name else n for n in reader.inputs], reader.outputs))


def _mark_changed(graph: Graph) -> None:
    """Flag a scope and those around it, whose nodes may now capture other tensors."""
    graph._changed = True
    while graph._parent is not None:
        parent = graph._parent
        holder = next((node for node in parent._members if graph in node._subgraphs), None)
        if holder is None:
            return
        parent._remove(holder)
        graph._captured = None
        parent._add(holder)
        parent._changed, graph = True, parent


def _release(graph: Graph, name: str) -> None:
    """Drop a stored constant that an edit has left without a reader."""
    if graph._consumers.get(name) or name in graph._output_set or name in graph._input_set:
        return
    graph._initializers.pop(name, None)
    source = graph.producer(name)
    if source is not None and source.op == "Constant":
        graph._remove(source)
