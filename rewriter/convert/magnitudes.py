"""Finds the steps whose values can leave FP16's range: squares, sums, and what a huge or tiny constant touches."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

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
from rewriter.graph import operators
from rewriter.graph.inference import ASSUMED_SIZE
from rewriter.graph.ranges import FP16_LIMIT
from rewriter.graph.tensors import FLOATS

SMALLEST = float(np.finfo(np.float16).tiny)
SUMS_OF_SQUARES = frozenset({"ReduceL2", "ReduceSumSquare"})
_LARGE_MASK = 1000.0
_ABSORBING = frozenset({"Attention", "BatchNormalization", "Exp"})
_GUARDS = frozenset({"Add", "Clip", "Max", "Sub", "Sum", "Where"})
_WITH_A_BIAS = operators.CONVOLUTIONS | {"BatchNormalization", "Gemm", "InstanceNormalization", "LayerNormalization"}


def exponent(step: Step) -> float | None:
    """The power to which the step raises its one variable, if that is what it does."""
    if step.op == "Mul":
        return 2 if len(step.data) == 2 and step.data[0].origin() is step.data[1].origin() else None
    if step.op == "Pow" and (given := step.input(1)):
        values = given.constant()
        return float(values.item()) if values is not None and values.size == 1 else None
    if step.op == "Div" and len(step.data) == 2 and step.data[0].is_fixed:
        return -1
    return {"Sqrt": 0.5, "Reciprocal": -1}.get(step.op)


def is_square(step: Step) -> bool:
    """Also a sum of squares; but not the square of a bounded value."""
    if step.op not in SUMS_OF_SQUARES and exponent(step) != 2:
        return False
    return not any(tensor.maker and tensor.maker.op in BOUNDED for tensor in step.data)


def _inverts(step: Step) -> bool:
    return (exponent(step) or 0) < 0


def applies(step: Step) -> bool:
    """Whether it multiplies or divides one variable by another."""
    return step.op in ("Mul", "Div") and len({tensor.origin() for tensor in step.variables}) == 2


def _up_to_division(starts: Collection[Step]) -> Steps:
    """From these steps to the root, logarithm or division that brings their values back into range, if there is one."""

    def is_last(step: Step, tensor: Tensor) -> bool:
        return step.op == "Log" or _inverts(step) or (step.op == "Div" and tensor is step.input(1))

    reached = dict.fromkeys(starts) | downstream(
        outputs_of(starts), lambda step: step.op == "Log" or (step.op in ARITHMETIC and not step.is_layer), is_last
    )
    ends = [step for step in reached if step.op in ("Div", "Log", "ReduceL2") or (exponent(step) or 1) < 1]
    inverses = downstream(
        outputs_of(filter(_inverts, ends)),
        lambda step: step.op in MOVES | {"Mul"},
        lambda step, _: applies(step),
    )
    return upstream(outputs_of(ends), reached.__contains__) | inverses


def norms(flow: Flow) -> Steps:
    """Norms that are spelled out, from the squares to the division."""
    return _up_to_division([step for step in flow.steps if is_square(step)])


def ratios(flow: Flow) -> Steps:
    """Means, softmaxes and their like that are spelled out, from the sum or the exponential to the division."""
    sums = [step for step in flow.steps if step.op in SUMS]
    moved = downstream(outputs_of(sums), lambda step: step.op in MOVES | {"Mul", "Div"}, lambda s, _: s.op not in MOVES)
    scaled = [step for step in moved if step.op == "Div" or (step.op == "Mul" and not applies(step))]
    means = upstream(outputs_of(scaled), {*moved, *sums}.__contains__)
    return means | _up_to_division([step for step in flow.steps if step.op == "Exp"])


def _gain(step: Step) -> float:
    """The most by which a layer, a batch norm or a sum multiplies the largest magnitude of its input."""
    values = [tensor.constant() if tensor.is_fixed else None for tensor in step.data]
    if step.op == "BatchNormalization" and values[1] is not None and values[4] is not None:
        return float(np.max(np.abs(values[1]) / np.sqrt(values[4] + step.node.attribute("epsilon", 1e-5)), initial=0))
    weights = next((each for each in values[:2] if each is not None and each.ndim > 1 and each.size), None)
    if step.is_layer and weights is not None:
        if step.op == "Conv":
            return float(np.abs(weights).reshape(len(weights), -1).sum(1).max())
        is_second = step.op == "MatMul" and weights is values[1]
        axes = (weights.ndim - 2,) if is_second else range(weights.ndim)
        return max(float(np.abs(weights).sum(axis).max()) for axis in axes)
    if step.is_layer:
        return math.inf
    before, after = step.data[0].info.shape or (), step.outputs[0].info.shape or ()
    sizes = [math.prod(d if isinstance(d, int) else ASSUMED_SIZE for d in shape) for shape in (before, after)]
    return max(sizes[0] / max(sizes[1], 1), 1)


def _bound(step: Step, peaks: Mapping[Tensor, float]) -> float:
    """How large the step's output can be. A variable of which nothing is known counts as 1."""

    def of(tensor: Tensor) -> float:
        found = peaks.get(tensor, tensor.origin().peak)
        return 1.0 if found is None else found

    given = [of(tensor) for tensor in step.data]
    if step.op in BOUNDED:
        return 1.0
    if (power := exponent(step)) is not None and step.op != "Div":
        return float(np.float64(given[0]) ** power) if power > 0 else 1.0
    if step.op == "Div":
        if not step.data[1].is_fixed:
            return 1.0 if step.data[1] in peaks else given[0]
        divisor = step.data[1].constant()
        return given[0] if divisor is None else given[0] / max(float(np.min(np.abs(divisor), initial=np.inf)), 1e-38)
    if step.op == "Mul":
        return math.prod(given)
    if step.op in ("Add", "Sub", "Sum"):
        return sum(given)
    if step.op == "Min" or (step.op == "Clip" and len(step.data) == 3):
        return min(given) if step.op == "Min" else min(given[0], max(given[1:]))
    if step.op in SUMS_OF_SQUARES:
        return given[0] * _gain(step) * (given[0] if step.op == "ReduceSumSquare" else 1)
    if step.op in SUMS | {"BatchNormalization"} or (step.is_layer and step.op != "Gather"):
        return max((of(tensor) for tensor in step.variables), default=1.0) * _gain(step)
    return max(given)


