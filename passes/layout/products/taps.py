"""Writes 1D convolutions whose padding copies the border as a Gather of their taps and a MatMul."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from rewriter.pass_api import (
    GPUS,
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
    arguments,
    grow_regions,
    operators,
)
from rewriter.pass_api.internal import counted

from ...common.marks import AS_PRODUCT
from ...common.tensors import is_float
from ...common.traits import only_on_classic
from ..moves import HANDLERS, Move, conv_as_product, product_refusal, rank_of

_LAST = (0, 2, 1)
_MOST_TAPS, _MOST_INDICES = 7, 2**18
_BETWEEN = operators.ELEMENTWISE | {"BatchNormalization", "Concat", "Slice", "Split"}


class Conv1dToMatmul(Pass):
    """Classic TensorRT runs a reflect, edge or wrap Pad on linear data and a convolution on packed data, so a chain of
    them, as in ECAPA-TDNN's Res2 blocks, is mostly reformats and short kernels. On channels-last data, one Gather picks
    each output's taps, padding included, and a MatMul does the rest. Myelin compiles those together with the
    activations, norms, sums, Slices and Concats between them.

    The convolution must have one group and no padding of its own.

    Refusals:
        too-large: The kernel has over seven taps, or the signal is so long that the Gather would need over 262,144
            indices.
    """

    summary = "Write 1D convolutions behind reflect, edge and wrap Pads as a Gather and a MatMul on channels-last data"
    targets = GPUS
    traits = only_on_classic(Traits(marks=(AS_PRODUCT,)))
    example = Example(
        "float[1,16,4] x",
        before='a = Pad<mode="reflect">(x, [0,0,1,0,0,1]); y = Conv(a, float[32,16,3])',
        after="""a = Transpose<perm=[0,2,1]>(x); b = Gather<axis=1>(a, int64[12])
                 c = Reshape(b, [1,4,48]); d = MatMul(c, float[48,32]); y = Transpose<perm=[0,2,1]>(d)""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        seeds: dict[Node, Move] = {}
        for node in graph.nodes:
            if (pad := _border_ahead(graph, node)) and (conv := graph.convolution(node)):
                if refusal := _refusal(graph, node, pad, conv):
                    yield refusal
                else:
                    seeds[pad] = _move(pad, partial(_gathered, pad, conv))
                    seeds[node] = _move(node, partial(conv_as_product, node))
        offered: list[list[Node]] = []
        for reach in ("near", "far") if seeds else ():
            moves = _moves(graph, seeds, with_pointwise=reach == "far")
            for region in grow_regions(graph, {node: move.ports for node, move in moves.items()}, seeds):
                if region not in offered:
                    offered.append(region)
                    layers = sorted((node for node in region if node.op == "Conv"), key=lambda node: node not in seeds)
                    summary = f"{counted(len(layers), '1D convolution')} as Gather and MatMul on channels-last data"
                    nodes = list(dict.fromkeys([*layers, *region]))
                    yield Candidate(nodes, partial(_build, region, moves), summary, {"reach": reach})


def _is_plain(graph: Graph, node: Node) -> bool:
    conv = graph.convolution(node) if node.op == "Conv" else None
    if conv is None or conv.groups != 1 or len(conv.axes) != 1:
        return False
    return not (conv.axes[0].begin or conv.axes[0].end or conv.axes[0].same)


def _border_ahead(graph: Graph, node: Node) -> Node | None:
    """The Pad that copies the border for this convolution alone."""
    pad = graph.producer(node.input(0)) if node.op == "Conv" else None
    if pad is None or pad.op != "Pad" or not _is_plain(graph, node) or not is_float(graph, pad.inputs[0]):
        return None
    padding = arguments.padding(graph, pad)
    is_shared = graph.is_output(pad.outputs[0]) or graph.consumers(pad.outputs[0]) != [node]
    return None if is_shared or padding.mode == "constant" or padding.crops or padding.axes != [2] else pad


def _refusal(graph: Graph, node: Node, pad: Node, conv: Convolution) -> Refusal | None:
    length = (graph.info(pad.inputs[0]).shape or (None,))[-1]
    padding = arguments.padding(graph, pad)
    if refusal := product_refusal(graph, node, pad.inputs[0]):
        return refusal
    if not isinstance(length, int):
        return Refusal(node, "dynamic-shape", "the Gather's indices depend on the length; use --static")
    if conv.taps > _MOST_TAPS or conv.taps * length > _MOST_INDICES:
        return Refusal(node, "too-large", f"it would gather {conv.taps} taps at each of {length} positions")
    if padding.mode != "edge" and max(max(pair) for pair in padding.amounts or ()) >= length:
        return Refusal(node, "too-large", "its Pad adds more rows than its data has")
    return None


def _move(node: Node, write: partial[list[str]]) -> Move:
    return Move(dict.fromkeys((node.inputs[0], node.outputs[0]), _LAST), write)


def _moves(graph: Graph, seeds: Mapping[Node, Move], with_pointwise: bool) -> dict[Node, Move]:
    """An activation stays with a convolution that stays, since TensorRT fuses the two."""
    moves: dict[Node, Move] = {}
    for node in graph.nodes:
        source = graph.producer(node.input(0))
        is_fused = node.op in operators.UNARY and source and source.op == "Conv" and source not in moves
        move = seeds.get(node)
        if with_pointwise and not move and _is_pointwise(graph, node):
            move = _move(node, partial(conv_as_product, node))
        elif node.op in _BETWEEN and not is_fused and rank_of(HANDLERS, graph, node) == len(_LAST):
            move = HANDLERS[node.op](graph, node, _LAST)
        if move and all(layout == _LAST and graph.info(name).rank == len(_LAST) for name, layout in move.ports.items()):
            moves[node] = move
    return moves


def _is_pointwise(graph: Graph, node: Node) -> bool:
    conv = graph.convolution(node) if _is_plain(graph, node) else None
    return bool(conv and conv.taps == conv.axes[0].stride == 1 and not product_refusal(graph, node))


def _gathered(pad: Node, conv: Convolution, edit: Edit, inputs: list[str]) -> list[str]:
    """For each output, its taps one after the other along the last axis."""
    padding, (axis,) = arguments.padding(edit.graph, pad), conv.axes
    batch, length, _ = edit.sizes(inputs[0])
    assert padding.amounts and isinstance(length, int)
    places = np.pad(np.arange(length), padding.amounts[2], padding.mode)  # type: ignore[call-overload]
    starts = np.arange(axis.output(len(places))) * axis.stride
    indices = places[starts[:, None] + np.arange(axis.kernel) * axis.dilation]
    taps = edit.op("Gather", inputs[0], edit.store(indices.reshape(-1).astype(np.int64)), axis=1)
    return [edit.reshape(taps, [batch, len(starts), axis.kernel * conv.inputs])]


def _build(region: Sequence[Node], moves: Mapping[Node, Move], edit: Edit) -> None:
    carrier = Carrier(
        edit, region, lambda _, data: edit.transpose(data, _LAST), lambda _, twin: edit.transpose(twin, _LAST)
    )
    for node in region:
        carrier.step(node, moves[node].ports, moves[node].write)
    carrier.close()
