"""ONNX Runtime's layers with an activation, a bias or a skip fused in, and its twins of standard operators."""

from __future__ import annotations

from collections.abc import Sequence

from ...common import spellings
from ..base import CONV_ATTRIBUTES, Place, Results, Writer
from ..newer_operators import rms_norm
from ..terms import INT32, Term, counting

_PARAMETERS = {"Selu": ("alpha", "gamma")}  # of an activation; those of any other are alpha and beta
_EPSILON = 1e-12


def _activated(at: Place, data: Term, parameters: Sequence[float | None]) -> Term:
    op = at.attribute("activation")
    if op == "Clip":
        return Term(at.edit, at.edit.clip(data.name, *at.attribute("activation_params")))
    names = _PARAMETERS.get(op, ("alpha", "beta"))
    return data.op(op, **dict(zip(names, parameters, strict=False))) if op else data


def _conv(at: Place) -> Results:
    result = at[0].op("Conv", *filter(None, (at[1], at.optional(2))), **at.attributes(*CONV_ATTRIBUTES))
    parameters = () if at.attribute("activation") == "HardSwish" else at.attribute("activation_params", ())
    return _activated(at, result + at[3] if at.optional(3) else result, parameters)


def _gemm(at: Place) -> Results:
    result = at[0].op("Gemm", *filter(None, at.inputs()[1:]), **at.attributes("alpha", "beta", "transA", "transB"))
    second = at.attribute("activation_beta", at.attribute("activation_gamma"))
    return _activated(at, result, (at.attribute("activation_alpha"), second))


def _matmul(at: Place) -> Results:
    factors = []
    for factor, side in ((at[0], "A"), (at[1], "B")):
        if at.attribute(f"transBatch{side}"):
            factor = factor.move(0, -2)
        factors.append(factor.move(-1, -2) if at.attribute(f"trans{side}") and factor.rank > 1 else factor)
    return (factors[0] @ factors[1]) * float(at.attribute("alpha", 1.0))


def _gelu(at: Place) -> Results:
    data = at[0] + at[1] if at.optional(1) else at[0]
    return Term(at.edit, spellings.gelu(at.edit, data.name, "tanh" if at.node.op.endswith("FastGelu") else "none"))


def _layer_norm(at: Place, data: Term, gain: Term, bias: Term | None) -> Term:
    return data.op("LayerNormalization", *filter(None, (gain, bias)), epsilon=at.attribute("epsilon", _EPSILON))


def _skip_layer_norm(at: Place) -> Results:
    data = at[0] + at[1] + at[4] if at.optional(4) else at[0] + at[1]
    return [_layer_norm(at, data, at[2], at.optional(3)), None, None, data]


def _skip_rms_norm(at: Place) -> Results:
    data = at[0] + at[1] + at[3] if at.optional(3) else at[0] + at[1]
    return [rms_norm(at, data, [-1], at.attribute("epsilon", _EPSILON)) * at[2], None, None, data]


def _embedding(at: Place) -> Results:
    positions = at.optional(8) or counting(at.edit, at[0].sizes[1])
    data = at[2].take(at[0]) + at[3].take(positions)
    if at.optional(1):
        data = data + at[4].take(at[1])
    counted = at[7].equals(1).cast(INT32) if at.optional(7) else at[0] * 0
    return [_layer_norm(at, data, at[5], at[6]), counted.reduce("Sum", 1), data]


def _distances(at: Place) -> Results:
    gaps = at[0].unsqueeze(1) - at[1]
    squares = (gaps * gaps).reduce("Sum", 2)
    return squares.op("Sqrt") if at.attribute("metric") == "euclidean" else squares


def _twin(*attributes: str) -> Writer:
    """The standard operator of the same name."""
    return lambda at: at[0].op(
        at.node.op.partition("::")[2], *filter(None, at.inputs()[1:]), **at.attributes(*attributes)
    )


def _grid_sample(at: Place) -> Results:
    mode = at.attribute("mode", "bilinear").removeprefix("bi" if at.edit.opset >= 20 else "")
    return at[0].op("GridSample", at[1], mode=mode, **at.attributes("align_corners", "padding_mode"))


WRITERS: dict[str, Writer] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu"), _gelu),
    **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _matmul),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _twin("axis")),
    "CDist": _distances,
    "EmbedLayerNormalization": _embedding,
    "ExpandDims": lambda at: at[0].unsqueeze(int(at.value(1, "axis").item())),
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "GatherND": _twin(),
    "GridSample": _grid_sample,
    "QuickGelu": lambda at: at[0] * (at[0] * at.attribute("alpha", 1.702)).op("Sigmoid"),
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "Trilu": _twin("upper"),
}
