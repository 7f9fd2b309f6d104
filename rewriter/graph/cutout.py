"""A rewritten region as two small models, before and after, with the same inputs and outputs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from rewriter.graph import operators
from rewriter.graph.change import Change
from rewriter.graph.dims import Dim
from rewriter.graph.inference import concrete
from rewriter.graph.model import Scope, as_proto
from rewriter.graph.neighbours import leads_to
from rewriter.graph.node import Node, bodies_of, in_order, place_of, proto_of, reads_of
from rewriter.graph.opsets import FIRST_IR_WITH_FUNCTIONS
from rewriter.graph.quantized import is_weight
from rewriter.graph.serialize import as_edited, copy_of
from rewriter.graph.tensors import FLOATS, Info, Stored

Sides = tuple[ModelProto, ModelProto]  # before and after


class Cutout:
    """Taken from a change before it is committed. It refers to the model's weights and copies none.

    Both sides get the nodes that the change relies on, and the given `neighbours`.
    """

    def __init__(self, change: Change, neighbours: Iterable[Node] = ()) -> None:
        scope = change.scope
        self.scopes, self.opset, self.storage = list(_paths(scope)), scope.opset, scope.model.storage
        self.traits, self.computed, self.prunes = change.traits, change.computed, change.prunes
        self.constants: dict[str, Stored] = dict(change.constants)
        self.inputs: dict[str, Info] = {}
        self._imports = {each.domain: each.version for each in scope.model.proto.opset_import}
        self._imports = {**scope.model.imports, **change.imports, **self._imports}
        self._references = {**scope.model.references, **{(f.domain, f.name): f for f in change.references}}
        shared = dict.fromkeys([*neighbours, *change.relied_on])
        self._sides = [{**dict.fromkeys(change.removed), **shared}, {**dict.fromkeys(change.added), **shared}]
        self._close(scope)
        edited = (node for side in self._sides for node in side if any(body.changed for body in bodies_of(node)))
        # A node's own message has its subgraphs as the file did, when they may have read other tensors.
        self._holders = {} if self.prunes else {node: as_edited(scope.model, node) for node in edited}
        self.samples = {name: scope.sample_info(name) for name in self.inputs}
        # For an input that a convolution reads: its geometry, and the type of its weights.
        self.readers = {
            node.inputs[0]: (conv, scope.info(node.inputs[1]).dtype)
            for node in (*shared, *change.removed)
            if node.input(0) in self.inputs and (conv := scope.convolution(node))
        }
        results = dict.fromkeys([*change.replaced, *(name for node in shared for name in node.outputs if name)])
        self.outputs = {name: scope.info(name).dtype for name in results if self._is_seen_outside(scope, name)}

    def _is_seen_outside(self, scope: Scope, name: str) -> bool:
        readers = scope.consumers(name)
        return scope.is_output(name) or not readers or any(reader not in self._sides[0] for reader in readers)

    def _close(self, scope: Scope) -> None:
        """Make all that either side reads a constant, an input or the result of a further shared node."""
        made = [{name for node in side for name in node.outputs} for side in self._sides]
        pending: list[str] = []
        for side, own in zip(self._sides, made, strict=True):
            pending += [name for node in side for name in reads_of(node) if name not in own]
        known = {*pending, *made[0]}
        while pending:
            name = pending.pop()
            if name in self.constants or name in self.inputs or all(name in own for own in made):
                continue
            owner = scope.owner(name)
            stored, source = owner.stored(name), owner.producer(name)
            stored = owner.info(name).known if stored is None else stored
            if stored is not None:
                self.constants[name] = stored
            elif source is not None and (
                source.op in operators.QUANTIZERS  # a rewrite may rely on the values being rounded already
                or is_weight(owner, name)
                or leads_to(owner, source, known)
            ):
                for side, own in zip(self._sides, made, strict=True):
                    if name not in own:
                        side[source] = None
                        own.update(source.outputs)
                pending += reads_of(source)
            else:
                self.inputs[name] = owner.info(name)

    def nodes(self, after: bool) -> list[Node]:
        side = self._sides[after]
        return in_order(sorted(side, key=place_of), {name: node for node in side for name in node.outputs if name})

    def only(self, outputs: Iterable[str]) -> Cutout:
        """The part that some of the outputs depend on."""
        part, read = copy.copy(self), set[str]()
        part.outputs, sides = {name: self.outputs[name] for name in outputs}, []
        for after in (False, True):
            needed, side = set(part.outputs), dict[Node, None]()
            for node in reversed(self.nodes(after)):
                if not needed.isdisjoint(node.outputs):
                    needed.update(reads_of(node))
                    side[node] = None
            read |= needed
            sides.append(side)
        part._sides = sides
        part.inputs = {name: info for name, info in self.inputs.items() if name in read}
        return part

    def completed(self, inputs: Mapping[str, Info], number: int) -> dict[str, Info]:
        """Corrects guessed sizes, and makes up unknown ones, as after a plugin, from the layers that read them.

        A dynamic dimension that several inputs have is the same size in all.
        """
        found, sizes = dict(inputs), dict[Dim, Dim]()
        for name, info in inputs.items():
            sure, shape, dtype = self.inputs[name], info.shape, self.inputs[name].dtype or info.dtype
            if info.value is not None:
                continue
            if name in self.readers:
                conv, weights = self.readers[name]
                made_up = (2, conv.inputs, *(axis.span + 13 + 5 * number for axis in conv.axes))
                shape = (shape[0], conv.inputs, *shape[2:]) if shape and len(shape) == len(made_up) else made_up
                dtype = dtype or weights
            if sure.shape is not None:  # what the rewrite relied on outranks a guess
                guess = shape if shape is not None and len(shape) == sure.rank else concrete(sure).shape or ()
                pairs = zip(sure.shape, guess, strict=True)
                shape = tuple(d if isinstance(d, int) else sizes.setdefault(d, g) for d, g in pairs)
            found[name] = Info(dtype, shape)
        return found

    def model(self, after: bool, inputs: Mapping[str, Info]) -> ModelProto:
        """One side at the given input shapes. An integer input whose value is given becomes a constant."""
        nodes = self.nodes(after)
        read = {name for node in nodes for name in reads_of(node)}.union(self.outputs)
        read.difference_update(name for node in nodes for name in node.outputs)
        constants = {name: tensor for name, tensor in self.constants.items() if name in read}
        fed = []
        for name in self.inputs:
            info = inputs[name]
            if info.known is not None and info.dtype not in FLOATS:
                constants[name] = info.known
            else:
                fed.append(helper.make_tensor_value_info(name, info.dtype, info.static))
        results = [
            helper.make_tensor_value_info(name, dtype, None) if dtype else ValueInfoProto(name=name)
            for name, dtype in self.outputs.items()
        ]
        graph = helper.make_graph([self._whole(node) for node in nodes], "region", fed, results)
        imports = [helper.make_opsetid("", self.opset)]
        ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
        domains = sorted({proto_of(node).domain for node in nodes} - {"", "ai.onnx"})
        imports += [helper.make_opsetid(domain, self._imports.get(domain, 1)) for domain in domains]
        model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version)
        for name, tensor in constants.items():
            model.graph.initializer.append(self.storage.loaded(as_proto(name, tensor)))
            model.graph.initializer[-1].name = name
        return model

    def sides(self, inputs: Mapping[str, Info]) -> Sides:
        """Both, ready to be run."""
        return self._with_references(self.model(False, inputs)), self._with_references(self.model(True, inputs))

    def _with_references(self, model: ModelProto) -> ModelProto:
        """Add to one side the functions that say what its custom operators compute, so that it can be run."""
        used = {(node.domain, node.op_type) for node in model.graph.node}
        model.functions.extend(function for key, function in self._references.items() if key in used)
        if model.functions:
            model.ir_version = max(model.ir_version, FIRST_IR_WITH_FUNCTIONS)
        return model

    def _whole(self, node: Node) -> NodeProto:
        proto = copy_of(self._holders.get(node) or proto_of(node))
        for attribute in proto.attribute:
            if attribute.HasField("t"):
                attribute.t.CopyFrom(copy_of(self.storage.loaded(attribute.t)))
        return proto


def _paths(scope: Scope | None) -> Iterator[str]:
    while scope is not None:
        yield scope.path
        scope = scope.parent
