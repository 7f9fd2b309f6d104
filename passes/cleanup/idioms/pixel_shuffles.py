"""Gives a pixel shuffle over dynamic lengths the operator that needs no computed shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass
from rewriter.pass_api.internal import counted

from ...common.refold import Layout
from ...folds.merge_pixel_shuffles.patterns import FINDERS, Shuffle
from ..sweeps import TIDIES_BY_VALUE, Place, sweep

_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)  # that every runtime shuffles


class UnifyPixelShuffles(Pass):
    """A constant can give a Reshape only one dynamic length, so a fold of an image whose height and width are dynamic
    computes its shapes. DepthToSpace and SpaceToDepth need none. This runs after all other passes, which work on the
    Transposes. The blocks must be square, with their channels innermost.
    """

    summary = "Write the Reshapes and the Transpose of a dynamic pixel shuffle as DepthToSpace or SpaceToDepth"
    traits = TIDIES_BY_VALUE
    example = Example(
        "float[1,12,h,w] x => float[1,3,p,q] y",
        before="""s = Shape<start=2>(x); t = Concat<axis=0>([1,2,2,3], s); a = Reshape(x, t)
                  b = Transpose<perm=[0,3,4,1,5,2]>(a); u = Mul(s, 2); v = Concat<axis=0>([1,3], u)
                  y = Reshape(b, v)""",
        after="y = DepthToSpace<blocksize=2>(x)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        computed = (node for node in graph.nodes if node.op == "Reshape" and not graph.is_constant(node.input(1)))
        shuffles = [each for node in computed if (each := FINDERS["Reshape"](graph, node)) and _is_plain(graph, each)]
        if shuffles:
            places = [Place(each.output, [each.source], partial(_write, each)) for each in shuffles]
            nodes: list[Node] = [node for each in shuffles for node in each.nodes]
            yield sweep(nodes, places, f"give {counted(len(shuffles), 'pixel shuffle')} one operator")


def _is_plain(graph: Graph, shuffle: Shuffle) -> bool:
    layout = shuffle.layout
    is_square = len(layout.factors) == 2 and layout.factors[0] == layout.factors[1] > 1
    is_in_order = np.array_equal(layout.places, Layout.of(layout.factors, layout.channels).places)
    return is_square and is_in_order and graph.info(shuffle.source).dtype in _TYPES


def _write(shuffle: Shuffle, edit: Edit, sources: Sequence[str]) -> str:
    """A copy of the last Reshape, so that it keeps the marks of the pass that made it."""
    op = "DepthToSpace" if shuffle.unfolds else "SpaceToDepth"
    return edit.clone(shuffle.nodes[0], sources, op, allowzero=None, blocksize=shuffle.layout.factors[0])[0]
