"""Finds the nodes that FP16's range is too small for, and converts a model all around them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from rewriter.convert.fp16 import converted, unconverted_operators
from rewriter.graph import operators
from rewriter.graph.load import load
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of, proto_of
from rewriter.graph.save import to_proto
from rewriter.graph.serialize import copy_of

_HALF = np.finfo(np.float16)
_SUMS = {"ReduceMean", "ReduceSum", "GlobalAveragePool"}
_SUMS_OF_SQUARES = {"ReduceL2", "ReduceSumSquare"}
_ON_THE_WAY = operators.RESHAPES | {"Add", "Sub", "Mul", "Div", "Max", "Clip", "Expand", "Identity", "Cast"}
_ROOTS = {"Sqrt", "Pow", "Reciprocal"}
_LONGEST_NORM = 8  # nodes from the sum to the division


def _is_square(graph: Scope, node: Node | None) -> bool:
    if node is None or len(node.inputs) != 2:
        return False
    if node.op == "Pow":
        exponent = graph.constant(node.inputs[1])
        return exponent is not None and exponent.size == 1 and exponent.item() == 2
    return node.op == "Mul" and node.inputs[0] == node.inputs[1]


def _up_to_division(graph: Scope, total: Node) -> list[Node]:
    """The nodes from a sum of squares to the one that divides the data by its root; none if it is no norm."""
    chain, is_rooted = [total], total.op == "ReduceL2"
    while len(chain) <= _LONGEST_NORM:
        readers = [node for node in graph.consumers(chain[-1].outputs[0]) if node.op in _ON_THE_WAY | _ROOTS]
        if not readers:
            break
        node = readers[0]
        chain.append(node)
        if is_rooted and node.op in ("Div", "Mul") and not any(map(graph.is_constant, node.inputs)):
            return chain
        is_rooted = is_rooted or node.op in ("Sqrt", "Pow")
    return []


def norms(model: Model) -> Iterator[Node]:
    """The nodes of layer, RMS and L2 norms that are spelled out, from the squares to the division."""
    for graph in model.graph.nested():
        for node in graph.nodes:
            if node.op not in _SUMS | _SUMS_OF_SQUARES or graph.info(node.outputs[0]).dtype != TensorProto.FLOAT:
                continue
            square = graph.producer(node.inputs[0])
            if node.op in _SUMS_OF_SQUARES:
                yield from _up_to_division(graph, node)
            elif square and _is_square(graph, square) and (chain := _up_to_division(graph, node)):
                yield from (square, *chain)


def _can_stay(node: Node) -> bool:
    return node.op != "Constant" and "::" not in node.op and not bodies_of(node)


def touching(graph: Scope, names: Iterable[str]) -> list[Node]:
    """The nodes that make or read these tensors."""
    nodes = [node for name in names for node in (graph.producer(name), *graph.consumers(name))]
    return [node for node in nodes if node is not None and _can_stay(node)]


def reading_out_of_range(model: Model) -> list[Node]:
    """The nodes with a constant that is too large for FP16, or so small throughout that it loses digits."""

    def is_unfit(graph: Scope, name: str) -> bool:
        values = graph.constant(name) if name and graph.info(name).dtype == TensorProto.FLOAT else None
        peak = 0.0 if values is None else float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
        return peak > float(_HALF.max) or 0 < peak < float(_HALF.tiny)

    nodes = [(graph, node) for graph in model.graph.nested() for node in graph.nodes if _can_stay(node)]
    return [node for graph, node in nodes if any(is_unfit(graph, name) for name in node.inputs)]


class _Restorer:
    """Puts the original nodes back into the converted model.

    The converter's own list of nodes to leave alone will not do: it casts to FP16 and back between two of them.
    """

    def __init__(self, source: Model, kept: Collection[Node]) -> None:
        self.source, self.kept, self.taken = source, kept, set(source.names)
        self.wide = {name: self.fresh(name) for node in kept for name in node.outputs if name}
        self.tags = {node: self.fresh("kept") for node in kept}
        self.originals = {self.tags[n]: (g, n) for g in source.graph.nested() for n in g.nodes if n in kept}

    def fresh(self, stem: str) -> str:
        name, number = f"{stem}_fp32", 1
        while name in self.taken:
            name, number = f"{stem}_fp32_{len(self.taken) + number}", number + 1
        self.taken.add(name)
        return name

    def tag(self, body: GraphProto, graph: Scope) -> None:
        """Name the kept nodes in a copy of the source, so that they can be found after the conversion."""
        copies = {tuple(node.output): node for node in body.node}
        for node in graph.nodes:
            copy = copies[node.outputs]
            if node in self.tags:
                copy.name = self.tags[node]
            for pair in zip((a.g for a in copy.attribute if a.HasField("g")), bodies_of(node), strict=False):
                self.tag(*pair)

    def restore(self, body: GraphProto, is_main: bool) -> None:
        nodes: list[NodeProto] = []
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.restore(attribute.g, False)
            if node.name in self.originals:
                nodes += self._restored(node, *self.originals[node.name])
            elif is_main and self._is_kept_output(node.output[0]):
                nodes.append(helper.make_node("Identity", [self.wide[node.output[0]]], node.output))
            else:
                nodes.append(copy_of(node))
        del body.node[:]
        body.node.extend(nodes)
        _prune(body)

    def _is_kept_output(self, name: str) -> bool:
        graph = self.source.graph
        return (
            graph.is_output(name) and graph.info(name).dtype == TensorProto.FLOAT and graph.producer(name) in self.kept
        )

    def _restored(self, half: NodeProto, graph: Scope, node: Node) -> list[NodeProto]:
        copy, before, after = copy_of(proto_of(node)), [], []
        for place, name in enumerate(node.inputs):
            if not name or graph.info(name).dtype != TensorProto.FLOAT:
                continue
            if graph.definition(name) in self.kept:
                copy.input[place] = self.wide[name]
            elif (value := graph.constant(name)) is not None:
                copy.input[place] = self.fresh(name)
                tensor = numpy_helper.from_array(value)
                before.append(helper.make_node("Constant", [], [copy.input[place]], value=tensor))
            elif name not in self.source.graph.input_set or name in self.source.graph.initializers:
                copy.input[place] = self.fresh(name)
                before.append(helper.make_node("Cast", [half.input[place]], [copy.input[place]], to=TensorProto.FLOAT))
        expected = TensorProto.FLOAT if node.op in unconverted_operators() else TensorProto.FLOAT16
        for place, name in enumerate(node.outputs):
            if name and graph.info(name).dtype == TensorProto.FLOAT:
                copy.output[place] = self.wide[name]
                after.append(helper.make_node("Cast", [self.wide[name]], [half.output[place]], to=expected))
        return [*before, copy, *after]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


def _prune(body: GraphProto) -> None:
    """Drop the casts and FP16 constants that nothing reads any more. The nodes must be in order."""
    needed = {value.name for value in (*body.output, *body.input)}
    for place in reversed(range(len(body.node))):
        node = body.node[place]
        if node.op_type in ("Cast", "Constant") and needed.isdisjoint(node.output):
            del body.node[place]
        else:
            needed.update(node.output, _reads(node))
    for entries in (body.initializer, body.value_info):
        for place in reversed(range(len(entries))):
            if entries[place].name not in needed:
                del entries[place]


def keep_in_fp32(source: Model, kept: Collection[Node]) -> Model:
    """The model in FP16, but for the given nodes and the tensors between them."""
    if not kept:
        return load(to_proto(converted(source.proto)))
    restorer, tagged = _Restorer(source, kept), copy_of(source.proto)
    restorer.tag(tagged.graph, source.graph)
    half = to_proto(converted(tagged))
    restorer.restore(half.graph, True)
    return load(half)
