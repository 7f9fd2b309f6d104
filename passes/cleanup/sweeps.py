"""Rewrites many places of a scope in one change, so that a large graph costs few steps and few lines of report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from rewriter.pass_api import Candidate, Edit, Node, Traits

TIDIES = Traits(tidies=True)
TIDIES_BY_VALUE = Traits(tidies=True, by_value=True)


@dataclass(frozen=True)
class Place:
    """The tensor `result` is replaced by what `write` makes of the `sources`. By default that is the first itself."""

    result: str
    sources: Sequence[str]
    write: Callable[[Edit, Sequence[str]], str] = lambda edit, sources: sources[0]


def sweep(nodes: Sequence[Node], places: Sequence[Place], summary: str, late: bool = False) -> Candidate:
    """One candidate for all the places, which are in the graph's order. Each may read the results of earlier ones."""
    return Candidate(nodes, partial(_build, places), summary, late=late)


def _build(places: Sequence[Place], edit: Edit) -> None:
    successors: dict[str, str] = {}
    for place in places:
        successors[place.result] = place.write(edit, renamed(place.sources, successors))
        edit.replace(place.result, successors[place.result])


def renamed(names: Sequence[str], successors: Mapping[str, str]) -> list[str]:
    return [successors.get(name, name) for name in names]
