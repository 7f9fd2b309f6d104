"""Pushes Transposes through the operators that do not mind the order of axes, until they cancel or merge."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import MappingProxyType

from rewriter.pass_api import Candidate, Context, Example, Graph, Node, Pass, Refusal, Traits, operators
from rewriter.pass_api.internal import counted

from ..moves import HANDLERS
from .search import Region, Search
from .writer import layout_name, write

_CANCELS = "cancels"  # the kind of a region with fewer Transposes; one with fewer reshapes competes with lifting


class PushTransposes(Pass):
    """Models from TensorFlow have a Transpose on both sides of many convolutions, and TensorRT runs most as copies,
    with reformats beside them. The operators between get another order of axes: activations, broadcasting operators,
    Concat, Split, Slice, Pad, Tile, Gather, reductions, Softmax, norms, global pools, Resize and per-tensor Q/DQ, each
    where its axes allow it. A reshape that only moves axes of size 1 counts as a Transpose, so Keras's Conv1D layers
    stay in four axes.

    A Transpose that cannot cancel moves to the smallest tensor, and more data is never transposed than before. None
    comes between a layer and its Q/DQ nodes, and those around attention's MatMuls stay, as TensorRT fuses them.
    """

    summary = "Push Transposes through elementwise operators, Concat, Pad and reductions until they cancel"
    traits_by_kind = MappingProxyType({_CANCELS: Traits(composes=True)})
    example = Example(
        "float[1,16,8,8] x",
        before="a = Transpose<perm=[0,2,3,1]>(x); b = Add(a, float[16]); c = Relu(b); y = Transpose<perm=[0,3,1,2]>(c)",
        after="a = Add(x, float[1,16,1,1]); y = Relu(a)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not any(node.op == "Transpose" or node.op in operators.RESHAPES for node in graph.nodes):
            return
        search = Search(graph, HANDLERS)
        regions = [search.region({}, [f]) for f in search.families.several if not search.is_attention(f)]
        for moves in search.spreads():
            fewest, _ = search.cheapest(moves)
            regions += search.regions(fewest)
        gainful = [region for region in regions if region.saving > 0 and region.elements_saved >= 0]
        offered: set[tuple[Node, str]] = set()
        for region in sorted(gainful, key=lambda each: each.saving, reverse=True):
            nodes, layout = search.nodes_of(region), layout_name(region)
            if (nodes[0], layout) not in offered:
                offered.add((nodes[0], layout))
                kind = _CANCELS if region.transposes_saved > 0 else ""
                yield Candidate(nodes, partial(write, region), _summary(region), {"layout": layout}, kind)


def _summary(region: Region) -> str:
    if region.transposes_saved > 0:
        effect = f"remove {counted(region.transposes_saved, 'Transpose')}"
    elif region.elements_saved > 0:
        effect = "transpose less data"
    else:
        effect = "remove reshapes"
    return f"{effect} by reordering the axes of {counted(len(region.moves), 'operator')}" if region.moves else effect
