"""What users are told about a pass, from its docstring, its traits and its example."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from rewriter.api.examples import run_example, settings_of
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


def _on_gpus(traits: Traits, gpus: Sequence[str]) -> Iterator[str]:
    trusted = [name for name in gpus if traits.proven_on is None or name in traits.proven_on]
    others = [name for name in gpus if name not in trusted]

    def place(names: Sequence[str]) -> str:
        return "a GPU" if len(names) == len(GPUS) else f"`{names[0]}`"

    if trusted:
        yield f"on {place(trusted)}, if it is estimated to be faster"
    if others:
        doubt = f" ({traits.doubt})" if traits.doubt else ""
        yield f"on {place(others)}, only by `--tune` or `--force`{doubt}"


def _condition(traits: Traits, targets: Sequence[str]) -> list[str]:
    if traits.required:
        return ["always, where TensorRT cannot build the model without it"]
    if traits.prevents_overflow:
        return ["always at the precisions fp16 and int8, where the original can overflow"]
    if traits.neutral:
        return ["also where TensorRT's parser takes the original, unless the file would grow by much"]
    clauses = list(_on_gpus(traits, [name for name in GPUS if name in targets]))
    if any(name in targets for name in DLAS):
        clauses.append("on a DLA, if it is predicted to improve what runs there")
    return clauses


def _applied(name: str, rewrite: Pass) -> str:
    if phase_of(name, rewrite) == "cleanup":
        return "always"
    usual = _condition(rewrite.traits, rewrite.targets)
    clauses = list(usual)
    for traits in rewrite.traits_by_kind.values():
        own = [clause for clause in _condition(traits, rewrite.targets) if clause not in usual]
        if traits.neutral:
            clauses += own
        elif traits.proven_on is not None:  # its other clauses would only repeat a part of the usual ones
            clauses += [f"in some cases, {clause}" for clause in own if "--tune" in clause]
        else:
            clauses += [f"in some cases, {clause}" for clause in own]
    return "; ".join(dict.fromkeys(clauses))


def _facts(name: str, rewrite: Pass) -> dict[str, str]:
    traits = [rewrite.traits, *rewrite.traits_by_kind.values()]
    phase = phase_of(name, rewrite)
    facts = {
        "Phase": f"`{phase}`" if phase else f"none; it runs by its order, {rewrite.order}",
        "Targets": ", ".join(f"`{target}`" for target in rewrite.targets) or "none",
        "Applied": _applied(name, rewrite),
    }
    if repairs := dict.fromkeys(code for each in traits for code in each.repairs):
        facts["Repairs the findings"] = ", ".join(f"`{code}`" for code in repairs)
    if any(each.partial_sums for each in traits):
        facts["INT8"] = "it can add partial sums, which an existing calibration cache does not cover; calibrate again"
    return facts


def _listing(title: str, model: ModelProto) -> list[str]:
    rows = notation.written(model)
    width = max((len(line) for line, _ in rows if len(line) <= _WIDEST_ALIGNED), default=0)
    return [title, *(f"  {line.ljust(width)}  # {shapes}" for line, shapes in rows)]


def _example(name: str, rewrite: Pass, example: Example, verify: bool) -> list[str]:
    before, after = run_example(name, rewrite, example, verify)
    settings = settings_of(rewrite, example)
    limits = settings.pop("dla_limits", {})
    flags = [f"--{key.replace('_', '-')} {value}" for key, value in settings.items() if value != "tensorrt"]
    flags += [f"--dla-limit {key}={value}" for key, value in limits.items()]
    inputs = " ".join(example.inputs.partition("=>")[0].split())
    command = " ".join([f"--passes {name} --force", *flags])
    return [*_listing(f"before, with {inputs}", before), *_listing(f"after {command}", after)]


def describe(name: str, rewrite: Pass, verify: bool = True) -> Description:
    """For an installed pass. Its example is run, so a broken one raises PassError."""
    text, refusals = _docstring(rewrite)
    example = _example(name, rewrite, rewrite.example, verify) if rewrite.example else []
    return Description(text, _facts(name, rewrite), refusals, example)
