"""Gives a Resize its scales in place of its output's sizes."""

from __future__ import annotations

from rewriter.pass_api import DLAS, Context, Edit, Example, Graph, Match, Op, Refused, Rule, Traits, arguments

from ..common.resizes import by_scales


class ResizeByScales(Rule):
    """The DLA resizes only by whole scales, along the height and the width.

    Refusals:
        not-whole-scales: The new size is no multiple of the old, or the Resize crops or keeps the aspect ratio.
    """

    summary = "Rewrite a Resize by sizes as one by whole scales, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-resize",))
    pattern = Op("Resize", name="resize")
    example = Example(
        "float[1,16,20,20] x",
        before='y = Resize(x, "", "", [1,16,40,40])',
        after='y = Resize(x, "", [1.0,1.0,2.0,2.0])',
    )

    def applies(self, graph: Graph, match: Match, context: Context) -> bool:
        return arguments.resizing(graph, match.node("resize")).by == "sizes"

    def describe(self, match: Match) -> str:
        return "resize by whole scales"

    def rewrite(self, edit: Edit, match: Match) -> str:
        node = match.node("resize")
        resizing, before, after = arguments.resizing(edit, node), edit.info(node.inputs[0]), edit.info(match["resize"])
        if not resizing.is_plain:
            raise Refused("not-whole-scales", "it crops, or keeps the aspect ratio")
        if before.shape is None or after.shape is None:
            raise Refused("dynamic-shape", "its shapes are not known; use --static")
        scales = []
        for old, new in zip(before.shape, after.shape, strict=True):
            if old == new:
                scales.append(1)
            elif not isinstance(old, int) or not isinstance(new, int):
                raise Refused("dynamic-shape", "its scales would depend on a dynamic dimension; use --static")
            elif not old or new % old:
                raise Refused("not-whole-scales", f"{new} is not a multiple of {old}")
            else:
                scales.append(new // old)
        return by_scales(edit, node, node.inputs[0], scales)
