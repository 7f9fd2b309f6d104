"""Spells out the pairs inside a gated activation that TensorRT 8 cannot join with the sum behind it."""

from __future__ import annotations

from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, arguments
from rewriter.pass_api.internal import NodePass, Offers, int8, refused_forms

from ...common.builds import copy_on
from ...common.releases import REQUIRED
from ...common.rounding import as_arithmetic
from .grids import pair_behind

_ZERO = "int8{0}"


class SpellOutGatePairs(NodePass):
    """ONNX Runtime's quantizer puts a pair behind each node of a SiLU. Where an Add reads the result, as in a YOLO's
    bottleneck, TensorRT 8.6.0 joins all of them into one kernel, and then finds no implementation of it. The two pairs
    inside the SiLU become Div, Round, Clip and Mul, which the layer ahead takes in. All layers stay in INT8.
    `--fit-int8` removes those pairs instead, which is faster.
    """

    summary = "Spell out the Q/DQ pairs inside a SiLU ahead of an Add, which TensorRT 8 cannot build"
    targets = ("tensorrt",)
    traits = REQUIRED
    ops = ("Mul",)
    example = Example(
        "float[1,32,8,8] x",
        before=f"""a = QuantizeLinear(x, 0.1, {_ZERO}); b = DequantizeLinear(a, 0.1, {_ZERO}); c = Sigmoid(b)
                   d = QuantizeLinear(c, 0.01, {_ZERO}); e = DequantizeLinear(d, 0.01, {_ZERO}); f = Mul(b, e)
                   g = QuantizeLinear(f, 0.1, {_ZERO}); h = DequantizeLinear(g, 0.1, {_ZERO}); y = Add(h, x)""",
        after="... Round ...",
        tensorrt_version="8.6",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if "quantizer/gate" in refused_forms(graph, node, context.target) and (
            gate := int8.quantized_gate(graph, node)
        ):
            pairs = pair_behind(graph, gate.inputs[0]), pair_behind(graph, _other(node, gate.inputs[0]))
            if pairs[0] and pairs[1]:
                build = partial(_build, node, gate, pairs[0], pairs[1])
                yield Candidate(
                    [node, gate, *pairs[0], *pairs[1]], build, "round inside the activation in floating point"
                )


def _other(product: Node, name: str) -> str:
    return product.inputs[1 - product.inputs.index(name)]


def _rounded(edit: Edit, data: str, pair: tuple[Node, Node]) -> str:
    before, after = (arguments.quantizer(edit, node) for node in pair)
    assert before and after
    return as_arithmetic(edit, data, before, after)


def _build(product: Node, gate: Node, first: tuple[Node, Node], second: tuple[Node, Node], edit: Edit) -> None:
    data = _rounded(edit, first[0].inputs[0], first)
    opening = _rounded(edit, copy_on(edit, gate, data), second)
    edit.replace(product.outputs[0], edit.clone(product, [data, opening])[0])
