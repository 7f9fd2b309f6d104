"""The marks by which passes tell results that they must not undo. Any other node is open to all, whoever made it."""

from __future__ import annotations

from rewriter.pass_api import Context, Node, Refusal, Refused
from rewriter.pass_api.internal import WOULD_UNDO

from . import stored_plans

AS_CONVOLUTION = "as-convolution"  # the node was a MatMul, or works on the result of one
AS_PRODUCT = "as-product"  # the node was a convolution, or works on the result of one
FOLDED = "folded"  # the node works on positions that were moved into another axis
GAINLESS = "gainless"  # the node is a norm whose gain is in the weights of the layers behind it
KEPT_APART = "kept-apart"  # merging the node with its siblings would bring back the Slices that a pass removed
LEVELS = "level-by-level"  # the node is part of a detector's head that was moved ahead of its reshapes
MERGED = "merged-linear"  # the node stands for several linear layers
PARTIAL_SUM = "partial-sum"  # the node is a piece of a split convolution
PLACED = "placed"  # the node pads, cuts, pools or reshapes just as its pass needs
SHUFFLED = "shuffled"  # the node stands, with a shuffle, for a ConvTranspose
UNSHUFFLED = "unshuffled"  # the node's stride does the work of a shuffle
_DELIBERATE = frozenset({FOLDED, KEPT_APART, LEVELS, PARTIAL_SUM, PLACED, SHUFFLED, UNSHUFFLED})


def would_undo(node: Node) -> Refusal:
    return Refusal(node, WOULD_UNDO, f"it would undo what {' and '.join(dict.fromkeys(node.made_by))} made of {node!r}")


def require_unmarked(node: Node, *marks: str) -> None:
    if any(mark in marks for mark in node.marks):
        raise Refused(WOULD_UNDO, would_undo(node).message)


def is_open(node: Node, context: Context, *harmless: str) -> bool:
    """Whether a node may be dissolved: no pass wants it as it is, unless by one of the `harmless` marks."""
    is_wanted = bool(_DELIBERATE.intersection(node.marks).difference(harmless))
    return not is_wanted and not stored_plans.closes(node, context, harmless)


def require_open(node: Node, context: Context, *harmless: str) -> None:
    if not is_open(node, context, *harmless):
        raise Refused(WOULD_UNDO, would_undo(node).message)
