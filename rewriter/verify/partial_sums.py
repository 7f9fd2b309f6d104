"""Watches the parts of a split sum. One kernel keeps them in FP32; between two layers they are FP16 tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rewriter.graph.model import Scope
from rewriter.graph.tensors import FLOATS

FP16_LIMIT = 65504.0
_CLOSE = FP16_LIMIT / 4


def summands(graph: Scope, makers: Collection[str] | None = None) -> list[str]:
    """The tensors that are added up: by all nodes, or by those that the given passes made."""
    adders = [node for node in graph.nodes if node.op in ("Add", "Sum")]
    if makers is not None:
        adders = [node for node in adders if any(maker in makers for maker in node.made_by)]
    names = dict.fromkeys(name for node in adders for name in node.inputs)
    return [name for name in names if graph.info(name).dtype in FLOATS and not graph.is_constant(name)]


def overflow_warnings(peaks: Mapping[str, float]) -> list[str]:
    name = max(peaks, key=peaks.__getitem__, default=None)
    if name is None or peaks[name] < _CLOSE:
        return []
    return [
        f"the partial sum '{name}' of a split reaches {peaks[name]:.3g} on the verification data, and FP16 ends at "
        f"{FP16_LIMIT:.0f}, so it can overflow where the whole sum would not; check on real data with --inputs, or "
        "leave the split out with --skip"
    ]
