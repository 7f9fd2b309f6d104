"""A rewrite while it is being written. It leaves the scope untouched, and ends as a `Change`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from onnx import FunctionProto, GraphProto, NodeProto, helper

from rewriter.graph.change import Change
from rewriter.graph.inference import concrete, infer_holder, is_more_certain
from rewriter.graph.model import Infos, Scope
from rewriter.graph.node import Node, bodies_of, form_of, id_of, new_node, place_of, reads_of, rewired, subgraphs_in
from rewriter.graph.operators import schema
from rewriter.graph.recall import inferred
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
        name, taken = stem, self._taken
        while name in taken or name in self.scope.model.names:
            taken[stem] = taken.get(stem, 0) + 1
            name = f"{stem}_{taken[stem]}"
        taken[name] = 0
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
        identity = f"{id_of(self.anchor)}/{self.tag}.{len(self._added)}"
        if any(isinstance(value, GraphProto) for value in attributes.values()):
            return self._holder(helper.make_node(op, inputs, names, names[0], **attributes), identity)
        return self._append(new_node(op, inputs, names, attributes, identity, self.anchor))

    def _holder(self, proto: NodeProto, identity: str) -> list[str]:
        """Add a node with new subgraphs, whose tensors must have names that nothing else has."""
        graphs = enumerate(subgraphs_in(proto))
        bodies = [Scope(self.scope.model, graph, self.scope, f"{identity}.{number}:") for number, graph in graphs]
        node = Node(proto, identity, place_of(self.anchor), (), bodies)
        known = ({name: describe(name) for name in reads_of(node)} for describe in (self.info, self.sample_info))
        self.adopt(node, *infer_holder(self.scope, node, *known))
        return list(node.outputs)

    def clone(
        self, node: Node, inputs: Sequence[str], op: str = "", attributes: Mapping[str, Any] | None = None
    ) -> list[str]:
        outputs = []
        for name in node.outputs:
            outputs.append(name and self.fresh(f"{name}/{self.tag}"))
        form = form_of(node).altered(op, attributes or {}) if op or attributes else None
        twin = rewired(node, inputs, outputs, "", "", form)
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
        if traits.required:
            self._hand_over(names)
        domains = {form_of(node).domain for node in added} if self._imports else set()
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

    def _hand_over(self, names: Mapping[str, str]) -> None:
        """The result of an operator that inference does not know is better described by what replaces it."""
        for new, old in names.items():
            if is_more_certain(self.infos[new], self.scope.info(old)):
                self.infos[old], self.samples[old] = self.infos[new], self.samples[new]

    def discard(self) -> None:
        """Free the contents now: a pass's helpers often hold the draft in a reference cycle."""
        vars(self).clear()

    def _append(self, node: Node) -> list[str]:
        inputs, depends_on_sample = [], False
        for name in node.inputs:
            if name in self.infos:
                info, sample = self.infos[name], self.samples[name]
            elif name == "" or self.scope.owner(name).defines(name):
                info, sample = self.scope.info(name), self.scope.sample_info(name)
            else:
                raise BrokenEditError(f"{node.op} reads '{name}', which does not exist")
            inputs.append(info)
            if info is not sample:
                depends_on_sample = True
        infos = samples = inferred(node, inputs, self.scope.opset)
        for info in infos:
            if info.static is None:
                depends_on_sample = True
        if depends_on_sample:
            sampled = [self.sample_info(name) for name in node.inputs]
            samples = [concrete(info) for info in inferred(node, sampled, self.scope.opset, sampling=True)]
        self.adopt(node, infos, samples)
        return list(node.outputs)

    def _settled(self, nodes: Sequence[Node], names: Mapping[str, str]) -> tuple[list[Node], dict[Node, Node]]:
        """The nodes under the `names` that they take over. The first copy of a removed node keeps its id and name."""
        added: list[Node] = []
        copies: dict[Node, Node] = {}
        vacant, renamed = set(map(id_of, self._removed)), set(names)
        for node in nodes:
            original, identity = self._originals.get(node), id_of(node)
            is_extra = original is not None and identity not in vacant
            if is_extra and bodies_of(node):
                raise BrokenEditError(f"it duplicates {original!r}, which has subgraphs")
            if not renamed.isdisjoint(node.inputs + node.outputs):
                inputs = [names.get(name, name) for name in node.inputs]
                node = rewired(node, inputs, [names.get(name, name) for name in node.outputs])
            if is_extra:
                identity = f"{id_of(self.anchor)}/{self.tag}.copy{len(added)}"
                node = rewired(node, node.inputs, node.outputs, identity, self.fresh(f"{node.name}/{self.tag}"))
            if original is not None:
                copies[node] = original
            vacant.discard(identity)
            added.append(node)
        return added, copies

    def _collect(self, needed: set[str], replaced: Collection[str]) -> None:
        """Remove the producers of replaced tensors, and then all that only they read."""
        scope = self.scope
        if stale := needed.intersection(self._replaced):
            raise BrokenEditError(f"it both reads and replaces '{min(stale)}'")
        self.remove(scope.producers[old] for old in replaced)
        removed, left = self._removed, dict[str, int]()  # how many readers a tensor has left, while its producer stays

        def is_wanted(name: str) -> bool:
            return left.get(name, len(scope.readers.get(name, ()))) > 0 or name in needed or name in scope.output_set

        pending = list(removed)
        while pending:
            node = pending.pop()
            for name in dict.fromkeys(reads_of(node)):
                source = scope.producers.get(name)
                if source is None or source in removed:
                    continue
                left[name] = left.get(name, len(scope.readers[name])) - 1
                if not any(map(is_wanted, source.outputs)):
                    removed[source] = None
                    pending.append(source)
        gone = set(removed)
        for node in removed:
            for name in node.outputs:
                is_read = name in needed or name in scope.output_set or not gone.issuperset(scope.readers.get(name, ()))
                if is_read and name and name not in replaced:
                    raise BrokenEditError(f"it removes {node!r}, whose output '{name}' is still read")
