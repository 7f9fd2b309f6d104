"""The traits of the repairs, and which release needs a repair or takes an operator."""

from __future__ import annotations

from types import MappingProxyType

from rewriter.pass_api import Graph, Target, Traits, operators
from rewriter.pass_api.internal import first_release

REQUIRED = Traits(required=True)
PARSED = "parsed"  # the kind of a candidate whose original the parser takes, and rewrites in the same way
UNLESS_PARSED = MappingProxyType({PARSED: Traits(neutral=True)})
GROUP_NORM_OPSET = 21
_OLDEST_ASSUMED = (8, 6)


def is_older(target: Target, release: tuple[int, int]) -> bool:
    """Whether the engine is known to be built by a release before this one."""
    return target.tensorrt_version is not None and target.tensorrt_version < release


def is_at_least(target: Target, release: tuple[int, int]) -> bool:
    """Whether the engine is sure to be built by this release or a later one, or by TensorRT for RTX."""
    return target.name == "tensorrt-rtx" or (target.tensorrt_version or _OLDEST_ASSUMED) >= release


def can_write(graph: Graph, target: Target, op: str) -> bool:
    """Whether the opset and the release have an operator. A graph that holds it already asks for such a release."""
    release = first_release("GroupNormalization/channels" if op == "GroupNormalization" else op)
    if operators.schema(op, graph.opset) is None or is_older(target, release):
        return False
    if op == "GroupNormalization" and graph.opset < GROUP_NORM_OPSET:
        return False
    return is_at_least(target, release) or any(node.op == op for node in graph.nodes)
