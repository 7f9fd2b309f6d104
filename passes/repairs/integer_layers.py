"""Spells out in FP32 the operators that compute on quantized integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import MappingProxyType

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Example, Graph, Node, Traits, arguments, operators
from rewriter.pass_api.internal import numpy_type, sample_of

from .base import CONV_ATTRIBUTES, Place, Repair, Results, Writer, unsupported
from .terms import FLOAT, INT32, Term, constant, joined, total

WHOLE = "whole"  # the mark of a Cast whose floats are whole numbers that fit its type
_POOL = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")
_LARGEST_SUM = 2**15  # half of what FP16 holds
_SPAN = 255  # of a byte, less its zero point


def _floats(term: Term) -> Term:
    return term.cast(FLOAT) if term.value is None else constant(term.edit, term.value, FLOAT)


def _shaped(parameter: Term, axis: int, data: Term) -> Term:
    """A scale or a zero point in FP32, for the whole of the data or along one of its axes."""
    info, floats = parameter.edit.info(parameter.name), _floats(parameter)
    if info.size != 1 and info.rank != 1:
        return floats
    shape = [] if info.size == 1 else [-1, *[1] * (data.rank - 1 - axis % data.rank)]
    if floats.value is not None:
        return floats.like(floats.value.reshape(shape))
    return floats.reshape(*shape) if info.rank else floats


def _centered(integers: Term, zero: Term | None, axis: int = -1) -> Term:
    if zero is None or (zero.value is not None and not zero.value.any()):
        return _floats(integers)
    offset = _shaped(zero, axis, integers)
    if integers.value is not None and offset.value is not None:
        return constant(integers.edit, integers.value.astype(np.float32) - offset.value, FLOAT)
    return _floats(integers) - offset


def _rounded(steps: Term, zero: Term | None, dtype: int) -> Term:
    if numpy_type(dtype).kind not in "iu":
        raise unsupported(f"the type {TensorProto.DataType.Name(dtype)}")
    limits, shifted = np.iinfo(numpy_type(dtype)), steps.op("Round")
    shifted = shifted + _floats(zero) if zero else shifted
    return Term(steps.edit, steps.edit.clip(shifted.name, limits.min, limits.max)).cast(dtype)


def _parameter(at: Place, index: int) -> Term:
    """Of a Q/DQ node."""
    axis, block = at.attribute("axis", 1), at.attribute("block_size")
    if block:
        return _floats(at[index]).take(np.arange(at[0].length(axis)) // block, axis)
    return _shaped(at[index], axis, at[0])


def _quantizer(at: Place) -> Results:
    scale, zero = _parameter(at, 1), _parameter(at, 2) if at.optional(2) else None
    if at.node.op == "DequantizeLinear":
        return (_centered(at[0], zero) * scale).cast(at.attribute("output_dtype") or at[1].dtype)
    dtype = at[2].dtype if zero else at.attribute("output_dtype") or TensorProto.UINT8
    return _rounded(_floats(at[0]) / scale, zero, dtype)


def _by_range(data: Term) -> tuple[Term, Term, Term]:
    """Whole numbers in FP32, their scale and their zero point."""
    low, high = data.op("ReduceMin", keepdims=0).op("Min", 0), data.op("ReduceMax", keepdims=0).op("Max", 0)
    scale = ((high - low) / _SPAN).where(high > low, 1)
    zero = (0 - low / scale).clip(0, _SPAN).op("Round")
    return ((data / scale).op("Round") + zero).clip(0, _SPAN), scale, zero


def _dynamic_quantize(at: Place) -> Results:
    integers, scale, zero = _by_range(at[0])
    return integers.cast(TensorProto.UINT8), scale, zero.cast(TensorProto.UINT8)


class _Sums:
    """A product of integers. `scaled` keeps its sums in FP16's range, in case the builder chooses that type."""

    def __init__(self, multiply: Callable[[Term], Term], weights: Term, terms: int) -> None:
        self.multiply, self.weights = multiply, weights
        largest = _SPAN if weights.value is None else max(float(np.abs(weights.value).max(initial=1)), 1)
        self.factor = 2.0 ** max(math.ceil(math.log2(_SPAN * largest * terms / _LARGEST_SUM)), 0)

    def shrunk(self, term: Term) -> Term:
        """By a power of two, which rounds nothing."""
        return term * (1 / self.factor) if term.value is None else term.like(term.value / self.factor)

    def scaled(self, scale: Term, bias: Term | None = None) -> Term:
        sums = self.multiply(self.shrunk(self.weights))
        return (sums + self.shrunk(bias) if bias else sums) * _times(scale, self.factor)


