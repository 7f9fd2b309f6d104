"""A rewrite while it is being written. It leaves the scope untouched, and ends as a `Change`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, helper

from rewriter.graph.change import Change
from rewriter.graph.inference import concrete
from rewriter.graph.model import Infos, Scope
from rewriter.graph.node import Node, attributes_of, bodies_of, id_of, origins_of, place_of, proto_of, reads_of, rewired
from rewriter.graph.operators import CONVOLUTIONS, schema
from rewriter.graph.recall import inferred
from rewriter.graph.serialize import copy_of
from rewriter.graph.tensors import Array, Info, info_of_array
from rewriter.graph.traits import Traits
from rewriter.graph.view import Overlay

_NO_TRAITS = Traits()


class BrokenEditError(Exception):
    """An edit would leave the graph invalid."""


class Refused(Exception):
    """Raised while building a candidate that proves not to be legal."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def _add_attribute(proto: NodeProto, name: str, value: Any) -> None:
    """None adds nothing. Integers, the usual case, skip the slow search for a type in `make_attribute`."""
    if type(value) is int:
        proto.attribute.add(name=name, type=AttributeProto.INT, i=value)
    elif type(value) is list and set(map(type, value)) == {int}:
        proto.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
    elif value is not None:
        proto.attribute.append(helper.make_attribute(name, value))


