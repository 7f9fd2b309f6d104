"""Finds the passes of a run: installed ones by their entry points, and those given as objects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points

from rewriter.errors import InputError, PassError, brief, unknown
from rewriter.pass_api.contract import Pass, declared_traits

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
    if not isinstance(rewrite.order, int):
        raise PassError(f"pass '{name}' has the order {rewrite.order!r}; it must be a whole number")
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
    """The chosen passes by name, in the order in which they run. An object stands in for an installed namesake."""
    entries, given = installed(), objects(passes)
    wanted, skipped = list(entries) if passes is None else names(passes), names(skip)
    for name in (*wanted, *skipped):
        if name not in entries and name not in given:
            raise unknown("pass", name, [*entries, *given])
    loaded = {name: given.get(name) or load_pass(entries[name]) for name in wanted if name not in skipped}
    return dict(sorted(loaded.items(), key=lambda item: (item[1].order, item[0])))


def repairers(passes: Mapping[str, Pass]) -> dict[str, str]:
    """For each finding's code, the first of the passes that declares to repair it."""
    found: dict[str, str] = {}
    for name, rewrite in passes.items():
        for traits in declared_traits(rewrite).values():
            found |= {code: name for code in traits.repairs if code not in found}
    return found
