"""What plans of revision 1 need. Their steps name candidates as the passes then offered them."""

from __future__ import annotations

from collections.abc import Collection

from rewriter.pass_api import Context, Node

SCALED = "scaled"  # the mark of a convolution whose weights have absorbed a scale and a shift


def closes(node: Node, context: Context, harmless: Collection[str]) -> bool:
    """Whatever a pass had touched was closed to the passes that dissolve nodes."""
    return context.revision == 1 and len(node.made_by) != sum(mark in harmless for mark in node.marks)


def parts_stacks(node: Node, context: Context) -> bool:
    """Scaled and unscaled layers were not folded as one stack."""
    return context.revision == 1 and SCALED in node.marks


def pads_heads(context: Context) -> bool:
    """The reshape into attention's heads was a border for `pad-channels`."""
    return context.revision > 1
