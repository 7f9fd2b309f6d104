"""What the repairs share: their traits, and whether a release needs them."""

from __future__ import annotations

from types import MappingProxyType

from rewriter.pass_api import Target, Traits

REQUIRED = Traits(required=True)
PARSED = "parsed"  # the kind of a candidate whose original the parser takes, and rewrites in the same way
UNLESS_PARSED = MappingProxyType({PARSED: Traits(neutral=True)})


def is_older(target: Target, release: tuple[int, int]) -> bool:
    """Whether the engine is known to be built by a release before this one."""
    return target.tensorrt_version is not None and target.tensorrt_version < release
