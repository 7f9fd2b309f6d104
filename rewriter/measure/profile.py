"""Where an engine's time goes: its layers, tied to the model's nodes and judged against the card."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto, helper

from rewriter.graph import view
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, place_of, proto_of
from rewriter.graph.outputs import ranks_its_input
from rewriter.measure import kernels
from rewriter.measure.jobs import Card, LayerTime

_DOMINANT_SHARE = 0.3
_STARVED = 0.1  # of the card's bandwidth
_ADVICE = "check its build settings: a release build, no -G or -O0, and this GPU in CMAKE_CUDA_ARCHITECTURES"
_FOR_SUPPRESSION = (
    "its time grows with the boxes that pass its score threshold; raise that, or give real data with --inputs"
)


@dataclass(frozen=True)
class LayerProfile:
    name: str
    nodes: list[str]
    us: float
    share: float
    flops_per_s: float | None
    bytes_per_s: float | None
    tensor_cores: str  # yes, no or unknown
    evidence: str
    reformat: bool
    hint: str | None


@dataclass(frozen=True)
class Profile:
    """The layers, slowest first, and the share of their time that goes into moving and converting data."""

    layers: list[LayerProfile]
    reformat_share: float


class _Nodes:
    """Finds a model's nodes under the names that TensorRT gives them."""

    def __init__(self, graph: Scope) -> None:
        self._order = graph.nodes
        self._named = {re.sub(r"\W", "_", node.name): node for node in self._order}
        for node in self._order:  # a node without a name gets one from the parser, or from the conversion to FP16
            self._named[f"node_of_{node.name}"] = self._named[f"{proto_of(node).op_type}:{place_of(node)}"] = node
        self._named.update((node.name, node) for node in self._order)

    def of(self, layer: LayerTime) -> list[Node]:
        name = re.sub(r"_myl\d+_\d+$", "", layer.name)
        stated = [self._named[each] for each in kernels.named_nodes(layer) if each in self._named]
        if stated or name in self._named:
            return list(dict.fromkeys(stated)) or [self._named[name]]
        span = re.fullmatch(r"\{ForeignNode\[(.*?)\.\.\.(.*)\]\}", name)
        if span and span[1] in self._named and span[2] in self._named:
            first, last = sorted(self._order.index(self._named[end]) for end in span.groups())
            return self._order[first : last + 1]
        parts = re.split(r" ?\+ ?| \|\| |, |PWN\(|\)|\{ForeignNode\[|\]\}|\.\.\.", name)
        return list(dict.fromkeys(self._named[part] for part in parts if part in self._named))


def _traffic(graph: Scope, nodes: Sequence[Node], precision: str) -> float | None:
    """The bytes that cross the border of a group of nodes, for a layer whose record gives no sizes."""
    read, made = ({name for node in nodes for name in getattr(node, side) if name} for side in ("inputs", "outputs"))
    total = 0
    for name in read ^ made:
        shape, dtype = graph.sample(name), graph.info(name).dtype
        if shape is None or not dtype:
            return None
        halved = precision == "fp16" and dtype == TensorProto.FLOAT
        total += math.prod(shape) * (2 if halved else helper.tensor_dtype_to_np_dtype(dtype).itemsize)
    return total or None


def _ordinary_peak(layer: LayerTime, card: Card, precision: str) -> float:
    """The most that the card does without Tensor Cores. In doubt about the type, the higher figure."""
    item = kernels.input_item_bytes(layer) or (1 if precision == "int8" else 2)
    return card.fp32_flops_per_s if item >= 4 else card.fp16_flops_per_s if item >= 2 else 4 * card.fp32_flops_per_s


def _tensor_cores(layer: LayerTime, rate: float | None, card: Card | None, precision: str) -> tuple[str, str]:
    named, kernel = kernels.tensor_cores_by_name(layer), kernels.kernel_name(layer)
    if named is not None:
        return "yes" if named else "no", f"kernel {kernel}"
    if kernels.is_copy(layer):
        return "no", "it only moves or converts data"
    if rate and card and rate > (peak := _ordinary_peak(layer, card, precision)):
        return "yes", f"{rate / 1e12:.3g} TFLOP/s is above the {peak / 1e12:.3g} that the card reaches without them"
    return "unknown", f"the name of kernel {kernel} does not tell" if kernel else "TensorRT names no kernel"


def _plugin_hint(share: float, rate: float | None, card: Card | None, advice: str) -> str | None:
    if share < _DOMINANT_SHARE:
        return None
    if rate is None or card is None:
        return f"this plugin takes {share:.0%} of the time; if that is more than its work explains, {advice}"
    if rate >= _STARVED * card.bytes_per_s:
        return None
    return (
        f"this plugin takes {share:.0%} of the time at {rate / card.bytes_per_s:.1%} of the card's bandwidth; {advice}"
    )


def explain(layers: Sequence[LayerTime], model: Model | None, card: Card | None, precision: str) -> Profile:
    """`model` must have the sample shapes at which the layers were timed."""
    total = sum(layer.microseconds for layer in layers) or 1.0
    finder = model and _Nodes(model.graph)
    counted: set[Node] = set()  # a node spread over several layers does its arithmetic in the slowest
    rows = []
    for layer in sorted(layers, key=lambda layer: -layer.microseconds):
        nodes = finder.of(layer) if finder else []
        copy, plugin = kernels.is_copy(layer), kernels.is_plugin(layer)
        flops, moved = 0, kernels.traffic(layer)
        if model is not None and not copy:
            sized = (node for node in nodes if all(map(model.graph.sample, (node.input(0), *node.outputs[:1]))))
            flops = sum(view.flops(model.graph, node) for node in sized if node not in counted)
            counted.update(nodes)
            moved = moved or _traffic(model.graph, nodes, precision)
            plugin |= len(nodes) == 1 and "::" in nodes[0].op and model.callee(nodes[0]) is None
        seconds, share = layer.microseconds / 1e6, layer.microseconds / total
        flops_per_s, bytes_per_s = (amount / seconds if amount and seconds else None for amount in (flops, moved))
        names = [node.name for node in nodes] if model else kernels.named_nodes(layer)
        verdict, evidence = _tensor_cores(layer, flops_per_s, card, precision)
        advice = _FOR_SUPPRESSION if any(ranks_its_input(node.op) for node in nodes) else _ADVICE
        hint = _plugin_hint(share, bytes_per_s, card, advice) if plugin and not copy else None
        rows.append(
            LayerProfile(
                layer.name, names, layer.microseconds, share, flops_per_s, bytes_per_s, verdict, evidence, copy, hint
            )
        )
    return Profile(rows, sum((row.share for row in rows if row.reformat), 0.0))
