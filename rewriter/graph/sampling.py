"""Sets the input shapes at which costs are judged."""

from __future__ import annotations

from rewriter.graph.inference import infer_declared, infer_samples
from rewriter.graph.inputs import Shapes, sample_shapes
from rewriter.graph.model import Model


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
    return notes
