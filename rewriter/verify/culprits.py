"""Finds the few steps that make a conversion's error too large."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from rewriter.graph.feeds import Feed
from rewriter.graph.model import Model
from rewriter.graph.tensors import Array
from rewriter.runtime.rounding import as_typed
from rewriter.runtime.runner import RunError, Runner, quiet
from rewriter.verify import accuracy
from rewriter.verify.pair import Pair, Terms, inner_nodes

T = TypeVar("T")
_MOST_TRIALS = 96
_MARGIN = 0.75  # of the limit, which leaves room for other data


class Probe:
    """Holds conversions of a model against it, on the one feed that has shown a conversion to be too far off."""

    def __init__(self, model: Model, feed: Feed, terms: Terms) -> None:
        self._feed, self._terms = feed, terms
        with quiet(), ExitStack() as cleanup:
            pair = Pair(model, model, cleanup, replace(terms, lossy=None))
            self._expected, self._declared = pair.runner(model)(feed), pair.declared

    def holds(self, half: Model) -> bool:
        self._terms.tick()
        with quiet(), ExitStack() as cleanup, suppress(RunError):
            actual = Runner(half, cleanup, extra=inner_nodes(self._terms, 1), rounding=as_typed)(self._feed)
            floats = (name for name, value in self._expected.items() if accuracy.is_float(value) and value.size)
            return all(self._is_near(name, actual[name]) for name in floats)
        return False

    def _is_near(self, name: str, actual: Array) -> bool:
        expected = self._expected[name]
        if actual.shape != expected.shape:
            return False
        actual = np.where(np.isnan(expected), expected, actual)
        if given := self._terms.tolerances.of(self._declared(name)):
            error, limit = accuracy.error_within(expected, actual, *given)
        else:
            error, limit = accuracy.lossy_error(expected, actual), self._terms.lossy or 0
        return error <= _MARGIN * limit


def fewest(suspects: Sequence[T], suffices: Callable[[list[T]], bool]) -> list[T]:
    """A part of the suspects that suffices, given that all do and that none does not.

    It is halved for as long as that helps (Junker's QuickXplain), so k of n take about 2k log(n/k) trials. When the
    trials run out, what is not yet cleared stays.
    """
    trials = 0

    def needed(certain: list[T], has_grown: bool, candidates: list[T]) -> list[T]:
        nonlocal trials
        if trials >= _MOST_TRIALS:
            return candidates
        trials += has_grown
        if has_grown and suffices(certain):
            return []
        if len(candidates) <= 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        of_second = needed([*certain, *first], True, second)
        return [*needed([*certain, *of_second], bool(of_second), first), *of_second]

    return needed([], False, list(suspects))
