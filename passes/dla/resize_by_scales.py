"""Gives a Resize its scales in place of its output's sizes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from rewriter.pass_api import DLAS, Candidate, Context, Edit, Graph, Node, Pass, Refusal, Traits


class ResizeByScales(Pass):
    summary = "Rewrite a Resize by sizes as one by whole scales, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-resize",))

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        for node in graph.nodes:
            if node.op == "Resize" and node.input(3):
                yield _proposal(graph, node)


def _proposal(graph: Graph, node: Node) -> Candidate | Refusal:
    before, after = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
    grid = node.attribute("coordinate_transformation_mode", "half_pixel")
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch" or grid == "tf_crop_and_resize":
        return Refusal(node, "not-whole-scales", "it crops, or keeps the aspect ratio")
    if before is None or after is None:
        return Refusal(node, "dynamic-shape", "its shapes are not known; use --static")
    scales = []
    for old, new in zip(before, after, strict=True):
        if old == new:
            scales.append(1)
        elif not isinstance(old, int) or not isinstance(new, int):
            return Refusal(node, "dynamic-shape", "its scales would depend on a dynamic dimension; use --static")
        elif not old or new % old:
            return Refusal(node, "not-whole-scales", f"{new} is not a multiple of {old}")
        else:
            scales.append(new // old)
    return Candidate([node], partial(_build, node, scales, grid), f"resize by the scales {scales}")


def _build(node: Node, scales: list[int], grid: str, edit: Edit) -> None:
    # The two grids differ only on an output axis of length 1, whose input has that length too.
    changes = {"coordinate_transformation_mode": "half_pixel"} if grid == "pytorch_half_pixel" else {}
    inputs = [*node.inputs[:2], edit.store(np.array(scales, np.float32))]
    edit.replace(node.outputs[0], edit.clone(node, inputs, "Resize", axes=None, **changes)[0])
