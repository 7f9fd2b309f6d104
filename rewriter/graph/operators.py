"""What each ONNX operator does to axes, channels, zeros and quantization. All other code asks here.

A new elementwise operator needs only its entry in the table.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from onnx import defs

Release = tuple[int, int]  # of classic TensorRT
EVERY_RELEASE = (0, 0)
LARGEST_WINDOW = {1: 99_999, 2: 99_999, 3: 31_622_776}  # the elements that TensorRT pools, by the number of axes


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
        monotonic: a function with its sign, limits and poles, if it only rises or only falls.
        within_one: its result lies between -1 and 1, and fills that range well enough to set an INT8 scale.
        stays_small: its result fits FP16 with ease, however large its data is.
        averages: each result is a mean of some elements of its data.
        is_approximated: runtimes compute it to within an absolute error, however near to zero the result is.
        needs_fp32: its schema allows FP16, but it counts, squares or computes coordinates inside.
        is_epilogue: TensorRT fuses it into the quantized layer ahead of it.
        first_dla_release: the first release whose DLA runs it, if it is elementwise and the DLA does.
    """

    kind: Kind = Kind.OTHER
    keeps_zero: bool = False
    keeps_finite: bool = False
    never_negative: bool = False
    keeps_scale: bool = False
    changes_type: bool = False
    function: Callable[..., Any] | None = None
    monotonic: Callable[..., Any] | None = None
    within_one: bool = False
    stays_small: bool = False
    averages: bool = False
    is_approximated: bool = False
    needs_fp32: bool = False
    is_epilogue: bool = False
    first_dla_release: Release | None = None


# The families that the table's entries start from.
_unary = functools.partial(Operator, Kind.UNARY)
_activation = functools.partial(_unary, keeps_zero=True, keeps_finite=True)
_gate = functools.partial(_unary, keeps_finite=True, never_negative=True, is_approximated=True)
_wave = functools.partial(_unary, keeps_finite=True, stays_small=True, is_approximated=True, first_dla_release=(10, 0))
_arithmetic = functools.partial(Operator, Kind.BROADCASTING, keeps_finite=True, first_dla_release=EVERY_RELEASE)
_comparison = functools.partial(Operator, Kind.BROADCASTING, changes_type=True)
_gathering = functools.partial(Operator, keeps_zero=True, keeps_finite=True)
_selecting = functools.partial(_gathering, keeps_scale=True)
_norm = functools.partial(Operator, keeps_finite=True, stays_small=True)

