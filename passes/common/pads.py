"""Reads what a Pad adds."""

from __future__ import annotations

import numpy as np

from rewriter.pass_api import Array, Graph, Node, integers

Amounts = list[tuple[int, int]]  # before and after, on each axis


def amounts_of(graph: Graph, pad: Node, rank: int) -> Amounts | None:
    """None unless they are constant."""
    pads, axes = integers(graph, pad, 1, "pads"), integers(graph, pad, 3, "axes")
    if pads is None or axes is None or len(pads) != 2 * (len(axes) or rank):
        return None
    by_axis = {axis % rank: (pads[i], pads[i + len(pads) // 2]) for i, axis in enumerate(axes or range(rank))}
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]


def fill_of(graph: Graph, pad: Node) -> Array | None:
    """The value for the mode "constant"; None if it is computed at run time."""
    return graph.constant(pad.inputs[2]) if pad.input(2) else np.array(pad.attribute("value", 0.0))


def fills_with_zeros(graph: Graph, pad: Node) -> bool:
    fill = fill_of(graph, pad)
    return pad.attribute("mode", "constant") == "constant" and fill is not None and not fill.any()
