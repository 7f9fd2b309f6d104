"""Where a model without Q/DQ nodes needs pairs, so that TensorRT keeps its tensors in INT8 from layer to layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

from rewriter.convert.qdq import Plain
from rewriter.convert.scales import is_activation
from rewriter.graph import int8, operators
from rewriter.graph.node import Node, bodies_of
from rewriter.graph.selections import picked_from, saturates_alike
from rewriter.graph.tensors import numpy_type
from rewriter.graph.weight_grids import can_be_quantized
from rewriter.pass_api.regions import connected
from rewriter.targets.gpu.classic_kernels import kernel_class

_CLAMPS = ("Clip", "Relu")
_MOST_WIDENING = 4  # times its own scale that a tensor is given for the sake of a Concat, which costs it two bits


class Places:
    """Found from the outputs backwards. A pair goes where a layer reads a tensor, or where one is stored on the way.

    Attributes:
        layers: those that will run in INT8. They read quantized data before, and have a kernel for it.
        readers: for each tensor that gets a pair, the nodes that read it through that pair.
        missing: the tensors that would get one if they had a scale.
    """

    def __init__(self, plain: Plain, scales: Mapping[str, float]) -> None:
        self._graph, self._plain, self._scales = plain.model.graph, plain, scales
        nodes = self._graph.nodes
        self.layers = {node: operands for node in nodes if (operands := self._quantized_operands(node))}
        self.readers: dict[str, set[Node]] = defaultdict(set)
        self.missing: list[str] = []
        self._leading: set[str] = set()  # the tensors whose values end up in a pair
        self._selections: list[Node] = []  # the nodes that only pick such values
        self._roots: dict[str, frozenset[str]] = {}
        for node in nodes:
            self._trace(node)
        for node in reversed(nodes):
            self._visit(node)
        picking = set(self._selections)
        for name, readers in self.readers.items():
            readers.update(n for n in self._graph.consumers(name) if n in picking or self._may_share(n, name))

    def _operands(self, node: Node) -> list[str]:
        return [name for name in dict.fromkeys(node.inputs) if name and is_activation(self._graph, name)]

    def _was_rounded(self, node: Node, name: str) -> bool:
        return node.inputs.index(name) in self._plain.rounded.get(node.outputs[0], ())

    def _can_take_a_pair(self, name: str) -> bool:
        info = self._graph.info(name)
        return info.rank != 0 and bool(info.dtype) and can_be_quantized(numpy_type(info.dtype), self._graph.opset)

    def _suits_int8(self, layer: Node) -> bool:
        """TensorRT 8.6.0 fails on transposed convolutions, and takes ten times as long over ragged groups."""
        conv = self._graph.convolution(layer)
        is_left = conv is not None and kernel_class(conv, "int8") in ("ragged groups", "transposed")
        return not is_left and int8.has_int8_kernel(self._graph, layer)

    def _quantized_operands(self, node: Node) -> list[str]:
        """Of a layer. Each of its two factors must have been quantized, unless the second is its weights."""
        if node.op not in operators.WEIGHTED or not self._suits_int8(node):
            return []
        factors = node.inputs[:1] if self._graph.weights(node.inputs[1]) is not None else node.inputs[:2]
        is_known = all(name in self._scales and self._can_take_a_pair(name) for name in factors)
        return list(factors) if is_known and all(self._was_rounded(node, name) for name in factors) else []

    def _trace(self, node: Node) -> None:
        """Note from which stored tensors a pointwise node computes. Two that meet, as in a SiLU, may be the same."""
        if node.op in operators.POINTWISE:
            roots = frozenset().union(*map(self._roots_of, self._operands(node)))
            if len(roots) == 1:
                self._roots[node.outputs[0]] = roots

    def _roots_of(self, name: str) -> frozenset[str]:
        is_stored = name not in self._roots or any(n.op not in operators.POINTWISE for n in self._graph.consumers(name))
        return frozenset([name]) if is_stored else self._roots[name]

    def _want(self, name: str, reader: Node) -> None:
        if not self._can_take_a_pair(name):
            return
        if name in self._scales:
            self.readers[name].add(reader)
            self._leading.add(name)
        elif name not in self.missing:
            self.missing.append(name)

    def _fused_operand(self, node: Node) -> str | None:
        """Of an Add: the result of a convolution that nothing else reads, so that the sum is a part of that layer."""
        for name in node.inputs if node.op == "Add" else ():
            source = self._graph.producer(name)
            if source in self.layers and source.op == "Conv" and self._graph.sole_consumer(name) is node:
                return name
        return None

    def _visit(self, node: Node) -> None:
        operands = self._operands(node)
        if node in self.layers:
            for name in self.layers[node]:
                self._want(name, node)
        elif self._leading.isdisjoint(node.outputs):
            return
        elif node.op not in _CLAMPS and saturates_alike(self._graph, node):
            self._selections.append(node)
            self._leading.update(picked_from(node))
        elif node.op in operators.MEANS:
            self._want(node.inputs[0], node)
        elif node.op in operators.POINTWISE and node.outputs[0] in self._roots:
            self._leading.update(operands)
        elif node.op in ("Add", "Mul") and all((self._graph.info(name).rank or 0) > 2 for name in operands):
            for name in operands:
                if name != self._fused_operand(node):
                    self._want(name, node)

    def _may_share(self, node: Node, name: str) -> bool:
        """A reader that takes the float beside the pair makes TensorRT store the tensor twice."""
        if bodies_of(node) or name not in node.inputs:
            return False
        return self._was_rounded(node, name) or self._fused_operand(node) not in (None, name)

    def shared_scales(self) -> dict[str, float]:
        """The scale of each pair. Tensors that a Concat or a Split joins take the widest of theirs."""
        scales = {name: self._scales[name] for name in self.readers}
        ports = {node: [*picked_from(node), *node.outputs] for node in self._selections}
        for group in connected(ports):
            names = [name for node in group for name in ports[node] if name in scales]
            widest = max((scales[name] for name in names), default=0)
            scales.update({name: widest for name in names if widest <= _MOST_WIDENING * scales[name]})
        return scales


def completed(plain: Plain, scales: Mapping[str, float], measure: Callable[[list[str]], Mapping[str, float]]) -> Places:
    """With the scales that `measure` finds for the missing ones. A new pair can call for more ahead of it."""
    places = Places(plain, scales)
    while places.missing and (found := measure(places.missing)):
        scales = {**scales, **found}
        places = Places(plain, scales)
    return places
