"""The prediction for a whole model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx import TensorProto

from rewriter.graph.inputs import real_inputs, show
from rewriter.graph.model import Model
from rewriter.graph.node import Node
from rewriter.graph.operators import QUANTIZERS
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer, bytes_of
from rewriter.targets.dla.rules import Obstacle
from rewriter.targets.dla.subgraphs import subgraphs
from rewriter.targets.dla.verdicts import Prediction, doubts, predict

DYNAMIC = Obstacle("dynamic-shape", "it has a dynamic dimension")
FP32 = Obstacle("strong-types", "it computes in FP32")


@dataclass(frozen=True)
class Placement:
    """Where a model's nodes run. It stays true of the model as it was, whatever is rewritten later.

    Attributes:
        predictions: for the nodes of all scopes, constants aside.
        main: those of the main graph, in topological order.
        groups: the nodes of each subgraph that the model needs. Those beyond the limit are predicted to fall back.
        doubts: what may go wrong with nodes that are predicted to cause no fallback.
        sizes: the bytes that the DLA would need for each tensor that the main graph computes.
        outputs: the model's outputs.
    """

    predictions: list[Prediction]
    main: list[Prediction]
    groups: list[list[Node]]
    doubts: list[tuple[Node, Obstacle]]
    sizes: dict[str, int]
    outputs: tuple[str, ...]

    @property
    def subgraphs(self) -> int:
        return len(self.groups)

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
    doubted: list[tuple[Node, Obstacle]] = []
    needs_fp16 = dla.strongly_typed and not any(node.op in QUANTIZERS for node in model.graph.members)
    for graph in model.scopes():
        for node in graph.nodes:
            layer = Layer(graph, node)
            each = predict(layer, dla)
            if each.place == "constant":
                continue
            doubted += [(node, doubt) for doubt in doubts(layer, each, dla)]
            if each.place in ("dla", "gpu"):
                if not frozen and any(graph.info(name).static is None for name in layer.tensors):
                    each = _sent_back(each, DYNAMIC)
                if needs_fp16 and any(graph.info(name).dtype == TensorProto.FLOAT for name in layer.tensors):
                    each = _sent_back(each, FP32)
            found[node] = each
    main = [node for node in model.graph.nodes if node in found]
    groups = subgraphs(found[node] for node in main)
    limit = dla.limits["subgraphs"]
    for number, group in enumerate(groups[limit:], limit + 1):
        why = Obstacle("subgraphs", f"it is in DLA subgraph {number} > {limit}")
        found.update((each.node, _sent_back(each, why)) for each in group)
    return Placement(
        predictions=list(found.values()),
        main=[found[node] for node in main],
        groups=[[each.node for each in group] for group in groups],
        doubts=doubted,
        sizes={name: bytes_of(model.graph, name, dla) for node in main for name in node.outputs if name},
        outputs=model.graph.outputs,
    )


def freezing_advice(model: Model) -> str:
    """The flags that make a model's inputs static; empty if they are."""
    dynamic = {name: info.shape for name, info in real_inputs(model).items() if info.static is None}
    flags = [f"--shape {name}:{'SIZES' if shape is None else show(shape)}" for name, shape in dynamic.items()]
    return f"give --static {' '.join(flags)}" if flags else ""
