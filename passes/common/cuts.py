"""Reads what a Slice keeps, and gives it other axes."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.pass_api import Edit, Graph, Node, integers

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


def axes_of(graph: Graph, node: Node) -> list[int] | None:
    """The axes that a Slice lists, or else the first ones that it has starts for; None if they are not known."""
    axes = integers(graph, node, 3, "axes")
    count = len(node.attribute("starts", ())) or graph.info(node.input(1)).size
    return None if axes is None or not count else axes or list(range(count))


def with_axes(edit: Edit, inputs: Sequence[str], axes: Sequence[int]) -> list[str]:
    """The inputs of a Slice with these axes, which ONNX wants in the type of the bounds."""
    like = next((name for name in inputs[1:] if edit.info(name).dtype), inputs[1])
    return [*inputs[:3], edit.literal(list(axes), like), *inputs[4:]]
