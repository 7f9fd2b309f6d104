"""One spelling for a group norm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Pass, Traits, operators
from rewriter.pass_api.internal import Array

from ...common import spellings
from ...common.norms import scaled
from ...common.releases import can_write, is_at_least

_NATIVE_INSTANCE_NORM = (10, 0)  # before this release it is a plugin
_STEPS = operators.RESHAPES | {"Add", "Mul"}


@dataclass
class _GroupNorm:
    """`nodes` normalize `groups` runs of the channels of `data`, and apply a gain and a bias.

    Those have a value for each channel, or a single one if no node applies them.
    """

    data: str
    core: Node
    channels: int
    groups: int
    nodes: list[Node]
    gain: Array
    bias: Array


class UnifyGroupNorms(Pass):
    """A norm of groups of channels, between Reshapes, becomes GroupNormalization, from opset 21 and TensorRT 10.9 on.

    Otherwise it is spelled as PyTorch and Paddle do, around an InstanceNormalization. That is a plugin before TensorRT
    10.0, so other norms become one only for a later release. With a group for each channel, it stands alone.
    """

    summary = "Give group norms one spelling"
    targets = GPUS
    traits = Traits(tidies=True)
    example = Example(
        "float[1,8,6,6] x",
        """g = Reshape(x, [0,2,-1]); i = InstanceNormalization(g, [1.0,1.0], [0.0,0.0]); r = Reshape(i, [1,8,6,6])
        m = Mul(r, float[8,1,1]); y = Add(m, float[8,1,1])""",
        "y = GroupNormalization<num_groups=2>(x, ...)",
        opset=21,
        tensorrt_version="10.9",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        cores = [node for node in graph.nodes if node.op in ("InstanceNormalization", "LayerNormalization")]
        has_operator = bool(cores) and can_write(graph, context.target, "GroupNormalization")
        for core in cores:
            if not (norm := _group_norm(graph, core)):
                continue
            is_per_channel = norm.groups == norm.channels
            if has_operator and not is_per_channel:
                yield Candidate(norm.nodes, partial(_fuse, norm, "GroupNormalization"), "fuse a GroupNormalization")
            elif core.op == "InstanceNormalization" or is_at_least(context.target, _NATIVE_INSTANCE_NORM):
                if is_per_channel:
                    yield Candidate(norm.nodes, partial(_fuse, norm, "InstanceNormalization"), "fuse an instance norm")
                elif not _is_spelled(graph, norm):
                    yield Candidate(norm.nodes, partial(_respell, norm), "spell a group norm as PyTorch does")


def _is_spelled(graph: Graph, norm: _GroupNorm) -> bool:
    ops = [node.op for node in norm.nodes]
    is_flat = graph.info(norm.core.inputs[0]).rank == 3
    return is_flat and ops[:3] == ["Reshape", "InstanceNormalization", "Reshape"]


def _by_channel(graph: Graph, constant: str, tensor: str, channels: int) -> Array | None:
    """A constant's value for each channel. It meets `tensor`, which is a reshape of the data with the same batch."""
    value, shape = graph.constant(constant), graph.info(tensor).shape
    if value is None or shape is None or value.ndim > len(shape):
        return None
    value = value.astype(np.float64).reshape((1,) * (len(shape) - value.ndim) + value.shape)
    varying = max((axis for axis, size in enumerate(value.shape) if size > 1), default=0)
    leading = [size for size in shape[1 : varying + 1] if isinstance(size, int)]
    if value.shape[0] != 1 or len(leading) < varying or 0 in leading or channels % math.prod(leading):
        return None
    spread = np.broadcast_to(value.reshape(value.shape[1 : varying + 1]), leading)
    return np.repeat(spread.reshape(-1), channels // spread.size)


def _start(graph: Graph, core: Node) -> _GroupNorm | None:
    """The norm up to its core, which treats all groups alike."""
    grouped, first = graph.info(core.inputs[0]).shape or (), graph.producer(core.inputs[0])
    nodes = [first, core] if first and first.op == "Reshape" and graph.sole_consumer(core.inputs[0]) else [core]
    data = nodes[0].inputs[0]
    shape = graph.info(data).shape or ()
    if not 3 <= len(shape) <= 5 or len(grouped) < 3 or shape[0] != grouped[0] or len(core.outputs) > 1:
        return None
    channels, groups = shape[1], grouped[1]
    if not isinstance(channels, int) or not isinstance(groups, int) or not groups or not channels or channels % groups:
        return None
    if core.op == "LayerNormalization" and (len(nodes) == 1 or core.attribute("axis", -1) % len(grouped) != 2):
        return None
    gain, bias = graph.constant(core.inputs[1]), graph.constant(core.inputs[2]) if core.input(2) else np.zeros(())
    if gain is None or bias is None or (gain != 1).any() or bias.any():
        return None
    return _GroupNorm(data, core, channels, groups, nodes, np.ones(()), np.zeros(()))


def _group_norm(graph: Graph, core: Node) -> _GroupNorm | None:
    """Follows a norm through reshapes, gains and biases, up to the last tensor that has the shape of its data."""
    norm, found = _start(graph, core), None
    name = core.outputs[0]
    while norm and (node := graph.sole_consumer(name)) and node.op in _STEPS:
        gain, bias, shape = norm.gain, norm.bias, graph.info(node.outputs[0]).shape or ()
        if shape[:1] != (graph.info(norm.data).shape or ())[:1]:
            break
        if node.op not in operators.RESHAPES:
            value = _by_channel(graph, node.inputs[node.inputs[0] == name], name, norm.channels)
            if value is None or shape != graph.info(name).shape:
                break
            if node.op == "Add":
                bias = bias + value
            else:
                gain, bias = gain * value, bias * value if bias.ndim else bias
        norm = replace(norm, nodes=[*norm.nodes, node], gain=gain, bias=bias)
        name = node.outputs[0]
        if shape == graph.info(norm.data).shape:
            found = norm
    return found


def _fuse(norm: _GroupNorm, op: str, edit: Edit) -> None:
    operands = [edit.literal(np.broadcast_to(each, [norm.channels]), norm.data) for each in (norm.gain, norm.bias)]
    groups = norm.groups if op == "GroupNormalization" else None
    result = edit.op(op, norm.data, *operands, epsilon=norm.core.attribute("epsilon", 1e-5), num_groups=groups)
    edit.replace(norm.nodes[-1].outputs[0], result)


def _respell(norm: _GroupNorm, edit: Edit) -> None:
    result = spellings.group_norm(edit, norm.data, norm.groups, norm.core.attribute("epsilon", 1e-5))
    shape = [-1] + [1] * (len(edit.sizes(norm.data)) - 2)
    edit.replace(norm.nodes[-1].outputs[0], scaled(edit, result, norm.gain.reshape(shape), norm.bias.reshape(shape)))
