"""Sets the input shapes at which costs are judged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rewriter.graph.change import Change
from rewriter.graph.inference import concrete, infer_declared, infer_samples
from rewriter.graph.inputs import Shapes, further_shapes, sample_shapes
from rewriter.graph.model import Infos, Model, Scope
from rewriter.graph.shapes import infer


def assume(model: Model, shapes: Shapes | None, static: bool = False) -> list[str]:
    """Set the sample shapes, and with `static` make them the declared ones. Returns what had to be assumed."""
    chosen, notes = sample_shapes(model, shapes, static)
    dynamic = {name: shape for name, shape in chosen.items() if model.graph.info(name).static != shape}
    if static and dynamic:
        model.frozen = dynamic
        infer_declared(model)
    elif dynamic or any(info.static is None for scope in model.scopes() for info in scope.infos.values()):
        for scope, infos in infer_samples(model, chosen).items():
            scope.samples = infos
    model.other_samples = {words: infer_samples(model, each) for words, each in further_shapes(model, shapes).items()}
    return notes


def _resampled(change: Change) -> Infos:
    """What the change adds, at the samples that its scope has now."""
    samples = {name: change.samples[name] for name in change.constants}
    for node in change.added:
        inputs = [samples.get(name) or change.scope.sample_info(name) for name in node.inputs]
        for name, info in zip(node.outputs, infer(node, inputs, change.opset, sampling=True), strict=True):
            if name in change.samples:
                samples[name] = concrete(info)
    return samples


def _swap(samples: dict[Scope, Infos]) -> None:
    for scope, infos in samples.items():
        scope.samples, samples[scope] = infos, scope.samples


def at_other_shapes(change: Change) -> Iterator[tuple[str, Change]]:
    """Each further set of shapes in words, and the change at it. Until the next is taken, the model is at it too."""
    for words, samples in change.scope.model.other_samples.items():
        _swap(samples)
        try:
            yield words, replace(change, samples=_resampled(change))
        finally:
            _swap(samples)
