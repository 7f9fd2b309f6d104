"""What a pass may know of the hardware."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rewriter.config.choices import is_strongly_typed
from rewriter.graph.geometry import Convolution
from rewriter.graph.tensors import Shape

# The channel multiples worth trying; Tensor Cores need the first (TensorRT's developer guide).
_MULTIPLES = {"fp16": (8, 16, 32, 64), "tf32": (8, 16, 32, 64), "int8": (32, 64)}


@dataclass(frozen=True)
class Target:
    """Where, and in which precision, the engine will run.

    `dla_limits` has a DLA's limits under the names that `--dla-limit` takes, and is empty for any other target.
    `tensorrt_version` is the release that builds the engine, such as (10, 3), if it is known.
    """

    name: str
    precision: str
    dla_limits: Mapping[str, int] = field(default_factory=dict, compare=False)
    tensorrt_version: tuple[int, int] | None = None
    _fits: Callable[[Convolution, Shape | None], bool] | None = field(default=None, compare=False, repr=False)

    @property
    def multiples(self) -> tuple[int, ...]:
        return _MULTIPLES[self.precision]

    def buffer_fits(self, conv: Convolution, shape: Shape | None) -> bool:
        """Whether a convolution on an input of this shape fits the target's convolution buffer, if it has one."""
        return self._fits is None or self._fits(conv, shape)


def has_strong_types(target: Target) -> bool:
    """Whether the builder takes each layer's precision from the file. A release that was not chosen does not."""
    major, _ = target.tensorrt_version or (0, 0)
    return is_strongly_typed(target.name, major)


def has_fp16_flag(target: Target) -> bool:
    """Whether the builder may run in FP16 what the file has in FP32."""
    return target.precision != "tf32" and not has_strong_types(target)
