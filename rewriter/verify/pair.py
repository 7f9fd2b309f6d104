"""The two models under comparison, and the copies of them that get run."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from onnx import NodeProto

from rewriter.config.tolerances import Tolerances
from rewriter.graph.feeds import Feed
from rewriter.graph.model import Model
from rewriter.graph.serialize import weight_bytes
from rewriter.runtime import variants
from rewriter.runtime.rounding import as_typed
from rewriter.runtime.runner import RunError, Runner
from rewriter.runtime.steps import Replacement, Steps
from rewriter.verify.accuracy import Outputs
from rewriter.verify.original import Inference, Original
from rewriter.verify.precision import output_precisions, uses_bfloat16

_PEAK = ":peak"
_MOST_KEPT_BYTES = 2**30
_REQUANTIZING = re.compile("QLinear|QGemm|DynamicQuantize")  # operators that round inside


@dataclass(frozen=True)
class Terms:
    """How to compare.

    Attributes:
        tolerances: the user's, which replace all other rules for their outputs.
        lossy: a limit on the relative L2 error, in place of the rules for rounding. The second model then runs with its
            FP16 tensors really rounded.
        brief: few trials, as other evidence exists.
        inner: pairs of tensors, one of each model, to compare like outputs.
        tick: called after each trial.
        original: what runs in place of the first model, which then only tells what to feed and what noise does.
    """

    tolerances: Tolerances = field(default_factory=Tolerances)
    lossy: float | None = None
    brief: bool = False
    inner: Sequence[tuple[str, str]] = ()
    tick: Callable[[], object] = lambda: None
    original: Original | None = None


def inner_nodes(terms: Terms, side: int) -> list[NodeProto]:
    """What makes outputs of the inner tensors of the first model, or of the second."""
    nodes = []
    for names in terms.inner:
        steps = Steps(f"{names[0]} (inside the model)")
        steps.cast(names[side])
        nodes += steps.giving(steps.stem)
    return nodes


def peak_nodes(names: Sequence[str]) -> list[NodeProto]:
    nodes = []
    for name in names:
        steps = Steps(name + _PEAK)
        steps.peak(name)
        nodes += steps.giving(steps.stem)
    return nodes


def peak_of(outputs: Outputs, name: str) -> float:
    return float(outputs[name + _PEAK])


def _custom_operators(model: Model) -> set[str]:
    """Those for which the model has no function."""
    known = {f"{domain}::{name}" for domain, name in model.references}
    nodes = [node for graph in model.scopes() for node in graph.nodes if model.callee(node) is None]
    return {node.op for node in nodes if "::" in node.op and not node.op.startswith("::")} - known


class Pair:
    """`a` is the reference. Raises RunError if it cannot be loaded."""

    def __init__(self, a: Model, b: Model, cleanup: ExitStack, terms: Terms) -> None:
        self.a, self.b, self.terms, self._cleanup = a, b, terms, cleanup
        self.precisions = output_precisions(a)
        self.is_quantized = any(node.op == "QuantizeLinear" for graph in a.scopes() for node in graph.nodes)
        self.requantizes = any(_REQUANTIZING.search(node.op) for graph in a.scopes() for node in graph.nodes)
        self.wide = uses_bfloat16(a)  # NumPy's bfloat16 cannot be fed to ONNX Runtime
        self._runners: dict[Model, Inference] = {}
        self._variants: dict[object, Runner] = {}
        cleanup.callback(self._runners.clear)
        cleanup.callback(self._variants.clear)
        try:
            self.runner(a)
        except RunError:
            self.wide = True
            self.runner(a)

    def runner(self, model: Model) -> Inference:
        if model is self.a and self.terms.original and model not in self._runners:
            self._runners[model] = self.terms.original.runner(self._cleanup, self.wide)
        if model not in self._runners:
            extra = inner_nodes(self.terms, model is not self.a)
            rounding = as_typed if model is self.b and self.terms.lossy is not None else None
            self._runners[model] = Runner(model, self._cleanup, variants.repeatable, self.wide, extra, rounding)
        return self._runners[model]

    def unrunnable_operator(self) -> str | None:
        """A custom operator that only the second model has, if that model cannot be loaded."""
        added = _custom_operators(self.b) - _custom_operators(self.a)
        try:
            if added:
                self.runner(self.b)
        except RunError:
            return min(added)
        return None

    def run_variant(self, model: Model, replace: Replacement, key: object, feed: Feed) -> Outputs:
        """A changed copy's results. The copy is kept under `key` while there is room, as each holds all weights."""
        if key not in self._variants:
            if (len(self._variants) + 1) * weight_bytes(model) > _MOST_KEPT_BYTES:
                with ExitStack() as cleanup:
                    return Runner(model, cleanup, replace, self.wide)(feed)
            self._variants[key] = Runner(model, self._cleanup, replace, self.wide)
        return self._variants[key](feed)

    def declared(self, name: str) -> str:
        """The output that a result is, or is an item of."""
        if name in self.precisions:
            return name
        return max((output for output in self.precisions if name.startswith(output)), key=len, default="")
