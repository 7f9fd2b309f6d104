"""Finds the passes of a run: installed ones by their entry points, and those given as objects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points

from onnx import FunctionProto

from rewriter.config.choices import TARGETS
from rewriter.engine.phases import phase_of, phases, place_of
from rewriter.errors import InputError, PassError, brief, unknown
from rewriter.graph.traits import Traits
from rewriter.pass_api.contract import Pass
from rewriter.pass_api.example import Example

GROUP = "trt_rewriter.passes"
Selection = Sequence[str | Pass]


def installed() -> dict[str, EntryPoint]:
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group=GROUP):
        if found.setdefault(entry.name, entry).value != entry.value:
            raise PassError(f"two packages install a pass '{entry.name}': {found[entry.name].value} and {entry.value}")
    if not found:
        raise InputError("no pass is installed; in a checkout, run `pip install -e .`")
    return found


def _checked(name: str, rewrite: Pass) -> Pass:
    def is_list_of(values: object, kind: type) -> bool:
        return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)

    by_kind, targets = rewrite.traits_by_kind, rewrite.targets
    demands = {
        "order": (isinstance(rewrite.order, int), "a whole number"),
        "phase": (rewrite.phase in ("", *phases()), f"one of {', '.join(phases())}"),
        "targets": (is_list_of(targets, str) and set(targets) <= set(TARGETS), f"a tuple from {', '.join(TARGETS)}"),
        "traits": (isinstance(rewrite.traits, Traits), "a Traits"),
        "traits_by_kind": (
            isinstance(by_kind, Mapping) and is_list_of([*by_kind.values()], Traits),
            "a dict of Traits",
        ),
        "example": (isinstance(rewrite.example, Example | None), "an Example"),
        "references": (is_list_of(rewrite.references, FunctionProto), "a tuple of ONNX functions"),
    }
    for key, (is_met, demand) in demands.items():
        if not is_met:
            raise PassError(f"pass '{name}' has the {key} {getattr(rewrite, key)!r}; it must be {demand}")
    if name in phases():
        raise PassError(f"pass '{name}' has the name of a phase; give it another")
    return rewrite


def load_pass(entry: EntryPoint) -> Pass:
    try:
        loaded = entry.load()()
    except (Exception, SystemExit) as error:
        raise PassError(f"pass '{entry.name}' cannot be loaded: {brief(error)}; leave it out with --skip") from error
    if not isinstance(loaded, Pass):
        raise PassError(f"pass '{entry.name}' ({entry.value}) is not a subclass of rewriter.pass_api.Pass")
    return _checked(entry.name, loaded)


def name_of(rewrite: Pass) -> str:
    """The name of a pass that is given as an object: its own, or else its class's in lower case with hyphens."""
    name = rewrite.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", type(rewrite).__name__).lower()
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise PassError(f"the pass {type(rewrite).__name__} has the name {name!r}; use letters, digits and hyphens")
    return name


def listed(passes: Selection) -> list[str | Pass]:
    """The names and objects in a selection, which may also be one of them, or names with commas between."""
    items: list[str | Pass] = []
    if isinstance(passes, str):
        passes = passes.split(",")
    for item in passes if isinstance(passes, Iterable) else [passes]:
        if isinstance(item, type) and issubclass(item, Pass):
            raise InputError(f"give the pass as an object, {item.__name__}(), and not as a class")
        if not isinstance(item, str | Pass):
            raise InputError(f"a pass is given by its name or as a rewriter.pass_api.Pass, not as {item!r}")
        if isinstance(item, Pass) or item.strip():
            items.append(item if isinstance(item, Pass) else item.strip())
    return items


def objects(passes: Selection | None) -> dict[str, Pass]:
    """The passes of a selection that are given as objects, by name."""
    found: dict[str, Pass] = {}
    for item in listed(passes or ()):
        if isinstance(item, Pass) and found.setdefault(name_of(item), item) is not item:
            raise InputError(f"two of the given passes are called '{name_of(item)}'; set `name` on one")
    return {name: _checked(name, rewrite) for name, rewrite in found.items()}


def names(passes: Selection) -> list[str]:
    return [item if isinstance(item, str) else name_of(item) for item in listed(passes)]


def select(passes: Selection | None = None, skip: Selection = ()) -> dict[str, Pass]:
    """The chosen passes by name, in the order in which they run.

    A phase stands for its passes, and an object for an installed namesake.
    """
    entries, given = installed(), objects(passes)
    wanted, skipped = list(entries) if passes is None else names(passes), names(skip)
    known = [*entries, *given, *phases()]
    for name in (*wanted, *skipped):
        if name not in known:
            raise unknown("pass", name, known)
    chosen = {}
    for name in wanted if phases().keys().isdisjoint(wanted) else [*entries, *given]:
        if name in skipped:
            continue
        rewrite = given.get(name) or load_pass(entries[name])
        phase = phase_of(name, rewrite)
        if (name in wanted or phase in wanted) and phase not in skipped:
            chosen[name] = rewrite
    return dict(sorted(chosen.items(), key=lambda item: place_of(*item)))


def repairers(passes: Mapping[str, Pass]) -> dict[str, str]:
    """For each finding's code, the first of the passes that declares to repair it."""
    found: dict[str, str] = {}
    for name, rewrite in passes.items():
        for traits in (rewrite.traits, *rewrite.traits_by_kind.values()):
            found |= {code: name for code in traits.repairs if code not in found}
    return found
