"""Tells which forms of the table a node has, from the types of its tensors."""

from __future__ import annotations

from onnx import TensorProto

from rewriter.graph import arguments, int8, operators
from rewriter.graph.change import Side, scope_behind
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import FLOATS
from rewriter.support.forms import Hit, Hits, is_stored

_MISSING = ("INT16", "UINT16", "UINT32", "UINT64", "STRING", "COMPLEX64", "COMPLEX128")
_MISSING_NAMES = {TensorProto.DataType.Value(name): name for name in _MISSING}
_MOST_ELEMENTS, _MOST_AXES = 2**31 - 1, 8
_CARRY = operators.MOVES | {"Concat", "Constant", "MaxPool", "Pad", "Shape", "Size"}  # integers from a Q to its DQ
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_ARITHMETIC = frozenset({"Add", "Div", "Mod", "Mul", "Sub"})
_OF_INTEGERS = {
    **dict.fromkeys(("Pow", "Sign"), "integers/arithmetic"),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK"), "integers/order"),
    **dict.fromkeys(("Einsum", "MatMul", "Relu", "Resize"), "integers/operator"),
}
_OF_HALVES = dict.fromkeys(("Celu", "Range"), "half/operator")
# By the type of the first input, and then by operator.
_BY_TYPE: dict[int, dict[str, str]] = {
    TensorProto.BOOL: {"Pad": "bool/moves", "Trilu": "bool/moves"}
    | dict.fromkeys(("ReduceMax", "ReduceMin"), "bool/reduction"),
    **dict.fromkeys(_INTEGERS, _OF_INTEGERS),
    TensorProto.FLOAT16: _OF_HALVES,
    TensorProto.BFLOAT16: _OF_HALVES | dict.fromkeys(("ConvTranspose", "GRU", "HardSwish", "Mish"), "bf16/operator"),
}


def lacks(op: str, dtype: int) -> bool:
    """Whether some release refuses an operator in a type."""
    return op in _BY_TYPE.get(dtype, ())


def _is_a_border(side: Side, name: str) -> bool:
    scope = scope_behind(side)
    return scope.parent is None and (side.is_output(name) or (name in scope.input_set and not side.is_constant(name)))


def _has_quantizers(side: Side) -> bool:
    return any(node.op in operators.QUANTIZERS for scope in scope_behind(side).model.scopes() for node in scope.nodes)


def _exceeds_32_bits(side: Side, node: Node) -> bool:
    """The ends of INT64 stand for no bound, as those of INT32 do once the parser has clamped them."""
    values = (side.constant(name) for name in node.inputs if is_stored(side, name))
    sizes = (abs(value.astype(float)) for value in values if value is not None)
    return any(((size > 2**31) & (size < 2**62)).any() for size in sizes)


def of_values(side: Side, name: str) -> Hits:
    info, sample = side.info(name), side.sample_info(name)
    if info.dtype in _MISSING_NAMES:
        yield Hit("tensor/type", f"TensorRT has no tensors of type {_MISSING_NAMES[info.dtype]}")
    if info.dtype == TensorProto.BFLOAT16:
        yield "tensor/bf16"
    if info.dtype == TensorProto.UINT8 and _is_a_border(side, name):
        yield "tensor/uint8"
    if info.dtype == TensorProto.INT8 and _is_a_border(side, name) and not _has_quantizers(side):
        yield "int8/border"
    if (info.rank or 0) > _MOST_AXES:
        yield Hit("tensor/axes", f"a tensor has {info.rank} axes; TensorRT takes {_MOST_AXES}")
    if (sample.size or 0) > _MOST_ELEMENTS:
        reason = f"a tensor has {sample.size:,} elements; before 10.10, TensorRT takes fewer than 2^31"
        yield Hit("tensor/elements", reason, is_doubtful=info.size is None)


def _is_unpaired(side: Side, node: Node) -> bool:
    """Whether a Cast to or from another type stands where the other quantizer would."""
    if node.op == "QuantizeLinear":
        casts = side.consumers(node.outputs[0])
    else:
        casts = list(filter(None, [side.definition(node.input(0))]))
    return any(each.op == "Cast" and side.info(each.input(0)).dtype != each.attribute("to") for each in casts)