class Draft(Overlay):
    """New names and ids derive from `anchor` and `tag`. With `sketch`, large constants may be left as outlines."""

    infos: Infos
    samples: Infos
    constants: dict[str, Array]
    made: dict[str, Node]

    def __init__(self, scope: Scope, anchor: Node, tag: str, sketch: bool = False) -> None:
        self.scope, self.anchor, self.tag, self.sketch = scope, anchor, tag, sketch
        self.has_outlines = False
        self.computed: set[str] = set()
        self.infos, self.samples, self.constants, self.made = {}, {}, {}, {}
        self._added: list[Node] = []
        self._removed: dict[Node, None] = {}
        self._replaced: dict[str, str] = {}
        self._settled_names: list[str] = []
        self._dropped: list[str] = []
        self._taken: dict[str, int] = {}
        self._originals: dict[Node, Node] = {}
        self._imports: dict[str, int] = {}
        self._stores: dict[object, list[str]] = {}

    def fresh(self, stem: str) -> str:
        """A name that nothing in the model has."""
        name = stem
        while name in self._taken or name in self.scope.model.names:
            self._taken[stem] = self._taken.get(stem, 0) + 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken.setdefault(name, 0)
        return name

    def store(self, array: Array, like: str = "") -> str:
        key = (like, array.dtype, array.shape, b"" if like else array.tobytes())
        candidates: list[str] = [*self._stores.get(key, ()), *self.scope.stores.get(key, ())]
        for name in candidates:
            earlier = self.constant(name) if name in self.constants or self.scope.defines(name) else None
            if earlier is not None and earlier.tobytes() == array.tobytes():
                return name
        name = self.fresh(f"{like or self.anchor.name}/{self.tag}")
        self._stores.setdefault(key, []).append(name)
        self.constants[name] = array
        self.infos[name] = self.samples[name] = info_of_array(array)
        return name

    def node(
        self, op: str, inputs: Sequence[str], outputs: int, attributes: Mapping[str, Any], version: int = 1
    ) -> list[str]:
        domain, _, op_type = op.rpartition("::")
        if domain:
            self._imports[domain] = version
        elif schema(op_type, self.opset) is None:
            raise Refused("opset-too-old", f"opset {self.opset} has no {op_type}")
        if outputs < 1:
            raise BrokenEditError(f"it adds a {op} with no output")
        names = [self.fresh(f"{self.anchor.name}/{self.tag}/{op_type}") for _ in range(outputs)]
        proto = helper.make_node(op_type, inputs, names, names[0], domain=domain or None)
        for key, value in sorted(attributes.items()):
            _add_attribute(proto, key, value)
        identity = f"{id_of(self.anchor)}/{self.tag}.{len(self._added)}"
        origins = origins_of(self.anchor) if op in CONVOLUTIONS else ()
        return self._append(Node(proto, identity, place_of(self.anchor), origins))

    def clone(self, node: Node, inputs: Sequence[str], op: str = "", /, **attributes: Any) -> list[str]:
        proto = copy_of(proto_of(node))
        proto.op_type = op or proto.op_type
        proto.input[:] = inputs
        proto.output[:] = [name and self.fresh(f"{name}/{self.tag}") for name in node.outputs]
        if attributes:
            del proto.attribute[:]
            proto.attribute.extend([each for name, each in attributes_of(node).items() if name not in attributes])
            for key, value in attributes.items():
                _add_attribute(proto, key, value)
        twin = Node(proto, id_of(node), place_of(node), origins_of(node), bodies_of(node))
        self._originals[twin] = node
        return self._append(twin)

    def adopt(self, node: Node, infos: Sequence[Info], samples: Sequence[Info]) -> None:
        """Add a node whose outputs are described already, such as one of a subgraph that is dissolved."""
        for name, info, sample in zip(node.outputs, infos, samples, strict=True):
            if name:
                self.infos[name], self.samples[name], self.made[name] = info, sample, node
        self._added.append(node)

    def replace(self, old: str, new: str) -> None:
        before, after = self.scope.info(old), self.info(new)
        if self.scope.producer(old) is None:
            raise BrokenEditError(f"it replaces '{old}', which no node of this graph makes")
        if before.dtype and after.dtype and before.dtype != after.dtype:
            raise BrokenEditError(f"it changes the type of '{old}'")
        if before.shape is not None and after.shape is not None:
            pairs = zip(before.shape, after.shape, strict=False)
            if before.rank != after.rank or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
                raise BrokenEditError(f"it changes the shape of '{old}' from {before.shape} to {after.shape}")
        self._replaced[old] = new

    def settle(self, name: str, array: Array) -> None:
        """Store a tensor's value in place of the node that makes it. Only an output still needs a node."""
        if self.scope.is_output(name):
            self.replace(name, self.store(array, name))
            return
        self.constants[name] = array
        self.infos[name] = self.samples[name] = info_of_array(array)
        self._settled_names.append(name)

    def drop(self, names: Iterable[str]) -> None:
        """Remove initializers, unless something reads them."""
        self._dropped += names

    def remove(self, nodes: Iterable[Node]) -> None:
        self._removed.update(dict.fromkeys(nodes))

    def finish(
        self, listed: Iterable[Node] = (), traits: Traits = _NO_TRAITS, references: Sequence[FunctionProto] = ()
    ) -> Change:
        """Settle what is added and what is removed. Of the `listed` nodes, those that stay are relied on."""
        if not (self._replaced or self._settled_names or (traits.tidies and (self._removed or self._dropped))):
            raise BrokenEditError("it replaces no tensor")
        names: dict[str, str] = {}
        for old, new in self._replaced.items():
            if new not in self.made or new in names:
                [new] = self.node("Identity", [new], 1, {})
            names[new] = old
        needed, kept = set(names), []
        for node in reversed(self._added):
            if not needed.isdisjoint(node.outputs):
                needed.update(reads_of(node))
                kept.append(node)
        replaced = dict.fromkeys([*self._replaced, *self._settled_names])
        self._collect(needed, replaced)
        needed.update(self._settled_names)
        added, copies = self._settled(kept[::-1], names)
        domains = {proto_of(node).domain for node in added} if self._imports else set()
        return Change(
            scope=self.scope,
            traits=traits,
            removed=tuple(self._removed),
            added=tuple(added),
            relied_on=tuple(node for node in dict.fromkeys(listed) if node not in self._removed),
            replaced=tuple(replaced),
            dropped=tuple(self._dropped),
            constants=MappingProxyType({name: array for name, array in self.constants.items() if name in needed}),
            computed=tuple(name for name in self.constants if name in needed and name in self.computed),
            infos=MappingProxyType(self.infos),
            samples=MappingProxyType(self.samples),
            made=MappingProxyType({name: node for node in added for name in node.outputs}),
            copies=MappingProxyType(copies),
            imports=MappingProxyType({name: version for name, version in self._imports.items() if name in domains}),
            references=tuple(references),
            stores=MappingProxyType(self._stores),
            place=place_of(self.anchor),
            is_sketch=self.has_outlines,
        )

    def discard(self) -> None:
        """Free the contents now: a pass's helpers often hold the draft in a reference cycle."""
        vars(self).clear()

    def _append(self, node: Node) -> list[str]:
        inputs, sampled, depends_on_sample = [], [], False
        for name in node.inputs:
            if name and name not in self.infos and not self.scope.owner(name).defines(name):
                raise BrokenEditError(f"{node.op} reads '{name}', which does not exist")
            info, sample = self.info(name), self.sample_info(name)
            inputs.append(info)
            sampled.append(sample)
            if info is not sample:
                depends_on_sample = True
        infos = samples = inferred(node, inputs, self.opset)
        if depends_on_sample or any(info.static is None for info in infos):
            samples = [concrete(info) for info in inferred(node, sampled, self.opset, sampling=True)]
        self.adopt(node, infos, samples)
        return list(node.outputs)

    def _settled(self, nodes: Sequence[Node], names: Mapping[str, str]) -> tuple[list[Node], dict[Node, Node]]:
        """The nodes under the `names` that they take over. The first copy of a removed node keeps its id and name."""
        added: list[Node] = []
        copies: dict[Node, Node] = {}
        vacant = {id_of(node) for node in self._removed}
        for node in nodes:
            original = self._originals.get(node)
            is_extra = original is not None and id_of(node) not in vacant
            if is_extra and bodies_of(node):
                raise BrokenEditError(f"it duplicates {original!r}, which has subgraphs")
            if is_extra or not names.keys().isdisjoint(node.inputs + node.outputs):
                identity = f"{id_of(self.anchor)}/{self.tag}.copy{len(added)}" if is_extra else ""
                inputs = [names.get(name, name) for name in node.inputs]
                node = rewired(node, inputs, [names.get(name, name) for name in node.outputs], identity)
            if is_extra:
                proto_of(node).name = self.fresh(f"{node.name}/{self.tag}")
            if original is not None:
                copies[node] = original
            vacant.discard(id_of(node))
            added.append(node)
        return added, copies

    def _collect(self, needed: set[str], replaced: Collection[str]) -> None:
        """Remove the producers of replaced tensors, and then all that only they read."""
        scope = self.scope
        if stale := needed.intersection(self._replaced):
            raise BrokenEditError(f"it both reads and replaces '{min(stale)}'")
        self.remove(scope.producers[old] for old in replaced)
        readers: dict[str, int] = {}

        def is_read(name: str) -> bool:
            left = readers.get(name, len(scope.readers.get(name, ())))
            return name not in replaced and (left > 0 or name in needed or scope.is_output(name))

        pending = list(self._removed)
        while pending:
            for name in dict.fromkeys(reads_of(pending.pop())):
                readers[name] = readers.get(name, len(scope.readers[name])) - 1
                source = scope.producer(name)
                if source and source not in self._removed and not any(map(is_read, source.outputs)):
                    self._removed[source] = None
                    pending.append(source)
        for node in self._removed:
            for name in node.outputs:
                if name and is_read(name):
                    raise BrokenEditError(f"it removes {node!r}, whose output '{name}' is still read")
