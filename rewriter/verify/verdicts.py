"""Judges the outputs that two models gave for one feed, each by the rule that applies to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rewriter.graph.feeds import Feed
from rewriter.graph.model import Model
from rewriter.graph.tensors import Array
from rewriter.runtime import variants
from rewriter.runtime.runner import RunError
from rewriter.runtime.steps import Replacement
from rewriter.verify import accuracy, noise
from rewriter.verify.accuracy import Outputs
from rewriter.verify.pair import Pair
from rewriter.verify.precision import APPROXIMATION
from rewriter.verify.referee import History, Referee, Verdict

_QUANTIZED = 0.1  # relative L2 error that tipped quantization steps may cause
_MOST_TIPPED = 0.02  # share of the elements
_Noise = Callable[[float, int, Replacement], Replacement]


def _is_one_step_off(expected: Array, actual: Array) -> bool:
    """Whether a few bytes were rounded the other way, as the last bit of a scale can decide."""
    if expected.dtype not in (np.int8, np.uint8):
        return False
    gaps = np.abs(expected.astype(np.int16) - actual)
    return bool(gaps.max() <= 1 and np.count_nonzero(gaps) <= max(2, _MOST_TIPPED * gaps.size))


def _could_be_tipped(expected: Array, actual: Array) -> bool:
    """Such a step spreads through the layers behind it. The regions, one by one, must then show that they agree."""
    return accuracy.overall_error(expected.astype(np.float32), actual.astype(np.float32)) <= _QUANTIZED


class Hearing:
    """Further runs on the feed are made when an output first needs them."""

    def __init__(self, pair: Pair, feed: Feed, histories: dict[str, History]) -> None:
        self._pair, self._feed, self._histories = pair, feed, histories
        self._results: dict[object, Outputs] = {}

    def verdicts(self, expected: Outputs, actual: Outputs) -> dict[str, Verdict]:
        found: dict[str, Verdict] = {}

        def agrees(name: str, first: Array, second: Array) -> bool:
            found[name] = self._verdict(name, first, second)
            return found[name].agrees

        accuracy.compare(expected, actual, agrees)
        return found

    def _verdict(self, name: str, expected: Array, actual: Array) -> Verdict:
        pair = self._pair
        if given := pair.terms.tolerances.of(pair.declared(name)):
            return Verdict(*accuracy.error_within(expected, actual, *given))
        if pair.terms.lossy is not None:
            return Verdict(accuracy.lossy_error(expected, actual), pair.terms.lossy)
        precision, history = pair.precisions[pair.declared(name)], None
        if accuracy.is_float(expected) and not pair.terms.brief:
            history = self._histories.setdefault(name, History())
            history.add(expected)
        if np.array_equal(expected, actual):
            return Verdict(0.0, precision.tolerance)
        referee = Referee(expected, actual, precision, history)
        if (error := referee.error()) <= precision.tolerance:
            return Verdict(error, precision.tolerance)
        if self._is_saturated(name, referee):
            return Verdict(error, precision.tolerance, is_stable=False)
        if pair.is_quantized and not pair.terms.original and (smooth := self._without_steps(name, expected, actual)):
            found = self._decide(Referee(*smooth, precision, history), name, variants.unrounded)
            if found.agrees:
                return found
        if pair.requantizes and _is_one_step_off(expected, actual):
            return Verdict(0.0, precision.tolerance)
        found = self._decide(referee, name, variants.repeatable)
        if pair.requantizes and not found.agrees and _could_be_tipped(expected, actual):
            return replace(found, is_stable=False)
        return found

    def _is_saturated(self, name: str, referee: Referee) -> bool:
        """Whether the output is a Sigmoid's, and so near zero throughout that little but its last bit is left."""
        source = self._pair.a.graph.producer(name)
        if source is None or source.op != "Sigmoid":
            return False
        return bool(referee.whole < 100 * APPROXIMATION and referee.distances.max() <= APPROXIMATION)

    def _without_steps(self, name: str, expected: Array, actual: Array) -> tuple[Array, Array] | None:
        """Both results without the rounding of Q/DQ pairs, if that could be all that sets them apart."""
        if accuracy.is_float(expected) and accuracy.overall_error(expected, actual) > _QUANTIZED:
            return None
        models = self._pair.a, self._pair.b
        first, second = (self._run(model, variants.unrounded, model, self._feed).get(name) for model in models)
        if first is None or second is None or not first.shape == second.shape == expected.shape:
            return None
        return first, second

    def _run(self, model: Model, replace: Replacement, key: object, feed: Feed) -> Outputs:
        if key not in self._results:
            try:
                self._results[key] = self._pair.run_variant(model, replace, key, feed)
            except RunError:
                self._results[key] = {}
        return self._results[key]

    def _moved(self, expected: Array, noisy: Array, name: str, base: Replacement) -> Array:
        """The original's result, moved as noise moves the first model's. What else sets the two apart is no noise."""
        calm = self._run(self._pair.a, base, base, self._feed).get(name, noisy)
        if calm.shape != noisy.shape:
            return expected
        if accuracy.is_float(expected):
            return np.asarray(expected + (noisy - calm), expected.dtype)
        return np.where(noisy == calm, expected, noisy)

    def _decide(self, referee: Referee, name: str, base: Replacement) -> Verdict:
        def noisy(kind: _Noise, size: float, seed: int) -> Array | None:
            feed = noise.shaken_feed(self._feed, size, seed) if kind is noise.shaken else self._feed
            outputs = self._run(self._pair.a, kind(size, seed, base), (kind, size, seed, base), feed)
            if not outputs:  # a copy that does not run excuses nothing
                return referee.expected
            found = outputs.get(name)
            if found is None or found.shape != referee.expected.shape:
                return None
            return self._moved(referee.expected, found, name, base) if self._pair.terms.original else found

        return referee.decide(functools.partial(noisy, noise.shaken), functools.partial(noisy, noise.jittered))
