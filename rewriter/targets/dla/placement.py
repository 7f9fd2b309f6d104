"""The prediction for a whole model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rewriter.graph.inputs import real_inputs, show
from rewriter.graph.model import Model
from rewriter.graph.node import Node
from rewriter.targets.dla import convolutions
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer
from rewriter.targets.dla.rules import Obstacle
from rewriter.targets.dla.subgraphs import subgraphs
from rewriter.targets.dla.verdicts import Prediction, predict

DYNAMIC = Obstacle("dynamic-shape", "it has a dynamic dimension")
_BORDER = Obstacle("border-reshape", "it only trims an output's shape, so it is not counted as a fallback")


@dataclass(frozen=True)
class Placement:
    """`subgraphs` counts all that the model needs; the nodes of those beyond the limit are predicted to fall back."""

    predictions: list[Prediction]
    subgraphs: int
    doubts: list[tuple[Node, Obstacle]]

    @property
    def fallbacks(self) -> list[Prediction]:
        return [each for each in self.predictions if each.place == "gpu"]

    @property
    def flops_share(self) -> float:
        total = sum(each.flops for each in self.predictions)
        placed = sum(each.flops for each in self.predictions if each.place == "dla")
        return placed / total if total else float(not self.fallbacks)


def _sent_back(prediction: Prediction, why: Obstacle) -> Prediction:
    return replace(prediction, place="gpu", obstacles=(*prediction.obstacles, why))


def place(model: Model, dla: Hardware, frozen: bool = False) -> Placement:
    """With `frozen`, as if the sample shapes were the declared ones."""
    found: dict[Node, Prediction] = {}
    doubts: list[tuple[Node, Obstacle]] = []
    for graph in model.scopes():
        for node in graph.nodes:
            layer = Layer(graph, node)
            each = predict(layer, dla)
            if each.place == "dla":
                doubts += [(node, doubt) for doubt in convolutions.doubts(layer, dla)]
            elif each.place == "border":
                doubts.append((node, _BORDER))
            dynamic = not frozen and any(graph.info(name).static is None for name in layer.tensors)
            if dynamic and each.place in ("dla", "gpu"):
                each = _sent_back(each, DYNAMIC)
            if each.place != "constant":
                found[node] = each
    groups = subgraphs((found[n] for n in model.graph.nodes if n in found), lambda each: each.place == "dla")
    limit = dla.limits["subgraphs"]
    for number, group in enumerate(groups[limit:], limit + 1):
        why = Obstacle("subgraphs", f"it is in DLA subgraph {number} > {limit}")
        found.update((each.node, _sent_back(each, why)) for each in group)
    return Placement(list(found.values()), len(groups), doubts)


def freezing_advice(model: Model) -> str:
    """The flags that make a model's inputs static; empty if they are."""
    dynamic = {name: info.shape for name, info in real_inputs(model).items() if info.static is None}
    flags = [f"--shape {name}:{'SIZES' if shape is None else show(shape)}" for name, shape in dynamic.items()]
    return f"give --static {' '.join(flags)}" if flags else ""
