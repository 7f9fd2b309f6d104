"""How long the convolution kernels of TensorRT for RTX take. docs/cost-model.md has the method."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rewriter.graph.geometry import Convolution
from rewriter.pass_api.layers import round_up
from rewriter.targets.gpu.costs import BYTES, RATES, Layer

_RATES = RATES["tensorrt-rtx"]
FIXED: dict[str, float] = _RATES["fixed"]


@dataclass(frozen=True)
class Kernel:
    """A class of convolution kernel. The first whose bounds on a layer's features all hold is taken to run it."""

    name: str
    sweep: str
    bounds: Mapping[str, list[float]]  # the least and the most
    input_tile: int  # a group's channels are computed in whole tiles
    output_tile: int
    tflops: float
    traffic: float  # how many times over it moves its input and output
    step_us: float  # for each product in one output's sum: what a small layer waits for


KERNELS = [Kernel(name, **form, **_RATES["layers"][name]) for name, form in _RATES["kernels"].items()]


def features(conv: Convolution, precision: str) -> dict[str, float]:
    """What the rules may ask of a layer. Channels are those of one group; INT8 needs four times the alignment."""
    inputs, outputs = conv.inputs // conv.groups, conv.outputs // conv.groups
    scale = 0.25 if precision == "int8" else 1
    return {
        "inputs": inputs,
        "outputs": outputs,
        "input_alignment": math.gcd(inputs, 256) * scale,
        "output_alignment": math.gcd(outputs, 256) * scale,
        "alignment": math.gcd(inputs, outputs, 256) * scale,
        "longest": max(conv.kernel),
        "span": max(axis.span for axis in conv.axes),
        "rank": len(conv.axes),
        "groups": conv.groups,
        "depthwise": conv.depthwise,
        "transposed": conv.transposed,
    }


def kernel_for(conv: Convolution, precision: str) -> Kernel:
    found = features(conv, precision)
    return next(k for k in KERNELS if all(low <= found[name] <= high for name, (low, high) in k.bounds.items()))


def work_of(layer: Layer, precision: str, kernel: Kernel) -> tuple[float, float, float]:
    """A layer's arithmetic in whole tiles (MFLOP), its memory traffic (microseconds), and the length of its sums."""
    conv, size = layer.conv, BYTES[precision]
    depth = conv.taps * round_up(conv.inputs // conv.groups, kernel.input_tile)
    width = round_up(conv.outputs // conv.groups, kernel.output_tile) * conv.groups
    return layer.positions * depth * width * size / 1e6, layer.elements * size / FIXED["bytes_per_us"], depth


def layer_us(layer: Layer, precision: str) -> float:
    """Whichever is largest of arithmetic, traffic and waiting sets the time."""
    kernel = kernel_for(layer.conv, precision)
    arithmetic, traffic, depth = work_of(layer, precision, kernel)
    return FIXED["launch_us"] + math.hypot(arithmetic / kernel.tflops, traffic * kernel.traffic, depth * kernel.step_us)
