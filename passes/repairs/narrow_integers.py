"""Computes in a wider type what a model has in integers of 8 and 16 bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto, numpy_helper

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, arguments, operators
from rewriter.pass_api.internal import connected, counted, numpy_type, refused_forms

from ..common.releases import REQUIRED
from .integer_layers import WHOLE
from .terms import FLOAT, INT32, INT64, Term, constant

_BYTES = frozenset({TensorProto.UINT8, TensorProto.INT8})
_NARROW = _BYTES | {TensorProto.UINT16, TensorProto.INT16, TensorProto.UINT32}
_KEYS = frozenset({"int8/arithmetic", "int8/operator", "tensor/type", "uint8/inside"})
# Each element of their result is one of their data's.
_SELECTING = operators.MOVES | operators.RESIZES | {"Compress", "Concat", "Pad", "ReverseSequence", "Trilu", "Where"}
_COMPARING = operators.COMPARISONS | {"ArgMax", "ArgMin", "Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin"}
_READING = _COMPARING | {"Cast", "ConstantOfShape", "NonZero", "OneHot", "Relu", "Shape", "Sign", "Size", "TopK"}
_WRAPPING = frozenset({"Abs", "Add", "Div", "Mod", "Mul", "Neg", "ScatterElements", "ScatterND", "Sub"})
_OF_FLOATS = operators.RESIZES | {"MaxPool"}


def _narrow(graph: Graph, names: Sequence[str]) -> list[str]:
    return [name for name in names if name and graph.info(name).dtype in _NARROW]


def _can_be_widened(graph: Graph, node: Node) -> bool:
    if node.op in operators.RESIZES:
        return arguments.resizing(graph, node).mode == "nearest"
    return node.op in _SELECTING | _READING | _WRAPPING


class _Region:
    """Holds a twin for each narrow tensor: in FP32 if bytes are only moved and compared, and else in integers."""

    def __init__(self, edit: Edit, nodes: Sequence[Node]) -> None:
        self.edit, self.twins = edit, dict[str, Term]()
        types = {edit.info(name).dtype for node in nodes for name in _narrow(edit.graph, node.inputs + node.outputs)}
        self.integer = INT64 if TensorProto.UINT32 in types else INT32
        self.dtype = FLOAT if types <= _BYTES and _WRAPPING.isdisjoint(node.op for node in nodes) else self.integer
        self.others: dict[str, str] = {}  # what replaces the tensors of other types that the region makes
        self.unrounded: set[str] = set()  # a move may as well come ahead of the Cast that cuts off the fractions

    def _wrapped(self, term: Term, name: str) -> Term:
        """Brought into the range of a tensor's type, as its own arithmetic would."""
        limits = np.iinfo(numpy_type(self.edit.info(name).dtype))
        whole = term.cast(INT64 if term.dtype == INT64 else self.integer)
        return ((whole - int(limits.min)).op("Mod", 2**limits.bits) + int(limits.min)).cast(self.dtype)

    def twin(self, name: str) -> Term:
        if name not in self.twins:
            term = Term(self.edit, name)
            if (value := term.value) is not None:
                self.twins[name] = constant(self.edit, value, self.dtype)
            else:
                self.twins[name] = (term.cast(FLOAT) if term.dtype in _BYTES else term).cast(self.dtype)
        return self.twins[name]

    def other(self, name: str) -> str:
        return self.others.get(name, name)

    def exact(self, name: str) -> Term:
        if name in self.unrounded:
            self.unrounded.remove(name)
            self.twins[name] = self._wrapped(self.twins[name], name)
        return self.twin(name)

    def _cast(self, node: Node, is_narrow: bool) -> Term:
        source, result = Term(self.edit, self.other(node.inputs[0])), node.outputs[0]
        if is_narrow:
            source = self.exact(source.name)
        if node.attribute("to") not in _NARROW:
            return source.cast(node.attribute("to"))
        is_whole = source.dtype == TensorProto.BOOL or (WHOLE in node.marks and source.is_float and not is_narrow)
        if is_whole or self.edit.info(node.inputs[0]).dtype == node.attribute("to"):
            return source.cast(self.dtype)
        if source.is_float and not is_narrow and self.dtype == FLOAT:
            self.unrounded.add(result)
            return source.cast(FLOAT)
        return self._wrapped(source, result)

    def results(self, node: Node) -> list[Term]:
        edit, narrow = self.edit, _narrow(self.edit.graph, node.inputs)
        if node.op == "Cast":
            return [self._cast(node, bool(narrow))]
        if node.op == "ConstantOfShape":
            fill = numpy_helper.from_array(arguments.fill(node).astype(numpy_type(self.dtype)))
            return [Term(edit, edit.clone(node, [self.other(node.inputs[0])], value=fill)[0])]
        read = self.twin if node.op in _SELECTING | {"Shape", "Size"} else self.exact
        dtype = FLOAT if node.op in _OF_FLOATS else self.dtype
        inputs = [read(name).cast(dtype).name if name in narrow else self.other(name) for name in node.inputs]
        if node.op in _SELECTING and self.unrounded.intersection(narrow):
            self.unrounded.update(node.outputs)
        results = [Term(edit, name) for name in edit.clone(node, inputs)]
        if node.op in _WRAPPING:
            return [self._wrapped(results[0], node.outputs[0])]
        return [results[0].cast(self.dtype), *results[1:]] if node.op in _OF_FLOATS else results


def _build(nodes: Sequence[Node], edit: Edit) -> None:
    region, graph, inside = _Region(edit, nodes), edit.graph, set(nodes)
    for node in nodes:
        for name, result in zip(node.outputs, region.results(node), strict=True):
            is_wanted = graph.is_output(name) or not inside.issuperset(graph.consumers(name))
            if (dtype := graph.info(name).dtype) in _NARROW:
                region.twins[name] = result
                if is_wanted:
                    edit.replace(name, (result.cast(FLOAT) if dtype == TensorProto.UINT8 else result).cast(dtype).name)
            elif name and (is_wanted or graph.consumers(name)):
                edit.replace(name, result.name)
                region.others[name] = result.name


class WidenIntegers(Pass):
    """TensorRT takes UINT8 only at a model's inputs and outputs, next to a Cast, and has no 16-bit or unsigned 32-bit
    integers. The Cast of an image moves to the input or to the output, and what lay between runs in FP32. Arithmetic
    runs in INT32, and wraps around as it did.
    """

    summary = "Move the Casts of UINT8 to the model's borders, and compute narrow integers in a wider type"
    traits = REQUIRED
    example = Example(
        "uint8[1,32,32,3] x",
        before="a = Transpose<perm=[0,3,1,2]>(x); y = Cast<to=1>(a)",
        after="a = Cast<to=1>(x); y = Transpose<perm=[0,3,1,2]>(a)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        ports = {}
        for node in graph.nodes:
            names = _narrow(graph, node.inputs + node.outputs)
            if names and _can_be_widened(graph, node):
                ports[node] = [name for name in names if graph.producer(name) and not graph.is_constant(name)]
        for nodes in connected(ports):
            if _is_improvable(graph, nodes) and any(
                _KEYS & refused_forms(graph, n, context.target).keys() for n in nodes
            ):
                yield Candidate(nodes, partial(_build, nodes), f"compute {counted(len(nodes), 'node')} in a wider type")


def _is_improvable(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Casts that only serve the border, or an operator that stays, are what this pass leaves."""
    made = {name for node in nodes for name in node.outputs}
    return any(node.op not in ("Cast", "Shape", "Size") or node.inputs[0] in made for node in nodes)
