"""A spectrogram front end that will run in FP32, as under `--to-fp16` or a strongly typed engine, keeps its layers.

A rewrite would move it onto Tensor Cores, where TensorRT rounds FP32 to the 11 bits of TF32.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from onnx import TensorProto

from rewriter.config.choices import is_dla
from rewriter.convert.flow import Flow
from rewriter.convert.front_ends import front_ends
from rewriter.convert.magnitudes import norms
from rewriter.engine.site import Chooser, Decision, Site
from rewriter.graph import operators
from rewriter.graph.change import Change
from rewriter.graph.model import Model
from rewriter.graph.node import Node, id_of
from rewriter.graph.view import View
from rewriter.pass_api.target import Target, has_strong_types

CODE = "stays-in-fp32"


def keeps_the_files_types(target: Target) -> bool:
    """Whether a GPU runs what the file has in FP32 as such, though the rest is meant for FP16 or INT8."""
    return has_strong_types(target) and target.precision != "tf32" and not is_dla(target.name)


def _kernels(view: View, nodes: Iterable[Node]) -> list[list[str]]:
    """The shapes of the layers' weights, without axes of size 1."""
    shapes = (view.info(node.input(1)).shape or () for node in nodes if node.op in operators.WEIGHTED)
    return sorted([str(size) for size in shape if size != 1] for shape in shapes)


def sparing_front_ends(model: Model, choose: Chooser) -> Chooser:
    """A chooser that decides as `choose` does, but gives no layer of a front end another shape for speed."""
    flow = Flow(model, TensorProto.FLOAT16)
    kept = {id_of(step.node) for step in front_ends(flow, norms(flow))}

    def reshapes_one(change: Change) -> bool:
        layers = (node for node in change.removed if node.op in operators.WEIGHTED)
        sources = {id_of(node).partition("/")[0] for node in layers}  # a new node's id begins with that of its source
        if kept.isdisjoint(sources):
            return False
        return _kernels(change.scope, change.removed) != _kernels(change, change.added)

    def chosen(site: Site) -> Decision | None:
        decision = choose(site)
        if decision and decision.change and not decision.change.traits.required and reshapes_one(decision.change):
            message = "this front end stays in FP32, which the new layers would round to TF32"
            return Decision(CODE, message, decision.candidate)
        if decision and decision.hope:
            return replace(decision, hope=replace(decision.hope, bars=(*decision.hope.bars, reshapes_one)))
        return decision

    return chosen
