"""Moves constant scales and shifts forward, into the weights of the layers that read them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from rewriter.pass_api import (
    GPUS,
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Pass,
    Refusal,
    Refused,
    Traits,
    arguments,
    operators,
    value_of,
)
from rewriter.pass_api.internal import Array, connected, counted

from ...common.affine import AFFINE, chain_of, data_input, is_affine
from ...common.marks import GAINLESS, is_open
from ...common.spellings import ends_a_spelled_norm
from ...common.tensors import has_constants, is_float
from ...common.traits import only_on_classic
from ..layers import HARMLESS
from .paths import Paths, Port, data_of, picks, width
from .weights import absorbed, bias_after

_NORMS = operators.TRAILING_NORMS | {"InstanceNormalization"}
_GAIN = "gain"  # the kind of a candidate that empties a norm


class FoldAffineForward(Pass):
    """A BatchNormalization, or a constant Mul and Add, that follows an activation cannot be folded into the layer
    ahead, and runs as a kernel of its own. It can be folded into the Conv, MatMul or Gemm behind it. So can the gain
    and the bias of a layer, RMS or instance norm, though that saves no kernel.

    On the way it may pass Pads that copy, Concat, Split, Slice, reshapes, Transposes, Resizes, means and pools. Zero
    padding is never shifted: a convolution that pads gets a bias for each position, which needs fixed sizes. Readers
    that cannot absorb it keep the old nodes. It never passes a Q/DQ pair.

    Refusals:
        border-would-change: A layer pads with zeros where the merged one would see other values.
        negative-scale: A scale is negative, and would have to pass a maximum.
    """

    summary = "Fold a scale and a shift that follow an activation into the next convolution or MatMul"
    targets = GPUS
    traits = only_on_classic(Traits(least_gain_us=1, rescales=True, composes=True))
    traits_by_kind = MappingProxyType(
        {_GAIN: replace(traits, marks=(GAINLESS,), proven_on=(), doubt="it saves no kernel")}
    )
    example = Example(
        "float[1,16,100] x",
        before="""a = Relu(x); b = Mul(a, float[16,1]); c = Add(b, float[16,1])
                  d = Pad<mode="reflect">(c, [0,0,1,0,0,1]); y = Conv(d, float[32,16,3])""",
        after='a = Relu(x); b = Pad<mode="reflect">(a, [0,0,1,0,0,1]); y = Conv(b, float[32,16,3], float[32])',
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        moves = []
        for node in graph.nodes:
            for start in _starts(graph, node) if node.op in AFFINE or node.op in _NORMS else ():
                paths = Paths(graph, start.has_shift)
                readers = graph.consumers(start.result.name)
                taken = [paths.take(reader, start.result) for reader in readers]
                is_whole = all(taken) and not graph.is_output(start.result.name)
                is_allowed = all(is_open(each, context, *HARMLESS) for each in (*start.nodes, *paths.steps))
                if any(taken) and is_allowed and (is_whole or not start.is_norm):
                    moves.append(_Move(start, paths.steps))
                    break
                if paths.obstacles:
                    yield Refusal(node, paths.obstacles[0].code, str(paths.obstacles[0]))
                    break
        places = {node: place for place, node in enumerate(graph.nodes)} if moves else {}
        for group in connected({move: move.steps for move in moves}):
            yield _candidate(graph, [move for move in group if _agrees(move, group[0])], places)


@dataclass(frozen=True)
class _Start:
    """Nodes that scale and shift the channels of `source`, or one norm."""

    nodes: tuple[Node, ...]
    source: str
    result: Port

    @property
    def is_norm(self) -> bool:
        return self.nodes[0].op in _NORMS

    @property
    def has_shift(self) -> bool:
        return bool(self.nodes[0].input(2)) if self.is_norm else any(n.op not in ("Mul", "Div") for n in self.nodes)


@dataclass(frozen=True, eq=False)
class _Move:
    start: _Start
    steps: Mapping[Node, int]


def _agrees(move: _Move, first: _Move) -> bool:
    """Moves that meet at a Concat or a layer are made as one. A norm's goes alone, as it leaves a mark."""
    return move is first or not (move.start.is_norm or first.start.is_norm)


def _norm_start(graph: Graph, node: Node, rank: int) -> Iterator[_Start]:
    is_trailing = node.op in operators.TRAILING_NORMS
    port = Port(node.outputs[0], rank - 1 if is_trailing else 1)
    if GAINLESS in node.marks or len(node.outputs) > 1 or not has_constants(graph, node):
        return
    if is_trailing and arguments.axes(graph, node) != [port.axis]:
        return
    if all(graph.info(name).static == (width(graph, port),) for name in node.inputs[1:] if name):
        yield _Start((node,), node.inputs[0], port)


