"""Pads channels to the multiples that Tensor Cores need, by growing weights across whole regions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from types import MappingProxyType

import numpy as np

from rewriter.pass_api import (
    Candidate,
    Carrier,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Pass,
    Refusal,
    Traits,
    convolutions,
    operators,
)
from rewriter.pass_api.internal import connected

from ...common.marks import PLACED
from ...common.stored_plans import pads_heads
from ...common.traits import only_on_rtx
from . import attention, handlers, layers
from .analysis import Analysis, Step
from .spaces import Layouts, Space

# Which borders may get a node: a Pad where a tensor enters, a Slice where one leaves.
_BORDERS = {"both": (True, True), "none": (False, False), "pad": (True, False), "slice": (False, True)}
_MOST_LISTED = 4  # sizes in a summary
_THIN_INPUT = 4  # channels; engines have kernels of their own for such inputs


class PadChannels(Pass):
    """Channels that are no multiple of 8 (32 in INT8) cost reformats or slower kernels, as in pruned models. The
    weights of the layers that write and read them grow together, so the usual case adds no node. The pass covers Conv
    and ConvTranspose of any rank and any groups, and MatMul and Gemm with constant weights. Padding passes through
    residual Adds, Concat, Split, squeeze-and-excitation blocks, pools, norms and reshapes, and through attention,
    whose heads grow one by one.

    It stops at an operator that mixes channels, or could turn the new ones into Inf or NaN; a Pad or a Slice is added
    there only if that pays. Multiples of 8, 16, 32 and 64 are tried (32 and 64 in INT8), unless `--multiple` fixes one.

    Refusals:
        already-aligned: The channels are multiples already.
        exceeds-cbuf: Padded, a convolution would no longer fit the DLA's buffer.
    """

    summary = "Pad channels to the multiples that Tensor Cores need, growing the weights of whole regions"
    traits = Traits(marks=(PLACED,), composes=True, resizes_layers=True)
    traits_by_kind = MappingProxyType({"thin-input": only_on_rtx(traits)})
    example = Example(
        "float[1,64,8,8] x",
        before="a = Conv(x, float[45,64,1,1]); b = Relu(a); y = Conv(b, float[64,45,1,1])",
        after="a = Conv(x, float[48,64,1,1]); b = Relu(a); y = Conv(b, float[64,48,1,1])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        analysis = Analysis(graph, pads_heads(context))
        geometry = dict((yield from convolutions(graph, lambda conv: True)))
        for node in graph.nodes:
            if node in geometry:
                analysis.add(node, layers.convolution(analysis, node, geometry[node], context))
            elif step := _step_of(analysis, node):
                analysis.add(node, step)
        analysis.mark_exits()
        multiples = (context.multiple,) if context.multiple else context.target.multiples
        aligned = Layouts(multiples[0], set())
        unaligned = {node: _unaligned(step, aligned) for node, step in analysis.steps.items()}
        for node, conv in geometry.items():
            if not unaligned[node]:
                yield Refusal(node, "already-aligned", f"{conv}: the channels are multiples of {multiples[0]}")
        for region in connected({node: spaces for node, spaces in unaligned.items() if spaces}):
            yield from _candidates(analysis, region, multiples, aligned)


def _step_of(analysis: Analysis, node: Node) -> Step | None:
    if node.op in operators.PRODUCTS:
        return layers.matrix_product(analysis, node) or attention.product(analysis, node)
    return handlers.step_of(analysis, node)


def _unaligned(step: Step, aligned: Layouts) -> list[Space]:
    parts = [part.root for space in step.spaces for part in space.parts]
    return [space for space in (*step.spaces, *parts) if aligned(space).padded]


def _summary(spaces: Sequence[Space], sizes: Sequence[int]) -> str:
    pairs = zip(spaces, sizes, strict=True)
    grown = list(dict.fromkeys(f"{space.size} to {size}" for space, size in pairs if size != space.size))
    if len(grown) > _MOST_LISTED:
        grown[_MOST_LISTED:] = ["..."]
    return f"pad channels {', '.join(grown)}"


def _candidates(
    analysis: Analysis, region: Sequence[Node], multiples: Sequence[int], aligned: Layouts
) -> Iterator[Candidate]:
    weighted = [node for node in region if node.op in operators.WEIGHTED]
    if not weighted:
        return
    tops = dict.fromkeys(space for node in region for space in analysis.steps[node].spaces)
    spaces = list(dict.fromkeys(part for space in tops for part in space.family()))
    offered = {tuple(space.size for space in spaces)}
    settled = {space for space in spaces if not aligned(space).padded}
    for border, (enter, leave) in _BORDERS.items():
        held = (s for s in spaces if s.fixed or (s.entered and not enter) or (s.left and not leave))
        fixed = {part for space in held for part in space.family()} | settled
        for multiple in multiples:
            layouts = Layouts(multiple, fixed)
            sizes = tuple(layouts(space).size for space in spaces)
            if sizes in offered:
                continue
            offered.add(sizes)
            grown = {space for space, size in zip(spaces, sizes, strict=True) if size != space.size}
            nodes = [node for node in region if not grown.isdisjoint(analysis.steps[node].spaces)]
            params: dict[str, int | str] = {"multiple": multiple, "border": border}
            thin = any(s.entered and s.size <= _THIN_INPUT for s in grown)
            build, kind = partial(_build, analysis, nodes, layouts), "thin-input" if thin else ""
            yield Candidate([weighted[0], *nodes], build, _summary(spaces, sizes), params, kind, late=thin)


def _build(analysis: Analysis, nodes: Sequence[Node], layouts: Layouts, edit: Edit) -> None:
    def place(name: str) -> tuple[Space, int]:
        port = analysis.ports[name]
        return port.space, port.axis + len(edit.sizes(name, 1 - port.axis))

    def enter(name: str, data: str) -> str:
        space, axis = place(name)
        layout = layouts(space)
        rank = axis - analysis.ports[name].axis
        if layout.at_end:
            return edit.pad(data, {axis: (0, layout.size - space.size)}, rank)
        sources = layout.spread(np.arange(space.size), 0, fill=space.size)
        return edit.op("Gather", edit.pad(data, {axis: (0, 1)}, rank), edit.ints(sources.tolist()), axis=axis)

    def leave(name: str, twin: str) -> str:
        space, axis = place(name)
        layout = layouts(space)
        if layout.at_end:
            return edit.slice(twin, {axis: (0, space.size)}) if layout.padded else twin
        return edit.op("Gather", twin, edit.ints(layout.positions.tolist()), axis=axis)

    carrier = Carrier(edit, nodes, enter, leave)
    for node in nodes:
        step = analysis.steps[node]
        carrier.step(node, step.inputs | step.outputs, partial(step.rewrite, layouts))
    carrier.close()
