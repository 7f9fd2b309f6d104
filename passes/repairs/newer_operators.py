"""Spells out the operators that are newer than the release that builds the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from onnx import TensorProto

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, Refused

from ..common import spellings
from ..common.builds import replacing
from ..common.norms.trace import HALVES
from ..common.releases import GROUP_NORM_OPSET, REQUIRED, first_release, is_older
from ..common.tensors import is_read


def _trailing_norm(edit: Edit, node: Node) -> str:
    """The statistics are taken in FP32, as the operator takes them."""
    data, rank = node.inputs[0], len(edit.sizes(node.inputs[0]))
    if any(is_read(edit.graph, name) for name in node.outputs[1:] if name):
        raise Refused("unsupported-operator", "its mean or its deviation is read too")
    axes, dtype = range(node.attribute("axis", -1) % rank, rank), edit.info(node.outputs[0]).dtype
    if edit.info(data).dtype in HALVES:
        data = edit.cast(data, TensorProto.FLOAT)
    spelling = spellings.layer_norm if node.op == "LayerNormalization" else spellings.rms_norm
    result = spelling(edit, data, axes, node.attribute("epsilon", 1e-5))
    result = edit.op("Mul", edit.cast(result, dtype), node.inputs[1])
    return edit.op("Add", result, node.inputs[2]) if node.input(2) else result


def _group_norm(edit: Edit, node: Node) -> str:
    data = node.inputs[0]
    result = spellings.group_norm(edit, data, node.attribute("num_groups"), node.attribute("epsilon", 1e-5))
    shape = [-1] + [1] * (len(edit.sizes(data)) - 2)
    gain, bias = (edit.reshape(name, shape) for name in node.inputs[1:])
    return edit.op("Add", edit.op("Mul", result, gain), bias)


def _gelu(edit: Edit, node: Node) -> str:
    return spellings.gelu(edit, node.inputs[0], node.attribute("approximate", "none"))


def _mish(edit: Edit, node: Node) -> str:
    data = node.inputs[0]
    return edit.op("Mul", data, edit.op("Tanh", edit.op("Softplus", data)))


def _cast_like(edit: Edit, node: Node) -> str:
    dtype = edit.info(node.inputs[1]).dtype
    if not dtype:
        raise Refused("unknown-shape", f"the type of '{node.inputs[1]}' is not known")
    return edit.op("Cast", node.inputs[0], to=dtype)


_Spelling = Callable[[Edit, Node], str]
_SPELLINGS: dict[str, _Spelling] = {
    "CastLike": _cast_like,
    "Gelu": _gelu,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _trailing_norm,
    "Mish": _mish,
    "RMSNormalization": _trailing_norm,
}


class SpellOutOperators(Pass):
    """TensorRT has no LayerNormalization before 8.6, and no Gelu, Mish or CastLike in 8.x. The GroupNormalization of
    opset 21 needs 10.9, and RMSNormalization 10.15. They are written with plain operators, as the cleanup spells them.
    Without `--tensorrt-version`, nothing changes for a GPU.

    Refusals:
        unsupported-operator: The mean or the deviation that a LayerNormalization gives is read too.
    """

    summary = "Spell out norms, Gelu, Mish and CastLike for a --tensorrt-version that lacks them"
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
            if node.op not in _SPELLINGS or (node.op == "GroupNormalization" and graph.opset < GROUP_NORM_OPSET):
                continue
            release = first_release(node.op)
            if is_older(context.target, release):
                summary = f"spell out {node.op}, which needs TensorRT {release[0]}.{release[1]}"
                yield Candidate([node], replacing(node, _SPELLINGS[node.op]), summary)
