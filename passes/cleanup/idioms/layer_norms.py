"""One spelling for a layer norm, and one for an RMS norm."""

from __future__ import annotations

from collections.abc import Iterator

from rewriter.pass_api import GPUS, Candidate, Context, Example, Graph, Match, Node, Pass, Refusal, Traits
from rewriter.pass_api.internal import Pattern, matches_at

from ...common import spellings
from ...common.norms import find_norms
from ...common.releases import can_write


class _UnifyNorms(Pass):
    """A norm over other axes than the last, or a very long one, is left: TensorRT's speed depends on its spelling.

    So is one that takes the root of a sum, as an L2 norm does: divided by the length, its epsilon may vanish in FP16.
    """

    targets = GPUS
    traits = Traits(tidies=True)
    op: str
    spelling: Pattern

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        is_centered, has_operator = self.op == "LayerNormalization", can_write(graph, context.target, self.op)
        spelled: set[Node] = set()
        settled: set[Node] = set()  # tracing a norm costs far more than matching it
        for match in self._spelled(graph):
            spelled.update(match.nodes)
            is_static = all(isinstance(size, int) for size in (graph.info(match["x"]).shape or ())[-1:])
            if not (has_operator and is_static):
                settled.update(match.nodes)
        for norm in find_norms(graph, is_centered, settled):
            if not norm.is_trailing or norm.is_long or norm.trace.is_rescaled or norm.sharing():
                continue
            if has_operator and not norm.misfit():
                # The repair of the overflow goes first, so that `check` asks for it.
                yield Candidate(norm.nodes, norm.fuse, norm.describe_fusion(), late=is_centered)
            elif len(norm.results) == 1 and spelled.isdisjoint(norm.nodes):
                yield Candidate(norm.nodes, norm.respell, f"spell a norm of {len(norm.nodes)} nodes as PyTorch does")

    def _spelled(self, graph: Graph) -> Iterator[Match]:
        """The norms that have the one spelled-out form."""
        roots = {node.outputs[0] for node in graph.nodes if node.op in ("Sqrt", "Reciprocal")}
        for node in graph.nodes if roots else ():
            if not roots.isdisjoint(node.inputs):
                yield from matches_at(graph, self.spelling, node.outputs[0])


class UnifyLayerNorms(_UnifyNorms):
    """A spelled-out layer norm over the last axes becomes LayerNormalization, from opset 17 and TensorRT 8.6 on.

    Otherwise it is spelled as PyTorch does, with its statistics in FP32 if they were before.
    """

    summary = "Give layer norms one spelling"
    example = Example(
        "float[n,64] x",
        """m = ReduceMean<axes=[1]>(x); p = Mul(x, x); q = ReduceMean<axes=[1]>(p); k = Mul(m, m); v = Sub(q, k)
        e = Add(v, 0.001); s = Sqrt(e); d = Sub(x, m); y = Div(d, s)""",
        """a = ReduceMean<axes=[1]>(x); b = Sub(x, a); c = Pow(b, 2.0); d = ReduceMean<axes=[1]>(c)
        e = Add(d, 0.001); f = Sqrt(e); y = Div(b, f)""",
        opset=13,
    )
    op, spelling = "LayerNormalization", spellings.LAYER_NORM


class UnifyRmsNorms(_UnifyNorms):
    """A spelled-out RMS norm over the last axes becomes RMSNormalization, from opset 23 and TensorRT 10.15 on.

    Otherwise it is spelled as PyTorch does, with its statistics in FP32 if they were before.
    """

    summary = "Give RMS norms one spelling"
    example = Example(
        "float[n,64] x",
        "p = Mul(x, x); q = ReduceMean(p, [1]); e = Add(q, 0.001); s = Sqrt(e); d = Div(x, s); y = Mul(d, float[64])",
        "y = RMSNormalization<epsilon=0.001>(x, float[64])",
        opset=23,
        tensorrt_version="10.15",
    )
    op, spelling = "RMSNormalization", spellings.RMS_NORM
