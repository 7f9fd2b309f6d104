"""What operators leave in the extra channels: a value, None for any finite ones, or NaN if they may not be finite."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

FP16_MAX = 65504.0
_KEEP_ZERO = {"Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "HardSwish", "Mish", "Swish", "Tanh", "Erf", "Sin"}
_KEEP_ZERO |= {"Softsign", "Abs", "Neg", "Identity", "Cast", "Atan", "Sign", "Floor", "Ceil", "Round"}
_KEEP_FINITE = _KEEP_ZERO | {"Sigmoid", "HardSigmoid", "Softplus", "Cos", "Clip", "ThresholdedRelu", "Shrink"}
_KEEP_FINITE |= {"Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean", "PRelu"}
_EXACT: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}


def is_finite(filler: float | None) -> bool:
    return filler is None or abs(filler) <= FP16_MAX


def filler_after(op: str, operands: Sequence[float | None]) -> float | None:
    """Of an elementwise operator."""
    if op in _EXACT and None not in operands:
        with np.errstate(all="ignore"):  # in FP16, since the engine may run in it
            return float(_EXACT[op](*map(np.float16, operands)))
    if (op in _KEEP_ZERO and operands[0] == 0) or (op == "Mul" and 0 in operands):
        return 0.0
    last = operands[-1]
    shrinks = op == "Div" and last is not None and abs(last) >= 1
    is_low_power = op == "Pow" and last in (1, 2, 3)
    return None if op in _KEEP_FINITE or shrinks or is_low_power else math.nan
