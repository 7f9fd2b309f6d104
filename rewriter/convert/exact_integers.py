"""Finds the floating-point arithmetic on sizes, lengths, indices and positions. FP16 counts only to 2,048."""

from __future__ import annotations

from onnx import TensorProto

from rewriter.convert.flow import (
    ARITHMETIC,
    BOUNDED,
    MOVES,
    SUMS,
    Flow,
    Step,
    Steps,
    Tensor,
    data_of,
    downstream,
    outputs_of,
    upstream,
)
from rewriter.convert.signatures import CASTS
from rewriter.graph import operators
from rewriter.graph.tensors import FLOATS

_LAST_EXACT: dict[int, int] = {TensorProto.FLOAT16: 2048, TensorProto.BFLOAT16: 256}
_WIDE_INTEGERS = frozenset(
    {
        TensorProto.INT16,
        TensorProto.INT32,
        TensorProto.INT64,
        TensorProto.UINT16,
        TensorProto.UINT32,
        TensorProto.UINT64,
    }
)
ROUNDINGS = frozenset({"Ceil", "Floor", "Mod", "Round"})
# A small relative error in a large input changes their output entirely.
_SENSITIVE = operators.COMPARISONS | ROUNDINGS | {"Cos", "Sin", "Tan"}
_ON_THE_WAY = ARITHMETIC | ROUNDINGS | {"Exp", "Log", "ReduceProd"}
# The inputs that hold coordinates or counts.
_PLACES = {
    "GridSample": (1,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RoiAlign": (1,),
    "Upsample": (1,),
}


def _is_counting(step: Step, sampled: set[Tensor], narrow: int) -> bool:
    """Whether the step makes floats of integers that may be large."""
    if not step.outputs or step.outputs[0].dtype != TensorProto.FLOAT:
        return False
    if step.op in CASTS:
        source = step.input(0)
        return source is not None and source.dtype in _WIDE_INTEGERS and not _is_small(source, narrow)
    return step.op in ("CumSum", "Range") or (step.op in SUMS and sampled.isdisjoint(step.data))


def _is_small(tensor: Tensor, narrow: int) -> bool:
    return tensor.peak is not None and tensor.peak <= _LAST_EXACT[narrow]


def _casts_a_mask(step: Step) -> bool:
    """An integer input with a row for each item of the batch is a mask or a signal, and no length."""
    tensor = step.input(0) if step.op in CASTS else None
    while tensor and tensor.maker and tensor.maker.op in MOVES:
        tensor = tensor.maker.input(0)
    if tensor is None or tensor.maker is not None or tensor.is_fixed:
        return False
    return any(size != 1 for size in (tensor.info.shape or ())[1:])


def places(flow: Flow) -> list[Tensor]:
    """The floating-point tensors that become integers or coordinates."""
    found: list[Tensor] = []
    for step in flow.steps:
        if step.op in CASTS and any(tensor.dtype in _WIDE_INTEGERS for tensor in step.outputs):
            found += step.data
        found += filter(None, map(step.input, _PLACES.get(step.op, ())))
    return [tensor for tensor in found if tensor.dtype in FLOATS]


def integer_arithmetic(flow: Flow) -> Steps:
    """What is computed from integers alone or meets a length, and the arithmetic that ends in an integer."""
    layers = [step for step in flow.steps if step.is_layer and not all(each.is_fixed for each in step.outputs)]
    learned = {*layers, *downstream(outputs_of(layers), lambda step: True)}
    sampled = {*flow.inputs, *outputs_of([*learned, *downstream(flow.inputs, lambda step: True)])}
    counts = [step for step in flow.steps if _is_counting(step, sampled, flow.narrow)]
    alone = downstream(outputs_of(counts), lambda step: sampled.isdisjoint(step.data) and not step.is_layer)
    meeting = downstream(
        outputs_of(step for step in counts if not _casts_a_mask(step)),
        lambda step: True,
        lambda step, _: step not in alone or step.op in BOUNDED | {"Sqrt"},
    )
    mixed = downstream(outputs_of(counts), lambda step: step.op in _ON_THE_WAY and not step.is_layer)

    def is_exact(step: Step) -> bool:
        return step not in learned or step in mixed or step in counts

    sensitive = [
        step
        for step in flow.steps
        if step.op in _SENSITIVE and all(tensor.maker is None or is_exact(tensor.maker) for tensor in step.data)
    ]
    toward_places = upstream(
        places(flow), lambda step: step not in learned or (step.op in _ON_THE_WAY and not step.is_layer)
    )
    return dict.fromkeys(
        [*counts, *alone, *meeting, *sensitive, *upstream(data_of(sensitive), is_exact), *toward_places]
    )
