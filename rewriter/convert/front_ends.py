"""Finds spectrogram front ends. Their input may be 16-bit PCM, whose power is far beyond FP16's range."""

from __future__ import annotations

from collections.abc import Collection

from onnx import TensorProto

from rewriter.convert.flow import (
    ARITHMETIC,
    CLAMPS,
    LINEAR,
    MOVES,
    Flow,
    Step,
    Steps,
    Tensor,
    downstream,
    outputs_of,
    upstream,
)
from rewriter.convert.magnitudes import SUMS_OF_SQUARES, applies, exponent, is_square, overflowing
from rewriter.graph import operators
from rewriter.graph.tensors import FLOATS, Info

_LOUDEST_SAMPLE, BRIGHTEST_PIXEL = 32768.0, 255.0
_SAMPLE_TYPES = frozenset({TensorProto.INT16, TensorProto.INT32, TensorProto.UINT8})
_SHORTEST_FRAME = 16
_FILTERS = operators.WEIGHTED | {"DFT", "Einsum", "STFT"}
# Between the samples and the squares there may be filters and a normalization, but no activation function.
_AHEAD = (ARITHMETIC - CLAMPS - {"Relu"}) | _FILTERS | SUMS_OF_SQUARES | {"InstanceNormalization"}
_BEHIND = ARITHMETIC | _FILTERS | {"Log"}
_REDUCTIONS = operators.REDUCTIONS | {"GlobalAveragePool"}


def _is_image(info: Info, channels: Collection[int]) -> bool:
    """Whether the shape is that of images or clips with so many channels, or of one colour image."""
    shape = info.shape or ()
    for axis in {3: (0, 2), 4: (1, 3), 5: (1, 2, 4)}.get(len(shape), ()):
        sides = shape[axis - 2 : axis] if axis == len(shape) - 1 else shape[-2:]
        is_channels = shape[axis] in channels and (len(shape) > 3 or shape[axis] == 3)
        if is_channels and all(not isinstance(side, int) or side > 4 for side in sides):
            return True
    return False


def images(flow: Flow) -> list[Tensor]:
    """The inputs that have the shape of pictures."""
    return [
        each for each in flow.inputs if each.dtype in FLOATS | {TensorProto.UINT8} and _is_image(each.info, (1, 3, 4))
    ]


def _signals(flow: Flow) -> dict[Tensor, Tensor]:
    """The tensors that hold an input's samples or pixels as floats, each with that input."""
    found = {}
    for source in flow.inputs:
        pending = [source] if source.dtype in FLOATS | _SAMPLE_TYPES else []
        for tensor in pending:
            if tensor.dtype in FLOATS:
                found[tensor] = source
            else:
                moves = [step for step in tensor.readers if step.op in MOVES and step.input(0) is tensor]
                pending += [made for made in outputs_of(moves) if made not in pending]
    return found


def _is_long_filter(step: Step) -> bool:
    """Whether it can take in a frame of sound, as a small convolution over a few channels cannot."""
    weights = next((tensor.info.static for tensor in step.data if tensor.is_fixed), None) or (1,)
    if step.op == "Conv":
        return max(weights[2:], default=1) >= _SHORTEST_FRAME or weights[1:2] >= (4 * _SHORTEST_FRAME,)
    return step.op in ("DFT", "STFT") or (step.is_layer and max(weights) >= _SHORTEST_FRAME)


def _peak(source: Tensor, is_sound: bool) -> float:
    """How large the values of an input can be that is squared or filtered."""
    if _is_image(source.info, (3,)):
        return BRIGHTEST_PIXEL
    long_axes = [size for size in (source.info.shape or ())[1:] if not isinstance(size, int) or size > 2]
    if is_sound or len(long_axes) <= 1:
        return _LOUDEST_SAMPLE
    return BRIGHTEST_PIXEL if _is_image(source.info, (1, 4)) else 1.0


def unactivated(flow: Flow, signals: Collection[Tensor]) -> tuple[Steps, set[Step]]:
    """The steps that work on signals which no activation function has seen, and those of them behind a filter."""
    steps, filtered, raw = Steps(), set[Step](), set(signals)
    sampled = {*signals, *outputs_of(downstream(signals, lambda step: True))}
    for step in flow.steps:
        given = [tensor for tensor in step.data if tensor in sampled]
        is_filtered = step.op in _FILTERS or any(tensor.maker in filtered for tensor in given)
        is_allowed = step.op in _AHEAD or (not is_filtered and step.op in CLAMPS | {"Tanh"})
        if given and is_allowed and raw.issuperset(given):
            steps[step] = None
            raw.update(step.outputs)
            if is_filtered:
                filtered.add(step)
    return steps, filtered


def _next(step: Step) -> list[Step]:
    """The steps that compute with this one's output, behind any moves."""
    found = downstream(step.outputs, lambda each: True, lambda each, _: each.op not in MOVES)
    return [each for each in found if each.op not in MOVES]


def _is_over_many(reduction: Step) -> bool:
    """Whether it takes in more than the two parts of a complex number."""
    before, after = reduction.data[0].info.shape or (), reduction.outputs[0].info.shape or ()
    return reduction.op in _REDUCTIONS and before.count(2) <= after.count(2)


def _is_in_a_norm(step: Step, norms: Steps) -> bool:
    onward = downstream(step.outputs, norms.__contains__)
    return any(map(applies, onward)) and any(map(_is_over_many, [step, *_next(step)]))


def _takes_the_power(step: Step, is_filtered: bool, norms: Steps) -> bool:
    if step.op in ("DFT", "STFT") or (step.op == "Abs" and is_filtered):
        return not step.node.attribute("inverse")
    if is_square(step):
        is_cube = any(each.op == "Mul" and step.data[0] in each.data for each in _next(step))
        return not is_cube and not _is_in_a_norm(step, norms)
    if is_filtered and step.op == "Mul" and applies(step) and step not in norms:
        return any(each.op == "Log" for each in downstream(step.outputs, lambda each: each.op in LINEAR | {"Log"}))
    return False


def _guards_a_root(relu: Step) -> bool:
    """A Relu that only guards a logarithm or a root is no activation function."""
    onward = downstream(relu.outputs, lambda step: not step.is_layer and step.op in _BEHIND)
    return any(step.op in ("Log", "Sqrt") for step in onward)


def front_ends(flow: Flow, norms: Steps) -> Steps:
    """From the input to the logarithm of the power; or without one, to where the loudest input is back in range."""
    signals = _signals(flow)
    raw, filtered = unactivated(flow, signals)
    powers = [step for step in raw if _takes_the_power(step, step in filtered, norms)]
    ahead = upstream(outputs_of(powers), raw.__contains__)
    behind = downstream(
        outputs_of(powers),
        lambda step: step.op in _BEHIND and (step.op != "Relu" or _guards_a_root(step)),
        lambda step, _: step.op == "Log" or (step in norms and applies(step)),
    )
    is_sound = any(map(_is_long_filter, ahead))
    peaks = {signal: _peak(source, is_sound) for signal, source in signals.items()}
    if compressions := [step for step in behind if step.op == "Log" or (exponent(step) or 1) < 1]:
        behind = upstream(outputs_of(compressions), behind.__contains__)
    elif is_sound:  # however it is scaled, the power of quiet sound is too far below that of loud sound
        peaks |= dict.fromkeys(outputs_of(filter(is_square, powers)), _LOUDEST_SAMPLE**2)
    return overflowing(flow, peaks, ahead | behind, lambda step: step in norms and applies(step))
