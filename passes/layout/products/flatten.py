"""Runs linear layers on data of rank 4 or more at rank 3."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from functools import partial

from rewriter.pass_api import (
    GPUS,
    Candidate,
    Carrier,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Pass,
    Traits,
    arguments,
    operators,
)
from rewriter.pass_api.internal import counted

from ...common.traits import only_on_classic
from .rows import ALONG_ROWS, Ports, layers_first, regions


class FlattenProducts(Pass):
    """Beside a norm, classic TensorRT runs a MatMul on `[N,H,W,C]` as N times H small products of W rows each. On
    `[1,N*H*W,C]` it is one large product, which is much faster on small maps. ConvNeXt and Swin are exported that way.

    The pass flattens the whole run around such layers: norms, Softmax, reductions, Concat, Split and Slice of the last
    axis, biases, activations and per-tensor Q/DQ. The reshapes at its ends move no data. Dynamic sizes stay dynamic.
    """

    summary = "Run MatMuls with constant weights at rank 3, together with their norms and activations"
    targets = GPUS
    traits = only_on_classic(Traits(margin=0.05, least_gain_us=1, composes=True))
    example = Example(
        "float[n,14,14,64] x",
        before="a = MatMul(x, float[64,256]); b = Relu(a); y = MatMul(b, float[256,64])",
        after="""a = Reshape(x, [1,-1,64]); b = MatMul(a, float[64,256]); c = Relu(b); d = MatMul(c, float[256,64])
                 y = Reshape(d, [-1,14,14,64])""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        for region in regions(graph, least_rank=4):
            layers = counted(sum(node.op == "MatMul" for node in region), "MatMul")
            summary = f"run {layers} at rank 3, in a region of {len(region)}"
            yield Candidate(layers_first(region), partial(_build, region), summary)


def _flattened(node: Node, ports: tuple[str, ...], edit: Edit, inputs: list[str]) -> list[str]:
    if node.op in operators.BROADCASTING:
        for place, name in enumerate(node.inputs):
            if name not in ports and (edit.info(name).rank or 0) > 1:
                inputs[place] = edit.weight(name, lambda row: row.reshape(-1))
    if node.op not in ALONG_ROWS:
        return edit.clone(node, inputs)
    if node.op == "Slice" or node.op in operators.REDUCTIONS:
        return edit.restated(node, inputs, axes=[2] if arguments.listed(edit, node, "axes") != [-1] else [-1])
    return edit.clone(node, inputs, axis=-1 if node.attribute("axis", -1) == -1 and edit.opset >= 13 else 2)


def _build(region: Ports, edit: Edit) -> None:
    first = next(iter(region.values()))[0]
    leading = edit.sizes(first)[:-1]

    def enter(name: str, data: str) -> str:
        return edit.reshape(data, [1, functools.reduce(operator.mul, leading), edit.sizes(name)[-1]])

    def leave(name: str, twin: str) -> str:
        return edit.reshape(twin, [*leading, edit.sizes(name)[-1]])

    carrier = Carrier(edit, list(region), enter, leave)
    for node, ports in region.items():
        carrier.step(node, ports, partial(_flattened, node, ports))
    carrier.close()