def _times(scale: Term, factor: float) -> Term:
    """The factor goes into a constant where it can, as a tiny product of scales would underflow FP16."""
    if scale.value is not None:
        return scale.like(scale.value * factor)
    maker = scale.edit.producer(scale.name)
    parts = [Term(scale.edit, name) for name in maker.inputs] if maker and maker.op == "Mul" else []
    if len(parts) == 2 and any(part.value is not None for part in parts):
        varying, fixed = sorted(parts, key=lambda part: part.value is not None)
        return varying * _times(fixed, factor)
    return scale * factor


def _product(data: Term, weights: Term) -> _Sums:
    return _Sums(data.__matmul__, weights, sample_of(weights.sizes[-2 if weights.rank > 1 else 0]) or 1)


def _convolution(at: Place, data: Term, weights: Term) -> _Sums:
    window = at.attributes(*CONV_ATTRIBUTES) | {
        "kernel_shape": [weights.length(axis) for axis in range(2, weights.rank)]
    }
    return _Sums(lambda kernel: data.op("Conv", kernel, **window), weights, sample_of(total(weights.sizes[1:])) or 1)


def _integer_layer(at: Place) -> Results:
    """With the Cast and the Mul behind it, if those are all that reads it."""
    if at.node.op == "ConvInteger":
        sums = _convolution(at, _centered(at[0], at.optional(2)), _centered(at[1], at.optional(3), 0))
    else:
        sums = _product(_centered(at[0], at.optional(2), -2), _centered(at[1], at.optional(3)))
    cast = at.edit.graph.sole_consumer(at.node.outputs[0])
    scaling = at.edit.graph.sole_consumer(cast.outputs[0]) if cast and cast.attribute("to") == FLOAT else None
    if cast is None or scaling is None or scaling.op != "Mul" or len(set(scaling.inputs)) < 2:
        return sums.multiply(sums.weights).cast(INT32)
    [scale] = set(scaling.inputs).difference(cast.outputs)
    at.edit.replace(scaling.outputs[0], sums.scaled(Term(at.edit, scale)).name)
    return ()


def _ratio(first: Term, second: Term, result: Term | None) -> Term:
    """Of the scales of two factors to that of their product."""
    divisor = result.value if result else np.ones((), np.float32)
    if first.value is not None and second.value is not None and divisor is not None:
        return first.like(first.value * second.value / divisor)
    return first * second / (result or 1)


def _linear_layer(at: Place) -> Results:
    if at.node.op == "QLinearConv":
        sums, axes = _convolution(at, _centered(at[0], at[2]), _centered(at[3], at[5], 0)), (1, 1)
    else:
        sums, axes = _product(_centered(at[0], at[2], -2), _centered(at[3], at[5])), (-2, -1)
    scale = _ratio(_shaped(at[1], axes[0], at[0]), _shaped(at[4], axes[1], at[3]), _floats(at[6]))
    return _rounded(sums.scaled(scale, _shaped(at[8], 1, at[3]) if at.optional(8) else None), at[7], at[7].dtype)


def _gemm(at: Place) -> Results:
    data = _centered(at[0], at[2])
    weights = _centered(at[3], at[5], 0 if at.attribute("transB") else 1)
    if at.attribute("transB"):
        weights = weights.transpose(1, 0) if weights.value is None else weights.like(weights.value.T)
    sums = _product(data.transpose(1, 0) if at.attribute("transA") else data, weights)
    scale = _ratio(_times(at[1], at.attribute("alpha", 1.0)), at[4], at.optional(7))
    result = sums.scaled(scale, _floats(at[6]) if at.optional(6) else None)
    return _rounded(result, at[8], at[8].dtype) if at.optional(7) else result


def _matmul_to_float(at: Place) -> Results:
    sums = _product(_centered(at[0], at.optional(4)), _centered(at[1], at.optional(5)))
    result = sums.scaled(_floats(at[2]) * _floats(at[3])).cast(at[2].dtype)
    return result + at[6] if at.optional(6) else result


def _dynamic_matmul(at: Place) -> Results:
    integers, scale, zero = _by_range(at[0])
    result = _product(integers - zero, _centered(at[1], at.optional(3))).scaled(scale * at[2])
    return result + at[4] if at.optional(4) else result


