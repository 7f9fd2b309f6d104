"""Writes elementwise operators that TensorRT lacks, or lacks for a type, with those that it has."""

from __future__ import annotations

from types import MappingProxyType

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Example, Refused
from rewriter.pass_api.internal import numpy_type

from ..base import Place, Repair, Results, unsupported
from ..terms import FLOAT, INT32, INT64, Term, require_bearable

_SMALL = 0.5  # below it, the plain formulas of Expm1 and Log1p cancel


def _modulo(at: Place) -> Results:
    """What a division toward zero leaves has the dividend's sign. Without `fmod`, it must have the divisor's."""
    dividend, divisor = at[0], at[1]
    if not dividend.is_float:
        rest = dividend - dividend / divisor * divisor
        shifted = rest + divisor
        return rest if at.attribute("fmod") else shifted - shifted / divisor * divisor
    if at.attribute("fmod"):
        ratio = dividend / divisor
        return dividend - ratio.op("Ceil").where(ratio < 0, ratio.op("Floor")) * divisor
    rest = dividend.op("Mod", divisor, fmod=1)
    return (rest + divisor).where(rest.op("Sign") * divisor < 0, rest)


def _is_infinite(at: Place) -> Results:
    above, below = at[0].equals(np.inf), at[0].equals(-np.inf)
    if at.attribute("detect_positive", 1) and at.attribute("detect_negative", 1):
        return above | below
    return (
        above if at.attribute("detect_positive", 1) else below if at.attribute("detect_negative", 1) else above & below
    )


def _expm1(at: Place) -> Results:
    data = at[0].cast(FLOAT)
    near = (data * 0.5).op("Exp") * (data * 0.5).op("Sinh") * 2
    return near.where(data.op("Abs") < _SMALL, data.op("Exp") - 1).cast(at[0].dtype)


def _log1p(at: Place) -> Results:
    data = at[0].cast(FLOAT)
    near = (data / (data + 2)).op("Atanh") * 2
    return near.where(data.op("Abs") < _SMALL, (data + 1).op("Log")).cast(at[0].dtype)


def _integer_power(base: Term, exponent: Term) -> Term:
    """By squaring."""
    known = exponent.value
    if known is not None and known.size == 1 and known.ndim <= base.rank and known.item() % 1 == 0 < known.item():
        result = base
        for digit in f"{int(known.item()):b}"[1:]:
            result = result * result * (base if digit == "1" else 1)
        return result
    if exponent.is_float:
        return base.cast(FLOAT).op("Pow", exponent.cast(FLOAT)).cast(base.dtype)
    result, left = base.like(1), exponent.cast(base.dtype)
    for _ in range(6):  # a larger exponent overflows
        result = (result * base).where(left > left / 2 * 2, result)
        base, left = base * base, left / 2
    return result


def _of_integers(at: Place) -> Results:
    data = at[0]
    if at.node.op == "Pow":
        return data.op("Pow", at[1].cast(data.dtype)) if data.is_float else _integer_power(data, at[1])
    return (data > 0).cast(data.dtype) - (data < 0).cast(data.dtype)


def _widened(term: Term) -> tuple[Term, int]:
    """In a type that TensorRT has, and the number of its bits apart from a sign."""
    if term.dtype == TensorProto.UINT64:
        raise unsupported("UINT64")
    bits = int(np.iinfo(numpy_type(term.dtype)).max).bit_length()
    return term.cast(INT32 if bits < 32 else INT64), bits


def _bits_of(term: Term, powers: Term) -> Term:
    """Along a new last axis, as in two's complement."""
    term = term.unsqueeze(-1)
    shifted = (-1 - term).where(term < 0, term) / powers
    bits = shifted - shifted / 2 * 2
    return (1 - bits).where(term < 0, bits)


def _conjunction(first: Term, second: Term, count: int) -> Term:
    for data, mask in ((first, second.value), (second, first.value)):
        if mask is not None and mask.size == 1 and mask.ndim <= data.rank and 0 <= (low := int(mask.item())) < 2**30:
            if low & (low + 1) == 0:
                return data.op("Mod", low + 1)
            count = low.bit_length()
    powers = first.like(2 ** np.arange(count))
    bits = _bits_of(first, powers) * _bits_of(second, powers)
    require_bearable("its bits", *bits.sizes)
    negative = -1 - ((1 - bits) * powers).reduce("Sum", -1)
    return negative.where((first < 0) & (second < 0), (bits * powers).reduce("Sum", -1))


def _bitwise(at: Place) -> Results:
    first, count = _widened(at[0])
    if at.node.op == "BitwiseNot":
        is_signed = numpy_type(at[0].dtype).kind == "i"
        return ((-1 if is_signed else 2**count - 1) - first).cast(at[0].dtype)
    second, _ = _widened(at[1])
    result = both = _conjunction(first, second, count)
    if at.node.op != "BitwiseAnd":
        result = first - both + (second if at.node.op == "BitwiseOr" else second - both)
    return result.cast(at[0].dtype)


def _shift(at: Place) -> Results:
    """The amount goes in two steps, as the power for the sign's bit does not fit the type."""
    (data, count), (amount, _) = _widened(at[0]), _widened(at[1])
    width, powers = 8 * numpy_type(at[0].dtype).itemsize, data.like(2 ** np.arange(count))
    amount = amount.unless(amount < 0, width).op("Min", width)
    factors = [powers.take(step) for step in (amount / 2, amount - amount / 2)]
    if at.attribute("direction") == "LEFT":
        return (data * factors[0] * factors[1]).cast(at[0].dtype)
    shifted = (-1 - data).where(data < 0, data) / factors[0] / factors[1]
    return (-1 - shifted).where(data < 0, shifted).cast(at[0].dtype)


def _bit_cast(at: Place) -> Results:
    """Between integers of one size, a Cast keeps the bits."""
    if any(numpy_type(dtype).kind not in "biu" for dtype in (at[0].dtype, at.attribute("to"))):
        raise Refused("unsupported-operator", "arithmetic cannot give the bits of every float")
    return at[0].cast(at.attribute("to"))


class RepairArithmetic(Repair):
    """TensorRT has no bitwise operators, no Expm1 and no Log1p, and old releases have no Mod, IsInf or Reciprocal. They
    are written with divisions, comparisons and sums, as are Relu, Pow and Sign of integers.
    """

    summary = "Spell out bitwise operators, Mod, and others that the target lacks for a type"
    how = "in plain arithmetic"
    ops = frozenset({"Pow", "Relu", "Sign"})
    writers = MappingProxyType(
        {
            **dict.fromkeys(("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), _bitwise),
            "BitCast": _bit_cast,
            "BitShift": _shift,
            "Expm1": _expm1,
            "integers/arithmetic": _of_integers,
            "integers/operator": lambda at: at[0].op("Max", 0),
            "IsInf": _is_infinite,
            "Log1p": _log1p,
            "Mod": _modulo,
            "Mod/floats": _modulo,
            "Reciprocal": lambda at: 1 / at[0],
        }
    )
    example = Example(
        "int32[2,8] x",
        before="y = BitwiseAnd(x, int32{15})",
        after="y = Mod(x, int32{16})",
        opset=18,
    )
