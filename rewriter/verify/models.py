"""Compares two whole models."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto

from rewriter.graph.feeds import Feed, checked_inputs
from rewriter.graph.inference import infer_samples
from rewriter.graph.inputs import Shapes, real_inputs, shape_sets, show
from rewriter.graph.limits import MAX_VERIFIED_ELEMENTS
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.tensors import Shape
from rewriter.verify import accuracy, variants
from rewriter.verify.data import generate, size_ladder
from rewriter.verify.runtime import RunError, Runner, quiet

EQUIVALENT, DIFFERENT, UNCHECKED = "equivalent", "different", "could not be checked"
_UNSTABLE = 0.05  # an output that rounding noise moves by more proves nothing
_QUANTIZED = 0.1  # relative L2 error that tipped quantization steps may cause
_MOST_UNSTABLE = 2  # trials
_NOISY_RUNS = 3  # one alone may happen to move the output little
_THOROUGH, _BRIEF = ("signed", "signed", "wide", "zero"), ("signed", "wide")


@dataclass(frozen=True)
class Comparison:
    """What a comparison of two models showed."""

    outcome: str
    message: str
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)  # the worst error, and its tolerance
    feed: Feed | None = field(default=None, repr=False)  # the input that tells the models apart
    accepted: tuple[Feed, ...] = field(default=(), repr=False)  # one for each size at which the reference ran

    def __bool__(self) -> bool:
        return self.outcome == EQUIVALENT

    def summary(self) -> Verification:
        return Verification(self.outcome, self.message, self.errors)


@dataclass(frozen=True)
class Verification:
    """`outcome` is "equivalent", "different" or "could not be checked". Only the first is true."""

    outcome: str
    message: str
    _errors: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.outcome == EQUIVALENT

    def to_dict(self) -> dict[str, Any]:
        outputs = [
            {"name": name, "error": error if math.isfinite(error) else None, "tolerance": tolerance}
            for name, (error, tolerance) in self._errors.items()
        ]
        return {"outcome": self.outcome, "message": self.message, "outputs": outputs}


def signature_difference(a: Model, b: Model) -> str | None:
    for side in ("input", "output"):
        first, second = (
            [v for v in getattr(m.proto.graph, side) if side == "output" or v.name in real_inputs(m)] for m in (a, b)
        )
        if [v.name for v in first] != [v.name for v in second]:
            return f"the {side}s differ: {[v.name for v in first]} against {[v.name for v in second]}"
        for x, y in zip(first, second, strict=True):
            s, t = x.type.tensor_type, y.type.tensor_type
            if s.elem_type != t.elem_type:
                names = " against ".join(TensorProto.DataType.Name(each.elem_type) for each in (s, t))
                return f"the type of {side} '{x.name}' differs: {names}"
            dims = [[d.dim_value if d.dim_value > 0 else "?" for d in each.shape.dim] for each in (s, t)]
            strict = side == "input" or len(dims[0]) != len(dims[1])
            clash = any(p != q and "?" not in (p, q) for p, q in zip(*dims, strict=False))
            if s.HasField("shape") and t.HasField("shape") and dims[0] != dims[1] and (strict or clash):
                return f"the shape of {side} '{x.name}' differs: {dims[0]} against {dims[1]}"
    return None


class _Differs(Exception):
    def __init__(self, message: str, feed: Feed | None = None) -> None:
        super().__init__(message)
        self.feed = feed


class _Chaotic(Exception):
    """Further trials would prove no more than those so far."""


class _Trials:
    """Runs trials, and keeps what they showed. A trial that proves nothing is set aside with its reason."""

    def __init__(self, a: Model, b: Model, cleanup: ExitStack, tolerance: float | None) -> None:
        self.a, self.b, self.cleanup, self.overall = a, b, cleanup, tolerance
        self.tolerance, self.noise = accuracy.precision_of(a)
        self.errors: dict[str, tuple[float, float]] = {}
        self.passed, self.unstable, self.doubts = 0, 0, dict[str, None]()
        self.responses: set[bytes] = set()
        self.accepted: list[Feed] = []
        self.quantized = any(node.op == "QuantizeLinear" for graph in a.scopes() for node in graph.nodes)
        self.runner = functools.cache(self._runner)
        self.jitters = [variants.jittered(self.noise, seed) for seed in range(_NOISY_RUNS)]
        self.wide = self.tolerance > 0.02  # NumPy's bfloat16 cannot be fed to ONNX Runtime
        try:
            self.runner(a)
        except RunError:
            self.wide = True
            self.runner(a)

    def _runner(self, model: Model, replace: variants.Replacement = variants.repeatable) -> Runner:
        return Runner(model, self.cleanup, replace, self.wide)

    def trial(self, feed: Feed, counts: bool = True) -> bool:
        """Returns whether the reference ran."""
        try:
            expected = self.runner(self.a)(feed)
        except RunError as error:
            self.doubts.setdefault(f"ONNX Runtime cannot run the reference: {error}")
            return False
        try:
            actual = self.runner(self.b)(feed)
        except RunError as error:
            raise _Differs(f"only the reference runs; the other fails with: {error}", feed) from error
        if not accuracy.is_finite(expected):
            self.doubts["the reference's output is not finite"] = None
        elif not any(value.size for value in expected.values()):
            self.doubts["the outputs are empty"] = None
        elif self.agree(feed, expected, actual):
            self.passed += counts
            self.responses.add(
                b"".join(np.unique(v.reshape(-1)[:: v.size // 4096 + 1]).tobytes() for v in expected.values())
            )
        return True

    def agree(self, feed: Feed, expected: accuracy.Outputs, actual: accuracy.Outputs) -> bool:
        if self.overall is not None:
            found = accuracy.overall_error(expected, actual)
            self.errors["all"] = max(self.errors.get("all", (0.0, 0.0)), (found, self.overall))
            if found > self.overall:
                raise _Differs(f"the relative L2 error is {found:.3g}, above {self.overall:g}", feed)
            return True
        allowed, unstable = dict.fromkeys(expected, self.tolerance), max(_UNSTABLE, 2 * self.tolerance)
        within, errors = accuracy.compare(expected, actual, allowed)
        try:
            if not within and self.quantized and accuracy.overall_error(expected, actual) <= _QUANTIZED:
                smooth = [self.runner(model, variants.unrounded)(feed) for model in (self.a, self.b)]
                expected, actual = smooth if accuracy.compare(smooth[0], smooth[1], allowed)[0] else (expected, actual)
                errors = accuracy.compare(expected, actual, allowed)[1]
            for jitter in self.jitters:
                if any(errors[name] > allowed[name] <= unstable for name in errors):
                    noise = accuracy.compare(expected, self.runner(self.a, jitter)(feed), allowed)[1]
                    allowed = {name: max(allowed[name], 2 * noise[name]) for name in expected}
                    errors = accuracy.compare(expected, actual, allowed)[1]
        except RunError:
            pass
        if wrong := [name for name in errors if errors[name] > allowed[name] <= unstable]:
            name = max(wrong, key=errors.__getitem__)
            raise _Differs(_describe(name, expected, actual, errors[name], allowed[name]), feed)
        if any(errors[name] > self.tolerance and allowed[name] > unstable for name in errors):
            self.doubts["the reference's output is random, or rounding noise changes it too much"] = None
            self.unstable += 1
            if self.unstable == _MOST_UNSTABLE and not self.passed:
                raise _Chaotic
            return False
        for name, found in errors.items():
            self.errors[name] = max(self.errors.get(name, (0.0, 0.0)), (found, allowed[name]))
        return True

    def generated(self, shapes: dict[str, Shape], kinds: Sequence[str]) -> bool:
        """All trials at one size; returns whether the reference accepts it."""
        inputs, before, seed = real_inputs(self.a), self.passed, 10 * len(self.accepted)
        sizes = [info.size or 0 for infos in infer_samples(self.a, shapes).values() for info in infos.values()]
        if max(sizes, default=0) > MAX_VERIFIED_ELEMENTS:
            self.doubts[f"a tensor would have {max(sizes)} elements, above the limit of {MAX_VERIFIED_ELEMENTS}"] = None
            return False
        first = generate(inputs, shapes, kinds[0], seed)
        if not self.trial(first):
            return False
        self.accepted.append(first)
        for number, kind in enumerate(kinds[1:], seed + 1):
            self.trial(generate(inputs, shapes, kind, number), counts=kind != "zero")
        for number in (seed + 8, seed + 9) if self.passed == before else ():
            self.trial(generate(inputs, shapes, "positive", number))
        return True

    def run(self, given: Sequence[dict[str, Shape]], feeds: Sequence[Feed], brief: bool) -> None:
        for feed in feeds:
            if self.trial(feed):
                self.accepted.append(feed)
        inputs = real_inputs(self.a)
        for name, info in inputs.items():
            if info.dtype in (0, TensorProto.STRING) or (
                info.shape is None and not all(name in s for s in given or [{}])
            ):
                self.doubts[f"no data can be made up for input '{name}'"] = None
                return
        if feeds and not self.passed:
            return
        ladder: Iterator[dict[str, Shape]] = (
            iter(()) if any(i.shape is None for i in inputs.values()) else size_ladder(inputs)
        )
        own = [{name: value.shape for name, value in feed.items()} for feed in feeds[:1]]
        done: list[dict[str, Shape]] = []
        for shapes in itertools.chain(given, own, ladder):
            if len(done) >= max(2, len(given)):
                break
            if shapes not in done and self.generated(shapes, _BRIEF if brief or done else _THOROUGH):
                done.append(shapes)


def _describe(name: str, expected: accuracy.Outputs, actual: accuracy.Outputs, error: float, allowed: float) -> str:
    if name not in actual or actual[name].shape != expected[name].shape:
        other = show(actual[name].shape) if name in actual else "nothing"
        return f"output '{name}' has the shape {show(expected[name].shape)} against {other}"
    if math.isinf(error):
        return f"output '{name}' has other values"
    return f"output '{name}' is off by {error:.3g} of its scale; the tolerance is {allowed:.3g}"


def compare_models(
    a: Model,
    b: Model,
    given: Sequence[dict[str, Shape]] = (),
    feeds: Sequence[Feed] = (),
    brief: bool = False,
    tolerance: float | None = None,
) -> Comparison:
    """`tolerance` asks for a lossy comparison, by relative L2 error."""
    with quiet(), ExitStack() as cleanup:
        try:
            state = _Trials(a, b, cleanup, tolerance)
        except RunError as error:
            return Comparison(UNCHECKED, f"ONNX Runtime cannot load the reference: {error}")
        try:
            state.run(given, feeds, brief)
        except _Chaotic:
            pass
        except _Differs as found:
            return Comparison(DIFFERENT, str(found), state.errors, found.feed, tuple(state.accepted))
        finally:
            state.runner.cache_clear()
    accepted = tuple(state.accepted)
    if state.passed > 1 and len(state.responses) == 1 and real_inputs(a) and not brief:
        return Comparison(UNCHECKED, "the outputs are the same for every input tried", accepted=accepted)
    if not state.passed:
        reasons = sorted(state.doubts, key=lambda reason: reason.startswith("ONNX"))
        return Comparison(UNCHECKED, reasons[0] if reasons else "nothing was compared", accepted=accepted)
    sizes = len({tuple(value.shape for value in feed.values()) for feed in accepted})
    worst = max((error for error, _ in state.errors.values()), default=0.0)
    message = f"{state.passed} inputs at {sizes} size{'s' * (sizes != 1)} agree; the largest error is {worst:.2g}"
    return Comparison(EQUIVALENT, message + " (computed in FP32)" * state.wide, state.errors, None, accepted)


def verify(a: Any, b: Any, *, shapes: Shapes | None = None, inputs: Any = None) -> Verification:
    """Compare two models, each a path, a ModelProto or a GraphSurgeon graph. `a` is the reference."""
    first, second = load(a), load(b)
    given = shape_sets(first, shapes) if shapes else []
    feeds = [] if inputs is None else checked_inputs(first, inputs)
    if difference := signature_difference(first, second):
        return Verification(DIFFERENT, difference)
    result = compare_models(first, second, given, feeds)
    if result.outcome == UNCHECKED:
        return Verification(UNCHECKED, f"{result.message}; give real data with --inputs, or sizes with --shape")
    return result.summary()
