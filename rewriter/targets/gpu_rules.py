"""What the GPU cost model knows, as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

LAUNCH_US = 2.5
BYTES_PER_US = 2.2e6
COPY_BYTES_PER_US = 1.2e6
MARGIN = 0.1


@dataclass(frozen=True)
class Kernel:
    """A class of convolution kernel. The first whose bounds on a layer's features all hold is taken to run it."""

    name: str
    sweep: str
    bounds: Mapping[str, tuple[float, float]]
    tflops: float
    input_tile: int = 1
    output_tile: int = 1
    step_us: float = 0.002


ANY = float("inf")
KERNELS = (
    Kernel("depthwise", "groups", {"depthwise": (1, 1)}, 8),
    Kernel("thin transposed", "transposed", {"transposed": (1, 1), "alignment": (0, 4)}, 2, 1, 8),
    Kernel("transposed", "transposed", {"transposed": (1, 1)}, 200, 32, 64),
    Kernel("long", "kernels", {"taps": (64, ANY)}, 20, 1, 32, 0.02),
    Kernel("tensor core", "channels", {"alignment": (8, ANY)}, 400, 32, 32),
    Kernel("unaligned", "channels", {}, 60, 8, 32, 0.01),
)


@dataclass(frozen=True)
class Engine:
    wrapper_us: float
    unproven: Mapping[tuple[str, str], str] = field(default_factory=dict)


ENGINES = {
    "tensorrt-rtx": Engine(0),
    "tensorrt": Engine(5, {("fold-stride", "stem"): "x", ("merge-groups", ""): "x", ("deconv-to-conv", "wide"): "x"}),
}