_TABLE = {
    # Elementwise, of one tensor
    "Abs": _activation(never_negative=True, first_dla_release=EVERY_RELEASE),
    "Acos": _unary(monotonic=np.arccos),
    "Acosh": _unary(monotonic=np.arccosh),
    "Asin": _unary(monotonic=np.arcsin),
    "Asinh Neg": _activation(),
    "Atan": _activation(monotonic=np.arctan, stays_small=True),
    "Atanh": _unary(monotonic=np.arctanh, first_dla_release=(10, 0)),
    "Cast": _activation(changes_type=True, first_dla_release=EVERY_RELEASE),
    "Ceil": _activation(monotonic=np.ceil),
    "Celu Elu Gelu Mish Selu Swish": _activation(is_approximated=True),
    "Clip": _unary(keeps_finite=True, is_epilogue=True),
    "Cos": _wave(),
    "Cosh Tan": _unary(),
    "Erf": _activation(monotonic=np.tanh, stays_small=True, is_approximated=True),
    "Exp": _unary(function=np.exp, monotonic=np.exp),
    "Floor": _activation(monotonic=np.floor),
    "HardSigmoid": _gate(within_one=True, is_epilogue=True),
    "HardSwish": _activation(is_approximated=True, is_epilogue=True),
    "Identity": _activation(keeps_scale=True),
    "IsInf IsNaN Not": _unary(changes_type=True),
    "LeakyRelu": _activation(is_epilogue=True, first_dla_release=EVERY_RELEASE),
    "Log": _unary(function=np.log, stays_small=True, is_approximated=True),
    "Reciprocal": _unary(function=np.reciprocal),
    "Relu": _activation(never_negative=True, keeps_scale=True, is_epilogue=True, first_dla_release=EVERY_RELEASE),
    "Round": _activation(monotonic=np.round),
    "Shrink ThresholdedRelu": _unary(keeps_finite=True),
    "Sigmoid": _gate(
        monotonic=lambda x: 1 / (1 + np.exp(-x)), within_one=True, is_epilogue=True, first_dla_release=EVERY_RELEASE
    ),
    "Sign": _activation(monotonic=np.sign, stays_small=True),
    "Sin": _wave(keeps_zero=True),
    "Sinh": _unary(monotonic=np.sinh),
    "Softplus": _gate(monotonic=lambda x: np.logaddexp(x, 0)),
    "Softsign": _activation(stays_small=True),
    "Sqrt": _unary(function=np.sqrt),
    "Tanh": _activation(monotonic=np.tanh, within_one=True, is_approximated=True, first_dla_release=EVERY_RELEASE),
    # Elementwise, of several
    "Add": _arithmetic(function=np.add, is_epilogue=True),
    "And GreaterOrEqual LessOrEqual Or Xor": _comparison(),
    "Div": Operator(Kind.BROADCASTING, function=np.divide, first_dla_release=(11, 0)),
    "Equal": _comparison(first_dla_release=EVERY_RELEASE),
    "Greater Less": _comparison(first_dla_release=(10, 0)),
    "Max Min PRelu Sum": _arithmetic(),
    "Mean": _arithmetic(first_dla_release=None),
    "Mul": _arithmetic(function=np.multiply, is_epilogue=True),
    "Pow": Operator(Kind.BROADCASTING, function=np.power, first_dla_release=(11, 0)),
    "Sub": _arithmetic(function=np.subtract),
    "Mod Where": Operator(Kind.BROADCASTING),
    "DequantizeLinear QuantizeLinear": Operator(Kind.QUANTIZER, keeps_finite=True, changes_type=True),
    # Layers and pools
    "Conv ConvTranspose": Operator(Kind.CONVOLUTION, keeps_finite=True),
    "Gemm MatMul": Operator(Kind.PRODUCT, keeps_finite=True),
    "AveragePool": _gathering(Kind.POOL, averages=True),
    "LpPool": _gathering(Kind.POOL, needs_fp32=True),
    "MaxPool": _selecting(Kind.POOL),
    "GlobalAveragePool": _gathering(Kind.GLOBAL_POOL, averages=True),
    "GlobalLpPool": _gathering(Kind.GLOBAL_POOL, needs_fp32=True),
    "GlobalMaxPool": _selecting(Kind.GLOBAL_POOL),
    "Resize Upsample": _gathering(Kind.RESIZE),
    # Norms
    "BatchNormalization": Operator(Kind.CHANNEL_NORM, keeps_finite=True, is_epilogue=True),
    "InstanceNormalization": _norm(Kind.CHANNEL_NORM),
    "GroupNormalization": _norm(Kind.GROUP_NORM),
    "LRN": Operator(Kind.GROUP_NORM, keeps_finite=True, needs_fp32=True),
    "LayerNormalization RMSNormalization": _norm(Kind.TRAILING_NORM),
    "LpNormalization MeanVarianceNormalization": Operator(stays_small=True, needs_fp32=True),
    "Hardmax": _norm(Kind.SOFTMAX),
    "LogSoftmax": Operator(Kind.SOFTMAX, keeps_finite=True, is_approximated=True),
    "Softmax": _norm(Kind.SOFTMAX, within_one=True),
    # Reductions and moves
    "ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare": Operator(Kind.REDUCTION),
    "ReduceLogSumExp ReduceProd": Operator(Kind.REDUCTION, needs_fp32=True),
    "ReduceMax": _selecting(Kind.REDUCTION),
    "ReduceMean": _gathering(Kind.REDUCTION, averages=True),
    "ReduceMin ReduceSum": _gathering(Kind.REDUCTION),
    "ArgMax ArgMin": Operator(Kind.INDEX, changes_type=True),
    "Flatten Reshape Squeeze Unsqueeze": _selecting(Kind.RESHAPE),
    "DepthToSpace Expand Gather GatherElements GatherND Slice SpaceToDepth Split Tile Transpose": _selecting(Kind.MOVE),
    # The rest
    "Bernoulli Multinomial": Operator(Kind.RANDOM, needs_fp32=True),
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Operator(Kind.RANDOM, needs_fp32=True),
    "AffineGrid BitCast CumProd CumSum Det DFT GridSample MelWeightMatrix": Operator(needs_fp32=True),
    "QLinearConv QLinearMatMul Range RoiAlign STFT": Operator(needs_fp32=True),
    "BlackmanWindow HammingWindow HannWindow": Operator(is_approximated=True),
    "GRU LSTM RNN": Operator(stays_small=True),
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
ELEMENTWISE = UNARY | BROADCASTING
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
POINTWISE = ELEMENTWISE | QUANTIZERS | {"BatchNormalization"}  # what TensorRT can fuse into the kernel ahead
NORMS = of_kind(Kind.CHANNEL_NORM, Kind.GROUP_NORM, Kind.TRAILING_NORM)
SELF_NORMS = NORMS & where(lambda operator: operator.stays_small)  # they divide by their data's own deviation
MOVES = of_kind(Kind.RESHAPE, Kind.MOVE) | {"Identity"}  # each element of the result is one of the data's
MAXIMA = (POOLS | GLOBAL_POOLS | REDUCTIONS) & where(lambda operator: operator.keeps_scale)
MEANS = where(lambda operator: operator.averages)
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
# For each operator, the last input, which TensorRT's parser reads even if its name is empty.
ALWAYS_READ = {"Conv": 2, "Gemm": 2, "Slice": 4, "Split": 1, "Squeeze": 1, "Trilu": 1} | dict.fromkeys(QUANTIZERS, 2)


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
