"""Reads Q/DQ nodes, and refuses all but static 8-bit quantization."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from rewriter.errors import InputError
from rewriter.graph import arguments
from rewriter.graph.inputs import usual_precision
from rewriter.graph.load import reload
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.tensors import Array, numpy_type
from rewriter.graph.weight_grids import INT8_MAX

# ONNX Runtime writes its own pair on request. It computes the same.
QUANTIZE = frozenset({"QuantizeLinear", "com.microsoft::QuantizeLinear"})
DEQUANTIZE = frozenset({"DequantizeLinear", "com.microsoft::DequantizeLinear"})

_ACTIVATION_TYPES = (TensorProto.INT8, TensorProto.UINT8)
_WEIGHT_TYPES = (*_ACTIVATION_TYPES, TensorProto.INT32)
_ON_INTEGERS = frozenset({"ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QGemm"})
_TENSORRT_QUANTIZERS = ("TRT_FP8", "TRT_FP4", "TRT_INT4", "TRT_MXFP8")


def require_qdq_format(model: Model) -> None:
    """Refuse a model that is not quantized, or otherwise than by Q/DQ nodes in its main graph."""
    for scope in model.scopes():
        for node in scope.members:
            op = node.op.rpartition("::")[2]
            if op.startswith("DynamicQuantize"):
                raise InputError(f"{node!r} finds its scale at run time; quantize it statically, in the QDQ format")
            if op.startswith("QLinear") or op in _ON_INTEGERS:
                raise InputError(f"{node!r} is of the QOperator format; quantize it in the QDQ format")
            if op.startswith(_TENSORRT_QUANTIZERS):
                raise InputError(f"{node!r} does not quantize to INT8")
            if op in QUANTIZE | DEQUANTIZE and scope is not model.graph:
                raise InputError(f"{node!r} is inside a subgraph or a function; inline it first")
    if not any(node.op in DEQUANTIZE | QUANTIZE for node in model.graph.members):
        raise InputError("it has no Q/DQ nodes to take scales from; quantize it first, or drop the flag")


def is_static_int8(model: Model) -> bool:
    """Whether a model, as it was read, has such Q/DQ nodes, and 8-bit activations."""
    unedited = reload(model)
    try:
        require_qdq_format(unedited)
    except InputError:
        return False
    return usual_precision(unedited) == "int8"


@dataclass(frozen=True)
class Grid:
    """The values that a quantized activation can take: `step` apart, from `low` to `high`."""

    step: float
    zero_point: int
    least: int
    most: int

    @property
    def low(self) -> float:
        return (self.least - self.zero_point) * self.step

    @property
    def high(self) -> float:
        return (self.most - self.zero_point) * self.step

    @property
    def symmetric_scale(self) -> float:
        """The least scale at which -128 to 127, with no zero point, covers the range."""
        steps = max(self.most - self.zero_point, self.zero_point - self.least - 1)
        return self.step * steps / INT8_MAX


class Quantizer(arguments.Quantizer):
    """A Q or a DQ node of 8 bits, or of a bias. `zero` has the integer type."""

    @staticmethod
    def of(graph: Scope, node: Node, integers: Array | None = None) -> Quantizer:
        """`integers` is the constant that a DQ node reads, if it reads one."""
        scale = graph.weights(node.input(1))
        zero_point = graph.weights(node.input(2)) if node.input(2) else _default_zero_point(graph, node, integers)
        if scale is None or zero_point is None:
            raise InputError(f"the scale or the zero point of {node!r} is computed at run time")
        dtype = helper.np_dtype_to_tensor_dtype(zero_point.dtype)
        if dtype not in (_ACTIVATION_TYPES if integers is None else _WEIGHT_TYPES):
            raise InputError(f"{node!r} works in {TensorProto.DataType.Name(dtype)}, and not in 8-bit integers")
        found = Quantizer(node, dtype, scale, zero_point)
        if found.has_blocks or (scale.ndim > 1 and scale.size > 1):
            raise InputError(f"{node!r} quantizes in blocks; quantize per tensor, and weights per channel")
        if not scale.size or not np.all(np.isfinite(scale) & (scale >= 0 if integers is not None else scale > 0)):
            raise InputError(f"the scale of {node!r} is not a positive number")
        return found

    def grid(self) -> Grid:
        if self.scale.size > 1 or self.zero.size > 1:
            raise InputError(f"{self.node!r} quantizes an activation per channel; quantize activations per tensor")
        limits = np.iinfo(self.zero.dtype)
        return Grid(float(self.scale.item()), int(self.zero.item()), int(limits.min), int(limits.max))

    def quantized(self, values: Array) -> Array:
        limits = np.iinfo(self.zero.dtype)
        steps = np.rint(values / self._along(self.scale, values)) + self._along(self.zero, values)
        return np.asarray(np.clip(steps, limits.min, limits.max), self.zero.dtype)

    def dequantized(self, values: Array) -> Array:
        steps = values.astype(np.float64) - self._along(self.zero, values)
        dtype = self.node.attribute("output_dtype")
        with np.errstate(over="ignore"):  # a mask's least value becomes -Inf, as it does at run time
            return np.asarray(steps * self._along(self.scale, values), numpy_type(dtype) if dtype else self.scale.dtype)

    def _along(self, parameter: Array, values: Array) -> Array:
        """A scale or a zero point in the shape that broadcasts over the values."""
        if parameter.size == 1:
            return parameter.reshape(())
        axis = self.node.attribute("axis", 1)
        if not -values.ndim <= axis < values.ndim or values.shape[axis] != parameter.size:
            raise InputError(f"{self.node!r} has {parameter.size} scales, which do not fit axis {axis} of its input")
        return parameter.reshape([-1 if each == axis % values.ndim else 1 for each in range(values.ndim)])


def _default_zero_point(graph: Scope, node: Node, integers: Array | None) -> Array:
    if integers is not None:
        return np.zeros((), integers.dtype)
    dtype = node.attribute("output_dtype") if node.op in QUANTIZE else graph.info(node.input(0)).dtype
    return np.zeros((), numpy_type(dtype or TensorProto.UINT8))
