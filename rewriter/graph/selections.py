"""The nodes that only pick values. Rounding ahead of one gives the same as rounding behind it."""

from __future__ import annotations

from rewriter.graph.arguments import Source, padding, resizing
from rewriter.graph.node import Node
from rewriter.graph.operators import MEANS, RESIZES, describe


def is_zero(view: Source, name: str) -> bool:
    """Whether an input is absent, or a constant of zeros."""
    if not name:
        return True
    value = view.constant(name)
    return value is not None and not value.any()


def is_mixing(node: Node) -> bool:
    """Whether each element of the output is a mean of some of the first input's, and perhaps of zeros."""
    if node.op in RESIZES:
        return node.attribute("mode") != "cubic" and not node.attribute("extrapolation_value")
    return node.op in MEANS


def selects(view: Source, node: Node) -> bool:
    """Whether each element of the output is zero or one of the first input's."""
    if node.op == "Pad":
        return (fill := padding(view, node).fill) is not None and not fill.any()
    if node.op in RESIZES:
        return is_mixing(node) and resizing(view, node).mode == "nearest"
    if node.op == "Concat":
        return len({name for name in node.inputs if not is_zero(view, name)}) == 1
    return describe(node.op).keeps_scale


def saturates_alike(view: Source, node: Node) -> bool:
    """Whether a pair behind the node gives the same, with or without an equal pair ahead of it."""
    return node.op in ("Clip", "Concat") or selects(view, node)


def picked_from(node: Node) -> tuple[str, ...]:
    """The inputs whose values such a node hands on."""
    return tuple(node.inputs if node.op == "Concat" else node.inputs[:1])


def crops_a_dynamic_axis(view: Source, node: Node) -> bool:
    """Whether it is a Slice whose result may be empty, and is then longer than inferred, as `x[:-2]` of one element."""
    if node.op != "Slice":
        return False
    before, after = view.info(node.inputs[0]).shape or (), view.info(node.outputs[0]).shape or ()
    return any(not isinstance(new, int) and new != old for old, new in zip(before, after, strict=False))
