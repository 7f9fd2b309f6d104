"""A rewritten region as two small models, before and after, with the same inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from rewriter.graph import operators
from rewriter.graph.draft import Draft
from rewriter.graph.model import Graph, as_proto
from rewriter.graph.node import Node, in_order
from rewriter.graph.quantized import is_weight
from rewriter.graph.serialize import copy_of
from rewriter.graph.tensors import FLOATS, Info, Stored

# Passes look through these, so one side may read a tensor and the other what such a node makes of it.
_SEEN_THROUGH = operators.RESHAPES | operators.QUANTIZERS | {"Cast", "Identity", "Pad", "Slice", "Transpose"}
_CHEAP = operators.UNARY | operators.BROADCASTING | operators.POOLS | _SEEN_THROUGH | {"BatchNormalization", "Concat"}
_REACH = 6


def _chain(start: Node | None, following: Callable[[Node], Node | None]) -> list[Node]:
    """The nodes from `start` up to the nearest one with weights."""
    chain: list[Node] = []
    while start is not None and len(chain) < _REACH and start.op in _CHEAP | operators.WEIGHTED:
        chain.append(start)
        start = None if start.op in operators.WEIGHTED else following(start)
    return chain


class Cutout:
    """Taken from a finished edit before it is committed. It refers to the model's weights and copies none.

    With `neighbours`, both sides also get the adjoining layers, which decide a timing's formats and fusions.
    """

    def __init__(self, edit: Draft, neighbours: Iterable[Node] = ()) -> None:
        graph = edit.graph
        self.scopes, self.opset, self._storage = list(_paths(graph)), graph.opset, graph._model.storage
        self.constants: dict[str, Stored] = dict(edit._constants)
        self.inputs: dict[str, Info] = {}
        shared = dict.fromkeys(neighbours)
        self._sides = [{**edit._removed, **shared}, {**dict.fromkeys(edit._added), **shared}]
        made = [{name for node in side for name in node.outputs} for side in self._sides]
        pending = [
            n
            for side, own in zip(self._sides, made, strict=True)
            for node in side
            for n in node._reads()
            if n not in own
        ]
        known = {*pending, *made[0]}
        while pending:
            name = pending.pop()
            if name in self.constants or name in self.inputs or all(name in own for own in made):
                continue
            owner = graph._owner(name)
            stored, source = owner._stored(name), owner.producer(name)
            stored = owner.info(name).known if stored is None else stored
            if stored is not None:
                self.constants[name] = stored
            elif source is not None and (
                source.op in operators.QUANTIZERS  # a rewrite may rely on the values being rounded already
                or is_weight(owner, name)
                or _leads_to(owner, source, known)
            ):
                for side, own in zip(self._sides, made, strict=True):
                    if name not in own:
                        side[source] = None
                        own.update(source.outputs)
                pending += source._reads()
            else:
                self.inputs[name] = owner.info(name)
        self.samples = {name: graph._sample_info(name) for name in self.inputs}
        # For an input that a convolution reads: its geometry, and the type of its weights.
        self.readers = {
            node.inputs[0]: (conv, graph.info(node.inputs[1]).dtype)
            for node in edit._removed
            if node.input(0) in self.inputs and (conv := graph.convolution(node))
        }
        results = dict.fromkeys([*edit._replaced, *(name for node in shared for name in node.outputs)])
        self.outputs = {
            name: graph.info(name).dtype
            for name in results
            if not shared
            or name in graph._output_set
            or any(reader not in self._sides[0] for reader in graph.consumers(name))
        }

    def nodes(self, after: bool) -> list[Node]:
        side = self._sides[after]
        return in_order(
            sorted(side, key=lambda node: node._place), {n: node for node in side for n in node.outputs if n}
        )

    def model(self, after: bool, inputs: Mapping[str, Info]) -> ModelProto:
        """One side at the given input shapes. An integer input whose value is given becomes a constant."""
        nodes = self.nodes(after)
        read = {name for node in nodes for name in node._reads()}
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
        model = helper.make_model(graph, opset_imports=imports)
        model.ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
        for name, tensor in constants.items():
            model.graph.initializer.append(self._storage.loaded(as_proto(name, tensor)))
            model.graph.initializer[-1].name = name
        return model

    def _whole(self, node: Node) -> NodeProto:
        proto = copy_of(node._proto)
        for attribute in proto.attribute:
            if attribute.HasField("t"):
                attribute.t.CopyFrom(copy_of(self._storage.loaded(attribute.t)))
        return proto


def neighbours_of(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """The layers before and after a region, as far as the nearest with weights."""
    inside = dict.fromkeys(nodes)
    found: dict[Node, None] = {}

    def upstream(node: Node) -> Node | None:
        return next((graph.producer(n) for n in node.inputs if n and not is_weight(graph, n)), None)

    def downstream(node: Node) -> Node | None:
        return next((reader for reader in graph.consumers(node.outputs[0]) if reader.op != "Shape"), None)

    for node in inside:
        if graph.info(node.outputs[0]).dtype in FLOATS and not is_weight(graph, node.outputs[0]):
            for following in (upstream, downstream):
                if following(node) not in inside:
                    found.update(dict.fromkeys(_chain(following(node), following)))
    return [node for node in found if node not in inside]


def _paths(graph: Graph | None) -> Iterable[str]:
    while graph is not None:
        yield graph._path
        graph = graph._parent


def _leads_to(graph: Graph, node: Node | None, known: set[str]) -> bool:
    for _ in range(_REACH):
        if node is None or node.op not in _SEEN_THROUGH:
            break
        if node.inputs[0] in known:
            return True
        node = graph.producer(node.inputs[0])
    return False
