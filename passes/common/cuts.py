"""Reads what a Slice keeps."""

from __future__ import annotations

from rewriter.pass_api import Graph, Node, integers

FAR = 2**31 - 1  # exporters write at least this for the end of an axis


def cuts_of(graph: Graph, node: Node) -> dict[int, slice] | None:
    """The cut along each axis that a Slice does not keep whole; None if one runs backward or is not constant."""
    shape = graph.info(node.inputs[0]).shape
    starts, ends = integers(graph, node, 1, "starts"), integers(graph, node, 2, "ends")
    axes, steps = integers(graph, node, 3, "axes"), integers(graph, node, 4, "steps")
    if not shape or starts is None or ends is None or axes is None or steps is None or min(steps, default=1) < 1:
        return None
    cuts = {}
    for axis, start, end, step in zip(
        axes or range(len(shape)), starts, ends, steps or [1] * len(starts), strict=False
    ):
        size = shape[axis]
        if start != 0 or step != 1 or end < (size if isinstance(size, int) else FAR):
            cuts[axis % len(shape)] = slice(start, end, step)
    return cuts
