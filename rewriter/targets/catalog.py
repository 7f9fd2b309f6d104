"""The judge for a target's name."""

from __future__ import annotations

from collections.abc import Mapping

from rewriter.config.choices import PRECISIONS, TARGETS, release
from rewriter.errors import unknown
from rewriter.pass_api.target import Target
from rewriter.targets.base import Judge
from rewriter.targets.gpu.judge import GpuJudge


def _release(engine: str, text: str | None) -> tuple[int, int] | None:
    """The classic release that builds for a GPU, if it is given. TensorRT for RTX counts its releases otherwise."""
    if text is None or engine != "tensorrt":
        return None
    major, minor, *_ = (*release(text), 0)
    return major, minor


def judge_for(
    name: str,
    precision: str,
    tensorrt_version: str | None = None,
    dla_limits: Mapping[str, int] | None = None,
    has_quantizers: bool = False,
) -> Judge:
    if name not in TARGETS:
        raise unknown("target", str(name), TARGETS)
    if precision not in PRECISIONS:
        raise unknown("precision", str(precision), PRECISIONS)
    if name.endswith("-dla"):
        from rewriter.targets.dla.hardware import hardware  # a run for a GPU is spared these imports
        from rewriter.targets.dla.target import DlaJudge

        return DlaJudge(name, precision, hardware(name, precision, tensorrt_version, dla_limits or {}))
    return GpuJudge(Target(name, precision, tensorrt_version=_release(name, tensorrt_version)), has_quantizers)
