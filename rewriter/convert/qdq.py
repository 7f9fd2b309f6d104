"""Turns a Q/DQ model into a plain one, and the scales of its activations."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from rewriter.convert import bounds
from rewriter.convert.bounds import Bounds
from rewriter.convert.quantizers import DEQUANTIZE, QUANTIZE, Grid, Quantizer, require_qdq_format
from rewriter.errors import InputError
from rewriter.graph import arguments
from rewriter.graph.inference import derived
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of, proto_of, reads_of
from rewriter.graph.operators import MOVES
from rewriter.graph.outputs import needed_for
from rewriter.graph.ranges import ORDINARY, Range, of_constant
from rewriter.graph.selections import picked_from, saturates_alike
from rewriter.graph.serialize import copy_of, keep_only, refill
from rewriter.graph.tensors import Array
from rewriter.text import fresh

_FIRST_IR_WITH_CONSTANT_INITIALIZERS = 4


@dataclass(frozen=True)
class Plain:
    """A model without Q/DQ nodes.

    Attributes:
        scales: the symmetric INT8 scale of each activation that was quantized.
        input_ranges: the range of each input that was quantized.
        asymmetric: how many of the activations had a zero point, and so lose resolution.
        restored: how many Relu and Clip nodes came back.
        rounded: for each node, by its first output, the places of the inputs that had passed a quantizer.
    """

    model: Model
    scales: Mapping[str, float]
    input_ranges: Mapping[str, Bounds]
    asymmetric: int
    restored: int
    rounded: Mapping[str, frozenset[int]]


class _Stripper:
    """Goes through the nodes in order, and writes those of the plain graph."""

    def __init__(self, graph: Scope) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Array] = {}
        self.grids: dict[str, list[Grid]] = {}  # by the plain graph's names
        self.restored = 0
        self.captured = {name for node in graph.nodes for body in bodies_of(node) for name in body.captures()}
        self._taken = set(graph.model.names)
        self._integers: dict[str, Array] = {}  # the outputs of Q nodes on constants
        self.held: dict[str, Grid] = {}  # the integer activations
        self.rounded: list[tuple[NodeProto, frozenset[int]]] = []
        self._dequantized: set[str] = set()  # the results of DQ nodes, and what was only picked from them
        self._aliases: dict[str, str] = {}
        self._makers: dict[str, NodeProto] = {}
        self._bounds: dict[str, Range] = {}
        self._clamped: dict[tuple[str, Bounds], str] = {}
        for node in graph.nodes:
            self._visit(node)
        for name in graph.outputs:
            if name in self.held or name in self._integers:
                raise InputError(f"its output '{name}' is an integer tensor; end it with a DequantizeLinear")

    def _visit(self, node: Node) -> None:
        if node.op in QUANTIZE:
            self._quantize(node)
        elif node.op in DEQUANTIZE:
            self._dequantize(node)
        elif any(name in self.held or name in self._integers for name in reads_of(node)):
            self._carry(node)
        else:
            self._keep(node)

    def _plain(self, name: str) -> str:
        return self._aliases.get(name, name)

    def _value(self, name: str) -> Array | None:
        return self.weights[name] if name in self.weights else self.graph.weights(name)

    def _proven(self, name: str) -> Range:
        name = self._plain(name)
        if name not in self._bounds:
            value = self._value(name)
            self._bounds[name] = Range() if value is None else of_constant(value)
        return self._bounds[name]

    def _add(self, proto: NodeProto) -> None:
        self.nodes.append(proto)
        self._makers.update(dict.fromkeys(proto.output, proto))

    def _keep(self, node: Node) -> None:
        proto = copy_of(proto_of(node))
        proto.input[:] = map(self._plain, node.inputs)
        self._add(proto)
        self.rounded.append((proto, frozenset(i for i, name in enumerate(node.inputs) if name in self._dequantized)))
        if saturates_alike(self.graph, node) and self._dequantized.issuperset(picked_from(node)):
            self._dequantized.update(node.outputs)
        if node.op != "Constant":
            outputs = node.outputs if node.op == "Split" else node.outputs[:1]
            self._bounds.update(dict.fromkeys(outputs, bounds.of_output(node, self._proven)))

    def _carry(self, node: Node) -> None:
        """A node between a Q and its DQ. One that only selects values does the same to floats."""
        source, result = node.input(0), node.outputs[0]
        is_idle = node.op == "Identity" or (node.op == "Cast" and node.attribute("to") == self.graph.info(source).dtype)
        if is_idle and source in self._integers:
            self._integers[result] = self._integers[source]
        elif is_idle:
            self.held[result], self._aliases[result] = self.held[source], self._plain(source)
        elif source in self.held and (node.op in MOVES or node.op == "MaxPool"):
            self._keep(node)
            self.held.update(dict.fromkeys(node.outputs if node.op == "Split" else [result], self.held[source]))
        else:
            raise InputError(f"{node!r} computes on quantized integers; put a DequantizeLinear ahead of it")

    def _quantize(self, node: Node) -> None:
        quantizer, value = Quantizer.of(self.graph, node), self._value(node.input(0))
        if value is not None:
            self._integers[node.outputs[0]] = quantizer.quantized(value)
            return
        grid, source = quantizer.grid(), self._plain(node.input(0))
        if source in self.graph.input_set:  # its range is that of the data; no quantizer absorbs an operator here
            self._bounds[source] = Range(grid.low, grid.high)
        elif (clamp := bounds.absorbed(grid, self._proven(source))) and not self._is_clamped_next(node, grid):
            if (source, clamp) not in self._clamped:
                self._clamped[source, clamp] = self._restore(node, clamp, quantizer.scale.dtype)
            source = self._clamped[source, clamp]
        self.held[node.outputs[0]], self._aliases[node.outputs[0]] = grid, source
        self.grids.setdefault(source, []).append(grid)

    def _is_clamped_next(self, node: Node, grid: Grid) -> bool:
        """Whether a Q node only took the range of a Relu or Clip that is still behind it."""
        results = [each.outputs[0] for each in self.graph.consumers(node.outputs[0])]
        readers = [reader for name in results for reader in self.graph.consumers(name)]
        if any(map(self.graph.is_output, results)) or any(each.op not in ("Relu", "Clip") for each in readers):
            return False
        return not any(bounds.absorbed(grid, bounds.of_output(each, self._proven)) for each in readers)

    def _is_only_read_so(self, node: Node) -> bool:
        """Whether nothing sees the input of a Q node but through the same quantization."""
        name, grid = node.input(0), Quantizer.of(self.graph, node).grid()
        if self.graph.is_output(name) or name not in self._makers:
            return False
        readers = self.graph.consumers(name)
        return all(each.op in QUANTIZE and Quantizer.of(self.graph, each).grid() == grid for each in readers)

    def _restore(self, node: Node, clamp: Bounds, dtype: np.dtype[np.generic]) -> str:
        """Add the Relu or Clip ahead of a Q node. Where it can, its output has the name that it had when absorbed."""
        op, source = "Relu" if clamp.high == math.inf else "Clip", self._plain(node.input(0))
        if self._is_only_read_so(node):
            source, result = fresh(f"{source}/before_{op}", self._taken), source
            maker = self._makers[result]
            maker.output[:] = [source if name == result else name for name in maker.output]
        else:
            result = fresh(f"{source}/{op}", self._taken)
        proto = helper.make_node(op, [source], [result], fresh(f"{node.name}/{op}", self._taken))
        if op == "Clip":
            for key, limit in zip(("min", "max"), clamp, strict=True):
                if arguments.place(op, self.graph.opset, key) is None:
                    proto.attribute.append(helper.make_attribute(key, float(limit)))
                else:
                    proto.input.append(fresh(f"{proto.name}/{key}", self._taken))
                    self.weights[proto.input[-1]] = np.array(limit, dtype)
        self._add(proto)
        self._bounds[result] = Range(clamp.low, min(clamp.high, ORDINARY))
        self.restored += 1
        return result

    def _dequantize(self, node: Node) -> None:
        source, result = node.input(0), node.outputs[0]
        self._dequantized.add(result)
        integers = self._integers[source] if source in self._integers else self.graph.weights(source)
        quantizer = Quantizer.of(self.graph, node, integers)
        if integers is not None:
            self.weights[result] = quantizer.dequantized(integers)
        elif source not in self.held:
            raise InputError(f"{node!r} reads the integers '{source}', which no QuantizeLinear makes; feed it floats")
        elif quantizer.grid() != self.held[source]:
            raise InputError(f"{node!r} has another scale or zero point than its QuantizeLinear")
        elif self.graph.is_output(result) or any(map(bodies_of, self.graph.consumers(result))):
            self._add(helper.make_node("Identity", [self._plain(source)], [result], proto_of(node).name))
            self._bounds[result] = self._proven(source)
            self.grids[result] = [self.held[source]]
        else:
            self._aliases[result] = self._plain(source)
            self.grids.setdefault(self._plain(source), []).append(self.held[source])


def _name_outputs(stripped: _Stripper) -> None:
    """Let the node ahead of an output's Q/DQ pair make that output itself, and drop the Identity."""
    graph, renamed, kept = stripped.graph, {}, []
    fixed = stripped.captured | graph.input_set | graph.output_set
    for proto in stripped.nodes:
        original = graph.producer(proto.output[0]) if proto.op_type == "Identity" else None
        if original and original.op in DEQUANTIZE and proto.input[0] not in fixed and proto.input[0] not in renamed:
            renamed[proto.input[0]] = proto.output[0]
            stripped.grids[proto.output[0]] += stripped.grids.pop(proto.input[0], [])
        else:
            kept.append(proto)
    for proto in kept:
        proto.input[:] = [renamed.get(name, name) for name in proto.input]
        proto.output[:] = [renamed.get(name, name) for name in proto.output]
    stripped.nodes = kept


