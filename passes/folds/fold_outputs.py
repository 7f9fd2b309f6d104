"""Lets thin convolutions compute several neighbouring outputs at a time, straight from their plain input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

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
    arguments,
    convolutions,
    operators,
)

from ..common.marks import FOLDED, UNSHUFFLED
from ..common.refold import Layout
from ..common.tensors import has_quantizer
from .stages import THIN, Block, Held, Stage, carry, divides, foldable, label, layer, step, thin_blocks

_NARROW = 32  # output channels, up to which a layer can begin a stack
_WIDEST = 128  # channels of a folded tensor within a stack


def _is_wanted(conv: Convolution) -> bool:
    return conv.groups == 1 and conv.outputs <= _NARROW


class FoldOutputs(Pass):
    """A layer with few output channels takes as long as one that fills a Tensor Core's tile. With a stride it fills the
    tile with neighbouring pixels. Only a result of at most 8 channels is then shuffled back, and a Slice cuts off any
    surplus. Grouped convolutions are left.

    A layer with at most 32 outputs can also begin a stack, which keeps a block of pixels in up to 128 channels through
    activations, residual blocks, MaxPools and further convolutions, and which a ConvTranspose ends with no shuffle. The
    length of that axis must be a multiple of the block. A dynamic length usually rules that out: give `--static`, or
    leave the stack to `fold-width`.

    Refusals:
        uneven-stride: The layer's stride and the block of pixels lead to no whole stride.
    """

    summary = "Compute a block of outputs at a time by a strided Conv: thin output layers, and stacks of thin layers"
    traits = Traits(least_gain_us=3, marks=(FOLDED, UNSHUFFLED))
    example = Example(
        "float[1,64,32,32] x",
        before="y = Conv<pads=[1,1,1,1]>(x, float[3,64,3,3])",
        after="""a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, float[12,64,4,4]); b = Reshape(a, [1,2,2,3,16,16])
                 c = Transpose<perm=[0,3,4,1,5,2]>(b); y = Reshape(c, [1,3,32,32])""",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        stacked: set[Node] = set()
        for node, conv in (yield from convolutions(graph, _is_wanted)):
            if FOLDED in node.marks:
                continue
            if node not in stacked:
                for stages in _stacks(graph, node, conv):
                    stacked.update(member for stage in stages for member in stage.nodes)
                    yield _stack_candidate(conv, stages)
            if conv.outputs <= THIN and not conv.transposed and any(axis.span > axis.stride for axis in conv.axes):
                nodes = layer(graph, node)
                for block in list(thin_blocks(graph, node, conv, (1,) * len(conv.axes)))[1:][-3:]:
                    summary = f"compute {label(block)} outputs of {conv} at a time"
                    yield Candidate(
                        nodes, partial(_build, conv, [Stage(nodes, block)]), summary, {"block": label(block)}
                    )


def _stack_candidate(conv: Convolution, stages: Sequence[Stage]) -> Candidate:
    nodes = [node for stage in stages for node in stage.members]
    count = sum(node.op in operators.CONVOLUTIONS for node in nodes)
    first, last = label(stages[0].block), label(stages[-1].block)
    what = str(conv) if count == 1 else f"a stack of {count} convolutions"
    params = {"block": first, "last": last}
    return Candidate(
        nodes, partial(_build, conv, stages), f"compute {first} outputs of {what} at a time", params, "stack"
    )


def _build(conv: Convolution, stages: Sequence[Stage], edit: Edit) -> None:
    source = stages[0].nodes[0].inputs[0]
    carry(edit, source, Held(source, Layout.of([1] * len(conv.axes), conv.inputs)), stages)


def _stacks(graph: Graph, node: Node, conv: Convolution) -> Iterator[list[Stage]]:
    """The stacks that begin at a layer: the two widest folds, each with its ways out."""
    if not foldable(graph, node):
        return
    offered = 0
    for factor in (8, 4, 2):
        block = _first_block(graph, node, conv, factor)
        if block is None or offered == 2:
            continue
        stacks = list(_endings(graph, _stages(graph, node, block)))
        offered += bool(stacks)
        yield from stacks


def _first_block(graph: Graph, node: Node, conv: Convolution, factor: int) -> Block | None:
    """Along the longest kernel whose axis the factor divides, and else the innermost."""
    if factor * conv.outputs > _WIDEST:
        return None
    for index in sorted(range(len(conv.axes)), key=lambda i: (conv.kernel[i], i), reverse=True):
        block = tuple(factor if i == index else 1 for i in range(len(conv.axes)))
        strided = any(axis.stride not in (1, n) for axis, n in zip(conv.axes, block, strict=True))
        if divides(graph, node.outputs[0], block) and not (conv.transposed and strided):
            return block
    return None


def _pooled(graph: Graph, stage: Stage) -> tuple[Node, Block] | None:
    """The MaxPool after a layer and the block that it leaves, if each of its windows lies within one block."""
    name = stage.nodes[-1].outputs[0]
    pool, shape = graph.sole_consumer(name), graph.info(name).shape
    if pool is None or pool.op != "MaxPool" or len(pool.outputs) > 1 or shape is None:
        return None
    if max(stage.block) == 1 or _sole_layer(graph, stage) is None:
        return None
    if not graph.is_constant(stage.nodes[0].inputs[1]) or has_quantizer(stage.nodes):
        return None
    axes = arguments.pool(graph, pool)
    if axes is None or pool.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    block = []
    for axis, factor in zip(axes, stage.block, strict=True):
        tiles = axis.span == axis.kernel == axis.stride > 1 and axis.begin == axis.end == 0
        if factor > 1 and not (tiles and factor % axis.stride == 0):
            return None
        block.append(max(factor // axis.stride, 1))
    return pool, tuple(block)


def _stages(graph: Graph, head: Node, block: Block) -> list[Stage]:
    """The layers and residual blocks that can stay folded. The last may be a layer that can only leave the fold."""
    stages = [Stage(layer(graph, head), block)]
    while True:
        if pooled := _pooled(graph, stages[-1]):
            pool, block = pooled
            stages[-1] = replace(stages[-1], pool=pool)
        nodes = step(graph, stages[-1].output) if max(block) > 1 else ()
        if not nodes:
            return stages
        convs = {node: conv for node in nodes if (conv := graph.convolution(node))}
        if len(nodes) == 1 and convs:
            conv = convs[nodes[0]]
            if conv.transposed:
                return stages
            block = tuple(n // math.gcd(n, axis.stride) for n, axis in zip(block, conv.axes, strict=True))
        elif any(axis.stride > 1 for conv in convs.values() for axis in conv.axes):
            return stages
        stays = all(
            conv.outputs * math.prod(block) <= _WIDEST and divides(graph, node.outputs[0], block)
            for node, conv in convs.items()
        )
        if stays or len(nodes) == 1:
            stages.append(Stage(nodes[:-1] + layer(graph, nodes[-1]), block))
        if not stays:
            return stages


def _sole_layer(graph: Graph, stage: Stage) -> Convolution | None:
    """The geometry of a stage that is one convolution and its activations."""
    return graph.convolution(stage.nodes[0]) if stage.nodes == layer(graph, stage.nodes[0]) else None


def _endings(graph: Graph, stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """The longest run of the stages that ends in a plain tensor or a thin one."""
    for count in range(len(stages), 0, -1):
        *inner, last = stages[:count]
        plain = (1,) * len(last.block)
        pooled = _pooled(graph, last) if last.pool else None
        if pooled and pooled[1] == plain:
            yield [*inner, last]
            return
        conv = _sole_layer(graph, last)
        if conv is None or not inner:
            continue
        if conv.outputs <= THIN and last.block != plain:
            blocks = [last.block, *thin_blocks(graph, last.nodes[0], conv, last.block)]
            for block in dict.fromkeys([blocks[0], blocks[-1]]):
                yield [*inner, Stage(last.nodes, block)]
        else:
            yield [*inner, Stage(last.nodes, plain)]
        return
