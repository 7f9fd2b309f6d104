"""Compares two whole models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import TensorProto, ValueInfoProto
from tqdm import tqdm

from rewriter.config.tolerances import Tolerance, Tolerances
from rewriter.graph.feeds import Feed, checked_inputs
from rewriter.graph.inputs import Shapes, real_inputs, shape_sets
from rewriter.graph.load import load, reload
from rewriter.graph.model import Model
from rewriter.graph.node import reads_of
from rewriter.runtime.runner import RunError, quiet
from rewriter.text import counted
from rewriter.verify.pair import Pair, Terms
from rewriter.verify.schedule import Schedule
from rewriter.verify.sizes import Sized
from rewriter.verify.trials import Chaotic, Differs, Trials

EQUIVALENT, DIFFERENT, UNCHECKED = "equivalent", "different", "could not be checked"


@dataclass(frozen=True)
class Comparison:
    """What a comparison of two models showed."""

    outcome: str
    message: str
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)  # the worst error, and its tolerance
    feed: Feed | None = field(default=None, repr=False)  # the input that tells the models apart
    accepted: tuple[Feed, ...] = field(default=(), repr=False)  # one for each size at which the reference ran
    shortest: Feed | None = field(default=None, repr=False)  # one at the shortest lengths that it takes
    notes: tuple[str, ...] = ()  # what the user gave and could not be run, and other warnings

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


def _value_difference(side: str, first: ValueInfoProto, second: ValueInfoProto) -> str | None:
    types = first.type.tensor_type, second.type.tensor_type
    if types[0].elem_type != types[1].elem_type:
        names = " against ".join(TensorProto.DataType.Name(each.elem_type) for each in types)
        return f"the type of {side} '{first.name}' differs: {names}"
    if not all(each.HasField("shape") for each in types):
        return None
    ours, theirs = ([d.dim_value if d.dim_value > 0 else "?" for d in each.shape.dim] for each in types)
    if side == "output" and len(ours) == len(theirs):  # an output's size may be declared in only one of the two
        differs = any(p != q and "?" not in (p, q) for p, q in zip(ours, theirs, strict=True))
    else:
        differs = ours != theirs
    return f"the shape of {side} '{first.name}' differs: {ours} against {theirs}" if differs else None


def signature_difference(a: Model, b: Model) -> str | None:
    inputs = [[value for value in m.proto.graph.input if value.name not in m.graph.initializers] for m in (a, b)]
    outputs = [list(m.proto.graph.output) for m in (a, b)]
    for side, (first, second) in (("input", inputs), ("output", outputs)):
        names = [value.name for value in first], [value.name for value in second]
        if names[0] != names[1]:
            return f"the {side}s differ: {names[0]} against {names[1]}"
        for values in zip(first, second, strict=True):
            if difference := _value_difference(side, *values):
                return difference
    return None


def _reads_values(model: Model) -> bool:
    """Whether more than the shapes of the inputs goes into an output."""
    reached = set(real_inputs(model))
    for node in model.graph.nodes:
        if node.op not in ("EyeLike", "Shape", "Size") and not reached.isdisjoint(reads_of(node)):
            reached.update(node.outputs)
    return not reached.isdisjoint(model.graph.outputs)


def _doubt(trials: Trials) -> str | None:
    """Why trials that showed no difference do not show agreement either."""
    if reasons := trials.unproven():
        return reasons[0]
    if not trials.passed:
        blank = [f"the reference's output '{name}' is {state}" for name, state in trials.blank.items()]
        return blank[0] if blank else trials.failure or "nothing was compared"
    if trials.passed > 1 and not trials.responds and _reads_values(trials.pair.a) and not trials.terms.brief:
        return "the outputs are the same for every input tried"
    return None


def _agreement(trials: Trials, schedule: Schedule) -> str:
    sizes = {tuple(value.shape for value in feed.values()) for feed in schedule.accepted}
    sizes.update(tuple(shapes[name] for name in schedule.inputs) for shapes in schedule.done)
    worst = max((error for error, _ in trials.errors.values()), default=0.0)
    verb = "agrees" if trials.passed == 1 else "agree"
    message = f"{counted(trials.passed, 'input')} at {counted(len(sizes), 'size')} {verb}"
    message += f"; the largest error is {worst:.2g}"
    for name, state in trials.blank.items():
        if not trials.agreed[name]:
            message += f"; output '{name}' was always {state}"
    return f"{message} (computed in FP32)" if trials.pair.wide else message


def compare_models(
    a: Model, b: Model, given: Sequence[Sized] = (), feeds: Sequence[Feed] = (), terms: Terms | None = None
) -> Comparison:
    with quiet(), ExitStack() as cleanup:
        try:
            trials = Trials(Pair(a, reload(b) if b is a else b, cleanup, terms or Terms()))
        except RunError as error:
            return Comparison(UNCHECKED, f"ONNX Runtime cannot load the reference: {error}")
        if unknown := trials.pair.unrunnable_operator():
            advice = "give the pass that adds it `references` that say what it computes"
            return Comparison(UNCHECKED, f"ONNX Runtime cannot run {unknown}; {advice}")
        schedule = Schedule(trials)
        try:
            with suppress(Chaotic):
                schedule.run(given, feeds)
            trials.require_no_new_nan()
        except Differs as found:
            return Comparison(DIFFERENT, str(found), trials.errors, found.feed, tuple(schedule.accepted))
    accepted = tuple(map(trials.lightest_like, schedule.accepted))
    facts = Comparison(EQUIVALENT, "", {}, None, accepted, schedule.shortest, tuple(schedule.skipped))
    if doubt := _doubt(trials):
        return replace(facts, outcome=UNCHECKED, message=doubt)
    return replace(facts, message=_agreement(trials, schedule), errors=trials.errors)


def progress_bar(what: str, unit: str, shown: bool, total: int | None = None) -> Any:
    return tqdm(desc=what, unit=f" {unit}", total=total, disable=not shown, leave=False)


def verify(
    a: Any,
    b: Any,
    *,
    shapes: Shapes | None = None,
    inputs: Any = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | None = None,
    progress: bool = False,
) -> Verification:
    """Compare two models, each a path, a ModelProto or a GraphSurgeon graph. `a` is the reference.

    `rtol` and `atol` replace the built-in tolerances. Each is a number, or a mapping by output name in which "" stands
    for all other outputs. `progress` shows a bar on standard error.
    """
    first, second = load(a), load(b)
    given = shape_sets(first, shapes) if shapes else []
    feeds = [] if inputs is None else checked_inputs(first, inputs)
    tolerances = Tolerances.checked(rtol, atol, first.graph.outputs)
    if difference := signature_difference(first, second):
        return Verification(DIFFERENT, difference)
    with progress_bar("verifying", "inputs", progress) as bar:
        result = compare_models(first, second, given, feeds, Terms(tolerances, tick=bar.update))
    if result and result.notes:
        return Verification(UNCHECKED, f"{result.notes[0]}; apart from that, {result.message}", result.errors)
    if result.outcome == UNCHECKED:
        cause = result.notes[0] if result.notes else result.message
        return Verification(UNCHECKED, f"{cause}; give real data with --inputs, or sizes with --shape")
    return result.summary()
