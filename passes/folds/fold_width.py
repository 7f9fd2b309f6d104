"""Moves neighbouring positions into the channels, for thin convolutions and long kernels."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from onnx import TensorProto, helper

from rewriter.pass_api import (
    Candidate,
    Carrier,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Pass,
    Refusal,
    Traits,
    convolutions,
    grow_regions,
    operators,
)
from rewriter.pass_api.internal import Size

from ..common import pointwise
from ..common.marks import FOLDED, SCALED
from ..common.polyphase import Fold, Folded, output_length, resized
from ..common.splitting import sum_of_kernel_pieces
from ..common.tensors import sees_its_input
from ..common.traits import only_on_rtx

_THIN = 32  # channels of a group, on either side
_LONG = 32  # taps
_WIDEST = 1024  # channels of a group after folding


def _is_long(conv: Convolution) -> bool:
    return max(conv.kernel) > _LONG


def _keeps_finite(node: Node) -> bool:
    operator = operators.describe(node.op)
    return operator.keeps_finite or operator.changes_type or node.op == "Where"


def _axis(graph: Graph, node: Node, conv: Convolution) -> int | None:
    """The axis to fold: that of a long kernel, or else the innermost that has a length. No axis may have a stride."""
    shape = graph.info(node.inputs[0]).shape
    axes = [i for i in range(len(conv.axes)) if shape is None or shape[i + 2] != 1]
    if not axes or any(axis.stride > 1 for axis in conv.axes):
        return None
    return max(axes, key=lambda i: (conv.kernel[i] > _LONG, i))


class FoldWidth(Pass):
    """Convolutions with few channels, grouped ones included, cannot fill the Tensor Cores. A shuffle moves neighbouring
    positions into the channels ahead of a stack of them, and another moves them back at its end. The layers between get
    more channels and shorter kernels. Where the factor may not divide the length, the tail is padded, masked between
    the layers and cut off at the end. A kernel longer than 32 can also become a sum of kernels of 16 or 32.
    `fold-outputs` serves a stack with no shuffle and no mask.
    """

    summary = "Move neighbouring positions into the channels of thin convolutions and long kernels, a stack at a time"
    traits = Traits(least_gain_us=3, marks=(FOLDED,))  # on small layers it loses as often as it wins
    traits_by_kind = MappingProxyType(
        {"grouped": only_on_rtx(traits), "split-kernel": only_on_rtx(replace(traits, partial_sums=True))}
    )
    example = Example(
        "float[1,8,1024] x",
        before="y = Conv<pads=[19,19]>(x, float[8,8,39])",
        after="... c = Reshape(b, [1,32,256]); d = Conv<pads=[5,5]>(c, float[32,32,11]) ...",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        families: dict[tuple[int, int, bool], dict[Node, Convolution]] = defaultdict(dict)
        for node, conv in (yield from convolutions(graph, lambda conv: not conv.transposed)):
            axis = _axis(graph, node, conv)
            if axis is None or FOLDED in node.marks:
                continue
            if not sees_its_input(conv):
                yield Refusal(node, "pad-exceeds-kernel", f"{conv}: some outputs see only padding")
            elif _is_long(conv) or min(conv.inputs, conv.outputs) // conv.groups <= _THIN:
                # Stored plans name stacks in which scaled and unscaled layers do not mix.
                families[axis, conv.groups, SCALED in node.marks][node] = conv
        if not families:
            return
        followers = {node: names for node in graph.nodes if (names := pointwise.operands(graph, node))}
        for (axis, _, _), convs in families.items():
            ports = {
                node: (*followers.get(node, node.inputs[:1]), node.outputs[0])
                for node in graph.nodes
                if node in convs or node in followers
            }
            for region in grow_regions(graph, ports, convs):
                yield from _candidates(region, {node: convs[node] for node in region if node in convs}, axis)


def _candidates(region: Sequence[Node], convs: Mapping[Node, Convolution], axis: int) -> Iterator[Candidate]:
    first, conv = next(iter(convs.items()))
    what = str(conv) if len(convs) == 1 else f"a stack of {len(convs)} convolutions"
    widest = max(max(c.inputs, c.outputs) // c.groups for c in convs.values())
    thinnest = min(min(c.inputs, c.outputs) // c.groups for c in convs.values())
    has_long = any(map(_is_long, convs.values()))
    kind = "grouped" if conv.groups > 1 and not has_long else ""
    for factor in (4, 2, 8, 16, 32):
        useful = factor == 4 or factor * thinnest <= 128 or (factor <= 8 and has_long)
        sparse = kind == "grouped" and factor > max(4, 2 * max(c.kernel[axis] for c in convs.values()))
        if useful and not sparse and factor * widest <= max(_WIDEST, 4 * widest):
            build = partial(_build, region, convs, axis, factor)
            yield Candidate([first, *region], build, f"fold the width of {what} by {factor}", {"factor": factor}, kind)
    if len(convs) > 1 or not _is_long(conv):
        return
    for taps in (16, 32):
        summary = f"split the kernel of {conv} into summed pieces of {taps} taps"
        yield Candidate([first], partial(_split, first, conv, axis, taps), summary, {"taps": taps}, "split-kernel")


def _split(node: Node, conv: Convolution, axis: int, taps: int, edit: Edit) -> None:
    edit.replace(node.outputs[0], sum_of_kernel_pieces(edit, node, conv, axis, taps))


class _Stack:
    """Rewrites one region. A folded tensor whose length the factor does not divide has a tail of surplus positions."""

    def __init__(self, edit: Edit, region: Sequence[Node], fold: Fold, axis: int) -> None:
        self.edit, self.fold, self.axis, self.factor = edit, fold, axis, fold.count
        self.carrier = Carrier(edit, region, self.enter, self.leave)
        self.inner = {node.outputs[0] for node in region}
        self.lengths: dict[str, list[Size]] = {}  # unfolded, and never read from a tensor that is being replaced
        self.channels: dict[str, int] = {}
        self.finite = all(map(_keeps_finite, region))
        self.mask = functools.cache(self._mask)

    def length(self, name: str) -> list[Size]:
        if name not in self.lengths:
            self.lengths[name] = self.edit.sizes(name, len(self.fold.factors) + 2)[2:]
        return self.lengths[name]

    def blocks(self, lengths: Sequence[Size]) -> list[Size]:
        return [(length + f - 1) // f for length, f in zip(lengths, self.fold.factors, strict=True)]

    def folded(self, name: str, channels: int, lengths: Sequence[Size]) -> str:
        blocks = self.blocks(lengths)
        whole = [n * f for n, f in zip(blocks, self.fold.factors, strict=True)]
        return self.fold.fold(
            self.edit, resized(self.edit, name, whole, [self.factor - 1] * len(whole)), channels, blocks
        )

    def enter(self, name: str, data: str) -> str:
        self.lengths.setdefault(name, self.length(data))
        channels = self.channels.get(name) or self.edit.sizes(name)[1]
        assert isinstance(channels, int)
        return self.folded(data, channels, self.length(name))

    def leave(self, name: str, twin: str) -> str:
        channels = self.edit.sizes(twin)[1]
        assert isinstance(channels, int)
        plain = self.fold.unfold(self.edit, twin, channels // self.factor)
        return self.edit.slice(plain, {self.axis + 2: (0, self.length(name)[self.axis])})

    def _mask(self, channels: int, length: Size) -> str:
        """True at the real positions of a folded tensor."""
        lengths = [length if f > 1 else 1 for f in self.fold.factors]
        one = helper.make_tensor("", TensorProto.FLOAT, [1], [1])
        ones = self.edit.op("ConstantOfShape", self.edit.ints([1, channels, *lengths]), value=one)
        self.edit.declare(ones, [1, channels, *lengths])
        return self.edit.op("Cast", self.folded(ones, channels, lengths), to=TensorProto.BOOL)

    def convolution(self, node: Node, conv: Convolution) -> str:
        edit, source, along = self.edit, node.inputs[0], conv.axes[self.axis]
        self.channels[source] = conv.inputs
        data, before = self.carrier.carried(source), self.length(source)
        after = self.lengths[node.outputs[0]] = [output_length(*each) for each in zip(conv.axes, before, strict=True)]
        length, blocks = before[self.axis], self.blocks(before)[self.axis]
        # The tail must be zero where it stands for padding, and finite everywhere: zero weights multiply it.
        if source in self.inner and blocks * self.factor != length and (along.end or not self.finite):
            mask = self.mask(conv.inputs, length)
            data = edit.beneath_quantizers(data, lambda name: edit.op("Where", mask, name, edit.literal(0, name)))
        folded = Folded.of(conv, self.fold.factors, self.fold.factors)
        wanted, ends = self.blocks(after), []
        for each, taps, n, have in zip(conv.axes, folded.taps, wanted, self.blocks(before), strict=True):
            end = n + taps.last - have
            most = (each.begin + each.end - each.span + self.factor) // self.factor + taps.last
            ends.append(max(end if isinstance(end, int) else most, 0))
        return folded.emit(edit, node, data, ends)

    def cropped(self, name: str, twin: str) -> str:
        """Without the blocks that a convolution makes beyond the end."""
        cuts = {axis: (0, count) for axis, count in enumerate(self.blocks(self.length(name)), 2)}
        return self.edit.requantized(name, self.edit.slice(twin, cuts))


def _build(region: Sequence[Node], convs: Mapping[Node, Convolution], axis: int, factor: int, edit: Edit) -> None:
    first = next(iter(convs.values()))
    stack = _Stack(
        edit, region, Fold.of([factor if i == axis else 1 for i in range(len(first.axes))], first.groups), axis
    )
    members, uncropped = set(region), set(convs)  # a crop waits for the nodes that TensorRT fuses into a convolution
    for node in region:
        if node in convs:
            twin = stack.convolution(node, convs[node])
        else:
            twin = pointwise.emit(edit, node, stack.fold, stack.carrier.carried)
            stack.lengths[node.outputs[0]] = stack.length((pointwise.operands(edit.graph, node) or node.inputs)[0])
        if node in uncropped:
            reader = pointwise.follower(edit.graph, node.outputs[0])
            if reader is not None and reader in members:
                uncropped.add(reader)
            else:
                twin = stack.cropped(node.outputs[0], twin)
        stack.carrier.made(node.outputs[0], twin)
    stack.carrier.close()
