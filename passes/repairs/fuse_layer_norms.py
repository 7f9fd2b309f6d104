"""Fuses a spelled-out layer norm, whose squares can overflow in FP16, into LayerNormalization, which sums in FP32."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType

from rewriter.pass_api import Candidate, Context, Example, Graph, Pass, Refusal, Traits
from rewriter.pass_api.internal import takes

from ..common.norms import find_norms
from ..common.releases import can_write

_TRANSPOSED, _LONG = "transposed", "long"


class FuseLayerNorms(Pass):
    """A layer norm that is exported as arithmetic squares its input, and in FP16 the squares overflow from an input of
    256 on. LayerNormalization sums in FP32. It needs TensorRT 8.6 or TensorRT for RTX, and opset 17, to
    which an older model is raised if `--tensorrt-version` names such a release.

    The pass works out what the nodes compute, so their order and spelling do not matter. A norm over other axes than
    the last, as in ConvNeXt's stem, needs two Transposes. That one, and a norm over more than 65,536 elements, may
    be slower, and are fused only with `--force` or `--tune`. A norm over a dynamic axis or over more than 262,144
    elements is left, and so are an RMS norm and an epsilon that is added after the root.

    Refusals:
        shared-statistics: Other nodes read the variance or the deviation, so the squares would stay.
    """

    summary = "Fuse a spelled-out layer norm, whose squares can overflow in FP16, into LayerNormalization"
    traits = Traits(prevents_overflow=True, proven_on=(), doubt="TensorRT fuses the spelled-out nodes too")
    traits_by_kind = MappingProxyType(
        {
            _TRANSPOSED: Traits(proven_on=(), doubt="it needs two Transposes"),
            _LONG: Traits(proven_on=(), doubt="over so many elements, the operator was seen to be slower"),
        }
    )
    example = Example(
        "float[1,16,64] x",
        before="""a = ReduceMean<axes=[-1]>(x); b = Sub(x, a); c = Pow(b, 2.0); d = ReduceMean<axes=[-1]>(c)
                  e = Add(d, 1e-05); f = Sqrt(e); y = Div(b, f)""",
        after="y = LayerNormalization(x, float[64]{1.0}, float[64]{0.0})",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        target, is_written = context.target, can_write(graph, context.target, "LayerNormalization")
        is_wanted = bool(target.tensorrt_version) and target.precision != "tf32" and takes("LayerNormalization", target)
        for norm in find_norms(graph, is_centered=True) if is_written or is_wanted else ():
            summary = norm.describe_fusion()
            if refusal := norm.sharing() or norm.misfit():
                yield refusal
            elif not is_written:
                if norm.is_trailing and not norm.is_long:
                    yield Refusal(norm.nodes[0], "opset-too-old", f"opset {graph.opset} has no LayerNormalization")
            elif norm.is_trailing:
                yield Candidate(norm.nodes, norm.fuse, summary, kind=_LONG if norm.is_long else "")
            else:
                yield Candidate(norm.nodes, norm.fuse, f"{summary}, between two Transposes", kind=_TRANSPOSED)
