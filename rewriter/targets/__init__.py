"""Hardware facts and cost models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rewriter.errors import unknown

if TYPE_CHECKING:
    from rewriter.targets.base import Target

TARGETS = ("tensorrt", "tensorrt-rtx", "orin-dla", "xavier-dla")
PRECISIONS = ("fp16", "tf32", "int8")


def get_target(
    name: str, precision: str, tensorrt_version: str | None = None, dla_limits: Mapping[str, int] | None = None
) -> Target:
    if name not in TARGETS:
        raise unknown("target", str(name), TARGETS)
    if precision not in PRECISIONS:
        raise unknown("precision", str(precision), PRECISIONS)
    if name.endswith("-dla"):
        from rewriter.targets.dla import dla_target

        return dla_target(name, precision, tensorrt_version, dla_limits or {})
    from rewriter.targets.gpu import GpuTarget

    return GpuTarget(name, precision)
