"""Merges convolutions that read one tensor in the same way into one with stacked outputs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from rewriter.pass_api import (
    Candidate,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Pass,
    Refusal,
    Traits,
    value_of,
)

from ..common.marks import KEPT_APART
from ..common.tensors import has_constants
from ..common.traits import only_on_rtx


class MergeSiblings(Pass):
    """One wider convolution reads the input once, and launches one kernel. Slices then take its result apart."""

    summary = "Merge convolutions that share an input and a geometry, such as the two halves of an STFT"
    traits = only_on_rtx(Traits())
    example = Example(
        "float[1,16,100] x",
        before="y1 = Conv(x, float[36,16,3]); y2 = Conv(x, float[36,16,3])",
        after="a = Conv(x, float[72,16,3]); y1 = Slice(a, [0], [36], [1]); y2 = Slice(a, [36], [72], [1])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        families: dict[tuple[str, Convolution], dict[Node, int]] = defaultdict(dict)
        for node in graph.nodes:
            conv = graph.convolution(node) if node.op == "Conv" and KEPT_APART not in node.marks else None
            if conv is not None and conv.groups == 1 and has_constants(graph, node):
                families[node.inputs[0], replace(conv, outputs=0)][node] = conv.outputs
        for (_, conv), widths in families.items():
            if len(widths) > 1:
                merged = replace(conv, outputs=sum(widths.values()))
                yield Candidate(
                    list(widths), partial(_build, widths, merged), f"merge {len(widths)} siblings into {merged}"
                )


def _build(widths: Mapping[Node, int], conv: Convolution, edit: Edit) -> None:
    first = next(iter(widths))
    weights = np.concatenate([value_of(edit, node.inputs[1]) for node in widths])
    inputs = [first.inputs[0], edit.store(weights, first.inputs[1])]
    if any(node.input(2) for node in widths):
        biases = [
            value_of(edit, node.inputs[2]) if node.input(2) else np.zeros(n, weights.dtype)
            for node, n in widths.items()
        ]
        inputs.append(edit.store(np.concatenate(biases), first.input(2)))
    result = edit.clone(first, inputs, **conv.attributes())[0]
    for node, bounds in zip(widths, itertools.pairwise([0, *itertools.accumulate(widths.values())]), strict=True):
        edit.replace(node.outputs[0], edit.slice(result, {1: bounds}))
