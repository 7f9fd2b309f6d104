"""The shapes to work at: those that the user gave, checked, and assumed sizes for the rest."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from rewriter.errors import InputError, unknown
from rewriter.graph.dims import Dim
from rewriter.graph.limits import MAX_ELEMENTS
from rewriter.graph.model import Model
from rewriter.graph.tensors import FLOATS, Info, Shape

Shapes: TypeAlias = Mapping[str, Sequence[int]] | Sequence[Mapping[str, Sequence[int]]]


def real_inputs(model: Model) -> dict[str, Info]:
    """The inputs that a caller must feed."""
    return {name: model.graph.info(name) for name in model.graph.inputs if name not in model.graph.initializers}


def show(shape: Sequence[Dim]) -> str:
    return "x".join(str(d) if isinstance(d, int) else "?" for d in shape) or "scalar"


def _assumed(info: Info, axis: int) -> int:
    """A typical size: batch 1, a short text, a few seconds of audio, a feature sequence, an image or a clip."""
    shape = info.shape or ()
    if axis == 0 or (len(shape) == 3 and axis == 1 and shape[0] == 2):
        return 1
    if info.dtype not in FLOATS:
        return 128
    if len(shape) <= 3:
        return 64000 if all(d == 1 for i, d in enumerate(shape) if i not in (0, axis)) else 512
    return 224 if len(shape) == 4 else 16 if axis <= 2 else 112


def _checked(name: str, shape: Sequence[int], inputs: Mapping[str, Info]) -> Shape:
    if name not in inputs:
        raise unknown("input", name, inputs)
    if not isinstance(shape, Sequence) or not all(isinstance(d, numbers.Integral) and d > 0 for d in shape):
        raise InputError(f"the shape of '{name}' must be a sequence of positive whole numbers, not {shape!r}")
    given, declared = tuple(map(int, shape)), inputs[name].shape
    if math.prod(given) > MAX_ELEMENTS:
        raise InputError(f"the shape {show(given)} of '{name}' exceeds the limit of {MAX_ELEMENTS} elements")
    if declared is not None and (
        len(declared) != len(given) or any(isinstance(d, int) and d != g for d, g in zip(declared, given, strict=True))
    ):
        raise InputError(f"the shape {show(given)} does not fit input '{name}', declared as {show(declared)}")
    return given


def _completed(model: Model, given: Mapping[str, Sequence[int]]) -> tuple[dict[str, Shape], list[str]]:
    inputs = real_inputs(model)
    shapes = {name: _checked(name, shape, inputs) for name, shape in given.items()}
    sizes = {d: n for name, shape in shapes.items() for d, n in zip(inputs[name].shape or (), shape, strict=False)}
    assumed = []
    for name, info in sorted(
        inputs.items(), key=lambda item: -math.prod(d for d in item[1].shape or () if isinstance(d, int))
    ):
        if name not in shapes and info.shape is not None:
            assumed += [name] if any(not isinstance(d, int) and d not in sizes for d in info.shape) else []
            dims = enumerate(info.shape)
            shapes[name] = tuple(d if isinstance(d, int) else sizes.setdefault(d, _assumed(info, i)) for i, d in dims)
    return {name: shapes[name] for name in inputs if name in shapes}, assumed


def _sets(shapes: Shapes | None) -> Sequence[Mapping[str, Sequence[int]]]:
    sets = [shapes] if isinstance(shapes, Mapping) else shapes or [{}]
    if not isinstance(sets, Sequence) or not all(isinstance(each, Mapping) for each in sets):
        raise InputError("shapes must map input names to shapes, or be a list of such mappings")
    return sets


def shape_sets(model: Model, shapes: Shapes | None) -> list[dict[str, Shape]]:
    """At least one set of shapes, each with every input of known rank."""
    return [_completed(model, each)[0] for each in _sets(shapes)]


def sample_shapes(model: Model, shapes: Shapes | None, static: bool) -> tuple[dict[str, Shape], list[str]]:
    """The first set of shapes, and a sentence for each that was assumed."""
    sets = [_completed(model, each) for each in _sets(shapes)]
    chosen, assumed = sets[0]
    if static and assumed:
        needed = " ".join(f"--shape {name}:{show(real_inputs(model)[name].shape or ())}" for name in assumed)
        raise InputError(f"--static needs the size of every dynamic dimension: give {needed}")
    if static and len(sets) > 1:
        raise InputError("--static takes one shape for each input")
    return chosen, [f"assumed --shape {name}:{show(chosen[name])}; give the real one" for name in assumed]
