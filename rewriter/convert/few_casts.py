"""Chooses the steps to convert among those that may be, so that few casts are needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable

from onnx import TensorProto

from rewriter.convert.flow import (
    JOIN,
    MOVES,
    SHAPE_READERS,
    Flow,
    Step,
    Steps,
    Tensor,
    downstream,
    outputs_of,
    upstream,
)
from rewriter.convert.full_precision import quantized_layers
from rewriter.convert.signatures import CASTS
from rewriter.pass_api.cut import SINK, SOURCE, Network
from rewriter.pass_api.regions import connected


def _tied_inputs(step: Step) -> list[Tensor]:
    return list(filter(None, map(step.input, step.tied)))


def _moves_between(flow: Flow, narrow: Steps) -> Steps:
    """The moves that take an FP32 tensor to where FP32 is wanted, and the steps that make a constant for there."""
    wide = [step for step in flow.steps if step not in narrow]
    read = [tensor for step in wide if step.op not in MOVES or step.can_narrow for tensor in step.data]

    def is_free(step: Step) -> bool:
        return all(each.is_fixed for each in step.outputs) or (step.op in MOVES and not step.is_layer)

    wanted = upstream([*flow.results, *read], lambda step: step in narrow and is_free(step))
    first = [step for step in wanted if all(each.is_fixed for each in _tied_inputs(step))]
    sources = [*flow.inputs, *outputs_of([*wide, *first])]
    return dict.fromkeys(first) | downstream(
        (each for each in sources if each.dtype == TensorProto.FLOAT), wanted.__contains__
    )


def _islands(narrow: Steps) -> list[list[Step]]:
    """The groups of narrow steps that pass narrow tensors to each other."""
    makers = {step: [tensor.maker for tensor in _tied_inputs(step) if tensor.maker in narrow] for step in narrow}
    return connected({step: [step, *makers[step]] for step in narrow})


def _sides(tensor: Tensor, flow: Flow, side: Callable[[Step], Hashable]) -> list[Hashable]:
    """Who decides the type that a tensor is made in, and those that it is read in. The source stands for narrow."""
    maker = tensor.maker
    if maker is None or tensor not in maker.results:
        found: list[Hashable] = [SINK]
    else:
        found = [SOURCE if maker.op == "Cast" and maker.data and maker.data[0].dtype == flow.narrow else side(maker)]
    for step in tensor.readers:
        if tensor in _tied_inputs(step) and step.op not in CASTS:
            found.append(side(step))
        elif step.op == "Cast" and step.outputs[0].dtype == flow.narrow:
            found.append(SOURCE)
        elif step.op not in CASTS | SHAPE_READERS:
            found.append(SINK)
    return [*found, SINK] if tensor in flow.results else found


def _cheaper_in_fp32(flow: Flow, narrow: Steps) -> list[Step]:
    """The steps between the layers that every choice with the fewest casts leaves in FP32. It is a minimum cut."""
    bound = quantized_layers(flow)
    free = {step for step in narrow if not step.is_layer and step not in bound and step.op != JOIN}

    def side(step: Step) -> Hashable:
        return step if step in free else SOURCE if step in narrow else SINK

    network = Network()
    for tensor in flow.tensors.values():
        if tensor.dtype == TensorProto.FLOAT and tensor.stored is None:
            sides = _sides(tensor, flow, side)
            network.charge_unless_all(sides, 1)
            network.charge_if_any(sides, 1)
    wide = network.sides()[1]
    return [step for step in narrow if step in wide]


def narrow_steps(flow: Flow, kept: Collection[Step]) -> Steps:
    """The steps to convert: all that are not kept, but for those that would gain nothing for the casts they need."""
    narrow = dict.fromkeys(step for step in flow.steps if step.can_narrow and step not in kept)
    layers = [step for step in flow.steps if step.is_layer and step.data]
    if layers and all(step.data[0].dtype != TensorProto.FLOAT for step in layers):
        return {}
    for step in _moves_between(flow, narrow):
        del narrow[step]
    if layers or kept:
        for island in _islands(narrow):
            if not any(step.is_layer for step in island):
                for step in island:
                    del narrow[step]
    for step in _cheaper_in_fp32(flow, narrow) if layers else ():
        del narrow[step]
    return narrow
