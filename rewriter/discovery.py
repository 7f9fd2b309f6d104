"""Finds the installed passes by their entry points."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points

from rewriter.contract import Pass
from rewriter.errors import InputError, PassError, brief, unknown

GROUP = "trt_rewriter.passes"


def installed() -> dict[str, EntryPoint]:
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group=GROUP):
        if found.setdefault(entry.name, entry).value != entry.value:
            raise PassError(f"two packages install a pass '{entry.name}': {found[entry.name].value} and {entry.value}")
    if not found:
        raise InputError("no pass is installed; in a checkout, run `pip install -e .`")
    return found


def load_pass(entry: EntryPoint) -> Pass:
    try:
        loaded = entry.load()()
    except (Exception, SystemExit) as error:
        raise PassError(f"pass '{entry.name}' cannot be loaded: {brief(error)}; leave it out with --skip") from error
    if not isinstance(loaded, Pass):
        raise PassError(f"pass '{entry.name}' ({entry.value}) is not a subclass of rewriter.pass_api.Pass")
    if not isinstance(loaded.order, int):
        raise PassError(f"pass '{entry.name}' has the order {loaded.order!r}; it must be a whole number")
    return loaded


def _names(names: Sequence[str]) -> list[str]:
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]


def select(passes: Sequence[str] | None = None, skip: Sequence[str] = ()) -> dict[str, Pass]:
    """The chosen passes by name, in the order in which they run."""
    entries = installed()
    wanted, skipped = list(entries) if passes is None else _names(passes), _names(skip)
    for name in (*wanted, *skipped):
        if name not in entries:
            raise unknown("pass", name, entries)
    loaded = {name: load_pass(entries[name]) for name in wanted if name not in skipped}
    return dict(sorted(loaded.items(), key=lambda item: (item[1].order, item[0])))
