"""What operators leave in the extra channels: a value, None for any finite ones, or NaN if they may not be finite."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rewriter.pass_api import operators

FP16_MAX = 65504.0


def is_finite(filler: float | None) -> bool:
    return filler is None or abs(filler) <= FP16_MAX


def filler_after(op: str, operands: Sequence[float | None]) -> float | None:
    """Of an elementwise operator."""
    operator = operators.describe(op)
    if operator.function and None not in operands:
        with np.errstate(all="ignore"):  # in FP16, since the engine may run in it
            return float(operator.function(*map(np.float16, operands)))
    if (operator.keeps_zero and operands[0] == 0) or (op == "Mul" and 0 in operands):
        return 0.0
    last = operands[-1]
    shrinks = op == "Div" and last is not None and abs(last) >= 1
    is_low_power = op == "Pow" and last in (1, 2, 3)
    return None if operator.keeps_finite or shrinks or is_low_power else math.nan
