"""What users are told about a pass, from its docstring, its traits and its example."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from rewriter.api.examples import run_example, settings_of
from rewriter.config import borders
from rewriter.config.choices import DLAS, GPUS
from rewriter.engine.phases import phase_of
from rewriter.graph import notation
from rewriter.pass_api import Example, Pass, Traits

_WIDEST_ALIGNED = 72  # the shapes stand in one column, except beside longer lines than this


@dataclass(frozen=True)
class Description:
    """`text` has a line for each paragraph or list item. `example` has the lines to show, if the pass has one."""

    text: list[str]
    facts: dict[str, str]
    refusals: dict[str, str]
    example: list[str]


def _docstring(rewrite: Pass) -> tuple[list[str], dict[str, str]]:
    text, *sections = re.split(r"(?m)^\s*Refusals:$", inspect.cleandoc(type(rewrite).__doc__ or ""), maxsplit=1)
    paragraphs = [" ".join(each.split()) for each in re.split(r"\n\s*\n|\n(?=- )", text) if each.strip()]
    _, *parts = re.split(r"(?m)^\s+([a-z][a-z0-9-]*): ", "".join(sections))
    return paragraphs, {code: " ".join(why.split()) for code, why in zip(parts[::2], parts[1::2], strict=True)}


def _place(gpus: Sequence[str]) -> str:
    return "on a GPU" if len(gpus) == len(GPUS) else f"on `{gpus[0]}`"


def _untrusted(traits: Traits, targets: Sequence[str]) -> list[str]:
    """The GPU targets on which an estimate is not enough to apply a rewrite."""
    if traits.proven_on is None or traits.required or traits.neutral or traits.prevents_overflow:
        return []
    return [name for name in GPUS if name in targets and name not in traits.proven_on]


def _applied(rewrite: Pass) -> Iterator[str]:
    traits, targets = rewrite.traits, rewrite.targets
    if traits.required:
        yield "always where TensorRT cannot build the model without it"
    elif traits.prevents_overflow:
        yield "always at the precisions fp16 and int8, where the original can overflow"
    elif not traits.neutral:
        if gpus := [name for name in GPUS if name in targets and name not in _untrusted(traits, targets)]:
            yield f"{_place(gpus)} if it is estimated to be faster"
        if any(name in targets for name in DLAS):
            yield "on a DLA if it is predicted to improve what runs there"
    if any(each.neutral for each in (traits, *rewrite.traits_by_kind.values())):
        yield "where TensorRT's parser would do the same, unless the file would grow by much"


def _left_to_tuning(rewrite: Pass) -> Iterator[str]:
    for traits in (rewrite.traits, *rewrite.traits_by_kind.values()):
        gpus = _untrusted(traits, rewrite.targets)
        is_usual = traits is rewrite.traits
        if gpus and (is_usual or gpus != _untrusted(rewrite.traits, rewrite.targets)):
            doubt = f" ({traits.doubt})" if traits.doubt else ""
            yield f"{'' if is_usual else 'some rewrites '}{_place(gpus)}{doubt}"


def _facts(name: str, rewrite: Pass) -> dict[str, str]:
    traits = [rewrite.traits, *rewrite.traits_by_kind.values()]
    phase = phase_of(name, rewrite)
    facts = {
        "Phase": f"`{phase}`" if phase else f"none; it runs by its order, {rewrite.order}",
        "Targets": ", ".join(f"`{target}`" for target in rewrite.targets) or "none",
        "Applied": "always" if phase == "cleanup" else "; ".join(_applied(rewrite)),
        "Only by `--tune` or `--force`": "; ".join(dict.fromkeys(_left_to_tuning(rewrite))),
        "Repairs the findings": ", ".join(dict.fromkeys(f"`{code}`" for each in traits for code in each.repairs)),
    }
    if any(each.partial_sums for each in traits):
        facts["INT8"] = "it can add partial sums, which an existing calibration cache does not cover; calibrate again"
    return {label: fact for label, fact in facts.items() if fact}


def _listing(title: str, model: ModelProto) -> list[str]:
    rows = notation.written(model)
    width = max((len(line) for line, _ in rows if len(line) <= _WIDEST_ALIGNED), default=0)
    return [title, *(f"  {line.ljust(width)}  # {shapes}" for line, shapes in rows)]


def _example(name: str, rewrite: Pass, example: Example, verify: bool) -> list[str]:
    before, after = run_example(name, rewrite, example, verify)
    settings = settings_of(rewrite, example)
    limits, means = settings.pop("dla_limits", {}), settings.pop("mean", {})
    flags = [f"--{key.replace('_', '-')} {value}" for key, value in settings.items() if value != "tensorrt"]
    flags += [f"--dla-limit {key}={value}" for key, value in limits.items()]
    flags += [f"--mean {text}" for text in borders.typed("mean", means)]
    inputs = " ".join(example.inputs.partition("=>")[0].split())
    command = " ".join([f"--passes {name} --force", *flags])
    return [*_listing(f"Before, with {inputs}:", before), *_listing(f"After {command}:", after)]


def describe(name: str, rewrite: Pass, verify: bool = True) -> Description:
    """For an installed pass. Its example is run, so a broken one raises PassError."""
    text, refusals = _docstring(rewrite)
    example = _example(name, rewrite, rewrite.example, verify) if rewrite.example else []
    return Description(text, _facts(name, rewrite), refusals, example)
