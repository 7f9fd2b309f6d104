"""The NCHW maps that a head's planes live in: those that the model has, and those that the rewrite would compute."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rewriter.pass_api import Edit
from rewriter.pass_api.internal import Array

from ..pieces import joined


@dataclass(frozen=True, eq=False)
class Map:
    first: int  # the number of its first plane
    write: Callable[[Writer], str]


class Maps:
    """Numbers the planes. A number is left out between two maps, so that a run of planes never spans both."""

    def __init__(self) -> None:
        self.all: list[Map] = []
        self._next = 0

    def add(self, channels: int, write: Callable[[Writer], str]) -> Array:
        """The planes of a new map."""
        first = self._next
        self.all.append(Map(first, write))
        self._next += channels + 1
        return np.arange(first, first + channels)

    def holding(self, plane: int) -> Map:
        return self.all[bisect.bisect_right(self.all, plane, key=lambda each: each.first) - 1]


def runs_of(planes: Array) -> list[range]:
    """The planes as runs of neighbouring channels."""
    flat = planes.reshape(-1)
    return [range(run[0], run[-1] + 1) for run in np.split(flat, np.flatnonzero(np.diff(flat) != 1) + 1)]


class Writer:
    """Writes each map, and each selection of planes, once."""

    def __init__(self, edit: Edit, maps: Maps) -> None:
        self.edit, self._maps = edit, maps
        self._names: dict[Map | tuple[range, ...], str] = {}

    def written(self, source: Map) -> str:
        if source not in self._names:
            self._names[source] = source.write(self)
        return self._names[source]

    def gathered(self, planes: Array) -> str:
        """An NCHW tensor with these planes as its channels."""
        return self._joined(tuple(runs_of(planes)))

    def _joined(self, runs: tuple[range, ...]) -> str:
        if runs not in self._names and len(runs) > 1:
            self._names[runs] = joined(self.edit, [self._joined((run,)) for run in runs])
        elif runs not in self._names:
            source = self._maps.holding(runs[0].start)
            cut = runs[0].start - source.first, runs[0].stop - source.first
            self._names[runs] = self.edit.slice(self.written(source), {1: cut})
        return self._names[runs]
