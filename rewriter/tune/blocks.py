"""A rewrite as two small models that can be timed, and the key under which all its repeats share that timing."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ModelProto

from rewriter.graph import operators
from rewriter.graph.change import Change
from rewriter.graph.cutout import Cutout
from rewriter.graph.neighbours import adjoining_layers, fusing_neighbours
from rewriter.graph.node import Node, attributes_of, signature_of
from rewriter.graph.tensors import FLOATS, Info
from rewriter.targets.gpu.classic_layout import Layouts
from rewriter.targets.gpu.classic_myelin import Signs
from rewriter.tune import stand_ins
from rewriter.tune.cache import digest

_MAY_START_A_REGION = Signs(regions=True, tokens=True)


def _signature(cutout: Cutout, after: bool, roles: Mapping[str, object]) -> str:
    """What decides a region's speed: operators, wiring, shapes and the `roles` of its inputs, but no name or weight.

    Stored keys are made of it, so what it gives without roles must never change.
    """

    def describe(info: Info) -> object:
        values = info.known.tolist() if info.known is not None and info.dtype not in FLOATS else None
        return info.dtype, info.shape, values

    labels = {name: describe(info) for name, info in cutout.samples.items()}
    labels |= {name: (labels[name], role) for name, role in roles.items()}
    labels |= {name: describe(cutout.storage.info(tensor)) for name, tensor in cutout.constants.items()}
    structure: list[object] = []
    for node in cutout.nodes(after):
        attributes = sorted((k, a.i, list(a.ints), a.s, list(a.t.dims)) for k, a in attributes_of(node).items())
        structure.append((node.op, attributes, [labels.get(name) for name in node.inputs]))
        labels |= {name: (len(structure), i) for i, name in enumerate(node.outputs)}
    return digest((structure, [labels.get(name) for name in cutout.outputs]))


def with_real_neighbours(change: Change) -> tuple[str, str]:
    """The signatures, before and after, by which the cache's lists know a change."""
    cutout = Cutout(change, adjoining_layers(change.scope, change.removed))
    return _signature(cutout, False, {}), _signature(cutout, True, {})


def _neighbours(change: Change) -> list[Node]:
    """Between quantizers, the real layers stay: they decide what is written and read in INT8."""
    layers = adjoining_layers(change.scope, change.removed)
    if any(node.op in operators.QUANTIZERS for node in (*change.removed, *layers)):
        return layers
    return fusing_neighbours(change.scope, change.removed)


def _distinct_layers(change: Change) -> int:
    sides = [(change.scope, node) for node in change.removed] + [(change, node) for node in change.added]
    layers = ((side, node) for side, node in sides if node.op in operators.WEIGHTED)
    return len({(signature_of(node), tuple(map(side.sample, node.inputs[:2]))) for side, node in layers})


class Block:
    """Taken from a change before it is made, at the sample shapes that the model has then."""

    def __init__(self, change: Change) -> None:
        scope = change.scope
        cutout = self._cutout = Cutout(change, _neighbours(change))
        layouts, inside = Layouts(scope, _MAY_START_A_REGION), dict.fromkeys(cutout.nodes(after=False))
        self._infos = {name: scope.sample_info(name) for name in (*cutout.inputs, *cutout.outputs)}
        kinds = {name: stand_ins.ahead(layouts, name, inside) for name in cutout.inputs}
        kinds |= {name: stand_ins.behind(layouts, name, inside) for name in cutout.outputs}
        self.stand_ins = {name: kind for name, kind in kinds.items() if kind}
        read = (name for after in (False, True) for node in cutout.nodes(after) for name in node.inputs)
        inputs = dict.fromkeys(name for name in read if name in cutout.inputs)
        labels = {name: kind and kind.value for name, kind in kinds.items()}
        roles = {name: (number, labels[name]) for number, name in enumerate(inputs)}
        sides = [_signature(cutout, after, roles) for after in (False, True)]
        self.key = digest((sides, [labels[name] for name in cutout.outputs]))
        borders = filter(layouts.flow.is_data, kinds)
        self._inner = [name for name in borders if scope.producer(name) and not scope.is_output(name)]
        self.is_sized = all(info.dtype and info.size for info in cutout.samples.values())
        self.effort = _distinct_layers(change) + 2  # in layers to build; the stand-ins count too

    def model(self, after: bool) -> ModelProto:
        model = self._cutout.model(after, self._cutout.samples)
        stand_ins.surround(model, self.stand_ins, self._infos)
        return model

    def in_fp16(self, model: ModelProto) -> tuple[str, ...]:
        """The stand-ins, and the borders that are none of the whole model's. With FP32 there, TensorRT keeps to it."""
        values = [each.name for each in (*model.graph.input, *model.graph.output)]
        own = [name for name in (*values, *(node.name for node in model.graph.node)) if stand_ins.MARK in name]
        return (*own, *(name for name in values if name in self._inner))
