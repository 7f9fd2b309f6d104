"""What each ONNX operator does to axes, channels, zeros and quantization. All other code asks here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from onnx import defs


class Kind(Enum):
    """How an operator treats the axes of its data, and so its channels."""

    UNARY = auto()  # each element of the first input alone; further inputs are scalars
    BROADCASTING = auto()  # each element alone, of all inputs
    QUANTIZER = auto()  # each element alone, with a scale for the tensor or along one axis
    CONVOLUTION = auto()  # mixes the channels, in a window of positions
    PRODUCT = auto()  # mixes the last axis
    POOL = auto()  # each channel alone, in a window of positions
    GLOBAL_POOL = auto()  # each channel alone, over all positions
    RESIZE = auto()  # interpolates along the axes that it scales
    CHANNEL_NORM = auto()  # each channel alone, with a constant for each
    GROUP_NORM = auto()  # mixes neighbouring channels
    TRAILING_NORM = auto()  # mixes the axes from its own on
    SOFTMAX = auto()  # mixes along its axis
    REDUCTION = auto()  # shrinks its axes to one element
    INDEX = auto()  # gives a position along its axis
    RESHAPE = auto()  # keeps the elements in their order
    MOVE = auto()  # picks, repeats or reorders elements
    RANDOM = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Operator:
    """What holds for an operator. The defaults claim nothing.

    Attributes:
        keeps_zero: where its data is zero, so is its result.
        keeps_finite: it has no pole, and makes no NaN or overflow of ordinary values.
        never_negative: its result is at least zero.
        keeps_scale: each result is an element of its data, or zero. So it commutes with a symmetric Q/DQ pair.
        changes_type: its result may be of another type than its data.
        function: what it computes, if it is elementwise and takes no attribute.
    """

    kind: Kind = Kind.OTHER
    keeps_zero: bool = False
    keeps_finite: bool = False
    never_negative: bool = False
    keeps_scale: bool = False
    changes_type: bool = False
    function: Callable[..., Any] | None = None


_TABLE = {
    "Abs": Operator(Kind.UNARY, keeps_zero=True, keeps_finite=True, never_negative=True),
    "Acos Acosh Asin Atanh Cosh Sinh Tan": Operator(Kind.UNARY),
    "Asinh Atan Ceil Celu Elu Erf Floor Gelu HardSwish LeakyRelu Mish Neg Round Selu Sign Sin Softsign Swish Tanh": (
        Operator(Kind.UNARY, keeps_zero=True, keeps_finite=True)
    ),
    "Cast": Operator(Kind.UNARY, keeps_zero=True, keeps_finite=True, changes_type=True),
    "Clip Cos Shrink ThresholdedRelu": Operator(Kind.UNARY, keeps_finite=True),
    "Exp": Operator(Kind.UNARY, function=np.exp),
    "HardSigmoid Sigmoid Softplus": Operator(Kind.UNARY, keeps_finite=True, never_negative=True),
    "Identity": Operator(Kind.UNARY, keeps_zero=True, keeps_finite=True, keeps_scale=True),
    "IsInf IsNaN Not": Operator(Kind.UNARY, changes_type=True),
    "Log": Operator(Kind.UNARY, function=np.log),
    "Reciprocal": Operator(Kind.UNARY, function=np.reciprocal),
    "Relu": Operator(Kind.UNARY, keeps_zero=True, keeps_finite=True, never_negative=True, keeps_scale=True),
    "Sqrt": Operator(Kind.UNARY, function=np.sqrt),
    "Add": Operator(Kind.BROADCASTING, keeps_finite=True, function=np.add),
    "And Equal Greater GreaterOrEqual Less LessOrEqual Or Xor": Operator(Kind.BROADCASTING, changes_type=True),
    "Div": Operator(Kind.BROADCASTING, function=np.divide),
    "Max Mean Min PRelu Sum": Operator(Kind.BROADCASTING, keeps_finite=True),
    "Mod Where": Operator(Kind.BROADCASTING),
    "Mul": Operator(Kind.BROADCASTING, keeps_finite=True, function=np.multiply),
    "Pow": Operator(Kind.BROADCASTING, function=np.power),
    "Sub": Operator(Kind.BROADCASTING, keeps_finite=True, function=np.subtract),
    "DequantizeLinear QuantizeLinear": Operator(Kind.QUANTIZER, keeps_finite=True, changes_type=True),
    "Conv ConvTranspose": Operator(Kind.CONVOLUTION, keeps_finite=True),
    "Gemm MatMul": Operator(Kind.PRODUCT, keeps_finite=True),
    "AveragePool LpPool": Operator(Kind.POOL, keeps_zero=True, keeps_finite=True),
    "MaxPool": Operator(Kind.POOL, keeps_zero=True, keeps_finite=True, keeps_scale=True),
    "GlobalAveragePool GlobalLpPool": Operator(Kind.GLOBAL_POOL, keeps_zero=True, keeps_finite=True),
    "GlobalMaxPool": Operator(Kind.GLOBAL_POOL, keeps_zero=True, keeps_finite=True, keeps_scale=True),
    "Resize Upsample": Operator(Kind.RESIZE, keeps_zero=True, keeps_finite=True),
    "BatchNormalization InstanceNormalization": Operator(Kind.CHANNEL_NORM, keeps_finite=True),
    "GroupNormalization LRN": Operator(Kind.GROUP_NORM, keeps_finite=True),
    "LayerNormalization RMSNormalization": Operator(Kind.TRAILING_NORM, keeps_finite=True),
    "Hardmax LogSoftmax Softmax": Operator(Kind.SOFTMAX, keeps_finite=True),
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare": Operator(Kind.REDUCTION),
    "ReduceMax": Operator(Kind.REDUCTION, keeps_zero=True, keeps_finite=True, keeps_scale=True),
    "ReduceMean ReduceMin ReduceSum": Operator(Kind.REDUCTION, keeps_zero=True, keeps_finite=True),
    "ArgMax ArgMin": Operator(Kind.INDEX, changes_type=True),
    "Flatten Reshape Squeeze Unsqueeze": Operator(Kind.RESHAPE, keeps_zero=True, keeps_finite=True, keeps_scale=True),
    "DepthToSpace Expand Gather GatherElements GatherND Slice SpaceToDepth Split Tile Transpose": Operator(
        Kind.MOVE, keeps_zero=True, keeps_finite=True, keeps_scale=True
    ),
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Operator(Kind.RANDOM),
}
_OPERATORS = {name: operator for names, operator in _TABLE.items() for name in names.split()}
_UNKNOWN = Operator()


def describe(op: str) -> Operator:
    return _OPERATORS.get(op, _UNKNOWN)


def where(holds: Callable[[Operator], object]) -> frozenset[str]:
    return frozenset(name for name, operator in _OPERATORS.items() if holds(operator))


def of_kind(*kinds: Kind) -> frozenset[str]:
    return where(lambda operator: operator.kind in kinds)


UNARY = of_kind(Kind.UNARY)
BROADCASTING = of_kind(Kind.BROADCASTING)
COMPARISONS = BROADCASTING & where(lambda operator: operator.changes_type)
QUANTIZERS = of_kind(Kind.QUANTIZER)
CONVOLUTIONS = of_kind(Kind.CONVOLUTION)
PRODUCTS = of_kind(Kind.PRODUCT)
WEIGHTED = CONVOLUTIONS | PRODUCTS
POOLS = of_kind(Kind.POOL)
GLOBAL_POOLS = of_kind(Kind.GLOBAL_POOL)
RESIZES = of_kind(Kind.RESIZE)
CHANNEL_NORMS = of_kind(Kind.CHANNEL_NORM)
TRAILING_NORMS = of_kind(Kind.TRAILING_NORM)
SOFTMAXES = of_kind(Kind.SOFTMAX)
REDUCTIONS = of_kind(Kind.REDUCTION)
RESHAPES = of_kind(Kind.RESHAPE)
RANDOM = of_kind(Kind.RANDOM)
SHAPE_PRESERVING = of_kind(Kind.CHANNEL_NORM, Kind.GROUP_NORM, Kind.SOFTMAX)  # and the type, of their first input


@functools.cache
def schema(op: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, opset)
    except defs.SchemaError:
        return None


@functools.cache
def is_repeatable(op: str, opset: int) -> bool:
    """Whether it is a standard operator whose results follow from its inputs and attributes alone."""
    found = schema(op, opset)
    if found is None or op in RANDOM or op == "Dropout":
        return False
    return all(attribute.type != defs.OpSchema.AttrType.GRAPH for attribute in found.attributes.values())
