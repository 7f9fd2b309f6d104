"""Lifts regions of 1D operators to 2D, with the length on H, so that reshapes remain only at their borders."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from types import MappingProxyType

from rewriter.pass_api import (
    Candidate,
    Carrier,
    Context,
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

from ...common.releases import is_older
from ..moves import Move
from .handlers import moves_of

_OVERRIDABLE = "overridable"  # the kind of a region with weights that are also inputs


class Conv1dToConv2d(Pass):
    """TensorRT's parser wraps each 1D convolution in two reshapes, and the DLA takes only four axes. The pass lifts a
    whole region to `[N,C,L,1]`, with its pools, activations, broadcasting operators, norms, Slice, Split, Concat, Pad,
    reductions, Softmax, Resize, Transpose and Q/DQ. The region ends where the fewest tensors cross its border, and
    always at a MatMul, so attention stays as TensorRT fuses it. It may stop short of global pools, Softmax and
    Transposes, which TensorRT runs slower in four axes.

    The weights need not be constant. But TensorRT 8.5 and the DLA take no reshaped weights, so weights that are also
    listed as inputs are refused there; give `--constant-weights`.
    """

    summary = "Lift regions of 1D convolutions to 2D, so that TensorRT does not wrap each in reshapes"
    traits = Traits(repairs=("dla-conv1d",), proven_on=("tensorrt",), doubt="on this engine it makes little difference")
    traits_by_kind = MappingProxyType(
        {_OVERRIDABLE: Traits(proven_on=(), doubt="TensorRT 8.5 takes no reshaped weights, and these are also inputs")}
    )
    example = Example(
        "float[1,16,100] x",
        before="a = Conv(x, float[32,16,3]); b = Relu(a); y = Conv(b, float[16,32,3])",
        after="""a = Unsqueeze(x, [3]); b = Conv(a, float[32,16,3,1]); c = Relu(b); d = Conv(c, float[16,32,3,1])
                 y = Squeeze(d, [3])""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        convs, target = [], context.target
        needs_stored_weights = bool(target.dla_limits) or is_older(target, (8, 6))
        for node in graph.nodes:
            if node.op not in operators.CONVOLUTIONS or not _is_1d(graph, node):
                continue
            if needs_stored_weights and graph.has_default(node.input(1)):  # it would have to be reshaped at run time
                yield Refusal(node, "weights-not-constant", f"'{node.inputs[1]}' is an input that can be overridden")
            else:
                convs.append(node)
        steps = moves_of(graph, set(convs)) if convs else {}
        seeds = steps.keys() & convs
        for region in grow_regions(graph, {node: step.ports for node, step in steps.items()}, seeds):
            yield _candidate(graph, region, seeds, steps)
            yield from _shorter(graph, region, seeds, steps)


def _candidate(
    graph: Graph, region: Sequence[Node], seeds: Set[Node], steps: Mapping[Node, Move], without: str = ""
) -> Candidate:
    layers = [node for node in region if node in seeds]
    others = [node for node in region if node not in seeds]
    summary = f"lift {counted(len(layers), '1D convolution')} to 2D, in a region of {len(region)}"
    build = partial(_build, region, steps)
    kind = _OVERRIDABLE if any(graph.has_default(node.input(1)) for node in layers) else ""
    if not without:
        return Candidate(layers + others, build, summary, kind=kind)
    return Candidate(layers + others, build, f"{summary} without its {without}", {"without": without}, kind)


def _shorter(graph: Graph, region: list[Node], seeds: Set[Node], steps: Mapping[Node, Move]) -> Iterator[Candidate]:
    """The same convolutions, lifted without the operators that TensorRT may run slower in 4D."""
    reductions = {node for node in region if node.op in operators.GLOBAL_POOLS or node.op in operators.REDUCTIONS}
    transposes = {node for node in region if node.op == "Transpose" and _moves_data(graph, node)}
    choices = {"reductions": reductions, "transposes": transposes, "reductions and transposes": reductions | transposes}
    if softmaxes := {node for node in region if node.op in operators.SOFTMAXES}:
        choices["reductions and Softmax"] = reductions | softmaxes
    offered = [region]
    for without, slowed in choices.items():
        if not slowed:
            continue
        ports = {node: steps[node].ports for node in region if node not in slowed}
        kept = {node for part in grow_regions(graph, ports, seeds) for node in part}
        shorter = [node for node in region if node in kept]
        if shorter not in offered:
            offered.append(shorter)
            yield _candidate(graph, shorter, seeds, steps, without)


def _moves_data(graph: Graph, transpose: Node) -> bool:
    shape = graph.info(transpose.inputs[0]).shape
    order = [axis for axis in arguments.permutation(graph, transpose, 3) if shape is None or shape[axis] != 1]
    return order != sorted(order)


def _is_1d(graph: Graph, node: Node) -> bool:
    ranks = graph.info(node.input(0)).rank, graph.info(node.input(1)).rank
    return 3 in ranks or len(node.attribute("kernel_shape", ())) == 1


def _build(region: Sequence[Node], steps: Mapping[Node, Move], edit: Edit) -> None:
    def enter(name: str, data: str) -> str:
        lifted = edit.with_axes("Unsqueeze", data, [3])
        edit.declare(lifted, [*edit.sizes(data, 3), 1])
        return lifted

    carrier = Carrier(edit, region, enter, lambda _, twin: edit.with_axes("Squeeze", twin, [3]))
    for node in region:
        carrier.step(node, steps[node].ports, steps[node].write)
    carrier.close()
