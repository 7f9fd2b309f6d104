"""A model's architecture, without names or weights' values, by which a plan knows the models that it fits.

What an exporter writes for the weights depends on their values: it stores equal ones once, merges the nodes that then
compute the same, and drops a bias of zeros. So `nodes` describes only the nodes that depend on the model's inputs.
`operators` and `structure` cover every node; older plans have only those.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from rewriter.errors import InputError
from rewriter.graph.inputs import real_inputs, show
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, attributes_of, bodies_of, id_of

_BIASED = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization")  # the third input is an optional bias


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _attributes(node: Node) -> object:
    return sorted((name, a.i, list(a.ints), a.s[:32]) for name, a in attributes_of(node).items())


def _weight(graph: Scope, name: str) -> object:
    return graph.info(name).dtype, graph.info(name).static


def _is_passive(graph: Scope, node: Node) -> bool:
    return node.op == "Constant" or (node.op == "Identity" and graph.is_constant(node.input(0)))


def _whole(model: Model) -> dict[str, Any]:
    """Stored plans hold this hash, so what goes into it must never change."""
    counts: Counter[str] = Counter()
    structure: list[object] = []
    numbers: dict[str, int] = {}
    for graph in model.scopes():
        numbers |= {name: -1 - i for i, name in enumerate(n for n in graph.inputs if n not in graph.initializers)}
        for node in graph.nodes:
            if not _is_passive(graph, node):
                counts[node.op] += 1
                wiring = [numbers.get(name, _weight(graph, name)) for name in node.inputs]
                structure.append((node.op, wiring, _attributes(node)))
                numbers |= {name: len(structure) * 1000 + i for i, name in enumerate(node.outputs) if name}
    return {"operators": dict(sorted(counts.items())), "structure": _digest(structure)}


def _layers(model: Model) -> Iterator[tuple[Node, str]]:
    """The nodes that depend on an input, each with a hash of its wiring, attributes and weights' shapes."""
    numbers: dict[tuple[Scope, str], int] = {}
    for graph in model.scopes():
        for name in graph.inputs:
            if name not in graph.initializers:
                numbers[graph, name] = len(numbers)
        for node in graph.nodes:
            sources = [numbers.get((graph.owner(name), name)) for name in node.inputs]
            if all(source is None for source in sources) and not bodies_of(node):
                continue
            wiring = [_weight(graph, n) if s is None else s for n, s in zip(node.inputs, sources, strict=True)]
            if node.op in _BIASED and sources[2:] == [None]:
                del wiring[2]
            for name in filter(None, node.outputs):
                numbers[graph, name] = len(numbers)
            yield node, _digest((wiring, _attributes(node)))[:6]


def _interface(model: Model) -> dict[str, Any]:
    declared = [info.shape for info in real_inputs(model).values()]
    return {"opset": model.graph.opset, "inputs": ["unknown" if shape is None else show(shape) for shape in declared]}


def fingerprint(model: Model) -> dict[str, Any]:
    nodes = [f"{id_of(node)} {digest} {node.op}" for node, digest in _layers(model)]
    return {**_interface(model), **_whole(model), "nodes": nodes}


def _misfit(reason: str) -> InputError:
    return InputError(f"the plan was made for another graph: {reason}")


def _whole_misfit(expected: Mapping[str, Any], found: Mapping[str, Any]) -> InputError:
    for op in sorted({*expected["operators"], *found["operators"]}):
        planned, present = expected["operators"].get(op, 0), found["operators"].get(op, 0)
        if planned != present:
            return _misfit(f"it has {planned} {op} nodes; the model has {present}")
    return _misfit("the operators are the same, but their wiring, attributes or weight shapes differ")


def _paired(entries: list[str], model: Model) -> dict[str, str]:
    ids, last = {}, "the inputs"
    for entry, layer in zip_longest(entries, _layers(model)):
        if entry is None:
            raise _misfit(f"it ends before the model's {layer[0]!r}")
        planned_id, planned_digest, planned_op = entry.split(" ", 2)
        if layer is None:
            raise _misfit(f"it goes on with {planned_op} after {last}, where the model ends")
        node, digest = layer
        if node.op != planned_op:
            raise _misfit(f"it has {planned_op} where the model has {node!r}")
        if digest != planned_digest:
            raise _misfit(f"at {node!r} the wiring, attributes or weight shapes differ")
        ids[planned_id], last = id_of(node), repr(node)
    return ids


def fitted(expected: Mapping[str, Any], model: Model) -> dict[str, str]:
    """For nodes' ids in a plan, the model's ids of those nodes where they may differ. Raises unless the plan fits."""
    for key, value in _interface(model).items():
        if expected[key] != value:
            raise _misfit(f"its {key}: {expected[key]}; the model's: {value}")
    if "nodes" in expected:
        return _paired(expected["nodes"], model)
    found = _whole(model)
    if any(expected[key] != value for key, value in found.items()):
        raise _whole_misfit(expected, found)
    return {}
