"""Moves the work that a detector's head does at each position ahead of the reshapes that flatten its maps.

A head is whatever can be followed from such a reshape: see `positions` for the moves, and `work` for the arithmetic.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from rewriter.pass_api import DLAS, Candidate, Context, Edit, Example, Graph, Node, Pass, Refusal, Traits, operators
from rewriter.pass_api.internal import Array, connected, counted

from ...common.channelwise import joins_channels
from ...common.marks import LEVELS, is_open, would_undo
from ...common.tensors import is_float
from ..positions import MOVES, Level, Levels, Lost, laid_out, moved
from .maps import Map, Maps, Writer, runs_of
from .work import MOST_RUNS, computed

_ENTRIES = operators.RESHAPES | {"Transpose"}


class DecodeByLevel(Pass):
    """A head such as YOLO's flattens its feature maps, joins them and decodes the result in three axes, all of which
    falls back to the GPU. The pass does that work on each map in NCHW, and flattens last. It follows reshapes,
    Transposes, Concat, Split, Slice and Gather; Add, Sub, Mul, Max, Min and the DLA's activations; and Softmax, 1x1
    Conv, MatMul by a constant and ReduceSum across the channels, in up to 32 groups. Any other operator, such as Exp,
    ends the head and stays on the GPU. Anchors and strides are stored in full, since the DLA broadcasts only over whole
    channels. Transposes to channels-last run on an Orin's DLA, and on a Xavier's GPU.

    The DLA's Softmax is approximate, which verification on a CPU cannot see: check the accuracy on the board, or skip
    this pass. In INT8 the Concat of boxes and scores has one scale for both, so keep the head in FP16.

    Refusals:
        too-many-slices: The result would take too many Slices on one level.
    """

    summary = "Decode a detector's boxes and scores level by level in NCHW, ahead of its reshapes, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-rank",), marks=(LEVELS,))
    example = Example(
        "float[1,16,8,8] x1, float[1,16,4,4] x2",
        before="a = Reshape(x1, [1,16,64]); b = Reshape(x2, [1,16,16]); c = Concat<axis=2>(a, b); y = Sigmoid(c)",
        after="""a = Sigmoid(x1); b = Reshape(a, [1,16,64]); c = Sigmoid(x2); d = Reshape(c, [1,16,16])
                 y = Concat<axis=2>(b, d)""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        trace = _Trace(graph, context)
        for node in graph.nodes:
            if _joins_dynamic_levels(graph, node):
                yield Refusal(node, "dynamic-shape", "the levels that it joins have dynamic shapes; use --static")
            elif any(name in trace.known for name in node.inputs) or trace.enters_at(node):
                with contextlib.suppress(Lost):
                    trace.follow(node)
            elif _is_entry(graph, node):
                yield would_undo(node)
        ports = {node: [name for name in (*node.inputs, *node.outputs) if name in trace.known] for node in trace.made}
        for head in connected(ports):
            yield from _candidates(trace, head)


def _joins_dynamic_levels(graph: Graph, node: Node) -> bool:
    if node.op != "Concat" or graph.info(node.outputs[0]).static is not None:
        return False
    sources = [graph.producer(name) for name in node.inputs]
    return all(each and each.op == "Reshape" and (graph.info(each.inputs[0]).rank or 0) >= 4 for each in sources)


def _is_map(graph: Graph, name: str) -> bool:
    info = graph.info(name)
    return is_float(graph, name) and info.rank == 4 and bool(info.size) and not graph.is_constant(name)


def _is_entry(graph: Graph, node: Node) -> bool:
    return node.op in _ENTRIES and _is_map(graph, node.inputs[0])


