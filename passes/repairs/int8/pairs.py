"""Merges and repeats the Q/DQ pairs of activations, with the same values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Pass, Traits, operators
from rewriter.pass_api.internal import NodePass, Offers, int8

from ...common.builds import copy_on, replacing
from ...common.tensors import has_quantizer
from ...common.traits import only_on_classic
from .grids import dequantized, pair_behind, quantizers_ahead, readers_of, source_pair, up_to_the_quantizers

_PAIR = "{0} = QuantizeLinear({1}, 0.1, int8{{0}}); {2} = DequantizeLinear({0}, 0.1, int8{{0}})"


class MergeQuantizers(Pass):
    """ONNX Runtime's symmetric quantizer puts equal pairs on both sides of a Relu. The first parts the
    activation from its layer and changes no value, so it goes.
    """

    summary = "Drop a Q/DQ pair that an equal one behind a Relu repeats"
    targets = GPUS
    traits = only_on_classic(Traits(composes=True))
    example = Example(
        "float[1,32,8,8] x",
        before=f"{_PAIR.format('a', 'x', 'b')}\nc = Relu(b)\n{_PAIR.format('d', 'c', 'y')}",
        after=f"a = Relu(x)\n{_PAIR.format('b', 'a', 'y')}",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        ahead = quantizers_ahead(graph) if has_quantizer(graph.nodes) else {}
        for name, later in reversed(ahead.items()):
            pair, readers = pair_behind(graph, name), readers_of(graph, name)
            if pair is None or any(node.op not in ("Relu", "QuantizeLinear") for node in readers):
                continue
            before, after = pair
            is_equal = int8.scale_of(graph, before, before.op) == int8.scale_of(graph, later, later.op)
            if is_equal and not graph.can_be_nan(before.inputs[0]):
                build = partial(_build_reads, graph.consumers(name), name, before.inputs[0])
                yield Candidate(
                    [after, before, *up_to_the_quantizers(graph, name)], build, "drop a pair that a later one repeats"
                )


def _build_reads(readers: Sequence[Node], old: str, new: str, edit: Edit) -> None:
    for node in readers:
        results = edit.clone(node, [new if name == old else name for name in node.inputs])
        for name, result in zip(node.outputs, results, strict=True):
            edit.replace(name, result)


class MoveQuantizers(NodePass):
    """TensorRT moves a DQ node forward to its layer past pools, reshapes and slices, but not past a Concat or a Gather.
    The layer then runs in floating point, though its weights are quantized. If the data still lies on one grid, the
    pass repeats that pair right ahead of the layer, which changes no value.
    """

    summary = "Repeat a Q/DQ pair ahead of a quantized layer that a Concat or a Gather parts from it"
    targets = GPUS
    traits = only_on_classic(Traits(composes=True, margin=0))
    ops = operators.WEIGHTED
    example = Example(
        "float[1,16,8,8] x",
        before=f"""{_PAIR.format("a", "x", "b")}
                   c = Concat<axis=1>(b, b); d = DequantizeLinear(int8[32,32,1,1], 0.01, int8{{0}}); y = Conv(c, d)""",
        after=f"""{_PAIR.format("a", "x", "b")}
                  c = Concat<axis=1>(b, b); d = QuantizeLinear(c, 0.1, int8{{0}})
                  e = DequantizeLinear(int8[32,32,1,1], 0.01, int8{{0}}); f = DequantizeLinear(d, 0.1, int8{{0}})
                  y = Conv(f, e)""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        data = node.inputs[0]
        if not int8.int8_factor(graph, node.input(1)) or int8.scale_behind(graph, data):
            return
        if pair := source_pair(graph, data):
            build = replacing(node, lambda edit, layer: copy_on(edit, layer, dequantized(edit, data, pair[0])))
            yield Candidate([node, *pair], build, "quantize the data again, right ahead of the layer")
