"""Spells out the operators that are newer than the release that builds the engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from onnx import TensorProto

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, Refused

from ..common.releases import REQUIRED, is_older
from ..common.tensors import is_read

_GELU_CUBIC = 0.044715


def _layer_normalization(node: Node, edit: Edit) -> str:
    """The statistics are taken in FP32, as the operator takes them."""
    data, dtype, rank = node.inputs[0], edit.info(node.inputs[0]).dtype, len(edit.sizes(node.inputs[0]))
    if any(is_read(edit.graph, name) for name in node.outputs[1:] if name):
        raise Refused("unsupported-operator", "its mean or its deviation is read too")
    axes = range(node.attribute("axis", -1) % rank, rank)
    is_half = dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    if is_half:
        data = edit.op("Cast", data, to=TensorProto.FLOAT)
    centered = edit.op("Sub", data, edit.with_axes("ReduceMean", data, axes))
    variance = edit.with_axes("ReduceMean", edit.op("Pow", centered, edit.literal(2, data)), axes)
    deviation = edit.op("Sqrt", edit.op("Add", variance, edit.literal(node.attribute("epsilon", 1e-5), data)))
    result = edit.op("Div", centered, deviation)
    if is_half:
        result = edit.op("Cast", result, to=dtype)
    result = edit.op("Mul", result, node.inputs[1])
    return edit.op("Add", result, node.inputs[2]) if node.input(2) else result


def _gelu(node: Node, edit: Edit) -> str:
    data = node.inputs[0]
    if node.attribute("approximate") == "tanh":
        cube = edit.op("Mul", edit.op("Mul", data, data), data)
        inner = edit.op("Add", data, edit.op("Mul", cube, edit.literal(_GELU_CUBIC, data)))
        gate = edit.op("Tanh", edit.op("Mul", inner, edit.literal(math.sqrt(2 / math.pi), data)))
    else:
        gate = edit.op("Erf", edit.op("Div", data, edit.literal(math.sqrt(2), data)))
    half = edit.op("Mul", data, edit.literal(0.5, data))
    return edit.op("Mul", half, edit.op("Add", gate, edit.literal(1, data)))


def _mish(node: Node, edit: Edit) -> str:
    data = node.inputs[0]
    return edit.op("Mul", data, edit.op("Tanh", edit.op("Softplus", data)))


def _cast_like(node: Node, edit: Edit) -> str:
    dtype = edit.info(node.inputs[1]).dtype
    if not dtype:
        raise Refused("unknown-shape", f"the type of '{node.inputs[1]}' is not known")
    return edit.op("Cast", node.inputs[0], to=dtype)


_Spelling = Callable[[Node, Edit], str]
# For each operator, the first release that takes it.
_OPERATORS: dict[str, tuple[tuple[int, int], _Spelling]] = {
    "LayerNormalization": ((8, 6), _layer_normalization),
    "CastLike": ((9, 0), _cast_like),
    "Gelu": ((10, 0), _gelu),
    "Mish": ((10, 0), _mish),
}


class SpellOutOperators(Pass):
    """TensorRT has no LayerNormalization before 8.6, and no Gelu, Mish or CastLike in 8.x. They are written with plain
    operators. Without `--tensorrt-version`, nothing changes for a GPU.

    Refusals:
        unsupported-operator: The mean or the deviation that a LayerNormalization gives is read too.
    """

    summary = "Spell out LayerNormalization, Gelu, Mish and CastLike for a --tensorrt-version that lacks them"
    traits = REQUIRED
    example = Example(
        "float[1,64] x",
        before="y = Mish(x)",
        after="a = Softplus(x); b = Tanh(a); y = Mul(x, b)",
        opset=18,
        tensorrt_version="8.6",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        for node in graph.nodes:
            if node.op not in _OPERATORS:
                continue
            release, spelling = _OPERATORS[node.op]
            if is_older(context.target, release):
                summary = f"spell out {node.op}, which needs TensorRT {release[0]}.{release[1]}"
                yield Candidate([node], partial(_build, node, spelling), summary)


def _build(node: Node, spelling: _Spelling, edit: Edit) -> None:
    edit.replace(node.outputs[0], spelling(node, edit))
