"""Stores the arguments that the parser must find in the file, and the results that follow from constants."""

from __future__ import annotations

from types import MappingProxyType

from rewriter.pass_api import Example, Refused, operators

from .base import Place, Repair, Results
from .terms import Term

_COMPUTED = ("axes/computed", "CumSum/computed", "Slice/computed", "Squeeze/computed", "TopK/computed")
_RESULTS = ("Constant/integers", "DequantizePacked", "MelWeightMatrix")


def _stored_argument(at: Place) -> Results:
    index = 3 if at.node.op == "Slice" else 1
    inputs = at.inputs()
    inputs[index] = Term(at.edit, at.edit.store(at.value(index, "argument")))
    return at.copy(*inputs)


def _stored_result(at: Place) -> Results:
    value = at.edit.constant(at.node.outputs[0])
    if value is None:
        raise Refused("not-constant", "its inputs are computed at run time")
    return Term(at.edit, at.edit.store(value))


class StoreArguments(Repair):
    """The parser wants axes, and before 8.6 the K of a TopK, stored in the file, and computes nothing to find them. It
    also lacks a few operators that only ever work on constants, such as MelWeightMatrix. The values are computed here.
    The cleanup does the same, so this pass mostly finds work when that is skipped.
    """

    summary = "Store computed axes, and the results of operators that only work on constants"
    how = "with what it computes from constants stored"
    ops = operators.REDUCTIONS | {"Unsqueeze"}
    writers = MappingProxyType(dict.fromkeys(_COMPUTED, _stored_argument) | dict.fromkeys(_RESULTS, _stored_result))
    example = Example(
        "float[4,8] x => float[4,1] y",
        before="a = Reshape(-1, [1]); y = ReduceMean(x, a)",
        after="y = ReduceMean(x, [-1])",
        opset=18,
    )
