"""What a model tells about the inputs that are no plain data: indices into tables, and switches."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from onnx import TensorProto

from rewriter.graph import operators
from rewriter.graph.inputs import real_inputs
from rewriter.graph.model import Infos, Model, Scope
from rewriter.graph.node import Node, bodies_of
from rewriter.graph.tensors import FLOATS, Array, Shape

Switches = dict[str, Array]  # values for some inputs
_MOVES = operators.MOVES | {"Cast"}
_LOOKUPS = ("Gather", "GatherElements", "com.microsoft::GatherBlockQuantized")
_MOST_SWITCH_ELEMENTS = 8
_MOST_COMBINATIONS = 32


def _uses(model: Model, name: str) -> Iterator[tuple[Scope, Node, int]]:
    """Each node that reads an input's values, moved about or not, and at which of its own inputs."""
    pending = [(model.graph, name)]
    seen = set(pending)
    while pending:
        graph, tensor = pending.pop()
        for node in graph.consumers(tensor):
            reached = [(body, tensor) for body in bodies_of(node)]
            callee = model.callee(node)
            for place in (i for i, each in enumerate(node.inputs) if each == tensor):
                yield graph, node, place
                if callee is not None and place < len(callee.inputs):
                    reached.append((callee, callee.inputs[place]))
                elif node.op == "Concat" or (node.op in _MOVES and place == 0):
                    reached += [(graph, result) for result in node.outputs]
            pending += [each for each in reached if each not in seen]
            seen.update(reached)


def _integer_inputs(model: Model) -> list[str]:
    others = {0, TensorProto.BOOL, TensorProto.STRING, *FLOATS}
    return [name for name, info in real_inputs(model).items() if info.dtype not in others]


def _lookups(model: Model, name: str) -> list[tuple[Scope, Node]]:
    return [(graph, node) for graph, node, place in _uses(model, name) if node.op in _LOOKUPS and place == 1]


def index_ranges(model: Model, infos: Mapping[Scope, Infos]) -> dict[str, int]:
    """For each input that is an index: the length of the shortest axis that it indexes, given all tensors' sizes."""
    lengths = defaultdict(list)
    for name in _integer_inputs(model):
        for graph, node in _lookups(model, name):
            table = infos.get(graph.owner(node.inputs[0]), {}).get(node.inputs[0])
            axis = node.attribute("axis", 0)
            if table and table.static and -len(table.static) <= axis < len(table.static):
                lengths[name].append(table.static[axis])
    return {name: min(found) for name, found in lengths.items() if min(found) > 0}


def changed_rows(a: Model, b: Model, name: str) -> list[int]:
    """The indices at which the tables of two models differ, the most different first."""
    rows: list[int] = []
    for (graph, node), (other_graph, other) in zip(_lookups(a, name), _lookups(b, name), strict=False):
        first, second = graph.constant(node.inputs[0]), other_graph.constant(other.inputs[0])
        if first is None or second is None or first.shape != second.shape or np.array_equal(first, second):
            continue
        axis = node.attribute("axis", 0)
        if first.dtype.kind in "biuf" and -first.ndim <= axis < first.ndim:
            gaps = np.moveaxis(np.abs(first.astype(np.float32) - second.astype(np.float32)), axis, 0)
            largest = gaps.reshape(len(gaps), -1).max(axis=1)
            rows += np.argsort(-largest)[: np.count_nonzero(largest)].tolist()
    return rows


def _compared_values(model: Model, name: str) -> list[int]:
    """The constants that an input is compared with, and their neighbours."""
    values = []
    for graph, node, place in _uses(model, name):
        if node.op in operators.COMPARISONS and len(node.inputs) == 2:
            constant = graph.info(node.inputs[1 - place]).known
            if constant is not None and constant.size == 1 and abs(constant.item()) < 2**31 - 1:
                values += [int(constant.item()) + step for step in (0, 1, -1)]
    return list(dict.fromkeys(values))


def switch_settings(model: Model, shapes: Mapping[str, Shape]) -> list[Switches]:
    """Values for the booleans, and for the small integers that are compared with constants.

    Every combination if there are few; otherwise each value at least once, and then random combinations.
    """
    choices: dict[str, list[Array]] = {}
    integers = _integer_inputs(model)
    for name, info in real_inputs(model).items():
        shape = shapes[name]
        is_small = math.prod(shape) <= _MOST_SWITCH_ELEMENTS
        if info.dtype == TensorProto.BOOL:
            choices[name] = [np.full(shape, True), np.full(shape, False)]
            if is_small and math.prod(shape) > 1:
                alone = list(np.eye(math.prod(shape), dtype=bool).reshape(-1, *shape))
                choices[name] += alone + [~each for each in alone]
        elif is_small and name in integers and (values := _compared_values(model, name)):
            choices[name] = [np.full(shape, value) for value in values]
    if not choices:
        return []
    if math.prod(map(len, choices.values())) <= _MOST_COMBINATIONS:
        return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    random, longest = np.random.default_rng(0), max(map(len, choices.values()))
    settings = [{name: values[i % len(values)] for name, values in choices.items()} for i in range(longest)]
    while len(settings) < _MOST_COMBINATIONS:
        settings.append({name: values[random.integers(len(values))] for name, values in choices.items()})
    return settings
