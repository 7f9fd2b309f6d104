"""One spelling for GELU, and one for its approximation by tanh."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Match, OneOf, Op, Product, Refusal

from ...common import spellings
from ...common.releases import can_write
from ...common.spellings import GELU_CUBIC, GELU_SLOPE
from .activations import Activation

_CUBIC = OneOf(
    Product(Op("Add", "x", Product("x", "x", "x", times=GELU_CUBIC)), times=GELU_SLOPE),
    Product("x", Op("Add", Product("x", "x", times=GELU_CUBIC), 1), times=GELU_SLOPE),
    Product("x", Op("Add", Product("x", "x", times=GELU_CUBIC * GELU_SLOPE), GELU_SLOPE)),
    Op("Add", Product("x", times=GELU_SLOPE), Product("x", "x", "x", times=GELU_CUBIC * GELU_SLOPE)),
)
_CURVE = OneOf(Op("Erf", Product("x", times=math.sqrt(0.5))), Op("Tanh", _CUBIC, name="tanh"))
_ERFC = Op("Sub", 1, Op("Erf", Product("x", times=-math.sqrt(0.5))))


class _Fuse(Activation):
    summary = "Fuse a GELU into the Gelu operator"
    pattern = OneOf(
        Product("x", OneOf(Op("Add", _CURVE, 1), _ERFC), times=0.5),
        Product("x", Op("Add", Product(_CURVE, times=0.5), 0.5)),
    )

    def rewrite(self, edit: Edit, match: Match) -> str:
        return edit.op("Gelu", match["x"], approximate=_approximation(match))


def _approximation(match: Match) -> str:
    return "tanh" if "tanh" in match else "none"


class UnifyGelu(_Fuse):
    """A spelled-out GELU becomes the operator Gelu, from opset 20 and TensorRT 10.0 on.

    Otherwise it is spelled as PyTorch's TorchScript exporter and Paddle do, and its approximation by tanh as the
    transformers library does. The two are different functions, and stay apart. At `--precision int8` the
    spelled-out nodes stay as they are, so that their tensors keep their scales.
    """

    summary = "Give GELU one spelling"
    example = Example(
        "float[n,64] x",
        "d = Mul(x, 0.70710678); e = Erf(d); s = Add(e, 1.0); h = Mul(0.5, s); y = Mul(x, h)",
        "y = Gelu(x)",
        opset=20,
        tensorrt_version="10.0",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if can_write(graph, context.target, "Gelu"):
            return _Fuse().propose(graph, context)
        return iter(()) if context.target.precision == "int8" else super().propose(graph, context)

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        is_spelled = spellings.is_spelled(graph, match.nodes[0], spellings.GELUS[_approximation(match)])
        return not is_spelled and super().applies(graph, match, context)

    def rewrite(self, edit: Edit, match: Match) -> str:
        return spellings.gelu(edit, match["x"], _approximation(match))
