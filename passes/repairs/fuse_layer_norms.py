"""Fuses a spelled-out layer norm, whose squares can overflow in FP16, into LayerNormalization, which sums in FP32."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType

from rewriter.pass_api import Candidate, Context, Graph, Pass, Refusal, Traits

from ..common.norms import find_norms
from ..common.releases import can_write

_TRANSPOSED = "transposed"


class FuseLayerNorms(Pass):
    summary = "Fuse a spelled-out layer norm, whose squares can overflow in FP16, into LayerNormalization"
    traits = Traits(prevents_overflow=True, proven_on=(), doubt="TensorRT fuses the spelled-out nodes too")
    traits_by_kind = MappingProxyType({_TRANSPOSED: Traits(proven_on=(), doubt="it needs two Transposes")})

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not can_write(graph, context.target, "LayerNormalization"):
            return
        for norm in find_norms(graph, is_centered=True):
            summary = norm.describe_fusion()
            if refusal := norm.sharing() or norm.misfit():
                yield refusal
            elif norm.is_trailing:
                yield Candidate(norm.nodes, norm.fuse, summary)
            else:
                yield Candidate(norm.nodes, norm.fuse, f"{summary}, between two Transposes", kind=_TRANSPOSED)
