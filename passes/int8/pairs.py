"""Merges and repeats the Q/DQ pairs of activations, with the same values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Pass, Traits, is_weight, operators
from rewriter.pass_api.internal import int8

from ..common.builds import copy_on
from ..common.traits import only_on_classic
from .grids import CLAMPS, dequantized, pair_behind, quantizers_ahead, readers_of, source_pair

_PAIR = "{0} = QuantizeLinear({1}, 0.1, int8{{0}}); {2} = DequantizeLinear({0}, 0.1, int8{{0}})"


def _has_pairs(graph: Graph) -> bool:
    return any(node.op == "QuantizeLinear" for node in graph.nodes)


class MergeQuantizers(Pass):
    """ONNX Runtime's symmetric quantizer puts equal pairs on both sides of a Relu or a Clip. The first parts the
    activation from its layer and changes no value, so it goes.
    """

    summary = "Drop a Q/DQ pair that an equal one behind a Relu or a Clip repeats"
    targets = GPUS
    traits = only_on_classic(Traits(composes=True))
    example = Example(
        "float[1,32,8,8] x",
        before=f"{_PAIR.format('a', 'x', 'b')}\nc = Relu(b)\n{_PAIR.format('d', 'c', 'y')}",
        after=f"a = Relu(x)\n{_PAIR.format('b', 'a', 'y')}",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        ahead = quantizers_ahead(graph) if _has_pairs(graph) else {}
        for name, later in reversed(ahead.items()):
            pair, readers = pair_behind(graph, name), readers_of(graph, name)
            if pair is None or any(node.op not in (*CLAMPS, "QuantizeLinear") for node in readers):
                continue
            before, after = pair
            is_equal = int8.scale_of(graph, before, before.op) == int8.scale_of(graph, later, later.op)
            if is_equal and not graph.can_be_nan(before.inputs[0]):
                build = partial(_build_reads, graph.consumers(name), name, before.inputs[0])
                yield Candidate([after, before, *readers, later], build, "drop a pair that a later one repeats")


def _build_reads(readers: Sequence[Node], old: str, new: str, edit: Edit) -> None:
    for node in readers:
        results = edit.clone(node, [new if name == old else name for name in node.inputs])
        for name, result in zip(node.outputs, results, strict=True):
            edit.replace(name, result)


class MoveQuantizers(Pass):
    """TensorRT fuses a Q node into the layer ahead of it, and a DQ node into the layer behind it. Between them and
    their layers may stand nodes that only pick values, such as a Split or a Resize, which TensorRT does not always
    look past. The pass repeats the pair on their other side, which changes no value, and they run in INT8 too.
    """

    summary = "Repeat a Q/DQ pair beside its layer, past a Split, a Resize or another node that only picks values"
    targets = GPUS
    traits = only_on_classic(Traits(composes=True))
    example = Example(
        "float[1,32,8,8] x",
        before=f"a = Tanh(x); b = Transpose<perm=[0,1,3,2]>(a)\n{_PAIR.format('c', 'b', 'y')}",
        after=f"""a = Tanh(x); {_PAIR.format("b", "a", "c")}
                  d = Transpose<perm=[0,1,3,2]>(c); {_PAIR.format("e", "d", "y")}""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        if not _has_pairs(graph):
            return
        for name, later in reversed(quantizers_ahead(graph).items()):
            yield from _to_the_source(graph, name, later)
        for node in graph.nodes:
            if (
                node.op in operators.WEIGHTED
                and int8.int8_factor(graph, node.input(1))
                and int8.has_int8_kernel(graph, node)
            ):
                yield from _to_the_layer(graph, node)


def _to_the_source(graph: Graph, name: str, later: Node) -> Iterator[Candidate]:
    source, readers = graph.producer(name), readers_of(graph, name)
    if source is None or source.op in operators.QUANTIZERS or source.op not in operators.POINTWISE | operators.WEIGHTED:
        return
    if any(node.op in (*CLAMPS, "QuantizeLinear") for node in readers) or is_weight(graph, name):
        return
    if not graph.can_be_nan(name) and source_pair(graph, name) is None:

        def build(edit: Edit) -> None:
            edit.replace(name, dequantized(edit, edit.clone(source, source.inputs)[0], later))

        yield Candidate([source, *readers], build, f"quantize the result ahead of its {readers[0].op}")


def _to_the_layer(graph: Graph, layer: Node) -> Iterator[Candidate]:
    data = layer.inputs[0]
    source, pair = graph.producer(data), source_pair(graph, data)
    if source and pair and int8.scale_behind(graph, data) is None:

        def build(edit: Edit) -> None:
            edit.replace(layer.outputs[0], copy_on(edit, layer, dequantized(edit, data, pair[0])))

        yield Candidate([layer, source, *pair], build, f"quantize the data again behind its {source.op}")