class _Trace:
    """What is known of the tensors behind the shuffles of one graph."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context, self.maps = graph, context, Maps()
        self.known: dict[str, Levels] = {}
        self.made: dict[Node, list[Map]] = {}  # the nodes that were followed, and the maps that stand for each
        self.worked: set[str] = set()  # the tensors behind a node that computes
        self._sources: dict[str, Array] = {}

    def enters_at(self, node: Node) -> bool:
        return _is_entry(self.graph, node) and is_open(node, self.context)

    def follow(self, node: Node) -> None:
        count = len(self.maps.all)
        results = self._moved(node) if node.op in MOVES else [self._computed(node)]
        self.known.update(zip(node.outputs, results, strict=True))
        self.made[node] = self.maps.all[count:]
        if node.op not in MOVES or not self.worked.isdisjoint(node.inputs):
            self.worked.update(node.outputs)

    def _computed(self, node: Node) -> Levels:
        if len(node.outputs) != 1:
            raise Lost
        return computed(self.graph, node, self.known, self.maps)

    def _moved(self, node: Node) -> list[Levels]:
        names = node.inputs if node.op == "Concat" else node.inputs[:1]
        if all(name in self.known for name in names):
            inputs = [self.known[name] for name in names]
        elif self.enters_at(node):
            inputs = [Levels((Level.of_map(self.graph.info(names[0]).static or (), self._planes_of(names[0])),))]
        else:
            raise Lost
        results = moved(self.graph, node, inputs)
        first = results[0].parts[0]
        if results[0].axis is None and first.span == range(2, 4) and first.shape[2:] == first.grid:
            raise Lost  # it is a map again, and the head has ended
        return results

    def _planes_of(self, name: str) -> Array:
        """Those of a Concat along the channels are its inputs', so that no Slice has to undo it."""
        source = self.graph.producer(name)
        parts = source.inputs if source and joins_channels(self.graph, source) else (name,)
        if any(part in self.known or not _is_map(self.graph, part) for part in parts):
            parts = (name,)
        for part in parts:
            if part not in self._sources:
                channels = (self.graph.info(part).static or ())[1]
                self._sources[part] = self.maps.add(channels, partial(_existing, part))
        return np.concatenate([self._sources[part] for part in parts])


def _existing(name: str, edit: Edit) -> str:
    return name


def _exits(trace: _Trace, head: list[Node]) -> list[str]:
    """The computed tensors that are seen from outside the head.

    A Shape needs none of them, as its result is known. But if it stays, so do the nodes ahead of it, and a Split cannot
    stay once one of its outputs is replaced.
    """
    graph = trace.graph
    seen, measured = [], []
    for node in head:
        is_dead = not any(map(graph.consumers, node.outputs))
        for name in node.outputs:
            if name not in trace.worked:
                continue
            outside = {reader.op for reader in graph.consumers(name) if reader not in trace.made}
            if is_dead or graph.is_output(name) or outside - {"Shape"}:
                seen.append(name)
            elif outside:
                measured.append(name)
    splits = (node for node in head if node.op == "Split")
    return seen + measured if any(name in seen for node in splits for name in node.outputs) else seen


def _candidates(trace: _Trace, head: list[Node]) -> Iterator[Candidate | Refusal]:
    graph, exits = trace.graph, _exits(trace, head)
    levels = [part for name in exits for part in trace.known[name].parts]
    if not any(level.span for level in levels):
        return
    if moved_back := next((node for node in head if LEVELS in node.marks), None):  # behind another pass's reshape
        yield would_undo(moved_back)
        return
    if any(len(runs_of(level.planes)) > MOST_RUNS for level in levels):
        yield Refusal(head[0], "too-many-slices", f"its result would take more than {MOST_RUNS} Slices on one level")
        return
    work = counted(sum(1 for node in head if node.op not in MOVES), "node")
    summary = f"run {work} of a head on the NCHW maps of {counted(len({level.grid for level in levels}), 'level')}"
    sources = [graph.producer(node.inputs[0]) for node in head if node.inputs[0] not in trace.known]
    nodes = [*head, *dict.fromkeys(node for node in sources if node and node.op == "Concat")]
    yield Candidate(nodes, partial(_build, trace, head, exits, False), summary, {"form": "shuffle"})
    if any(level.inner > 1 and 1 < level.outer <= MOST_RUNS for level in levels):
        yield Candidate(nodes, partial(_build, trace, head, exits, True), summary, {"form": "rank-4"})


def _build(trace: _Trace, head: Sequence[Node], exits: Sequence[str], in_rank_4: bool, edit: Edit) -> None:
    writer = Writer(edit, trace.maps)
    for node in head:
        for each in trace.made[node]:
            writer.written(each)
    for name in exits:
        tensor, parts = trace.known[name], []
        for level in tensor.parts:
            apart = in_rank_4 and level.inner > 1 and level.outer <= MOST_RUNS
            rows = level.planes.reshape(level.outer if apart else 1, -1)
            parts.append(laid_out(edit, level, [writer.gathered(row) for row in rows]))
        edit.replace(name, parts[0] if len(parts) == 1 else edit.op("Concat", *parts, axis=tensor.axis))