def _quantizer(side: Side, node: Node) -> Hits:
    dtype, zero = arguments.integer_type(side, node), side.constant(node.input(2))
    if dtype == TensorProto.INT32:
        yield "quantizer/int32"
    elif zero is not None and zero.astype(float).any():
        yield "quantizer/asymmetric"
    elif dtype == TensorProto.UINT8 and node.op == "DequantizeLinear" and is_stored(side, node.input(0)):
        yield "quantizer/uint8-weights"
    elif _is_unpaired(side, node):
        yield "quantizer/unpaired"
    elif side.info(node.input(0)).rank == 0:
        yield "quantizer/scalar"
    elif dtype == TensorProto.UINT8:
        yield "quantizer/uint8"
    elif node.op == "DequantizeLinear" and _gives_data_by_channel(side, node):
        yield "quantizer/axis"


def _gives_data_by_channel(side: Side, node: Node) -> bool:
    result = node.outputs[0]
    is_data = any(each.op in operators.WEIGHTED and each.inputs[0] == result for each in side.consumers(result))
    found = int8.int8_factor(side, result) if is_data else None
    return found is not None and found.axis is not None and not is_weight(side, result)


def _int8_layer(side: Side, node: Node) -> Hits:
    if int8.has_misplaced_scales(side, node):
        yield "weights/axis"
    elif not int8.has_int8_kernel(side, node):
        yield "weights/kernel"
    elif node.op == "ConvTranspose":
        yield "weights/transposed"


def _cast(side: Side, node: Node) -> Hits:
    """UINT8 is for the model's inputs and outputs, next to a Cast."""
    result = node.outputs[0]
    before, after = side.info(node.input(0)).dtype, side.info(result).dtype
    if side.is_constant(result) or not before:
        return
    is_inside = not side.is_output(result) or bool(side.consumers(result))
    if after == TensorProto.UINT8 and is_inside:
        yield "uint8/inside"
    elif after == TensorProto.INT8 and is_inside:
        yield "int8/arithmetic"
    elif TensorProto.UINT8 in (before, after) and FLOATS.isdisjoint((before, after)):
        yield "Cast/uint8"


def _bytes(side: Side, node: Node) -> Hits:
    if node.op in ("Constant", "Shape", "Size") or all(side.is_constant(name) for name in node.outputs if name):
        return
    types = {side.info(name).dtype for name in (*node.inputs, *node.outputs) if name}
    if TensorProto.UINT8 in types and not (node.op == "Identity" and side.is_output(node.outputs[0])):
        yield "uint8/inside"
    elif TensorProto.INT8 in types:
        if node.op in ("Clip", "Mod") or (node.op == "Gather" and is_stored(side, node.input(0))):
            yield "int8/operator"
        elif node.op not in _CARRY:
            yield "int8/arithmetic"


def of_types(side: Side, node: Node) -> Hits:
    """For a standard operator that TensorRT has."""
    dtype = side.info(node.input(0)).dtype
    if node.op in operators.QUANTIZERS:
        yield from _quantizer(side, node)
    else:
        yield from _cast(side, node) if node.op == "Cast" else _bytes(side, node)
    if node.op in operators.WEIGHTED and int8.reads_int8(side, node):
        yield from _int8_layer(side, node)
    if int8.clips_integers(side, node):
        yield "Clip/integers"
    if int8.quantized_gate(side, node):
        yield "quantizer/gate"
    if key := _BY_TYPE.get(dtype, {}).get(node.op):
        yield key
    if node.op == "Pow" and dtype in FLOATS and side.info(node.input(1)).dtype in _INTEGERS:
        yield "integers/arithmetic"
    if node.op in _ARITHMETIC and dtype == TensorProto.INT64 and _exceeds_32_bits(side, node):
        yield "int64/range"
    if node.op == "Mod" and dtype in FLOATS and not node.attribute("fmod"):
        yield "Mod/floats"
