"""Writes reductions with the operators that the target reads right."""

from __future__ import annotations

from types import MappingProxyType

from onnx import TensorProto

from rewriter.pass_api import Example, Refused, arguments, operators

from ..base import Place, Repair, Results
from ..functions import defined
from ..terms import INT32, INT64, Term, counting, joined, number, total

_POOLS = {"ReduceMax": "GlobalMaxPool", "ReduceMean": "GlobalAveragePool"}


def _product(rows: Term) -> Term:
    """Along the last axis, by halves."""
    while (length := rows.length(-1)) > 1:
        half = length // 2
        pairs = rows.slice(-1, 0, half) * rows.slice(-1, half, 2 * half)
        rows = joined([pairs, rows.slice(-1, 2 * half, length)], -1) if length % 2 else pairs
    return rows


def _of_rows(op: str, rows: Term) -> Term:
    """Reduces the last of three axes."""
    if op == "ReduceProd":
        return _product(rows)
    if rows.is_float:
        return (rows * -1).op("GlobalMaxPool") * -1 if op == "ReduceMin" else rows.op(_POOLS[op])
    if op == "ReduceMean":
        return rows.reduce("Sum", -1, keep=True) / number(rows.edit, rows.sizes[-1], rows.dtype)
    edit = rows.edit
    return Term(edit, edit.node("TopK", [rows.name, edit.ints([1])], 2, {"largest": int(op == "ReduceMax")})[0])


def _without_axes(at: Place) -> Results:
    op, data, axes = at.node.op, at[0], arguments.axes(at.edit, at.node)
    if op not in (*_POOLS, "ReduceMin", "ReduceProd"):
        return defined(at)
    if axes is None:
        raise Refused("unknown-shape", f"the rank of '{data.name}' is not known")
    if not axes:
        return data
    sizes, others = data.sizes, [axis for axis in range(data.rank) if axis not in axes]
    if not others:
        return at.copy(data, noop_with_empty_axes=None)
    if others == [0, 1] and op in _POOLS and data.is_float:
        result = data.op(_POOLS[op])
    else:
        rows = [total([sizes[axis] for axis in each]) for each in (others, (), axes)]
        result = _of_rows(op, data.transpose(*others, *sorted(axes)).reshape(*rows))
    if at.attribute("keepdims", 1):
        return result.reshape(*(1 if axis in axes else size for axis, size in enumerate(sizes)))
    return result.reshape(*(sizes[axis] for axis in others))


def _of_booleans(at: Place) -> Results:
    """A sum, which every release reads right, counts what is true or what is false."""
    is_any = at.node.op == "ReduceMax"
    axes = at.optional(1)
    inputs = [(at[0] if is_any else ~at[0]).cast(INT32).name, *([axes.name] if axes else [])]
    count = Term(at.edit, at.edit.clone(at.node, inputs, "ReduceSum")[0])
    return count > 0 if is_any else count < 1


def first_place(data: Term, axis: int, how: str, is_last: bool = False) -> Term:
    """Where the "Max" or the "Min" along an axis is, with that axis kept. It needs no TopK layer."""
    size = data.sizes[axis]
    ramp = counting(data.edit, size, INT32)
    ramp = (ramp if is_last else number(data.edit, size - 1, INT32) - ramp).along(axis, data.rank)
    found = ramp.where(data.equals(data.reduce(how, axis, keep=True)), 0).reduce("Max", axis, keep=True)
    return (found if is_last else number(data.edit, size - 1, INT32) - found).cast(INT64)


def index(at: Place) -> Term:
    axis = at.attribute("axis", 0)
    found = first_place(at[0], axis, at.node.op.removeprefix("Arg"), bool(at.attribute("select_last_index")))
    return found if at.attribute("keepdims", 1) else found.squeeze(axis)


def _ordered_integers(at: Place) -> Results:
    if at.node.op == "TopK":
        raise Refused("unsupported-operator", "floats would not hold every integer")
    return index(at)


def _hardmax(at: Place) -> Results:
    data, axis = at[0], at.attribute("axis", -1 if at.edit.opset >= 13 else 1)
    if at.edit.opset < 13:
        data, axis = data.op("Flatten", axis=axis), 1
    ramp = counting(at.edit, data.sizes[axis]).along(axis, data.rank)
    return data.op("ArgMax", axis=axis % data.rank).equals(ramp).cast(data.dtype).reshape(*at[0].sizes)


def _running_product(at: Place) -> Results:
    """Each step doubles the number of factors."""
    data, axis, is_reversed = at[0], int(at.value(1, "axis").item()), at.attribute("reverse")
    length = data.length(axis)

    def shifted(values: Term, by: int) -> Term:
        padded = values.pad({axis: (0, by) if is_reversed else (by, 0)}, 1)
        return padded.slice(axis, by, length + by) if is_reversed else padded.slice(axis, 0, length)

    data = shifted(data, 1) if at.attribute("exclusive") else data
    for step in range((length - 1).bit_length()):
        data = data * shifted(data, 2**step)
    return data


def _global_norm(at: Place) -> Results:
    order = at.attribute("p")
    return at[0].op("Abs").op("Pow", order).reduce("Sum", *range(2, at[0].rank), keep=True).op("Pow", 1 / order)


class RepairReductions(Repair):
    """From opset 18 on, a reduction has its axes as an input. TensorRT 8 reads that input only for ReduceSum, and
    silently reduces all axes otherwise. Such a node becomes a global pool or a sum. Reductions of booleans, CumProd,
    and for old releases Hardmax and an ArgMax of integers, are spelled out too.
    """

    summary = "Rewrite the reductions that TensorRT 8 misreads, and those that TensorRT lacks"
    how = "as reductions that the parser reads"
    ops = operators.REDUCTIONS | {"ArgMax", "ArgMin", "TopK"}
    writers = MappingProxyType(
        {
            "axes/input": lambda at: _of_booleans(at) if at[0].dtype == TensorProto.BOOL else _without_axes(at),
            "bool/reduction": _of_booleans,
            "CumProd": _running_product,
            "GlobalLpPool/order": _global_norm,
            "Hardmax": _hardmax,
            "integers/order": _ordered_integers,
        }
    )
    example = Example(
        "float[1,8,4,4] x",
        before="y = ReduceMax(x, [2,3])",
        after="y = GlobalMaxPool(x)",
        opset=18,
        tensorrt_version="8.6",
    )
