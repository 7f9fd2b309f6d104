"""How long the convolution kernels of TensorRT for RTX take. docs/cost-model.md has the method.

benchmarks/layers.py repeats the sweep that each class names, and benchmarks/fit_rtx.py fits the rates to its result.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rewriter.graph.geometry import Convolution
from rewriter.pass_api.layers import round_up
from rewriter.targets.gpu.costs import BYTES, Layer

LAUNCH_US = 2.5
BYTES_PER_US = 2.6e6  # what a layer's reads and writes achieve


@dataclass(frozen=True)
class Kernel:
    """A class of convolution kernel. The first whose bounds on a layer's features all hold is taken to run it."""

    name: str
    sweep: str
    bounds: Mapping[str, tuple[float, float]]
    input_tile: int  # a group's channels are computed in whole tiles
    output_tile: int
    tflops: float
    traffic: float  # how many times over it moves its input and output
    step_us: float  # for each product in one output's sum: what a small layer waits for


_ANY = float("inf")
_YES, _GROUPED = (1, 1), (2, _ANY)
KERNELS = (
    Kernel("depthwise", "groups", {"depthwise": _YES}, 1, 1, 6.15, 1.1, 0.14),
    Kernel("thin transposed", "transposed", {"transposed": _YES, "outputs": (1, 15)}, 32, 16, 26.7, 1, 0.0014),
    Kernel("3D transposed", "transposed", {"transposed": _YES, "rank": (3, 3)}, 32, 32, 2.55, 1, 0.002),
    Kernel("ragged transposed", "transposed", {"transposed": _YES, "alignment": (0, 4)}, 32, 64, 154, 1.7, 0.002),
    Kernel("transposed", "transposed", {"transposed": _YES}, 32, 64, 159, 2.8, 0.0045),
    Kernel("narrow groups", "groups", {"groups": _GROUPED, "inputs": (1, 15)}, 1, 1, 4.71, 0.8, 0.052),
    Kernel("few channels", "strides", {"inputs": (1, 4)}, 4, 8, 18.8, 0.12, 0.062),
    Kernel("very long", "kernels", {"longest": (65, _ANY), "inputs": (9, _ANY)}, 8, 8, 12.3, 1, 0.074),
    Kernel("far apart", "dilations", {"span": (33, _ANY), "inputs": (33, _ANY)}, 32, 64, 182, 1.1, 0.015),
    Kernel("long and thin", "kernels", {"longest": (16, _ANY), "inputs": (5, 8)}, 8, 64, 52, 1, 0.073),
    Kernel("thin", "channels", {"inputs": (5, 8)}, 8, 8, 34.7, 0.72, 0.019),
    Kernel("odd", "channels", {"input_alignment": (0, 1)}, 32, 64, 94.1, 9.2, 0.031),
    Kernel("thin, by 4", "channels", {"input_alignment": (4, 4), "inputs": (9, 28)}, 4, 32, 96.9, 0.55, 0.011),
    Kernel("unaligned", "channels", {"input_alignment": (0, 4)}, 16, 32, 91.2, 2.2, 0.029),
    Kernel("unaligned output", "channels", {"output_alignment": (0, 4), "outputs": (29, _ANY)}, 32, 64, 283, 2.3, 0.01),
    Kernel("wide groups", "groups", {"groups": _GROUPED}, 32, 64, 245, 1.9, 0.011),
    Kernel("16 channels, 1x1", "channels", {"inputs": (9, 16), "longest": (1, 1)}, 16, 64, 516, 0.46, 0.033),
    Kernel("16 channels", "strides", {"inputs": (9, 16)}, 16, 32, 130, 1.3, 0.024),
    Kernel("aligned to 8", "channels", {"input_alignment": (8, 8)}, 32, 64, 240, 1.5, 0.0063),
    Kernel("aligned to 16", "channels", {"input_alignment": (16, 16)}, 16, 64, 226, 1.2, 0.0046),
    Kernel("32 to few", "widths", {"inputs": (32, 32), "outputs": (1, 32)}, 32, 32, 138, 0.38, 0.0064),
    Kernel("aligned to 32", "channels", {"input_alignment": (32, 32)}, 32, 64, 421, 1, 0.0048),
    Kernel("aligned to 64", "channels", {}, 64, 128, 753, 0.68, 0.0022),
)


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
    return layer.positions * depth * width * size / 1e6, layer.elements * size / BYTES_PER_US, depth


def layer_us(layer: Layer, precision: str) -> float:
    """Whichever is largest of arithmetic, traffic and waiting sets the time."""
    kernel = kernel_for(layer.conv, precision)
    arithmetic, traffic, depth = work_of(layer, precision, kernel)
    return LAUNCH_US + math.hypot(arithmetic / kernel.tflops, traffic * kernel.traffic, depth * kernel.step_us)