def overflowing(
    flow: Flow, sources: Mapping[Tensor, float], followed: Collection[Step], ends: Callable[[Step], bool]
) -> Steps:
    """The steps that a value beyond the range can enter, if each of the sources reaches the given magnitude.

    Magnitudes are carried through the `followed` steps, and through others while they are beyond the range.
    """
    peaks, found = dict(sources), Steps()
    with np.errstate(over="ignore"):
        for step in flow.steps:
            if step.data and (step in followed or any(peaks.get(tensor, 0) > FP16_LIMIT for tensor in step.data)):
                found[step] = None
                if not ends(step):
                    bound = _bound(step, peaks)
                    peaks |= {tensor: max(bound, sources.get(tensor, 0)) for tensor in step.outputs}
    return found


def _can_saturate(step: Step, constant: Tensor) -> bool:
    """Whether the largest FP16 number does the job of a larger one: as no limit, or in place of a masked score."""
    values = constant.constant()
    if values is None or values.size != 1:
        return False
    if step.op == "Clip":
        return constant is step.input(1 if values.item() < 0 else 2)
    if step.op == "Where":
        masked = step.outputs[0]
        return values.item() < 0 and bool(masked.readers) and all(each.op == "Softmax" for each in masked.readers)
    return step.op == ("Max" if values.item() < 0 else "Min")


def _constants(flow: Flow) -> Iterable[tuple[Tensor, float]]:
    for tensor in flow.tensors.values():
        if tensor.is_fixed and tensor.dtype in FLOATS and tensor.peak:
            yield tensor, tensor.peak


def around_huge_constants(flow: Flow) -> Steps:
    """From a constant beyond the range, as in an attention mask, to where the values are back in it."""
    huge = {
        tensor: peak
        for tensor, peak in _constants(flow)
        if peak > FP16_LIMIT and (tensor in flow.results or not all(_can_saturate(s, tensor) for s in tensor.readers))
    }
    makers = dict.fromkeys(tensor.maker for tensor in huge if tensor.maker)
    return makers | overflowing(flow, huge, (), lambda step: step.op in operators.MAXIMA | _ABSORBING)


def masked_softmaxes(flow: Flow) -> Steps:
    """From a mask such as -10,000 to its Softmax: in a row that is masked throughout, FP16 would lose the scores."""
    large = [tensor for tensor, peak in _constants(flow) if _LARGE_MASK <= peak <= FP16_LIMIT]
    large = [tensor for tensor in large if not all(_can_saturate(step, tensor) for step in tensor.readers)]
    reached = downstream(
        large, lambda step: step.op in MOVES | {"Add", "Mul", "Softmax", "Sub"}, lambda step, _: step.op == "Softmax"
    )
    softmaxes = [step for step in reached if step.op == "Softmax"]
    return upstream(outputs_of(softmaxes), reached.__contains__)


def around_tiny_constants(flow: Flow) -> Steps:
    """The readers of a constant that FP16 would blur. One that is only added matters ahead of a division or a Log."""
    tiny = [tensor for tensor, peak in _constants(flow) if peak < SMALLEST]
    moves = downstream(tiny, lambda step: step.op in MOVES and all(each.is_fixed for each in step.outputs))
    guards, others = [], []
    for tensor in (*tiny, *outputs_of(moves)):
        for step in tensor.readers:
            if step.op in _GUARDS:
                guards.append(step)
            elif step.op not in MOVES and not (step.op in _WITH_A_BIAS and tensor is step.input(2)):
                others.append(step)
    readers = _up_to_division(guards) | dict.fromkeys(others)
    return readers | upstream(data_of(readers), moves.__contains__)
