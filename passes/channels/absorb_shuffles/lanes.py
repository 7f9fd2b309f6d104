"""Lets the channels that bypass a branch ride through its convolutions, under identity weights."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from rewriter.pass_api import Convolution, Edit, Graph, Node, operators, value_of
from rewriter.pass_api.internal import Array

from ...common.tensors import has_constants
from .families import Analysis
from .views import View, padded, scattered

_KEEP_SIGN = operators.POOLS | {"Concat", "Add", "Identity"}


@dataclass(frozen=True)
class Bypass:
    """A Concat of the selection `kept` and the result of `branch`, a chain that begins with a dense convolution."""

    kept: str
    branch: tuple[Node, ...]


def never_negative(analysis: Analysis) -> set[str]:
    """The tensors that a Relu would leave as they are."""
    found: set[str] = set()
    for node in analysis.graph.nodes:
        if node in analysis.selections and node.inputs[0] in found:
            found.update(analysis.results(node))
        elif operators.describe(node.op).never_negative or (node.op in _KEEP_SIGN and found.issuperset(node.inputs)):
            found.add(node.outputs[0])
    return found


def _can_carry(graph: Graph, node: Node) -> bool:
    """Whether a node is a convolution with a tap that leaves every position where it is."""
    conv = graph.convolution(node)
    if conv is None or conv.transposed or not has_constants(graph, node):
        return False
    if conv.groups > 1 and not conv.groups == conv.inputs == conv.outputs:
        return False
    return all(a.stride == 1 and a.begin + a.end == a.span - 1 and a.begin % a.dilation == 0 for a in conv.axes)


def bypass_at(analysis: Analysis, concat: Node, positive: set[str]) -> Bypass | None:
    """With the longest branch that can carry the other input. It is whole if it starts from the same tensor."""
    graph = analysis.graph
    kept = [name for name in concat.inputs if name in analysis.picks]
    if len(concat.inputs) != 2 or len(kept) != 1:
        return None
    family = analysis.families[kept[0]]
    if family.pinned or family.nodes:
        return None
    branch: list[Node] = []
    [name] = [name for name in concat.inputs if name not in kept]
    while graph.sole_consumer(name) and (node := graph.producer(name)):
        if not (kept[0] in positive if node.op == "Relu" else _can_carry(graph, node)):
            break
        branch.append(node)
        name = node.inputs[0]
    while branch and branch[-1] not in analysis.mixers:
        branch.pop()
    return Bypass(kept[0], tuple(reversed(branch))) if branch else None


def is_whole(analysis: Analysis, bypass: Bypass) -> bool:
    start = analysis.picks.get(bypass.branch[0].inputs[0])
    return start is not None and start.root == analysis.picks[bypass.kept].root


def last_layer(analysis: Analysis, bypass: Bypass) -> Bypass:
    last = max(place for place, node in enumerate(bypass.branch) if node in analysis.mixers)
    return replace(bypass, branch=bypass.branch[last:])


def _widened(weights: Array, conv: Convolution, lanes: int) -> Array:
    """The weights with `lanes` further outputs, which repeat as many further inputs."""
    extra = np.arange(lanes)
    centre = [axis.begin // axis.dilation for axis in conv.axes]
    if conv.depthwise:
        width, columns = 1, np.zeros_like(extra)
    else:
        width, columns = conv.inputs + lanes, conv.inputs + extra
    result = np.zeros((conv.outputs + lanes, width, *conv.kernel), weights.dtype)
    result[: conv.outputs, : weights.shape[1]] = weights
    taps = result.reshape(len(result), width, conv.taps)
    taps[conv.outputs + extra, columns, np.ravel_multi_index(centre, conv.kernel)] = 1
    return result


def carried(edit: Edit, bypass: Bypass, view: View, lanes: int, multiple: int) -> View:
    """The branch on a view that ends in `lanes` further channels. The result ends in them too."""
    for node in bypass.branch:
        conv = edit.convolution(node)
        if conv is None:
            view = replace(view, tensor=edit.clone(node, [view.tensor])[0])
            continue
        order = padded(conv.outputs + lanes, multiple)
        weights = _widened(value_of(edit, node.inputs[1]), conv, lanes)
        if conv.depthwise:
            weights = weights[order]
        else:
            wider = replace(conv, inputs=conv.inputs + lanes, outputs=conv.outputs + lanes)
            weights = scattered(weights, wider, view, order)
        inputs = [view.tensor, edit.store(weights, node.inputs[1])]
        if node.input(2):
            bias = value_of(edit, node.inputs[2])
            inputs.append(edit.store(np.concatenate([bias, np.zeros(lanes, bias.dtype)])[order], node.inputs[2]))
        view = View.holding(edit.clone(node, inputs, group=len(order) if conv.depthwise else 1)[0], order)
    return view
