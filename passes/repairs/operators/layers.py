"""Writes the forms of recurrent layers and of norms that the parser refuses or misreads."""

from __future__ import annotations

from types import MappingProxyType

from rewriter.pass_api import Example, operators

from ..base import Place, Repair, Results, unsupported
from ..functions import defined
from ..terms import Term, joined

_STATES, _PEEPHOLES = (5, 6), 7  # among the inputs
_BY_DIRECTION = (1, 2, 3, *_STATES, _PEEPHOLES)
_ACTIVATIONS = ("activations", "activation_alpha", "activation_beta")


def _time_first(at: Place) -> Results:
    inputs = [each.transpose(1, 0, 2) if each and i in (0, *_STATES) else each for i, each in enumerate(at.inputs())]
    sequence, *states = at.copy(*inputs, layout=None)
    moved = [state.transpose(1, 0, 2) if state.name else None for state in states]
    return [sequence.transpose(2, 0, 1, 3) if sequence.name else None, *moved]


def _uncoupled(at: Place) -> Results:
    """One minus the sigmoid of the input gate is the sigmoid of its negative."""
    if any(name != b"Sigmoid" for name in at.attribute("activations", [])[::3]):
        raise unsupported("input_forget with another gate than Sigmoid")
    inputs, hidden = at.inputs(), at[2].length(2)
    for index in (1, 2, 3, _PEEPHOLES):
        if at.optional(index):
            values = at.value(index, "weights")
            gates = values.reshape(len(values), -1, 3 if index == _PEEPHOLES else 4, hidden, *values.shape[2:]).copy()
            gates[:, :, 2] = -gates[:, :, 0]
            inputs[index] = at[index].like(gates.reshape(values.shape))
    return at.copy(*inputs, input_forget=None)


def _one_direction(at: Place, side: int) -> list[Term]:
    inputs = at.inputs()
    for index in (index for index in _BY_DIRECTION if at.optional(index)):
        whole = at[index]
        inputs[index] = (
            whole.slice(0, side, side + 1) if whole.value is None else whole.like(whole.value[side : side + 1])
        )
    halves = {}
    for name, listed in at.attributes(*_ACTIVATIONS).items():
        halves[name] = listed and listed[side * len(listed) // 2 : (side + 1) * len(listed) // 2]
    return at.copy(*inputs, direction="reverse" if side else "forward", **halves)


def _two_layers(at: Place) -> Results:
    if at.attribute("layout"):
        return _time_first(at)
    pairs = enumerate(zip(_one_direction(at, 0), _one_direction(at, 1), strict=True))
    return [joined(pair, 0 if index else 1) if pair[0].name else None for index, pair in pairs]


def _batch_statistics(at: Place) -> Results:
    data, momentum = at[0], at.attribute("momentum", 0.9)
    axes = [axis for axis in range(data.rank) if axis != 1]
    mean = data.reduce("Mean", *axes)
    centered = data - mean.along(1, data.rank)
    variance = (centered * centered).reduce("Mean", *axes)
    gain = at[1].cast(data.dtype) / (variance + at.attribute("epsilon", 1e-5)).op("Sqrt")
    result = centered * gain.along(1, data.rank) + at[2].cast(data.dtype).along(1, data.rank)
    running = [at[i] * momentum + now.cast(at[i].dtype) * (1 - momentum) for i, now in ((3, mean), (4, variance))]
    return [result, *running]


def _instance_norm(at: Place) -> Results:
    """Without spatial axes, each element is its own mean."""
    data = at[0]
    if data.rank == 2:
        return (data - data) * at[1] + at[2]
    [plain] = at.copy(data, data.like([1] * data.length(1)), data.like([0] * data.length(1)))
    return plain * at[1].along(1, data.rank) + at[2].along(1, data.rank)


def _layer_norm(at: Place) -> Results:
    """The norm stays whole, and only its statistics are spelled out."""
    result = at[0].op("LayerNormalization", *filter(None, at.inputs()[1:]), **at.attributes("axis", "epsilon"))
    return [result, *defined(at)[1:]] if at.gives(1) or at.gives(2) else result


class RepairLayers(Repair):
    """A recurrent layer with the batch first, which TensorRT 8 silently misreads, gets Transposes. One whose directions
    have different activations becomes two, and an LSTM with `input_forget` gets the weights of a forget gate that does
    the same. A BatchNormalization in training mode is spelled out, as are the statistics that a
    LayerNormalization gives, and rare forms of InstanceNormalization.
    """

    summary = "Rewrite the forms of recurrent layers and of norms that the parser refuses"
    how = "in a form that the parser reads"
    ops = operators.RECURRENT
    writers = MappingProxyType(
        {
            "BatchNormalization/training": _batch_statistics,
            "InstanceNormalization/axes": _instance_norm,
            "InstanceNormalization/computed": _instance_norm,
            "LayerNormalization/outputs": _layer_norm,
            "LSTM/coupled": _uncoupled,
            "recurrent/activations": _two_layers,
            "recurrent/layout": _time_first,
        }
    )
    example = Example(
        "float[5,1,4] x",
        before="y = LSTM<hidden_size=3, input_forget=1>(x, float[1,12,4], float[1,12,3])",
        after="y = LSTM<hidden_size=3>(x, float[1,12,4], float[1,12,3])",
    )
