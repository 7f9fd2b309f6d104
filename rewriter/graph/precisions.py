"""The precision that a model's own types give it: whether it computes in FP32, and whether a change costs it INT8."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from onnx import TensorProto

from rewriter.graph.change import Change
from rewriter.graph.model import Model
from rewriter.graph.node import Node
from rewriter.graph.operators import QUANTIZERS, RESHAPES, UNARY, WEIGHTED
from rewriter.graph.tensors import FLOATS
from rewriter.graph.view import View, flops

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
# Operators that hand on the values of their first input.
_MOVES = RESHAPES | {"DepthToSpace", "Gather", "Identity", "Pad", "Slice", "SpaceToDepth", "Split", "Transpose"}
_ACTIVATIONS = UNARY | {"Mul"}  # they run inside another kernel, whichever type that has
_MOST_NESTED = 32  # Concats
# The inputs that a layer multiplies.
_FACTORS = {
    **dict.fromkeys((*WEIGHTED, "ConvInteger", "MatMulInteger"), (0, 1)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (0, 3)),
}


def _layer_types(model: Model) -> set[int]:
    """Those of its convolutions and products. Without any, all nodes count."""
    nodes = [(scope, node) for scope in model.scopes() for node in scope.members if node.op not in ("Cast", "Constant")]
    layers = [(scope, node) for scope, node in nodes if node.op in WEIGHTED] or nodes
    return {scope.info(name).dtype for scope, node in layers for name in (*node.inputs, *node.outputs) if name}


def computes_in(model: Model, dtype: int) -> bool:
    return dtype in _layer_types(model)


def computes_in_fp32(model: Model) -> bool:
    """Whether layers are in FP32, and none in half precision."""
    types = _layer_types(model)
    return TensorProto.FLOAT in types and types.isdisjoint(HALVES)


def share_in_halves(model: Model) -> float | None:
    """Of the FLOPs of its convolutions and products, at the sample shapes; None if it has none."""
    work = Counter[bool]()
    for scope in model.scopes():
        for node in scope.members:
            work[scope.info(node.input(0)).dtype in HALVES] += flops(scope, node)
    return work[True] / work.total() if work.total() else None


def casts_between_floats(model: Model) -> int:
    casts = ((scope, node) for scope in model.scopes() for node in scope.members if node.op == "Cast")
    return sum(FLOATS.issuperset((scope.info(node.inputs[0]).dtype, node.attribute("to"))) for scope, node in casts)


def _is_int8(view: View, name: str, depth: int = _MOST_NESTED) -> bool:
    """Whether a tensor holds 8-bit integers, or only moves or dequantizes them."""
    while (node := view.definition(name)) and node.op in _MOVES:
        name = node.input(0)
    if node and node.op == "Concat" and depth:
        return all(_is_int8(view, each, depth - 1) for each in dict.fromkeys(node.inputs))
    if node and node.op == "DequantizeLinear":
        name = node.input(2) or node.input(0)
    return view.info(name).dtype in _BYTES


def _operands(view: View, node: Node) -> list[str]:
    if node.op in _FACTORS:
        return [node.input(index) for index in _FACTORS[node.op]]
    if node.op in _MOVES or node.op in QUANTIZERS or node.op in _ACTIVATIONS:
        return []
    return [name for name in node.inputs if name and not view.is_constant(name)]


def _reads(view: View, nodes: Iterable[Node], results: Iterable[str]) -> Counter[bool]:
    """How many of the nodes' operands and of the results are INT8, and how many are not."""
    names = [*results, *(name for node in nodes for name in _operands(view, node))]
    return Counter(_is_int8(view, name) for name in names if view.info(name).size != 1)


def _is_integer_layer(view: View, node: Node) -> bool:
    """Whether it computes with weights of 8 bits or fewer itself, as some of ONNX Runtime's own operators do too."""
    weights = (view.info(name) for name in node.inputs if name and view.is_constant(name))
    is_special = node.op in _FACTORS.keys() - WEIGHTED or node.op.startswith("com.microsoft::")
    return is_special and any(info.dtype in _BYTES and (info.rank or 0) > 1 for info in weights)


def drops_int8(change: Change) -> bool:
    """Whether it trades INT8 values for others. To merge, split or move quantized layers does not."""
    if any(_is_integer_layer(change.scope, node) for node in change.removed if node not in change.copies.values()):
        return True
    before = _reads(change.scope, change.removed, change.replaced)
    if not before[True]:
        return False
    after = _reads(change, change.added, change.replaced)
    return after[True] < before[True] and after[False] > before[False]
