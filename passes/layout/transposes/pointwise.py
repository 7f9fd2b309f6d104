"""Writes pointwise convolutions as MatMul where their data comes or goes with the channels last."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rewriter.pass_api import Candidate, Context, Example, Graph, Node, Pass, Refusal, Traits
from rewriter.pass_api.internal import counted

from ...common.marks import AS_PRODUCT
from ..moves import HANDLERS, Layout, Move, conv_as_product, product_refusal
from .families import arranged, order_of
from .search import Region, Search
from .writer import layout_name, write


class PointwiseToMatmul(Pass):
    """A 1x1 convolution is a MatMul on channels-last data. Some models transpose only to run one, as the convolution
    module of a Conformer does. TensorRT can compile a MatMul together with the norm and the activations around it, with
    no reformat between them, so this can pay even if as many Transposes remain.

    The convolution must have one group, no stride and no padding, and no more data may be transposed afterwards.
    Quantized convolutions are left, since TensorRT fuses their Q/DQ nodes and their bias as a convolution.
    """

    summary = "Write 1x1 convolutions on channels-last data as MatMul, so that the data is not transposed for them"
    traits = Traits(marks=(AS_PRODUCT,))
    example = Example(
        "float[1,100,64] x",
        before="a = Transpose<perm=[0,2,1]>(x); b = Conv(a, float[128,64,1]); y = Transpose<perm=[0,2,1]>(b)",
        after="y = MatMul(x, float[64,128])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not any(node.op == "Transpose" for node in graph.nodes):
            return
        refusals = {node: product_refusal(graph, node) for node in graph.nodes if _is_pointwise(graph, node)}
        if not refusals:
            return
        reached: dict[Node, Refusal] = {}

        def as_product(graph: Graph, node: Node, layout: Layout) -> Move | None:
            if node not in refusals or layout[-1] != 1:
                return None
            if refusal := refusals[node]:
                reached[node] = refusal
                return None
            return Move({node.inputs[0]: layout, node.outputs[0]: layout}, partial(conv_as_product, node))

        search = Search(graph, {**HANDLERS, "Conv": as_product})
        offered: set[tuple[Node, str, str]] = set()
        for moves in search.spreads():
            layers = [node for node in moves if node.op == "Conv"]
            if not layers:
                continue
            fewest, most = map(search.regions, search.cheapest(moves, layers))
            widest = {tuple(region.moves) for region in most}
            narrower = [region for region in fewest if tuple(region.moves) not in widest]
            for reach, regions in (("far", most), ("near", narrower)):
                for region in regions:
                    own, layout = [node for node in region.moves if node.op == "Conv"], layout_name(region)
                    if own and _meets_channels_last(search, region) and (own[0], layout, reach) not in offered:
                        offered.add((own[0], layout, reach))
                        nodes = list(dict.fromkeys([*own, *search.nodes_of(region)]))
                        summary = f"{counted(len(own), 'pointwise convolution')} as MatMul on channels-last data"
                        yield Candidate(nodes, partial(write, region), summary, {"layout": layout, "reach": reach})
        yield from reached.values()


def _is_pointwise(graph: Graph, node: Node) -> bool:
    """Whether it is a dense 1x1 convolution that keeps its positions, and has more than one."""
    conv = graph.convolution(node) if node.op == "Conv" else None
    if conv is None or conv.groups != 1 or conv.taps != 1:
        return False
    if any(node.attribute("pads", ())) or any(stride != 1 for stride in node.attribute("strides", ())):
        return False
    return any(size != 1 for size in (graph.info(node.inputs[0]).shape or ())[2:])


def _meets_channels_last(search: Search, region: Region) -> bool:
    """Whether the region takes an order of axes that a Transpose makes now, and transposes no more data than now."""
    if region.elements_saved < 0:
        return False
    for move in region.moves.values():
        for name, layout in move.ports.items():
            views = search.families.of(name).views
            order = order_of(arranged(views[name], layout))
            if order != order_of(views[name]) and order in map(order_of, views.values()):
                return True
    return False
