"""Spells out the norms and activations that are newer than the release that builds the engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import MappingProxyType

from rewriter.pass_api import Example
from rewriter.pass_api.internal import has_fp16_flag

from ..common import spellings
from ..common.norms.trace import HALVES
from ..common.releases import GROUP_NORM_OPSET
from .base import Place, Repair, Results
from .functions import defined
from .terms import FLOAT, Term

_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")
_LEAST_PEAK = 1e-4  # a number that FP16 still holds in full


def _bounded_rms_norm(data: Term, axes: Sequence[int], epsilon: float) -> Term:
    """Divided by its largest magnitude first, so that no square overflows if the builder chooses FP16."""
    root = math.sqrt(epsilon)
    peak = data.op("Abs").reduce("Max", *axes, keep=True).op("Max", max(root, _LEAST_PEAK))
    scaled, floor = data / peak, root / peak
    return scaled / ((scaled * scaled).reduce("Mean", *axes, keep=True) + floor * floor).op("Sqrt")


def rms_norm(at: Place, data: Term, axes: Sequence[int], epsilon: float) -> Term:
    """Without a gain. The statistics are taken in FP32, as the operators take them."""
    wide, axes = data.cast(FLOAT) if data.dtype in HALVES else data, [axis % data.rank for axis in axes]
    if has_fp16_flag(at.target):
        return _bounded_rms_norm(wide, axes, epsilon).cast(data.dtype)
    return Term(at.edit, spellings.rms_norm(at.edit, wide.name, axes, epsilon)).cast(data.dtype)


def _trailing_norm(at: Place) -> Results:
    data, epsilon = at[0], at.attribute("epsilon", 1e-5)
    axes = range(at.attribute("axis", -1) % data.rank, data.rank)
    if at.node.op in _RMS_NORMS:
        return rms_norm(at, data, axes, epsilon).cast(at[1].dtype) * at[1]
    wide = data.cast(FLOAT) if data.dtype in HALVES else data
    result = Term(at.edit, spellings.layer_norm(at.edit, wide.name, axes, epsilon)).cast(data.dtype) * at[1]
    return result + at[2] if at.optional(2) else result


def _group_norm(at: Place) -> Results:
    if at.edit.opset < GROUP_NORM_OPSET:
        return defined(at)
    groups, epsilon = at.attribute("num_groups"), at.attribute("epsilon", 1e-5)
    result = Term(at.edit, spellings.group_norm(at.edit, at[0].name, groups, epsilon))
    gain, bias = (at[index].reshape(-1, *[1] * (result.rank - 2)) for index in (1, 2))
    return result * gain + bias


def _gelu(at: Place) -> Results:
    return Term(at.edit, spellings.gelu(at.edit, at[0].name, at.attribute("approximate", "none")))


class SpellOutOperators(Repair):
    """TensorRT has no LayerNormalization before 8.6, and no Gelu, Mish or CastLike in 8.x. The GroupNormalization of
    opset 21 needs 10.9, and RMSNormalization 10.15. They are written with plain operators, as the cleanup spells them.
    Where the builder may choose FP16, an RMS norm first divides by its largest value, so that no square overflows.
    Without `--tensorrt-version`, nothing changes for a GPU.
    """

    summary = "Spell out norms, Gelu, Mish and CastLike for a --tensorrt-version that lacks them"
    how = "spelled out, as the target lacks it"
    writers = MappingProxyType(
        {
            **dict.fromkeys(("LayerNormalization", *_RMS_NORMS), _trailing_norm),
            **dict.fromkeys(("GroupNormalization", "GroupNormalization/channels"), _group_norm),
            "CastLike": lambda at: at[0].op("Cast", to=at[1].dtype),
            "Gelu": _gelu,
            "Mish": lambda at: at[0] * at[0].op("Softplus").op("Tanh"),
        }
    )
    example = Example(
        "float[1,64] x",
        before="y = Mish(x)",
        after="a = Softplus(x); b = Tanh(a); y = Mul(x, b)",
        opset=18,
        tensorrt_version="8.6",
    )
