"""Whether a target's builder chooses each layer's precision, or takes it from the file."""

from __future__ import annotations

from rewriter.config.choices import is_strongly_typed
from rewriter.pass_api.target import Target


def has_strong_types(target: Target) -> bool:
    """A release that was not chosen counts as one that has the precision flags."""
    major, _ = target.tensorrt_version or (0, 0)
    return is_strongly_typed(target.name, major)
