"""The one way in which each idiom is written where its operator cannot be used. It is the commonest export."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rewriter.pass_api import Edit, Graph, Node, OneOf, Op
from rewriter.pass_api.internal import Pattern, matches_at

GELU_CUBIC, GELU_SLOPE = 0.044715, math.sqrt(2 / math.pi)
_CUBIC = Op("Add", "x", Op("Mul", Op("Pow", "x", 3), GELU_CUBIC))
# By the Gelu operator's attribute `approximate`.
GELUS = {
    "none": Op("Mul", Op("Mul", "x", Op("Add", Op("Erf", Op("Div", "x", math.sqrt(2))), 1)), 0.5),
    "tanh": Op("Mul", Op("Mul", "x", 0.5), Op("Add", Op("Tanh", Op("Mul", _CUBIC, GELU_SLOPE)), 1)),
}
_MEANS = ("ReduceMean", "GlobalAveragePool")


def _root_mean_square(data: str) -> Op:
    return Op("Sqrt", Op("Add", Op(_MEANS, Op("Pow", data, 2)), "epsilon"))


_MEAN = Op(_MEANS, "x", shared=True)
_CENTERED = OneOf(
    Op("Sub", "x", _MEAN, name="c", shared=True),
    Op("Cast", Op("Sub", "x", _MEAN, shared=True), name="c", shared=True),  # as --to-fp16 leaves it
)
LAYER_NORM = Op("Div", _CENTERED, _root_mean_square("c"))
_GAINED = Op("Mul", Op("Div", "centered", Op("Sqrt", "variance")), "gain")
_SHIFTED = Op("Add", _GAINED, "bias")
RMS_NORM = Op("Mul", "x", Op("Reciprocal", _root_mean_square("x")))


def is_spelled(graph: Graph, node: Node, spelling: Pattern) -> bool:
    """Whether the nodes that end in `node` have a spelling."""
    return any(matches_at(graph, spelling, node.outputs[0]))


def ends_a_spelled_norm(graph: Graph, node: Node) -> bool:
    """Whether it applies the gain or the bias behind the division by a deviation.

    Classic TensorRT compiles such a norm only if it has both, and runs it three times slower otherwise.
    """
    return any(is_spelled(graph, node, each) for each in (_GAINED, _SHIFTED))


def _written(edit: Edit, part: Pattern, data: str) -> str:
    if isinstance(part, Op):
        [op] = part.ops
        return edit.op(op, *(_written(edit, each, data) for each in part.inputs))
    return edit.literal(part, data) if isinstance(part, int | float) else data


def gelu(edit: Edit, data: str, approximate: str) -> str:
    return _written(edit, GELUS["tanh" if approximate == "tanh" else "none"], data)


def _deviation(edit: Edit, data: str, axes: Sequence[int], epsilon: float, square: Node | None) -> str:
    operands = data, edit.literal(2, data)
    squares = edit.clone(square, operands, op="Pow")[0] if square else edit.op("Pow", *operands)
    variance = edit.with_axes("ReduceMean", squares, axes)
    return edit.op("Sqrt", edit.op("Add", variance, edit.literal(epsilon, data)))


def layer_norm(edit: Edit, data: str, axes: Sequence[int], epsilon: float, square: Node | None = None) -> str:
    """Without a gain and a bias, like the other norms. The node that squares takes over the name of `square`."""
    centered = edit.op("Sub", data, edit.with_axes("ReduceMean", data, axes))
    return edit.op("Div", centered, _deviation(edit, centered, axes, epsilon, square))


def rms_norm(edit: Edit, data: str, axes: Sequence[int], epsilon: float, square: Node | None = None) -> str:
    return edit.op("Mul", data, edit.op("Reciprocal", _deviation(edit, data, axes, epsilon, square)))


def group_norm(edit: Edit, data: str, groups: int, epsilon: float) -> str:
    sizes = edit.sizes(data)
    grouped = edit.op("Reshape", data, edit.ints([0, groups, -1]))
    ones, zeros = edit.literal([1] * groups, data), edit.literal([0] * groups, data)
    normalized = edit.op("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    if sum(not isinstance(size, int) for size in sizes[1:]) < 2:
        return edit.reshape(normalized, sizes)
    result = edit.op("Reshape", normalized, edit.op("Shape", data))
    edit.declare(result, sizes)
    return result
