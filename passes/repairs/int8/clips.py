"""Rewrites a Clip that TensorRT would run on the integers of the quantizer behind it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from types import MappingProxyType

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, Traits, arguments
from rewriter.pass_api.internal import int8, refused_forms

from ...common.releases import REQUIRED
from .grids import quantizers_ahead, up_to_the_quantizers

_LEAST, _MOST = -128, 127  # steps


class RelaxClips(Pass):
    """Ahead of a Q node, TensorRT runs a Clip that no INT8 convolution takes in on the integers, as its own kernel.
    Release 8.6.0 then computes something else. The Q node saturates by itself, so a ReLU6 mostly needs only its Relu,
    which the layer takes in. A limit that the Q node does not cover becomes a Min or a Max.
    """

    summary = "Write a Clip of floats ahead of a Q node as a Relu, or with Min and Max"
    targets = ("tensorrt",)
    traits = Traits(composes=True)
    traits_by_kind = MappingProxyType({"wrong": REQUIRED})
    example = Example(
        "float[1,32,8,8] x",
        before="""a = Conv(x, float[32,32,1,1]); b = Clip(a, 0.0, 6.0)
                  c = QuantizeLinear(b, 0.04, int8{0}); y = DequantizeLinear(c, 0.04, int8{0})""",
        after="""a = Conv(x, float[32,32,1,1]); b = Relu(a)
                 c = QuantizeLinear(b, 0.04, int8{0}); y = DequantizeLinear(c, 0.04, int8{0})""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        clips = [node for node in graph.nodes if int8.clips_integers(graph, node)]
        ahead = quantizers_ahead(graph) if clips else {}
        for node in clips:
            low, high = (arguments.listed(graph, node, name) for name in ("min", "max"))
            if low is None or high is None:
                continue
            later = ahead.get(node.outputs[0])
            scale = int8.scale_of(graph, later, "QuantizeLinear")
            limits = _uncovered(min(low, default=-math.inf), max(high, default=math.inf), scale)
            kind = "wrong" if "Clip/integers" in refused_forms(graph, node, context.target) else ""
            summary = "clip ahead of the quantizer, and not on its integers"
            relied_on = up_to_the_quantizers(graph, node.outputs[0]) if later else []
            yield Candidate([node, *relied_on], partial(_build, node, *limits), summary, kind=kind)


def _uncovered(low: float, high: float, scale: float | None) -> tuple[float, float]:
    """The limits, without one beyond which a Q node of this scale saturates anyway."""
    if scale is None or low > high:
        return low, high
    return -math.inf if low / scale < _LEAST + 0.25 else low, math.inf if high / scale > _MOST - 0.25 else high


def _build(node: Node, low: float, high: float, edit: Edit) -> None:
    data = node.inputs[0]
    if low == 0:
        data = edit.op("Relu", data)
    elif low > -math.inf:
        data = edit.op("Max", data, edit.literal(low, data))
    if high < math.inf:
        data = edit.op("Min", data, edit.literal(high, data))
    edit.replace(node.outputs[0], data)
