"""The shapes to work at: those that the user gave, checked, and assumed sizes for the rest."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from onnx import TensorProto

from rewriter.config.shapes import parse_shapes
from rewriter.errors import InputError, unknown
from rewriter.graph.dims import Dim
from rewriter.graph.limits import MAX_ELEMENTS
from rewriter.graph.model import Model
from rewriter.graph.tensors import FLOATS, Info, Shape

Shapes: TypeAlias = Mapping[str, Sequence[int]] | Sequence[Mapping[str, Sequence[int]]]
_LARGE_BATCH = 32
A_LARGE_BATCH = f"a batch of {_LARGE_BATCH}"


def real_inputs(model: Model) -> dict[str, Info]:
    """The inputs that a caller must feed."""
    return {name: model.graph.info(name) for name in model.graph.inputs if name not in model.graph.initializers}


def usual_precision(model: Model) -> str:
    """INT8 for a model whose activations pass through 8-bit Q/DQ pairs, and else FP16."""
    for scope in model.scopes():
        for node in scope.members:
            if node.op == "QuantizeLinear" and not scope.is_constant(node.input(0)):
                dtype = scope.info(node.input(2) or node.outputs[0]).dtype
                if dtype in (TensorProto.INT8, TensorProto.UINT8):
                    return "int8"
    return "fp16"


def show(shape: Sequence[Dim]) -> str:
    return "x".join(str(d) if isinstance(d, int) else "?" for d in shape) or "scalar"


def _assumed(info: Info, axis: int, batch: int) -> int:
    """A typical size: the batch, a short text, a few seconds of audio, a feature sequence, an image or a clip."""
    shape = info.shape or ()
    if axis == 0 or (len(shape) == 3 and axis == 1 and shape[0] == 2):
        return batch
    if info.dtype not in FLOATS:
        return 128
    if len(shape) <= 3:
        return 64000 if all(d == 1 for i, d in enumerate(shape) if i not in (0, axis)) else 512
    if len(shape) == 4:
        return 224
    return 16 if axis <= 2 else 112


def fits(shape: Shape, declared: Sequence[Dim]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(size == given for size, given in pairs if isinstance(size, int))


def _checked(name: str, shape: Sequence[int], inputs: Mapping[str, Info]) -> Shape:
    if name not in inputs:
        listed = (f"{each}:{show(info.shape)}" for each, info in inputs.items() if info.shape is not None)
        raise InputError(f"{unknown('input', name, inputs)}; declared as {', '.join(listed) or 'of any shape'}")
    if not isinstance(shape, Sequence) or not all(isinstance(d, numbers.Integral) and d > 0 for d in shape):
        raise InputError(f"the shape of '{name}' must be a sequence of positive whole numbers, not {shape!r}")
    given, declared = tuple(map(int, shape)), inputs[name].shape
    if math.prod(given) > MAX_ELEMENTS:
        raise InputError(f"the shape {show(given)} of '{name}' exceeds the limit of {MAX_ELEMENTS} elements")
    if declared is not None and not fits(given, declared):
        advice = "only a dynamic size (?) can be chosen; for another, export the model again"
        raise InputError(f"the shape {show(given)} does not fit input '{name}', declared as {show(declared)}: {advice}")
    return given


def _expanded(given: Mapping[str, Sequence[int]], inputs: Mapping[str, Info]) -> dict[str, Sequence[int]]:
    """As in trtexec, a * in a name stands for any text, and an input's own name wins over that."""
    shapes: dict[str, Sequence[int]] = {}
    for pattern, shape in given.items():
        is_pattern = pattern not in inputs and "*" in str(pattern)
        matches = [name for name in inputs if is_pattern and fnmatchcase(name, pattern)]
        for name in matches or [pattern]:
            shapes[name] = given.get(name, shape)
    return shapes


def _known_size(info: Info) -> int:
    return math.prod(d for d in info.shape or () if isinstance(d, int))


def _completed(model: Model, given: Mapping[str, Sequence[int]], batch: int = 1) -> tuple[dict[str, Shape], list[str]]:
    """A shape for each input of known rank, and the inputs for which a size had to be assumed."""
    inputs = real_inputs(model)
    shapes = {name: _checked(name, shape, inputs) for name, shape in _expanded(given, inputs).items()}
    sizes = {d: n for name, shape in shapes.items() for d, n in zip(inputs[name].shape or (), shape, strict=False)}
    assumed = []
    for name, info in sorted(inputs.items(), key=lambda item: -_known_size(item[1])):
        if name in shapes or info.shape is None:
            continue
        if any(not isinstance(d, int) and d not in sizes for d in info.shape):
            assumed.append(name)
        shapes[name] = tuple(
            d if isinstance(d, int) else sizes.setdefault(d, _assumed(info, i, batch)) for i, d in enumerate(info.shape)
        )
    return {name: shapes[name] for name in inputs if name in shapes}, assumed


def given_sets(shapes: Shapes | str | None) -> Sequence[Mapping[str, Sequence[int]]]:
    """The library's `shapes` as a list of at least one set. Text is read as `--shape` is."""
    if isinstance(shapes, str):
        return parse_shapes([shapes])
    sets = [shapes] if isinstance(shapes, Mapping) else shapes or [{}]
    if not isinstance(sets, Sequence) or not all(isinstance(each, Mapping) for each in sets):
        raise InputError("shapes must map input names to shapes, or be a list of such mappings")
    return sets


def shape_sets(model: Model, shapes: Shapes | None) -> list[dict[str, Shape]]:
    """At least one set of shapes, each with every input of known rank."""
    return [_completed(model, each)[0] for each in given_sets(shapes)]


def further_shapes(model: Model, shapes: Shapes | None) -> dict[str, dict[str, Shape]]:
    """The sets at which a rewrite for the first must not lose, by the words that name them.

    A batch that nobody gave is assumed to be 1, where added arithmetic is almost free. It may as well be large.
    """
    first, *others = shape_sets(model, shapes)
    named = {f"the shapes of set {number}": each for number, each in enumerate(others, 2)}
    named[A_LARGE_BATCH] = _completed(model, given_sets(shapes)[0], _LARGE_BATCH)[0]
    return {words: each for words, each in named.items() if each != first}


def sample_shapes(model: Model, shapes: Shapes | None, static: bool) -> tuple[dict[str, Shape], list[str]]:
    """The first set of shapes, and a sentence for each that was assumed."""
    sets = [_completed(model, each) for each in given_sets(shapes)]
    chosen, assumed = sets[0]
    if static and assumed:
        needed = " ".join(f"--shape {name}:{show(real_inputs(model)[name].shape or ())}" for name in assumed)
        raise InputError(f"--static needs the size of every dynamic dimension: give {needed}")
    if static and len(sets) > 1:
        raise InputError("--static takes one shape for each input")
    return chosen, [f"assumed --shape {name}:{show(chosen[name])}; give the real one" for name in assumed]