def _assembled(model: Model, stripped: _Stripper) -> Model:
    """The model with the new nodes and weights, and without what only the Q/DQ nodes read."""
    graph, proto = model.graph, copy_of(model.proto)
    needed = needed_for([Node(node) for node in stripped.nodes], [*graph.outputs, *stripped.captured])
    weights = [numpy_helper.from_array(value, name) for name, value in stripped.weights.items() if name in needed]
    dropped = {name for name in graph.initializers if name not in needed or graph.stored(name) is not None}
    refill(proto.graph.node, [node for node in stripped.nodes if needed.intersection(node.output)])
    keep_only(proto.graph.initializer, lambda tensor: tensor.name in needed)
    proto.graph.initializer.extend(weights)
    keep_only(proto.graph.input, lambda value: value.name not in dropped)
    keep_only(proto.graph.value_info, lambda value: value.name in needed and value.name not in stripped.held)
    proto.graph.ClearField("quantization_annotation")
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_CONSTANT_INITIALIZERS)
    return derived(model, proto)


def without_quantizers(model: Model) -> Plain:
    """Convert an unedited model. Weights keep their quantized values, as floats."""
    require_qdq_format(model)
    stripped = _Stripper(model.graph)
    _name_outputs(stripped)
    grids = stripped.grids
    if not grids:
        raise InputError("only its weights are quantized, so its activations have no scales")
    return Plain(
        model=_assembled(model, stripped),
        scales={name: max(grid.symmetric_scale for grid in each) for name, each in grids.items()},
        input_ranges={
            name: Bounds(grids[name][0].low, grids[name][0].high) for name in model.graph.inputs if name in grids
        },
        asymmetric=sum(any(grid.symmetric_scale > grid.step for grid in each) for each in grids.values()),
        restored=stripped.restored,
        rounded={proto.output[0]: places for proto, places in stripped.rounded if places},
    )
