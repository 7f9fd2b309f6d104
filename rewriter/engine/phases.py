"""The phases in which passes run. The file that lists them comes with the built-in passes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files

from rewriter.files import parse_toml
from rewriter.pass_api.contract import Pass

CLEANUP = "cleanup"  # the phase, and the code of its remarks


@dataclass(frozen=True)
class Phase:
    summary: str
    order: int
    passes: Sequence[str]


@functools.cache
def phases() -> Mapping[str, Phase]:
    listed = parse_toml(files("rewriter.passes").joinpath("phases.toml").read_text("utf-8"))
    return {name: Phase(**fields) for name, fields in listed.items()}


def phase_of(name: str, rewrite: Pass) -> str:
    """Empty for a pass that runs by its `order`."""
    return rewrite.phase or next((key for key, phase in phases().items() if name in phase.passes), "")


def place_of(name: str, rewrite: Pass) -> tuple[int, int, str]:
    """Passes run in the order of their places."""
    phase = phases().get(phase_of(name, rewrite))
    if phase is None:
        return rewrite.order, -1, name
    return phase.order, phase.passes.index(name) if name in phase.passes else len(phase.passes), name


def leading(passes: Mapping[str, Pass]) -> list[str]:
    """Of passes in their order, those up to the last one of the cleanup phase."""
    names = list(passes)
    while names and phase_of(names[-1], passes[names[-1]]) != CLEANUP:
        names.pop()
    return names