def _real(at: Place, index: int) -> Term:
    """An input that its scale and its zero point follow."""
    return _centered(at[index], at.optional(index + 2)) * at[index + 1]


def _between_scales(compute: Callable[[Place], Term], scale: int) -> Writer:
    """`scale` is the place of the result's."""
    return lambda at: _rounded(compute(at) / at[scale], at.optional(scale + 1), at[0].dtype)


def _pooled(at: Place) -> Term:
    data = _real(at, 0).move(-1, 1) if at.attribute("channels_last") else _real(at, 0)
    result = (
        data.op("AveragePool", **at.attributes(*_POOL))
        if at.attribute("kernel_shape")
        else data.op("GlobalAveragePool")
    )
    return result.move(1, -1) if at.attribute("channels_last") else result


def _softmax(at: Place) -> Term:
    data, axis = _real(at, 0), at.attribute("axis", -1)
    if at.attribute("opset", 13) < 13:
        return data.op("Flatten", axis=axis).op("Softmax", axis=1).reshape(*data.sizes)
    return data.move(axis, -1).op("Softmax", axis=data.rank - 1).move(-1, axis)


def _concat(at: Place) -> Results:
    parts = [_real(at, index) for index in range(2, len(at.node.inputs), 3)]
    return _rounded(joined(parts, at.attribute("axis")) / at[0], at[1], at[1].dtype)


_OF_THE_RUNTIME: dict[str, Writer] = {
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QGemm": _gemm,
    "QLinearAdd": _between_scales(lambda at: _real(at, 0) + _real(at, 3), 6),
    "QLinearAveragePool": _between_scales(_pooled, 3),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": _between_scales(_pooled, 3),
    "QLinearLeakyRelu": _between_scales(lambda at: _real(at, 0).op("LeakyRelu", alpha=at.attribute("alpha")), 3),
    "QLinearMul": _between_scales(lambda at: _real(at, 0) * _real(at, 3), 6),
    "QLinearSigmoid": _between_scales(lambda at: _real(at, 0).op("Sigmoid"), 3),
    "QLinearSoftmax": _between_scales(_softmax, 3),
    "QLinearWhere": lambda at: _rounded(_real(at, 1).where(at[0], _real(at, 4)) / at[7], at[8], at[8].dtype),
}
_QUANTIZERS = ("asymmetric", "axis", "int32", "scalar", "uint8", "uint8-weights", "unpaired")


class SpellOutQuantization(Repair):
    """TensorRT reads quantization only from pairs of Q/DQ nodes. Dynamic quantization, the integer operators such as
    MatMulInteger and QLinearConv, those of ONNX Runtime, and a Q/DQ node that is no part of a pair are spelled out: the
    range, the rounding and the product, in FP32. That is exact while the sums stay under 2^24. The model then builds,
    but gains nothing from INT8; for that, quantize the float model to symmetric Q/DQ nodes.
    """

    summary = "Spell out dynamic quantization and integer operators in FP32, which builds but gains nothing from INT8"
    how = "spelled out in FP32, so it builds but gains nothing from INT8"
    traits = Traits(required=True, marks=(WHOLE,))
    ops = operators.QUANTIZERS
    writers = MappingProxyType(
        {
            **dict.fromkeys(("ConvInteger", "MatMulInteger"), _integer_layer),
            **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _linear_layer),
            **{f"com.microsoft::{op}": write for op, write in _OF_THE_RUNTIME.items()},
            **{f"quantizer/{form}": _quantizer for form in _QUANTIZERS},
            "DynamicQuantizeLinear": _dynamic_quantize,
        }
    )
    example = Example(
        "int8[4,16] x",
        before="y = MatMulInteger(x, int8[16,8])",
        after="a = Cast<to=1>(x); b = MatMul(a, float[16,8]); y = Cast<to=6>(b)",
    )

    def writer(self, graph: Graph, node: Node, key: str) -> Writer | None:
        """A pair with one scale is left to the pass that may keep it in INT8."""
        if node.op in operators.QUANTIZERS and key != "quantizer/scalar":
            if node.op == "QuantizeLinear":
                partners = graph.consumers(node.outputs[0])
            else:
                partners = list(filter(None, [graph.producer(node.input(0))]))
            found = [arguments.quantizer(graph, each) for each in (node, *partners)]
            if partners and all(each and each.axis is None for each in found):
                return None
        return super().writer(graph, node, key)
