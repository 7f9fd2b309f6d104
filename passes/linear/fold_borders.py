"""Folds the steps that --bgr, --mean and --std put ahead of an input into the convolutions that read it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, Refusal, Traits, value_of
from rewriter.pass_api.internal import BORDER, Array

from ..common.tensors import has_constants

_STEPS = ("Gather", "Sub", "Div")  # in the order in which they are written
_WORDS = {"Gather": "the order of the channels", "Sub": "the mean", "Div": "the std"}
_WIDEST_SPREAD = 64  # of a picture's bytes around their mean
_FARTHEST_MEAN = 2.25  # spreads from zero; FP16's rounding of a weight then costs about as much again as it did
_MOST_COARSER = 1.5  # times the error with which FP16 rounds the weights


@dataclass(frozen=True)
class _Front:
    """`steps` has the nodes by their operator. `layout` is the Transpose between them and the layers, if any."""

    source: str
    steps: dict[str, Node]
    layout: Node | None
    layers: list[Node]


def _front(graph: Graph, name: str) -> _Front | None:
    def marked(tensor: str, op: str) -> Node | None:
        node = graph.sole_consumer(tensor)
        return node if node and node.op == op and node.made_by == (BORDER,) else None

    cast, steps = marked(name, "Cast"), {}
    source = name = cast.outputs[0] if cast else name
    for op in _STEPS:
        if node := marked(name, op):
            steps[op], name = node, node.outputs[0]
    layout = marked(name, "Transpose")
    layers = [node for node in graph.consumers(layout.outputs[0] if layout else name) if node.op != "Shape"]
    return _Front(source, steps, layout, layers) if steps and layers else None


def _is_plain(graph: Graph, layer: Node) -> bool:
    return layer.op == "Conv" and layer.attribute("group", 1) == 1 and has_constants(graph, layer)


def _rounding(weights: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(weights.astype(np.float16) - weights)) / max(float(np.linalg.norm(weights)), 1e-30)


def _along_inputs(numbers: Array, weights: Array) -> Array:
    return numbers.astype(np.float64).reshape(-1, *[1] * (weights.ndim - 2))


def _staying(graph: Graph, front: _Front, is_half: bool) -> dict[str, str]:
    """The steps that cannot be folded, each with the reason."""
    numbers = {op: np.asarray(graph.constant(node.inputs[1])).ravel() for op, node in front.steps.items()}
    std, found = numbers.get("Div"), {}
    for layer in front.layers:
        weights, conv = np.asarray(graph.constant(layer.inputs[1]), np.float64), graph.convolution(layer)
        most = _MOST_COARSER * max(_rounding(weights), 2.0**-12)
        if is_half and std is not None and not _rounding(weights / _along_inputs(std, weights)) <= most:
            found["Div"] = "FP16 could not hold the weights that it would give"
        if conv is None or any(axis.begin or axis.end or axis.same for axis in conv.axes):
            found["Sub"] = "the layer pads with zeros, which stand for the mean"
    spread = _WIDEST_SPREAD if std is None else np.minimum(std, _WIDEST_SPREAD)
    if "Div" in found or (is_half and np.any(np.abs(numbers.get("Sub", 0)) > _FARTHEST_MEAN * spread)):
        found.setdefault("Sub", "FP16 would lose digits to it")
    return {op: reason for op, reason in found.items() if op in front.steps}


def _build(front: _Front, folded: Sequence[str], edit: Edit) -> None:
    values = {op: value_of(edit, node.inputs[1]) for op, node in front.steps.items()}
    order = np.argsort(values["Gather"]) if "Gather" in values else slice(None)
    data = front.source
    for op in (op for op in front.steps if op not in folded):
        data = edit.clone(front.steps[op], [data, edit.store(values[op][order])])[0]
    data = edit.clone(front.layout, [data])[0] if front.layout else data
    for layer in front.layers:
        weights = value_of(edit, layer.inputs[1]).astype(np.float64)
        bias = value_of(edit, layer.inputs[2]) if layer.input(2) else np.zeros(len(weights))
        if "Div" in folded:
            weights = weights / _along_inputs(values["Div"], weights)
        if "Sub" in folded:
            bias = bias - (weights * _along_inputs(values["Sub"], weights)).reshape(len(weights), -1).sum(1)
        constants = [weights[:, order], *([bias] if "Sub" in folded or layer.input(2) else [])]
        edit.replace(layer.outputs[0], edit.clone(layer, [data, *(edit.literal(each, data) for each in constants)])[0])


class FoldBorders(Pass):
    """`--bgr`, `--mean` and `--std` put plain nodes ahead of an input. The order of the channels and the std go into
    the weights of the convolutions that read it. The mean goes into their bias if they do not pad, as padding stands
    for the mean. A std stays a node if FP16 would blur the new weights, and a mean if it is over 2.25 times the std,
    or over 144.

    Refusals:
        first-layer: The input goes to something else than convolutions with constant weights and one group.
        step-stays: No step can be folded without harm.
    """

    summary = "Fold --bgr, --mean and --std into the first convolution"
    traits = Traits(neutral=True)
    example = Example(
        "float[1,3,32,32] x",
        before="y = Conv(x, float[8,3,3,3])",
        after="y = Conv(x, float[8,3,3,3], float[8])",
        mean={"x": (0.5, 0.5, 0.5)},
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for front in filter(None, (_front(graph, name) for name in graph.inputs)):
            first = front.layers[0]
            if not all(_is_plain(graph, layer) for layer in front.layers):
                yield Refusal(first, "first-layer", "the input does not go straight to plain convolutions")
                continue
            staying = _staying(graph, front, context.target.precision != "tf32")
            left = "; ".join(f"{_WORDS[op]} stays a node, as {reason}" for op, reason in staying.items())
            if folded := [op for op in front.steps if op not in staying]:
                summary = f"fold {' and '.join(map(_WORDS.__getitem__, folded))} into the first layer"
                yield Candidate(front.layers, partial(_build, front, folded), "; ".join(filter(None, (summary, left))))
            else:
                yield Refusal(first, "step-stays", left)
