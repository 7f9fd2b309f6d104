"""Runs two models on one feed after another, and keeps what that showed."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict

import numpy as np

from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import show
from rewriter.graph.tensors import Array
from rewriter.runtime.runner import RunError
from rewriter.text import counted
from rewriter.verify import accuracy
from rewriter.verify.accuracy import Outputs
from rewriter.verify.noise import shaken_feed
from rewriter.verify.pair import Pair
from rewriter.verify.referee import History, Verdict
from rewriter.verify.verdicts import Hearing

_MOST_UNSTABLE = 2  # trials
_NUDGE = 0.01  # of each input value; zeros stay


class Differs(Exception):
    def __init__(self, message: str, feed: Feed) -> None:
        super().__init__(message)
        self.feed = feed


class Chaotic(Exception):
    """Further trials would prove no more than those so far."""


def _fingerprint(outputs: Outputs, in_order: bool) -> int:
    samples = [value.reshape(-1)[:: value.size // 4096 + 1] for value in outputs.values()]
    parts = [sample if in_order else np.unique(sample) for sample in samples]
    return zlib.crc32(b"".join(part.tobytes() for part in parts))


def _shapes(feed: Feed) -> object:
    return tuple(value.shape for value in feed.values())


def _has_nan(array: Array) -> bool:
    return accuracy.is_float(array) and bool(np.isnan(array).any())


def _spoilt(expected: Outputs, actual: Outputs) -> dict[str, Array]:
    """For the outputs that have any: the elements that are finite in the reference alone."""
    floats = (name for name, value in expected.items() if accuracy.is_float(value))
    places = {name: np.isfinite(expected[name]) & ~np.isfinite(actual[name]) for name in floats}
    return {name: mask for name, mask in places.items() if mask.any()}


class Trials:
    """A result that proves nothing is set aside, with its reason in `doubts`."""

    def __init__(self, pair: Pair) -> None:
        self.pair, self.terms = pair, pair.terms
        self.errors: dict[str, tuple[float, float]] = {}  # the worst error of each output, and its tolerance
        self.passed = 0  # trials in which something agreed, and nothing differed
        self.agreed: dict[str, int] = defaultdict(int)  # for each output, the trials in which it did
        self.doubts: dict[str, str] = {}  # by output
        self.blank: dict[str, str] = {}  # outputs that were equal, but empty or wholly infinite
        self.spread: dict[str, Feed] = {}  # outputs with a NaN where the reference has none
        self.failure = ""  # why the reference last did not run
        self.saw_nan = False
        self._unstable = 0
        self._responses: dict[object, set[int]] = defaultdict(set)
        self._histories: dict[str, History] = {}
        self._lightest: dict[object, tuple[int, Feed]] = {}  # by input shapes, with the size of its outputs

    @property
    def responds(self) -> bool:
        """Whether the reference's outputs have depended on its inputs."""
        return any(len(found) > 1 for found in self._responses.values())

    def unproven(self) -> list[str]:
        """Why each output that no trial has shown to agree is in doubt."""
        return [reason for name, reason in self.doubts.items() if not self.agreed[name]]

    def require_no_new_nan(self) -> None:
        """A NaN beside the reference's infinities is excused only if other trials show that output to agree."""
        for name, feed in self.spread.items():
            if not self.agreed[name]:
                raise Differs(f"output '{name}' holds NaN, and the reference's does not", feed)

    def lightest_like(self, feed: Feed) -> Feed:
        """The tried feed of these shapes with the smallest outputs. Data can decide their length, and so the work."""
        return self._lightest.get(_shapes(feed), (0, feed))[1]

    def _weigh(self, feed: Feed, outputs: Outputs) -> None:
        sizes, known = [value.size for value in outputs.values()], self._lightest.get(_shapes(feed))
        if all(sizes) and (known is None or sum(sizes) < known[0]):
            self._lightest[_shapes(feed)] = sum(sizes), feed

    def reference(self, feed: Feed) -> Outputs | None:
        try:
            return self.pair.runner(self.pair.a)(feed)
        except RunError as error:
            self.failure = f"ONNX Runtime cannot run the reference: {error}"
            return None

    def trial(self, feed: Feed, counts: bool = True) -> bool:
        """Returns whether the reference ran. A trial that does not count can only show a difference."""
        expected = self.reference(feed)
        if expected is None:
            return False
        if counts:
            self._weigh(feed, expected)
        actual = self._other(feed, expected)
        self._require_no_spread(feed, expected, actual)
        usable = {name: value for name, value in expected.items() if self._is_usable(name, value, actual[name], feed)}
        others = {name: self._comparable(usable[name], actual[name]) for name in usable}
        verdicts = Hearing(self.pair, feed, self._histories).verdicts(usable, others)
        self.terms.tick()
        if wrong := [name for name, found in verdicts.items() if found.is_stable and not found.agrees]:
            name = max(wrong, key=lambda each: verdicts[each].error)
            raise Differs(self._describe(name, verdicts[name]), feed)
        proven = []
        for name, found in verdicts.items():
            if not found.is_stable:
                self.doubts[name] = f"output '{name}' is random, or rounding noise changes it too much"
            elif self._is_evidence(name, expected[name], actual[name]):
                self.errors[name] = max(self.errors.get(name, (0.0, 0.0)), (found.error, found.allowed))
                proven.append(name)
        self._count(feed, {name: expected[name] for name in proven}, counts)
        if not all(found.is_stable for found in verdicts.values()):
            self._unstable += 1
            if self._unstable >= _MOST_UNSTABLE and not self.passed:
                raise Chaotic
        return True

    def _other(self, feed: Feed, expected: Outputs) -> Outputs:
        try:
            actual = self.pair.runner(self.pair.b)(feed)
        except RunError as error:
            raise Differs(f"only the reference runs; the other fails with: {error}", feed) from error
        for name, value in expected.items():
            if name not in actual or actual[name].shape != value.shape:
                other = show(actual[name].shape) if name in actual else "nothing"
                raise Differs(f"output '{name}' has the shape {show(value.shape)} against {other}", feed)
            if actual[name].dtype.kind != value.dtype.kind:
                raise Differs(f"output '{name}' has the type {value.dtype} against {actual[name].dtype}", feed)
        return actual

    def _require_no_spread(self, feed: Feed, expected: Outputs, actual: Outputs) -> None:
        """What was finite stays so. An element that only rounding took over a pole is finite on slightly other data."""
        spoilt = _spoilt(expected, actual)
        if not spoilt or self.terms.lossy is not None:
            return
        nudged = shaken_feed(feed, _NUDGE, 0)
        if (again := self.reference(nudged)) is None:
            return
        for name, places in _spoilt(again, self._other(nudged, again)).items():
            if name in spoilt and places.shape == spoilt[name].shape and (places & spoilt[name]).any():
                elements = counted(int(np.count_nonzero(spoilt[name])), "element")
                raise Differs(f"output '{name}' is Inf or NaN in {elements} where the reference is finite", feed)

    def _is_usable(self, name: str, expected: Array, actual: Array, feed: Feed) -> bool:
        if self.terms.lossy is not None and not accuracy.is_float(expected):
            return False
        if _has_nan(expected):
            self.saw_nan = True
        elif _has_nan(actual) and np.isinf(expected).any():
            self.spread[name] = feed
        if not expected.size:
            self.blank[name] = "empty"
        return expected.size > 0

    @staticmethod
    def _comparable(expected: Array, actual: Array) -> Array:
        """Without the NaNs that prove nothing: those of a reference that is at a pole, and those beside them."""
        if not accuracy.is_float(expected) or np.isfinite(expected).all():
            return actual
        return np.where(np.isnan(expected) | np.isnan(actual), expected, actual)

    def _is_evidence(self, name: str, expected: Array, actual: Array) -> bool:
        if not accuracy.is_float(expected) or np.isfinite(expected).all():
            return True
        if np.isfinite(expected).any() and np.array_equal(np.isnan(expected), np.isnan(actual)):
            return True
        if _has_nan(expected) or _has_nan(actual):
            self.doubts[name] = f"the reference's output '{name}' is not finite"
        else:
            self.blank[name] = "not finite"
        return False

    def _count(self, feed: Feed, proven: Outputs, counts: bool) -> None:
        if not proven:
            return
        self._responses[_shapes(feed), tuple(proven)].add(_fingerprint(proven, True))
        self._responses[tuple(proven)].add(_fingerprint(proven, False))
        if counts:
            self.passed += 1
            for name in proven:
                self.agreed[name] += 1

    def _describe(self, name: str, found: Verdict) -> str:
        if math.isinf(found.error):
            return f"output '{name}' has other values"
        if given := self.terms.tolerances.of(self.pair.declared(name)):
            return f"output '{name}' is off by {found.error:.3g}, beyond rtol {given[0]:g} and atol {given[1]:g}"
        if self.terms.lossy is not None:
            return f"the relative L2 error of output '{name}' is {found.error:.3g}, above {found.allowed:g}"
        return f"output '{name}' is off by {found.error:.3g} of its scale; the tolerance is {found.allowed:.3g}"
