"""How long classic TensorRT's kernels take. docs/cost-model.md has the method."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rewriter.graph.geometry import Convolution
from rewriter.pass_api.layers import round_up
from rewriter.targets.gpu.costs import BYTES, RATES, Layer

FIXED_US: dict[str, float] = RATES["tensorrt"]["fixed"]
SLOWDOWN: dict[str, float] = RATES["tensorrt"]["slow_card"]
VECTOR, INT8_VECTOR = 8, 32  # channels
_OUTPUT_TILE = 64
_LONGEST_PACKED_DEPTHWISE = _LONGEST_FIRST_LAYER = 7  # taps along one axis
_LONGEST_FAST_DEPTHWISE, _LONGEST_FAST_INT8_DEPTHWISE = 3, 5
_NARROW_INT8_GROUPS = (4, 8, 16)  # channels
_MOST_TAPS_OF_FAST_GROUPS = 32


@dataclass(frozen=True)
class Rates:
    """Microseconds for each kind of a layer's work; see `work_of`."""

    gather: float
    multiply: float
    traffic: float
    step: float


LAYER_RATES = {name: Rates(**rates) for name, rates in RATES["tensorrt"]["layers"].items()}
INT8_RATES = {name: Rates(**rates) for name, rates in RATES["tensorrt"]["int8_layers"].items()}


@dataclass(frozen=True)
class Line:
    """The time of a kernel without weights: its launch, and a rate for each million elements."""

    launch: float
    rate: float

    def us(self, millions: float) -> float:
        return self.launch + millions * self.rate


KERNELS = {name: Line(**line) for name, line in RATES["tensorrt"]["kernels"].items()}


def _has_long_groups(conv: Convolution) -> bool:
    """Whether a grouped layer has so many taps that it gets a slower kernel, which reads 64 channels at a step."""
    return conv.groups > 1 and conv.taps > _MOST_TAPS_OF_FAST_GROUPS and conv.inputs // conv.groups > 32


def kernel_class(conv: Convolution, precision: str = "fp16") -> str:
    inputs, is_int8 = conv.inputs // conv.groups, precision == "int8"
    if conv.transposed:
        return "transposed"
    if conv.depthwise:
        is_long = len(conv.axes) == 1 or max(conv.kernel) > _LONGEST_PACKED_DEPTHWISE
        if is_long:
            return "planar depthwise"
        longest = _LONGEST_FAST_INT8_DEPTHWISE if is_int8 else _LONGEST_FAST_DEPTHWISE
        return "large depthwise" if max(conv.kernel) > longest else "depthwise"
    if conv.groups > 1:
        is_narrow = inputs in _NARROW_INT8_GROUPS if is_int8 else inputs < 16
        return "narrow groups" if is_narrow else "ragged groups" if inputs % 32 or _has_long_groups(conv) else "wide"
    if inputs == 1:
        return "one channel"
    if inputs <= 4:  # images have kernels of their own
        return "first layer" if len(conv.axes) == 2 and max(conv.kernel) <= _LONGEST_FIRST_LAYER else "few channels"
    return "thin" if inputs <= 16 else "wide"


def _padded_inputs(conv: Convolution, precision: str) -> int:
    """TensorRT pads a group's channels itself, to the vector width of the kernel that it picks."""
    inputs = conv.inputs // conv.groups
    if conv.depthwise:
        return 1
    if inputs <= 4:
        return 4
    if _has_long_groups(conv):
        return round_up(inputs, 64)
    return round_up(inputs, 8 if inputs <= 16 and precision != "int8" else 32)


def work_of(layer: Layer, precision: str) -> tuple[float, float, float, float]:
    """In millions: the input values gathered, the products, and the FP16 elements moved. Then one sum's length."""
    conv, scale = layer.conv, BYTES[precision] / BYTES["fp16"]
    depth, outputs = conv.taps * _padded_inputs(conv, precision), conv.outputs // conv.groups
    places = layer.positions * layer.waste * conv.groups * scale / 1e6
    if conv.transposed:  # each input is multiplied by all taps, and the results are scattered
        gathered = places * conv.taps * round_up(outputs, 8)
        products = places * _padded_inputs(conv, precision) * round_up(outputs * conv.taps, _OUTPUT_TILE)
        depth = max(depth // math.prod(axis.stride for axis in conv.axes), 1)
    elif conv.depthwise:
        gathered, products = places * depth * outputs, 0.0
    else:
        gathered = places * depth
        products = gathered * round_up(outputs, _OUTPUT_TILE)
    if kernel_class(conv, precision) in ("ragged groups", "wide"):  # their groups are computed one after another
        depth *= conv.groups
    return gathered, products, layer.elements * scale / 1e6, depth


def combined_us(work: tuple[float, float, float, float], rates: Rates) -> float:
    """Whichever is largest of arithmetic, traffic and waiting sets the time."""
    gathered, products, elements, depth = work
    arithmetic = gathered * rates.gather + products * rates.multiply
    return FIXED_US["layer"] + math.hypot(arithmetic, elements * rates.traffic, depth * rates.step)


def rates_of(kind: str, precision: str) -> Rates:
    return (INT8_RATES if precision == "int8" else LAYER_RATES)[kind]


def layer_us(layer: Layer, precision: str) -> float:
    kind = kernel_class(layer.conv, precision)
    time = combined_us(work_of(layer, precision), rates_of(kind, precision))
    if kind == "large depthwise" and precision == "fp16":  # it runs in FP32, between two reformats
        time += sum(KERNELS["reformat"].us(math.prod(shape) / 1e6) for shape in (layer.data, layer.result))
    return time


def slow_layer_us(layer: Layer, precision: str) -> float:
    """On a small GPU, where a launch takes as long as on the measured one, and the busiest unit sets the rest."""
    gathered, products, elements, depth = work_of(layer, precision)
    rates = rates_of(kernel_class(layer.conv, precision), precision)
    busy = max(gathered * rates.gather, products * rates.multiply, elements * rates.traffic)
    return FIXED_US["layer"] + max(busy * SLOWDOWN["work"], depth * rates.step * SLOWDOWN["clock"])