def _starts(graph: Graph, node: Node) -> Iterator[_Start]:
    """For each axis that the channels may be on, the chain that begins at a node."""
    source = data_input(graph, node)
    rank = graph.info(source).rank or 0
    if rank < 2 or graph.is_constant(source) or not is_float(graph, source):
        return
    if node.op in _NORMS:
        yield from _norm_start(graph, node, rank)
        return
    ahead = graph.producer(source) if graph.sole_consumer(source) else None
    if (ahead and ahead.op in operators.WEIGHTED) or ends_a_spelled_norm(graph, node):  # it belongs to that
        return
    for axis in dict.fromkeys((1, rank - 1)):
        channels = width(graph, Port(source, axis))
        if not channels or (ahead and is_affine(graph, ahead, data_input(graph, ahead), channels, rank, axis)):
            continue
        chain: list[Node] = []
        name = source
        reader: Node | None = node
        while reader and is_affine(graph, reader, name, channels, rank, axis):
            chain.append(reader)
            name = reader.outputs[0]
            reader = graph.sole_consumer(name)
        if chain:
            yield _Start(tuple(chain), source, Port(name, axis))


def _candidate(graph: Graph, moves: Sequence[_Move], places: Mapping[Node, int]) -> Candidate:
    steps = {node: axis for move in moves for node, axis in move.steps.items()}
    steps = dict(sorted(steps.items(), key=lambda step: places[step[0]]))
    starts = [move.start for move in moves]
    layers = [node for node in steps if node.op in operators.WEIGHTED]
    biases = [bias for node in layers if (bias := bias_after(graph, node))]
    nodes = list(dict.fromkeys([*(node for start in starts for node in start.nodes), *steps, *biases]))
    if starts[0].is_norm:
        what = f"the gain of {starts[0].nodes[0].op}"
    else:
        what = ", ".join(dict.fromkeys(node.op for start in starts for node in start.nodes))
    summary = f"fold {what} into the next {counted(len(layers), 'layer')}"
    return Candidate(nodes, partial(_build, moves, steps), summary, kind=_GAIN if starts[0].is_norm else "")


class _Owing(NamedTuple):
    """`data` times `scale` plus `shift` has the values of an old tensor."""

    data: str
    scale: Array
    shift: Array | None


def _begun(edit: Edit, start: _Start) -> _Owing:
    channels = width(edit.graph, start.result)
    if not start.is_norm:
        scale, shift = chain_of(edit, start.nodes, start.source, channels)
        return _Owing(start.source, scale, shift if start.has_shift else None)
    norm = start.nodes[0]
    gain, *bias = (value_of(edit, name) for name in norm.inputs[1:] if name)
    neutral = [edit.store(np.ones_like(gain)), *(edit.store(np.zeros_like(each)) for each in bias)]
    [data] = edit.clone(norm, [start.source, *neutral])
    return _Owing(data, gain.astype(np.float64), bias[0].astype(np.float64) if bias else None)


def _joined(edit: Edit, node: Node, parts: Sequence[_Owing]) -> _Owing:
    [data] = edit.clone(node, [part.data for part in parts])
    shifts = [np.zeros_like(part.scale) if part.shift is None else part.shift for part in parts]
    has_shift = any(part.shift is not None for part in parts)
    return _Owing(data, np.concatenate([part.scale for part in parts]), np.concatenate(shifts) if has_shift else None)


def _passed(edit: Edit, node: Node, axis: int, owing: _Owing) -> list[_Owing]:
    if node.op in operators.MAXIMA and (owing.scale < 0).any():
        raise Refused("negative-scale", f"a negative scale would turn the {node.op} into a minimum")
    results = zip(edit.clone(node, [owing.data, *node.inputs[1:]]), picks(edit.graph, node, axis) or (), strict=True)
    return [
        _Owing(data, owing.scale[each], None if owing.shift is None else owing.shift[each]) for data, each in results
    ]


def _build(moves: Sequence[_Move], steps: Mapping[Node, int], edit: Edit) -> None:
    graph = edit.graph
    starts = {move.start.result.name: move for move in moves}
    owing: dict[str, _Owing] = {}
    renewed: dict[str, str] = {}  # the results of layers, which a later step may read

    def read(node: Node, name: str) -> _Owing:
        if name in starts and node in starts[name].steps and name not in owing:
            begun = _begun(edit, starts[name].start)
            owing[name] = begun._replace(data=renewed.get(begun.data, begun.data))
        if name in owing and (name not in starts or node in starts[name].steps):
            return owing[name]
        return _Owing(renewed.get(name, name), np.ones(width(graph, Port(name, steps[node]))), None)

    for node, axis in steps.items():
        parts = [read(node, name) for name in data_of(node)]
        if node.op in operators.WEIGHTED:
            old, new = absorbed(edit, node, *parts[0])
            renewed[old] = new
            edit.replace(old, new)
        elif node.op == "Concat":
            owing[node.outputs[0]] = _joined(edit, node, parts)
        else:
            owing.update(zip(node.outputs, _passed(edit, node, axis, parts[0]), strict=True))
