"""Predicts what Jetson's Deep Learning Accelerator accepts. Nothing here was checked on the hardware."""

from rewriter.targets.dla.target import DlaTarget, dla_target

__all__ = ["DlaTarget", "dla_target"]
