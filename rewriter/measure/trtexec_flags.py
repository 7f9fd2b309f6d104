"""The arguments of trtexec, as each release spells them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rewriter.errors import MeasureError
from rewriter.graph.tensors import Info, Shape
from rewriter.measure.orders import Recipe


def pairs(flag: str, values: Mapping[str, object]) -> list[str]:
    if any("," in name for name in values):
        raise MeasureError("trtexec cannot be given a name that has a comma")
    listed = (f"'{name}':{value}" if ":" in name else f"{name}:{value}" for name, value in values.items())
    return [f"{flag}={','.join(listed)}"] if values else []


def sizes(flag: str, shapes: Mapping[str, Shape]) -> list[str]:
    return pairs(flag, {name: "x".join(map(str, shape)) or "scalar" for name, shape in shapes.items()})


def profile(sets: Sequence[Mapping[str, Shape]]) -> list[str]:
    """The optimization profile that spans the sets. They hold only dynamic inputs, as trtexec refuses others."""
    axes = {name: list(zip(*(each[name] for each in sets), strict=True)) for name in sets[0]}
    return [
        *sizes("--minShapes", {name: tuple(map(min, along)) for name, along in axes.items()}),
        *sizes("--optShapes", sets[0]),
        *sizes("--maxShapes", {name: tuple(map(max, along)) for name, along in axes.items()}),
    ]


def plugins(libraries: Sequence[str], major: int) -> list[str]:
    return [f"{'--staticPlugins' if major >= 10 else '--plugins'}={library}" for library in libraries]


def of_recipe(recipe: Recipe, always_strong: bool) -> list[str]:
    """`always_strong`: the release has no precision flags."""
    flags = ["--useDLACore=0", "--allowGPUFallback"] if recipe.dla else []
    if recipe.asymmetric:
        flags.append("--uint8AsymmetricQuantizationDLA")
    if always_strong:
        return flags
    wanted = {
        "--stronglyTyped": recipe.strongly_typed,
        "--fp16": recipe.fp16,
        "--bf16": recipe.bf16,
        "--int8": recipe.int8,
    }
    flags += [flag for flag, is_wanted in wanted.items() if is_wanted]
    if recipe.calibration_cache is not None:
        flags.append(f"--calib={recipe.calibration_cache}")
    if names := [name for name in recipe.in_fp32 if "," not in name]:
        flags += ["--precisionConstraints=obey", *pairs("--layerPrecisions", dict.fromkeys(names, "fp32"))]
    return flags


def dynamic(inputs: Mapping[str, Info], shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """The shapes of those inputs that are not static."""
    return {name: tuple(shapes[name]) for name, info in inputs.items() if info.static is None and name in shapes}
