"""Sets the input shapes at which costs are judged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rewriter.graph.change import Change
from rewriter.graph.inference import concrete, infer_declared, infer_samples
from rewriter.graph.inputs import Shapes, sample_shapes, shape_sets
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
    others = [each for each in shape_sets(model, shapes)[1:] if each != chosen]
    model.other_samples = [infer_samples(model, each) for each in others]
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


def at_other_shapes(change: Change) -> Iterator[Change]:
    """The change at each further set of shapes. Until the next is taken, the whole model is at that set too."""
    for samples in change.scope.model.other_samples:
        _swap(samples)
        try:
            yield replace(change, samples=_resampled(change))
        finally:
            _swap(samples)
