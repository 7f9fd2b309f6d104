"""Writes Pads that copy their border as Slices and a Concat."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.pass_api import (
    GPUS,
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    arguments,
    is_weight,
)
from rewriter.pass_api.internal import NodePass, Offers

from ..common.builds import replacing
from ..common.marks import PLACED
from ..common.tensors import is_float
from ..common.traits import only_on_classic

_MOST_ROWS = 16  # that are added along one axis; each is a copy of its own


class PadsToConcat(NodePass):
    """Classic TensorRT runs a reflect, edge or wrap Pad only on linear data, so between two convolutions it needs two
    reformats. Slices and a Concat keep the layout of the convolutions. Each added row is a small copy, so this pays for
    narrow borders of large tensors. A 1D Pad gets a fourth axis for this, as in `conv1d-to-conv2d`.

    Refusals:
        not-spatial-padding: The Pad crops, or pads the batch or the channels.
    """

    summary = "Write reflect, edge and wrap Pads as Slices and a Concat, which need no reformat"
    targets = GPUS
    traits = only_on_classic(Traits(marks=(PLACED,), least_gain_us=1))
    ops = ("Pad",)
    example = Example(
        "float[1,16,h,8] x",
        before='y = Pad<mode="reflect">(x, [0,0,1,0,0,0,1,0])',
        after="a = Slice(x, [1], [2], [2]); b = Slice(x, [-2], [-1], [2]); y = Concat<axis=2>(a, x, b)",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        data, padding = node.inputs[0], arguments.padding(graph, node)
        shape = graph.info(data).shape or ()
        if (
            padding.mode == "constant"
            or not 3 <= len(shape) <= 5
            or not is_float(graph, data)
            or is_weight(graph, data)
        ):
            return
        if padding.amounts is None:
            raise Refused("dynamic-shape", "its amounts are not constant; use --static")
        if padding.crops or min(padding.axes, default=0) < 2:
            raise Refused("not-spatial-padding", "it crops, or pads the batch or the channels")
        for size, amounts in zip(shape, padding.amounts, strict=True):
            if sum(amounts) > _MOST_ROWS:
                raise Refused("too-large", f"it adds more than {_MOST_ROWS} rows, each of which would be a copy")
            if padding.mode != "edge" and any(amounts) and isinstance(size, int) and max(amounts) >= size:
                raise Refused("too-large", "it adds more rows than its data has")
        build = replacing(node, _padded, padding.mode, padding.amounts)
        yield Candidate([node], build, f"write a Pad in {padding.mode} mode as Slices and a Concat")


def _blocks(mode: str, before: int, after: int) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The bounds of the blocks that go ahead of the data and behind it. Negative ones count from the end."""
    if mode == "wrap":
        return [(-before, arguments.FAR)] if before else [], [(0, after)] if after else []
    if mode == "edge":
        return [(0, 1)] * before, [(-1, arguments.FAR)] * after
    return [(row, row + 1) for row in range(before, 0, -1)], [(-row - 2, -row - 1) for row in range(after)]


def _joined(edit: Edit, data: str, axis: int, mode: str, before: int, after: int) -> str:
    sizes, (ahead, behind) = edit.sizes(data), _blocks(mode, before, after)
    blocks = {bounds: _block(edit, data, axis, *bounds) for bounds in dict.fromkeys([*ahead, *behind])}
    joined = edit.op("Concat", *map(blocks.__getitem__, ahead), data, *map(blocks.__getitem__, behind), axis=axis)
    edit.declare(joined, [*sizes[:axis], sizes[axis] + (before + after), *sizes[axis + 1 :]])
    return joined


def _block(edit: Edit, data: str, axis: int, start: int, end: int) -> str:
    size = edit.sizes(data)[axis]
    return edit.slice(data, {axis: (start, size if end == arguments.FAR else end)})


def _padded(edit: Edit, node: Node, mode: str, amounts: Sequence[tuple[int, int]]) -> str:
    def pad(data: str) -> str:
        if len(amounts) == 3:
            data = edit.with_axes("Unsqueeze", data, [3])
        for axis, (before, after) in enumerate(amounts):
            if before or after:
                data = _joined(edit, data, axis, mode, before, after)
        return edit.with_axes("Squeeze", data, [3]) if len(amounts) == 3 else data

    return edit.beneath_quantizers(node.inputs[0], pad)
