"""Finds the nodes at which a model fixes a dimension that it declares as dynamic, as a traced export often does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from rewriter.errors import InputError
from rewriter.graph import arguments, operators
from rewriter.graph.dims import Dim, product
from rewriter.graph.inference import infer_samples
from rewriter.graph.inputs import real_inputs, shape_sets
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.outputs import needed_for
from rewriter.graph.tensors import Shape
from rewriter.report.records import Finding

CODE = "fixed-dimension"
_FIX = "export it so that the size is computed from the input, or declare it fixed with --static and --shape"
Demand = tuple[str, Sequence[int]]  # a tensor, and those of its axes whose product a node needs to be one number


def _is_fixed_against(size: Dim, others: Sequence[Dim], least: int) -> bool:
    return not isinstance(size, int) and any(isinstance(other, int) and other >= least for other in others)


def _aligned(scope: Scope, names: Sequence[str], axes: range, least: int) -> Iterator[Demand]:
    """Along these axes, counted from the end, a dynamic size must equal a fixed one of at least `least`."""
    shapes = {name: shape for name in names if name and (shape := scope.info(name).shape) is not None}
    for axis in axes:
        sizes = {name: shape[axis] for name, shape in shapes.items() if len(shape) >= -axis}
        yield from ((name, [axis]) for name, size in sizes.items() if _is_fixed_against(size, [*sizes.values()], least))


def _demands(scope: Scope, node: Node) -> Iterator[Demand]:
    data, result = scope.info(node.input(0)).shape, scope.info(node.outputs[0]).shape
    if data is None:
        return
    rank = len(result or data)
    if node.op == "Reshape" and (stated := arguments.listed(scope, node, "shape")) and -1 not in stated:
        free = [axis for axis in range(len(data)) if stated[axis : axis + 1] != [0]]
        if not isinstance(product(data[axis] for axis in free), int):
            yield node.inputs[0], free
    elif node.op in operators.BROADCASTING:
        yield from _aligned(scope, node.inputs, range(-rank, 0), 2)
    elif node.op == "Concat":
        joined = node.attribute("axis") % rank - rank
        yield from (each for each in _aligned(scope, node.inputs, range(-rank, 0), 1) if each[1] != [joined])
    elif node.op == "Expand" and (stated := arguments.listed(scope, node, "shape")):
        pairs = zip(range(-1, -len(data) - 1, -1), stated[::-1], strict=False)
        yield from ((node.inputs[0], [axis]) for axis, size in pairs if _is_fixed_against(data[axis], [size], 2))
    elif node.op in operators.PRODUCTS and data and (other := scope.info(node.input(1)).shape):
        axis, depth = (
            0 if node.attribute("transA") else -1,
            other[-1 if node.attribute("transB") else -min(2, len(other))],
        )
        if node.inputs[0] not in scope.inputs and _is_fixed_against(data[axis], [depth], 1):
            yield node.inputs[0], [axis]
    elif node.op == "Squeeze" or (node.op == "Split" and arguments.listed(scope, node, "split")):
        along = arguments.axes(scope, node) or ()
        yield from ((node.inputs[0], [axis]) for axis in along if not isinstance(data[axis], int))
    elif node.op in operators.RECURRENT and not node.attribute("layout") and len(data) == 3:
        states = [shape[1] for name in node.inputs[5:7] if (shape := scope.info(name).shape or ())[1:]]
        if _is_fixed_against(data[1], states, 1):
            yield node.inputs[0], [1]


def _lost_batches(scope: Scope) -> Iterator[tuple[Node, Demand]]:
    """An output that is declared with an input's batch, and that a Reshape or a Resize has given a fixed one."""
    batches = {str(shape[0]) for name in scope.inputs if (shape := scope.info(name).shape)}
    for value in scope.proto.output:
        declared, shape = value.type.tensor_type.shape.dim, scope.info(value.name).shape
        if declared and declared[0].dim_param in batches and shape and isinstance(shape[0], int):
            needed = needed_for(scope.nodes, [value.name])
            for node in scope.nodes:
                before, after = (scope.info(name).shape for name in (node.input(0), node.outputs[0]))
                is_lost = before and after and str(before[0]) == declared[0].dim_param and isinstance(after[0], int)
                if node.op in ("Reshape", "Resize") and node.outputs[0] in needed and is_lost:
                    yield node, (node.inputs[0], [0])


def _dimensions(model: Model) -> dict[Dim, tuple[str, int]]:
    """Each dynamic dimension, with the first input and axis that have it."""
    found: dict[Dim, tuple[str, int]] = {}
    for name, info in real_inputs(model).items():
        for axis, size in enumerate(info.shape or ()):
            if not isinstance(size, int):
                found.setdefault(size, (name, axis))
    return found


def _doubled(model: Model, shapes: Mapping[str, Shape], dim: Dim) -> dict[str, Shape]:
    declared = {name: model.graph.info(name).shape or () for name in shapes}
    return {
        name: tuple(2 * n if d == dim else n for d, n in zip(declared[name], shapes[name], strict=True))
        for name in shapes
    }


def findings(model: Model, severity: str) -> list[Finding]:
    """One for each such dimension, at the first node. A size counts as one that follows from it if it grows with it."""
    scope, dimensions = model.graph, _dimensions(model)
    if not dimensions:
        return []
    demands = [
        *((node, each) for node in scope.nodes if node.outputs for each in _demands(scope, node)),
        *_lost_batches(scope),
    ]
    if not demands:
        return []
    usual, found = shape_sets(model, None)[0], []

    def sizes(shapes: Mapping[str, Shape]) -> list[object]:
        infos = infer_samples(model, shapes)[scope]
        static = [infos[name].static if name in infos else None for _, (name, _) in demands]
        return [
            shape and product(shape[axis] for axis in axes)
            for shape, (_, (_, axes)) in zip(static, demands, strict=True)
        ]

    for dim, (name, axis) in dimensions.items():
        with suppress(InputError, IndexError):
            pairs = zip(demands, sizes(usual), sizes(_doubled(model, usual, dim)), strict=True)
            if node := next((node for (node, _), old, new in pairs if old and new and old != new), None):
                message = (
                    f"axis {axis} of input '{name}' is declared dynamic, but this {node.op} works for one size of it"
                )
                found.append(Finding(CODE, severity, node.name, message, _FIX))
    return found
