"""How exactly each output is computed, judged by the nodes on its own path."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnx import TensorProto

from rewriter.graph import operators
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of

APPROXIMATED = operators.where(lambda operator: operator.is_approximated)
APPROXIMATION = 5e-7


@dataclass(frozen=True)
class Precision:
    """The error allowed, and the size of the noise that stands for another order of summation."""

    tolerance: float = 1e-4
    noise: float = 2e-6
    is_approximated: bool = False


_OF_TYPE: dict[int, Precision] = {
    TensorProto.BFLOAT16: Precision(3e-2, 4e-3),
    TensorProto.FLOAT16: Precision(1e-2, 5e-4),
}


def _lowest(precisions: Iterable[Precision]) -> Precision:
    listed = [Precision(), *precisions]
    lowest = max(listed, key=lambda each: each.tolerance)
    return Precision(lowest.tolerance, lowest.noise, any(each.is_approximated for each in listed))


class _Paths:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.functions: dict[Scope, list[Precision]] = {}

    def results(self, graph: Scope, outer: Mapping[str, Precision]) -> list[Precision]:
        known = dict(outer)
        for node in graph.nodes:
            if node.op in ("Constant", "Shape", "Size"):  # a size is exact, and so is a stored weight
                continue
            shared = [known[name] for name in node.inputs if name in known]
            shared.append(Precision(is_approximated=node.op in APPROXIMATED))
            for name, inner in zip(node.outputs, self.inside(node, known), strict=True):
                known[name] = _lowest([*shared, inner, _OF_TYPE.get(graph.info(name).dtype, Precision())])
        return [known.get(name, Precision()) for name in graph.outputs]

    def inside(self, node: Node, known: Mapping[str, Precision]) -> list[Precision]:
        """What the node's subgraphs or its function add to each of its results."""
        bodies = [self.results(body, known) for body in bodies_of(node)]
        if (callee := self.model.callee(node)) is not None:
            if callee not in self.functions:
                self.functions[callee] = self.results(callee, {})
            bodies = [self.functions[callee]]
        elif node.op != "If":  # in a loop, any result can feed any other
            return [_lowest(each for body in bodies for each in body)] * len(node.outputs)
        return [_lowest(body[i] for body in bodies if i < len(body)) for i in range(len(node.outputs))]


def output_precisions(model: Model) -> dict[str, Precision]:
    return dict(zip(model.graph.outputs, _Paths(model).results(model.graph, {}), strict=True))


def uses_bfloat16(model: Model) -> bool:
    return any(info.dtype == TensorProto.BFLOAT16 for graph in model.scopes() for info in graph.infos.values())
