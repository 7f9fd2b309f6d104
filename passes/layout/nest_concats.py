"""Lets a Concat reuse a shorter one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from rewriter.pass_api import GPUS, Candidate, Context, Edit, Example, Graph, Node, Pass, Traits
from rewriter.pass_api.internal import connected, counted

from ..common.channelwise import joins_channels
from ..common.tensors import is_float
from ..common.traits import only_on_classic


class NestConcats(Pass):
    """A dense block, as in DenseNet or ESRGAN, joins all earlier results again at each step. TensorRT copies every
    operand that is also read elsewhere. If each Concat joins the last one and the new part, there is one copy a step,
    and the new part is written in place.
    """

    summary = "Let each Concat of a dense block join the last Concat and the new part"
    targets = GPUS
    traits = only_on_classic(Traits(composes=True))
    example = Example(
        "float[1,8,4,4] a, float[1,8,4,4] b, float[1,8,4,4] c",
        before="y1 = Concat<axis=1>(a, b); y2 = Concat<axis=1>(a, b, c)",
        after="y1 = Concat<axis=1>(a, b); y2 = Concat<axis=1>(y1, c)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        joins = [node for node in graph.nodes if joins_channels(graph, node) and is_float(graph, node.outputs[0])]
        by_inputs = {node.inputs: node for node in reversed(joins)}
        reuses = {node: reuse for node in joins if (reuse := _longest_within(node, by_inputs))}
        for chain in connected({node: (node, reuse.shorter) for node, reuse in reuses.items()}):
            nodes = list(dict.fromkeys([*chain, *(reuses[node].shorter for node in chain)]))
            build = partial(_build, {node: reuses[node] for node in chain})
            yield Candidate(nodes, build, f"let {counted(len(chain), 'Concat')} reuse a shorter one")


@dataclass(frozen=True)
class _Reuse:
    """The operands of `shorter` are those of another Concat from `start` on."""

    shorter: Node
    start: int


def _longest_within(node: Node, by_inputs: Mapping[tuple[str, ...], Node]) -> _Reuse | None:
    count = len(node.inputs)
    for length in range(count - 1, 1, -1):
        for start in (0, count - length):
            if shorter := by_inputs.get(node.inputs[start : start + length]):
                return _Reuse(shorter, start)
    return None


def _build(reuses: Mapping[Node, _Reuse], edit: Edit) -> None:
    twins: dict[str, str] = {}

    def written(name: str) -> str:
        node = edit.graph.producer(name)
        if node is not None and node in reuses and name not in twins:
            shorter, start = reuses[node].shorter, reuses[node].start
            inputs = [*node.inputs[:start], shorter.outputs[0], *node.inputs[start + len(shorter.inputs) :]]
            [twins[name]] = edit.clone(node, list(map(written, inputs)))
        return twins.get(name, name)

    for node in reuses:
        edit.replace(node.outputs[0], written(node.outputs[0]))
